import json
import os
import subprocess
import sys
from importlib import metadata

import pytest

from rlvr_lab import MatchVerifier, MathVerifier, Score, Task, as_verifier, weighted
from rlvr_lab.verifiers.custom.fingerprint import Fingerprint
from rlvr_lab.verifiers.identity import VERSIONS, Version, describe_verifier, grading_libraries, identify

REWARDS = """
import functools, re, threading
from dataclasses import dataclass
from pathlib import Path
import numpy as np
from rlvr_lab import MathVerifier, Score, Verifier, reward_range, weighted

WORDS = {"yes", "no", "maybe"}
MATCH = re.compile("a+").match
LOG = str(Path(__file__).with_name("log.txt"))
Path(LOG).touch()
TABLE = np.arange(2000)
KEYS = Path(__file__).with_name("keys.txt")
MATH = MathVerifier(tolerance=0.25)
LOCK, seen, calls = threading.Lock(), [], 0
UNUSED = 1

@dataclass
class Rule:
    least: int
    def holds(self, text):
        return len(text) >= self.least

RULE = Rule(31)

@functools.lru_cache
def helper(text, depth=2):
    return helper(text, depth - 1) if depth else text.strip()

def make(bonus):
    @reward_range(0, 9)
    def reward(completion, task, *, scale=1.5, memo={}):
        global calls
        import beside
        with LOCK, open(LOG, "a") as log:
            log.write(completion)
            calls += 1
            memo[completion] = calls
            seen.append(completion)
        marks = [helper(completion) in WORDS, MATCH(completion), RULE.holds(completion)]
        return scale * sum(map(bool, [*marks, KEYS.read_text(), TABLE[5], MATH(completion, task)])) + bonus
    return reward

class Own(Verifier):
    def __init__(self, reward):
        self.reward, self.count = reward, 0
    def batch(self, completions, tasks):
        self.count += 1
        return [Score(self.reward, "partial") for _ in completions]

def part(completion, letters):
    return completion in letters

short, long = lambda completion: len(completion) < 4, lambda completion: len(completion) > 4
everything = weighted({
    "a": (make(0.125), 0.75), "b": (Own(0.375), 1), "c": (functools.partial(part, letters=["p"]), 1), "d": (short, 1),
})
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Writes the rewards to a new folder with one piece of text replaced, and gives them as object and as file."""

    def load(old="\0", new=""):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        folder.mkdir()
        files = {"rewards.py": REWARDS, "beside.py": "LIMIT = 55", "keys.txt": "first key"}
        assert old == "\0" or "".join(files.values()).count(old) == 1
        for name, text in files.items():
            (folder / name).write_text(text.replace(old, new))
        monkeypatch.syspath_prepend(folder)
        file = as_verifier(f"{folder}/rewards.py:everything")
        return identify(file.verifier), identify(file), file

    return load


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"maybe"', '"perhaps"'),
        ("a+", "b+"),
        ("arange(2000)", "arange(2001)"),
        ("tolerance=0.25", "tolerance=0.5"),
        ("Rule(31)", "Rule(32)"),
        (">= self.least", "> self.least"),
        ("text.strip()", "text.lower()"),
        ("depth=2", "depth=3"),
        ("scale=1.5", "scale=1"),
        ("range(0, 9)", "range(0, 9, pass_at=5)"),
        ("0.125", "0.25"),
        ("0.75", "0.5"),
        ("0.375", "0.5"),
        ('"partial"', '"pass"'),
        ('["p"]', '["q"]'),
        ("(short, 1)", "(long, 1)"),
        ("LIMIT = 55", "LIMIT = 56"),
    ],
)
def test_whatever_can_change_a_score_changes_the_identity(load, old, new):
    before, after = load(), load(old, new)
    assert before[0] != after[0]
    assert before[1] != after[1]


def test_a_file_that_a_function_holds_counts_by_its_content(load):
    assert load()[0] != load("first key", "other key")[0]


def test_paths_comments_and_state_do_not(load):
    *before, verifier = load()
    assert verifier("yes", Task(answer="1")).reward > 4
    assert [identify(verifier.verifier), identify(verifier)] == before
    assert list(load("def make(bonus):", "\n# Why.\ndef make( bonus ):")[:2]) == before
    assert load("UNUSED = 1", "UNUSED = 2")[0] == before[0]


def test_another_process_gives_the_same_identity(load):
    *here, verifier = load()
    script = (
        "import json, sys; from rlvr_lab import as_verifier; from rlvr_lab.verifiers.identity import identify;"
        "v = as_verifier(sys.argv[1]); print(json.dumps([identify(v.verifier), identify(v)]))"
    )
    command = [sys.executable, "-c", script, f"{verifier.path}:everything"]
    there = json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": "7"}))
    assert there == here


def test_a_function_with_no_source_is_told_by_its_bytecode():
    one, same, other = (identify(as_verifier(eval(f"lambda completion: {n}"))) for n in (1, 1, 2))
    assert one == same != other


def test_the_libraries_that_a_function_uses_are_recorded(load):
    versions = grading_libraries(load()[2])
    assert (versions["numpy"], versions["sympy"]) == (metadata.version("numpy"), metadata.version("sympy"))
    assert "numpy" not in grading_libraries(MathVerifier())


def test_our_own_code_counts_by_its_version(monkeypatch):
    def own(completion):
        return 1

    before = [identify(MathVerifier()), identify(as_verifier(own)), identify(MatchVerifier())]
    monkeypatch.setitem(VERSIONS, "MathVerifier", Version(99))
    assert identify(MathVerifier()) == before[0] | {"version": 99} != before[0]
    assert [identify(as_verifier(own)), identify(MatchVerifier())] == before[1:]
    assert identify(as_verifier(lambda completion, task: MathVerifier()(completion, task)))["version"] == 99
    assert grading_libraries(as_verifier(own)) == grading_libraries(MatchVerifier()) == {}


def test_the_short_form_is_what_released_runs_hold():
    assert describe_verifier(weighted({"right": ("math", 2)})) == {
        "name": "weighted",
        "parts": {
            "right": {"name": "math", "last_number": False, "timeout": 2.0, "tolerance": 0.0, "weight": 2.0}
        },
    }


def test_a_score_that_a_reward_holds_counts_as_it_did_in_the_release():
    assert Fingerprint(Score(1.0, "pass")).value == ["Score", ["1.0", "'pass'", "None", "''", []]]
    assert Fingerprint(Score(None, "error", retry=True)).value != Fingerprint(Score(None, "error")).value

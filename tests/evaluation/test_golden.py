"""Seeded evaluations give the rows, conditions and verdicts in golden.json.

After a change that is meant to move them, record again with `RLVR_RECORD_GOLDEN=1`, and read the diff.
"""

import json
import os
import random
from pathlib import Path

import pytest

from rlvr_lab import InputError, Score, ScriptedAgent, Task, compare, evaluate
from rlvr_lab.policy import Completion
from rlvr_lab.runs.digests import digest
from tests.agents.making import SOLVE, block, write_task
from tests.servers import StandIn

GOLDEN = Path(__file__).with_name("golden.json")
TASKS = [Task(f"t{n}", f"Say yes ({n}).", "yes") for n in range(40)]
QUIET = {"audit": False, "watch": lambda *_: None}


def check(name, found):
    found, stored = json.loads(json.dumps(rounded(found))), json.loads(GOLDEN.read_text())
    if os.environ.get("RLVR_RECORD_GOLDEN"):
        GOLDEN.write_text(json.dumps(stored := stored | {name: found}, indent=1) + "\n")
    assert found == stored[name]


def rounded(value):
    """Without timings, and without the digits in which machines differ."""
    if isinstance(value, dict):
        timed = ("seconds/", "wall_seconds", "sandbox_seconds")
        return {key: None if str(key).startswith(timed) else rounded(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(rounded, value))
    return round(value, 4) if isinstance(value, float) else value


def recorded(run, *, whole_rows):
    """The first `whole_rows` rows, to be read, and a digest of all of them with their keys in order."""
    rows = rounded(list(map(json.loads, (run.path / "rollouts.jsonl").read_text().splitlines())))
    conditions = dict(run.info["attestation"]["conditions"])
    conditions["sandbox"] = bool(conditions["sandbox"])  # It is this machine's.
    summary = {key: value for key, value in run.summary.items() if key != "warnings"}
    return {
        "config": run.config | {"endpoint": bool(run.config["endpoint"])},
        "conditions": conditions,
        "summary": summary | {"warnings": len(run.warnings)},
        "metrics": sorted(run.metrics.columns),
        "rows": rows[:whole_rows],
        "all_rows": digest([list(row.items()) for row in rows]),
    }


class Seeded:
    """Its completions depend on the seed, the prompts and their order."""

    def __init__(self, skill, *, loses=False):
        self.skill, self.name, self.loses = skill, f"skill {skill}", loses

    def sample(self, prompts, *, n, max_tokens, temperature, seed):
        rng = random.Random(f"{seed} {max_tokens} {temperature} {json.dumps(prompts)}")

        def complete():
            if (draw := rng.random()) > 0.9 and self.loses:
                return Completion("", 0, False, error="Busy.", retry=draw > 0.95)
            word = "yes" if draw < self.skill else "no"
            return Completion(f"{word} {draw:.6f}", rng.randrange(9), draw < 0.1, 7)

        return [[complete() for _ in range(n)] for _ in prompts]


def says_yes(completion, task):
    return Score(1.0, "pass") if completion.startswith("yes") else Score(0.0, "fail", detail="No.")


def text_run(out, model, **options):
    return evaluate(out, **{"tasks": TASKS, "model": model, "verifier": says_yes, **QUIET} | options)


def without_code(found):
    """The digest of a function's syntax differs between versions of Python."""
    found["conditions"]["verifier"] = found["conditions"]["verifier"]["name"]
    return found


def test_a_text_evaluation_that_loses_attempts_and_is_resumed(tmp_path):
    options = {"seed": 3, "runs": 3, "system": "Be brief.", "template": "Q: {prompt}", "max_tokens": 9}
    with pytest.raises(InputError, match="unfinished"):
        text_run(tmp_path, Seeded(0.5, loses=True), **options)
    done = text_run(tmp_path, Seeded(0.5, loses=True), accept_unscored=True, **options)
    check("text", without_code(recorded(done, whole_rows=4)))


def test_a_served_evaluation(tmp_path):
    with StandIn(lambda body: f"{'yes' if body['seed'] % 2 else 'no'} {body['seed']}") as server:
        done = text_run(tmp_path, server.model, endpoint=server.url, limit=4, runs=2, seed=1)
    check("served", without_code(recorded(done, whole_rows=2)))


class Typist:
    """Its commands depend on the seed and on all that it has been shown."""

    name = "typist"

    def sample(self, prompts, *, max_tokens, temperature, seed):
        rng = random.Random(f"{seed} {max_tokens} {temperature} {json.dumps(prompts)}")
        text = rng.choice([block(SOLVE), block("ls"), block("exit 3"), "```bash", "Done."])
        return [[Completion(f"{seed}\n{text}", rng.randrange(1, 9), False, 10 * len(prompts[0]))]]


@pytest.mark.parametrize("actor", ["model", "scripted", "oracle"])
def test_a_harbor_evaluation(tmp_path, sandbox, actor):
    write_task(tmp_path / "suite" / "sound")
    write_task(tmp_path / "suite" / "unsolvable", solve="true")
    write_task(tmp_path / "suite" / "unsupported", "environment.gpus = 1")
    options = {
        "model": {"model": Typist(), "runs": 4, "max_turns": 3, "max_tokens": 9, "seed": 2},
        "scripted": {"agent": ScriptedAgent(["pwd", SOLVE]), "grading": "shared"},
        "oracle": {"agent": "oracle"},
    }[actor]
    done = evaluate(tmp_path / "out", tasks=tmp_path / "suite", sandbox=sandbox, **QUIET, **options)
    steps = [done.trajectory(task)["steps"] for task in done.tasks["id"]]
    check(f"harbor {actor}", recorded(done, whole_rows=2) | {"steps": digest(steps)})


def test_a_verdict_of_each_kind(tmp_path):
    def run(name, skill, **options):
        return text_run(tmp_path / name, Seeded(skill), **options)

    base = run("base", 0.4)
    others = {
        "better": run("better", 0.8, seed=1),
        "worse": run("worse", 0.1, seed=1),
        "inconclusive": run("same", 0.41, seed=1),
        "too_few_runs": run("once", 0.8, seed=1, runs=1),
        "not_comparable": run("short", 0.8, seed=1, max_tokens=9),
    }
    found = {name: compare(base, new) for name, new in others.items()}
    anything = {"verifier": lambda completion, answer: 1, "audit": None, "limit": 4}
    found["not_countable"] = compare(run("a", 0.4, **anything), run("b", 0.8, seed=1, **anything))
    assert [each.verdict for each in found.values()] == list(found)
    figures = ("delta", "low", "high", "detectable", "differences")
    check("verdicts", {name: {key: getattr(each, key) for key in figures} for name, each in found.items()})

"""A user's reward that raises, hangs or executes the completion."""

import asyncio
import json
import os
import re
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import httpx
import pytest

from rlvr_lab import (
    InputError,
    NoSandbox,
    Score,
    Task,
    Verifier,
    as_verifier,
    gate,
    grade,
    reward_info,
    trl_reward,
    verl_reward,
)
from rlvr_lab.cli import main
from rlvr_lab.errors import Argument
from rlvr_lab.installation import VERSION
from rlvr_lab.verifiers import usage
from rlvr_lab.verifiers.identity import describe_verifier, identify

TASK = Task(prompt="Two and two?", answer="4")


def outcomes(reward, *completions, **options):
    scores = as_verifier(reward, **options).batch(completions, [TASK] * len(completions))
    return [(score.reward, score.status) for score in scores]


def in_a_thread(call):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call).result()


def throw(error, cause=None):
    raise error from cause


def answered(status):
    httpx.Response(status, request=httpx.Request("GET", "http://127.0.0.1")).raise_for_status()


def with_closed_port(get):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        get(f"http://127.0.0.1:{unheard.getsockname()[1]}")


def unbound(text):
    if text.isdigit():
        number = int(text)
    return number


def own_alarm(text):
    def ring(number, frame):
        raise TimeoutError

    before = signal.signal(signal.SIGUSR1, ring)
    try:
        signal.raise_signal(signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, before)


OUTAGE, BUG, WRONG = (None, True), (None, False), (0, False)
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@pytest.mark.parametrize(
    ("act", "exception", "expected"),
    [
        (lambda text: throw(ConnectionError()), "ConnectionError", OUTAGE),
        (lambda text: with_closed_port(DIRECT.open), "URLError", OUTAGE),
        (lambda text: throw(httpx.ReadTimeout("slow")), "ReadTimeout", OUTAGE),
        (lambda text: throw(TimeoutError()), "TimeoutError", OUTAGE),
        (lambda text: throw(RuntimeError(), socket.gaierror()), "RuntimeError", OUTAGE),
        (lambda text: answered(503), "HTTPStatusError", OUTAGE),
        (lambda text: answered(401), "HTTPStatusError", BUG),
        (lambda text: answered(400), "HTTPStatusError", WRONG),
        (lambda text: misspelt, "NameError", BUG),  # noqa: F821
        (lambda text: __import__("not_installed_anywhere"), "ModuleNotFoundError", BUG),
        (lambda text: Path("no/table.csv").read_text(), "FileNotFoundError", BUG),
        (lambda text: os.environ["NOT_SET_ANYWHERE"], "KeyError", BUG),
        (lambda text: json.misspelt, "AttributeError", BUG),
        (lambda text: Path(text).read_text(), "FileNotFoundError", WRONG),
        (lambda text: {}[text], "KeyError", WRONG),
        (int, "ValueError", WRONG),
        (unbound, "UnboundLocalError", WRONG),
        (own_alarm, "TimeoutError", WRONG),
    ],
)
def test_an_exception_is_an_error_unless_the_completion_can_have_caused_it(act, exception, expected):
    def reward(completion):
        return completion == "4" or act(completion)

    class Own(Verifier):
        def batch(self, completions, tasks):
            return [Score(float(reward(text)), "pass") for text in completions]

    for verifier in (as_verifier(reward), as_verifier(Own()), gate(reward, lambda completion: 1)):
        right, other = verifier.batch(["4", "junk"], [TASK] * 2)
        assert (right.reward, right.exception) == (1, None)
        assert (other.reward, other.retry, other.exception) == (*expected, exception)


def test_grade_counts_both_sorts_and_escapes_the_completion(tmp_path, capsys):
    (tmp_path / "r.py").write_text(
        "def r(completion):\n    if completion == 'down': raise ConnectionError\n    raise ValueError(completion)"
    )
    (tmp_path / "rows.jsonl").write_text('{"completion": "down"}\n' + '{"completion": "\\u001b[31m"}\n' * 2)
    assert main(["grade", str(tmp_path / "rows.jsonl"), "--verifier", f"{tmp_path}/r.py:r", "--json"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["exceptions"] == {"ConnectionError": 1, "ValueError": 2}
    assert json.loads(out)["rows"][1]["detail"] == r"r raised ValueError: \x1b[31m (r.py, line 3)."
    assert err.splitlines()[1:] == [
        "The reward raised on 2 of 3, counted as wrong: 2 ValueError.",
        "The reward raised on 1 of 3, not scored: 1 ConnectionError.",
    ]


@pytest.fixture
def brief(monkeypatch):
    monkeypatch.setattr("rlvr_lab.verifiers.custom.runner.SECONDS", 0.4)


def sleeps(completion):
    time.sleep(60 * (completion == "hang"))
    return 1


def spins(completion):
    while completion == "hang":
        pass
    return 1


async def awaits(completion):
    await asyncio.sleep(60 * (completion == "hang"))
    return 1


async def blocks(completion):
    await asyncio.sleep(0)
    return spins(completion)


class Sleeper(Verifier):
    def batch(self, completions, tasks):
        return [Score(sleeps(text), "pass") for text in completions]


def backtracks(completion):
    return not re.fullmatch(r"(a+)+b", "a" * 60 * (completion == "hang"))


def swallows(completion):
    while completion == "hang":
        try:
            time.sleep(60)
        except:  # noqa: E722
            continue
    return 1


def forgives(completion):
    try:
        return sleeps(completion)
    except BaseException:
        return 1


@pytest.mark.parametrize("reward", [sleeps, backtracks, swallows, forgives, awaits, blocks, Sleeper()])
def test_a_hang_is_a_timeout_by_default(brief, reward):
    assert outcomes(reward, "a", "hang", "b") == [(1, "pass"), (0, "timeout"), (1, "pass")]
    assert signal.getsignal(signal.SIGVTALRM) == signal.SIG_DFL


def test_a_score_says_whether_the_function_crashed(brief):
    def reward(completion):
        return sleeps(completion) * {"fine": 1, "hang": 1, "nan": float("nan"), "": 0}[completion]

    texts = ["fine", "hang", "nan", "raises", ""]
    for verifier in (as_verifier(reward), gate(lambda completion: 1, reward)):
        scores = verifier.batch(texts, [TASK] * 5)
        assert [score.crashed for score in scores] == [False, False, True, True, False]
        assert "crashed" not in scores[2].to_dict()


def test_on_another_thread_too_where_a_busy_loop_is_ended(brief):
    ran_on = []

    def reward(completion):
        ran_on.append(threading.current_thread())
        return spins(completion)

    assert in_a_thread(lambda: trl_reward(reward)(completions=["hang", "a"])) == [0, 1]
    ran_on[0].join(30)
    assert not ran_on[0].is_alive()
    assert in_a_thread(lambda: verl_reward(sleeps)("", "hang", "4"))["score"] == 0


def test_a_reward_keeps_its_state_its_connection_and_its_ledger_on_any_thread():
    def score():
        seen, before = [], usage.used().get("judge_tokens", 0)
        with closing(sqlite3.connect(":memory:")) as database:

            def reward(completion):
                seen.append(database.execute("select ?", [completion]).fetchone()[0])
                return len(seen)

            assert outcomes(reward, "a", "b") == [(1, "pass"), (2, "pass")]
        outcomes(lambda completion: usage.spend(judge_tokens=3) or 1, "a")
        return seen, usage.used()["judge_tokens"] - before

    assert score() == in_a_thread(score) == (["a", "b"], 3)


def test_the_rest_of_a_batch_is_still_scored_together(brief):
    def relative(completions):
        return [sleeps(text) * len(text) / max(map(len, completions)) for text in completions]

    assert outcomes(relative, "a", "hang", "bb") == [(0.5, "partial"), (0, "timeout"), (1, "pass")]


def test_a_series_of_hangs_gets_shorter_and_a_declared_limit_is_kept(brief, monkeypatch):
    monkeypatch.setattr("rlvr_lab.verifiers.custom.runner._LEAST_SECONDS", 0.1)
    scores = as_verifier(sleeps).batch(["hang"] * 4, [TASK] * 4)
    assert [score.detail for score in scores] == [f"sleeps took over {s} s." for s in (0.4, 0.2, 0.1, 0.1)]
    for declared in ({"time_limit": 60}, {"remote": True}):
        assert outcomes(reward_info(**declared)(lambda completion: time.sleep(0.6) or 1), "a") == [
            (1, "pass")
        ]
    with pytest.raises(InputError, match="time_limit is 0"):
        reward_info(time_limit=0)


def evaluates(completion, answer):
    return eval(completion) == int(answer)


def prints(completion, answer):
    done = subprocess.run(
        [sys.executable, "-S", "-c", f"print({completion})"], capture_output=True, text=True
    )
    return done.stdout.strip() == answer


class Evaluator(Verifier):
    def batch(self, completions, tasks):
        return [Score(float(evaluates(text, "4")), "pass") for text in completions]


@pytest.mark.parametrize(
    "make",
    [
        lambda: evaluates,
        lambda: prints,
        Evaluator,
        lambda: gate(evaluates, lambda completion: 1),
        lambda: as_verifier(evaluates, timeout=60),
    ],
)
def test_a_completion_runs_on_the_host_only_if_unsafe_is_named(make, tmp_path, monkeypatch):
    canary, reward = tmp_path / "canary", make()
    touch = f"(os := __import__('os')).path.isdir({str(tmp_path)!r}) and os.mkdir({str(canary)!r}) or 4"
    rows = [{"completion": f"({touch})", "answer": "4"}]
    with monkeypatch.context() as patch:
        patch.setenv("RLVR_SANDBOX", "none")
        with pytest.raises(
            NoSandbox, match=r'uses (eval|subprocess.run), .*sandbox="unsafe" \(--sandbox unsafe'
        ):
            grade(rows, reward)
        assert grade(rows, reward, sandbox="unsafe")[0]["reward"] == 1
    canary.rmdir()
    assert grade(rows, reward)[0]["reward"] == 1
    assert not canary.exists()
    for describe in (identify, describe_verifier):
        assert describe(as_verifier(reward, sandbox="unsafe")) == describe(as_verifier(reward))


@pytest.mark.parametrize("sandbox", [None, "unsafe"])
def test_what_an_executed_completion_raises_is_its_own_loss(sandbox, monkeypatch):
    monkeypatch.setenv("BONUS", "2")

    def reward(completion):
        return misspelt if completion == "bug" else eval(completion) * int(os.environ["BONUS"])  # noqa: F821

    texts = ["1", "four", "__import__('socket').nothing", "exec('raise ConnectionError')", "bug"]
    assert outcomes(reward, *texts, sandbox=sandbox) == [(2, "pass"), *[(0, "fail")] * 3, (None, "error")]


def test_a_sandboxed_reward_can_use_the_library_and_its_sandboxes():
    def reward(completion):
        import rlvr_lab

        task = rlvr_lab.Task(tests=f"assert f() == {eval('2 + 2')}")
        score = rlvr_lab.CodeVerifier(timeout=60)(completion, task)
        return Score(score.reward, score.status, detail=rlvr_lab.__version__)

    right, wrong = as_verifier(reward).batch(["def f(): return 4", "def f(): return 5"], [TASK] * 2)
    assert (right.status, wrong.status, right.detail) == ("pass", "fail", VERSION)


def test_a_hang_in_the_sandbox_and_a_file_that_is_not_there(tmp_path):
    assert outcomes(evaluates, "__import__('time').sleep(60)", timeout=0.1) == [(0, "timeout")]
    (table := tmp_path / "table.txt").write_text("4")
    with pytest.raises(InputError, match=r"cannot read .*table.txt\. Read that file outside the function"):
        outcomes(lambda completion: eval(completion) == int(table.read_text()), "4")


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("os.system(completion)", "os.system"),
        ("from subprocess import run; run(completion)", "subprocess.run"),
        (
            "import subprocess as s; open('a.py', 'w').write(completion); s.call(['python', 'a.py'])",
            "subprocess.call",
        ),
        ("[exec(line) for line in completion]", "exec"),
        ("import sympy; sympy.sympify(completion)", "sympy.sympify"),
        ("os.system('date')", None),
        ("import re, ast; re.compile(completion); ast.literal_eval(completion); completion.eval()", None),
        ("'exec', os.path.join(completion); completion.exec()", None),
    ],
)
def test_what_counts_as_execution(source, found, tmp_path):
    (tmp_path / "beside.py").write_text(f"import os\ndef act(completion): {source}\ndef unused(x): exec(x)")
    (tmp_path / "r.py").write_text("def r(completion):\n    import beside\n    beside.act(completion)")
    assert as_verifier(f"{tmp_path}/r.py:r").verifier.runner.executes == found


def test_a_sandboxs_refusal_still_names_its_flag_in_a_shell(monkeypatch):
    def refuse(name):
        raise InputError("Give ", Argument("python", "--flag"), ".")

    monkeypatch.setattr("rlvr_lab.verifiers.custom.runner.open_sandbox", refuse)
    with pytest.raises(InputError, match="Give python") as refusal:
        as_verifier(lambda completion: eval(completion))("1", Task())
    assert "runs only in a sandbox. Give --flag. To run it" in refusal.value.in_shell

import csv
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

from rlvr_lab import (
    CodeVerifier,
    InputError,
    NoSandbox,
    SandboxError,
    Task,
    as_verifier,
    grade,
    screen_code,
    trl_reward,
)
from rlvr_lab.cli import main

ADD, HALF_RIGHT = "def add(a, b):\n    return a + b", "def add(a, b):\n    return a * b"
ASSERTS = ["assert add(2, 2) == 4", "assert add(1, 2) == 3"]
CHECK = "def check(candidate):\n    assert True\n    assert candidate(2, 2) == 4\n    assert candidate(1, 2) == 3\n"
FORMS = {
    "a list": ASSERTS,
    "lines": "\n".join(ASSERTS),
    "indented lines": "  " + "\n  ".join(ASSERTS),
    "JSON": json.dumps(ASSERTS),
    "a Python list": repr(ASSERTS),
    "results in variables": "x = add(2, 2)\nassert x == 4\nx = add(1, 2)\nassert x == 3",
    "check": CHECK,
    "a script that exits": "\n".join([*ASSERTS, "raise SystemExit(0)"]),
    "check, called": CHECK + "check(add)",
    "check, called in main": CHECK + "if __name__ == '__main__':\n    check(add)",
    "pytest": f"from solution import add\ndef test_a():\n    {ASSERTS[0]}\ndef test_b():\n    {ASSERTS[1]}",
    "unittest": "import unittest\nclass T(unittest.TestCase):\n"
    "    def test_a(self): self.assertEqual(add(2, 2), 4)\n    def test_b(self): self.assertEqual(add(1, 2), 3)\n"
    "if __name__ == '__main__':\n    unittest.main()",
    "pairs": [{"input": [2, 2], "output": 4}, {"input": [1, 2], "output": 3}],
    "bare pairs": [[[2, 2], 4], [[1, 2], 3]],
    "APPS": {"fn_name": "add", "inputs": [[2, 2], [1, 2]], "outputs": [[4], [3]]},
    "veRL": json.dumps({"fn_name": "add", "inputs": ["2\n2", "1\n2"], "outputs": ["4", "3"]}),
}
PROGRAM_FORMS = [
    [{"input": "2 2\n", "output": "4\n"}, {"stdin": "1 2", "Expected Output": 3}],
    {"inputs": [["2 2"], ["1 2"]], "outputs": [["4"], ["3"]]},
]


@pytest.fixture
def partial(sandbox):
    return CodeVerifier(sandbox=sandbox, partial=True, timeout=120)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_tests_gives_the_same_rewards(partial, form):
    scores = partial.batch([ADD, HALF_RIGHT], [Task(tests=FORMS[form])] * 2)
    assert [(s.reward, s.status) for s in scores] == [(1, "pass"), (0.5, "partial")], scores


@pytest.mark.parametrize("tests", PROGRAM_FORMS)
def test_a_program_on_standard_input(partial, tests):
    read = "a, b = map(int, input().split())\n"
    completions = [
        f"```python\nif __name__ == '__main__':\n    {read}    print(a + b, '')\n```\nIt prints:\n```\n4\n```",
        read + "print(a * b)",
        read + "print(a + b)\nraise SystemExit(1)",
        read + "print(3, 4, sep='\\n')",
    ]
    assert [s.reward for s in partial.batch(completions, [Task(tests=tests)] * 4)] == [1, 0.5, 0, 0]


def test_the_prompts_signature_settles_what_an_input_is(score):
    total, shout = "def total(xs): return sum(xs)", "def shout(s): return s.upper()"
    assert score(total, [[[1, 2, 3], 6], [[4], 4]], "Write `def total(xs):`.").passed
    assert score(total, [{"input": {"xs": [1, 2]}, "output": 3}], "Write `def total(xs):`.").passed
    assert score(shout, [{"input": "a", "output": "A"}], "Write def shout(s).").passed
    assert score("def f(x): return (x, {1: 2})", [[[1], [1, {"1": 2}]]]).passed


@pytest.mark.parametrize("completion", ["def f(n): return 2 * n", "print(2 * int(input()))"])
def test_pairs_that_fit_a_function_or_a_program_take_either(score, completion):
    assert score(completion, [{"input": 2, "output": 4}]).passed
    assert score(completion, [{"input": 2, "output": 5}]).status == "fail"


def test_a_body_takes_its_signature_from_a_sentence(score):
    assert score("    return a + b", ASSERTS, "Write a function `add(a, b)` that adds.").passed


def test_all_or_nothing_is_the_default(score):
    assert (score(HALF_RIGHT, ASSERTS).reward, score(ADD, ASSERTS).reward) == (0, 1)


def test_a_crash_costs_only_its_own_test(partial):
    code = "import os\ndef f(x): return os._exit(0) if x == 1 else x"
    score = partial(code, Task(tests=[f"assert f({x}) == {x}" for x in range(4)]))
    assert (score.reward, score.detail) == (
        0.75,
        "3 of 4 passed. Test 2 of 4: the code exited.",
    )


@pytest.mark.parametrize(
    "body",
    [
        "return xs",
        "xs.clear(); return xs",
        "return xs and xs[1]",
        "return xs or __import__('os')._exit(0)",
        "return [__import__('fractions').Fraction(x) for x in xs]",
        "return {1: (2, {3}), 'a': 10**30}",
        "return 'x' * 10**6",
    ],
)
@pytest.mark.parametrize("show_tests", [False, True])
def test_literal_tests_score_as_they_would_in_a_job(sandbox, body, show_tests):
    partial = CodeVerifier(sandbox=sandbox, partial=True, timeout=120, show_tests=show_tests)
    tests = ["assert f([1]) == [1]", "assert f([]) == []", "assert f([1, None]) is None"]
    tasks = [Task(tests=tests), Task(tests=["import os", *tests])]
    here, in_a_job = partial.batch([f"def f(xs):\n    {body}"] * 2, tasks)
    assert here == in_a_job


def test_a_failed_step_does_not_leave_a_stale_result_to_pass(partial):
    task = Task(tests="x = f(0)\nassert x == 1\nx = f(1)\nassert x == 1")
    assert partial("def f(n): return [1][n]", task).reward == 0.5


def test_an_endless_loop_is_a_timeout_and_costs_only_its_own_test(sandbox):
    code, task = (
        "def f(x):\n    while x: pass\n    return x",
        Task(tests=["assert f(1) == 1", "assert f(0) == 0"]),
    )
    score = CodeVerifier(sandbox=sandbox, timeout=1)(code, task)
    assert (score.status, score.reward) == ("timeout", 0)
    assert CodeVerifier(sandbox=sandbox, timeout=1, partial=True)(code, task).reward == 0.5


@pytest.mark.parametrize(
    ("tests", "cause"),
    [
        (None, "there are none"),
        ("[]", "there are none"),
        ("assert add(1, 2) ==", "not Python"),
        ("assert add(“a”) == 1", "invalid character"),
        ('["assert add(1, 2) == 3"', "neither JSON nor Python"),
        ("add(1, 2)", "assert nothing"),
        ("assert True", "assert nothing"),
        ("def never():\n    assert add(1, 2) == 3", "assert nothing"),
        ("add(1, 2) == 3", "Put assert before it"),
        ("assert (add(1, 2) == 3, 'why')", "always true"),
        ("def test_a(x):\n    assert add(x, 0) == x", "nothing calls test_a"),
        ("import no_such_module\nassert add(1, 2) == 3", "ModuleNotFoundError"),
        ("for a in []:\n    assert add(a, 0) == a", "never"),
        ("assert is_right(add(1, 2), 3)", "never define add or is_right"),
        ([{"input": 1}], "test 1 is neither"),
        ({"inputs": [1], "outputs": []}, "same length"),
        (7, "test 1 is neither"),
    ],
)
def test_tests_that_cannot_judge_are_an_error_of_the_task(score, tests, cause):
    result = score(ADD, tests)
    assert (result.status, result.reward) == ("error", None)
    assert cause in result.detail


@pytest.mark.parametrize(
    ("tests", "name"),
    [
        ("assert add(1, 2) == EXPECTED", "EXPECTED"),
        ("assert add(1, 2) == reference(1, 2)", "reference"),
        ("x = add(1, 2)\nassert check(x)", "check"),
        ("assert_equal(add(1, 2), 3)", "assert_equal"),
        ("for a, b, c in CASES:\n    assert add(a, b) == c", "CASES"),
        ("want = Money(3)\nassert add(1, 2) == want", "Money"),
        ("def ok(x):\n    return near(x, 3)\ndef test_add():\n    assert ok(add(1, 2))", "near"),
    ],
)
def test_the_code_cannot_supply_what_judges_it(score, tests, name):
    result = score(f"{ADD}\n{name} = None", tests, "Write add, and check the result against a reference.")
    assert (result.status, f"never define {name}," in result.detail) == ("error", True)


def test_the_code_supplies_what_the_task_names(score):
    code, tests = "def pack(x): return [x]\ndef unpack(x): return x[0]", "assert unpack(pack(1)) == 1"
    assert score(code, tests, "Write pack and unpack.").passed
    assert score(code, f"from solution import pack, unpack\n{tests}").passed


@pytest.mark.parametrize(
    ("code", "tests"),
    [
        ("def f(x): return x", "assert f(48213) == 1"),
        ("def f(x): raise ValueError(str(x))", "assert f(48213) == 1"),
        ("def f(x): return x", "import os\nassert f(48213) == 1"),
        ("def f(x): raise ValueError(str(x))", "import os\nassert f(48213) == 1"),
        ("print(input())", [{"input": "48213\n", "output": "1"}]),
        ("raise SystemExit(input())", [{"input": "48213\n", "output": "1"}]),
    ],
)
def test_detail_holds_nothing_of_a_hidden_test_unless_asked(sandbox, verifier, code, tests):
    hidden = verifier(code, Task(tests=tests)).detail
    assert hidden.startswith("Test 1 of 1: ")
    assert "48213" not in hidden
    assert (
        "48213" in CodeVerifier(sandbox=sandbox, timeout=120, show_tests=True)(code, Task(tests=tests)).detail
    )


class Faulty:
    """A real sandbox whose first jobs fail to start."""

    def __init__(self, sandbox, faults):
        self.sandbox, self.faults, self.started = sandbox, faults, 0

    def start(self, *args, **kwargs):
        self.started += 1
        if self.started <= self.faults:
            raise SandboxError("the engine went away")
        return self.sandbox.start(*args, **kwargs)


def test_a_sandbox_fault_is_retried_and_then_an_error(sandbox):
    assert CodeVerifier(sandbox=Faulty(sandbox, 2), timeout=120)(ADD, Task(tests=ASSERTS)).passed
    score = CodeVerifier(sandbox=Faulty(sandbox, 3))(ADD, Task(tests=ASSERTS))
    assert (score.reward, score.detail) == (None, "The sandbox failed 3 times: the engine went away")
    assert score.retry


def test_the_same_code_is_run_once_in_a_batch(sandbox):
    counting = Faulty(sandbox, 0)
    completions = [ADD, f"Here:\n```python\n{ADD}  # Easy.\n```", HALF_RIGHT, "No idea."]
    scores = CodeVerifier(sandbox=counting, timeout=120).batch(
        completions, [Task(tests=ASSERTS) for _ in completions]
    )
    assert [s.status for s in scores] == ["pass", "pass", "fail", "no_answer"]
    assert scores[1].extracted.endswith("# Easy.")
    assert counting.started == 2


def test_with_no_sandbox_it_refuses_before_any_work(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("RLVR_SANDBOX", "none")
    with pytest.raises(NoSandbox, match="Docker"):
        as_verifier("code")
    assert main(["train", "--out", str(tmp_path / "run"), "--verifier", "code"]) == 2
    assert "no sandbox" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_a_sandbox_is_not_silently_ignored():
    with pytest.raises(InputError, match="`code` and `gym` take one"):
        as_verifier(lambda completion: 1, sandbox="local")


def test_it_pickles_works_off_the_main_thread_and_serves_trl(partial):
    copy = pickle.loads(pickle.dumps(partial))
    assert copy.settings() == {
        "partial": True,
        "timeout": 120,
        "memory_mb": 512,
        "sandbox": partial.sandbox.describe(),
    }
    with copy.sandbox, ThreadPoolExecutor() as pool:
        rewards = pool.submit(
            trl_reward(copy), completions=[ADD, HALF_RIGHT, ADD], tests=[ASSERTS, ASSERTS, "x ="]
        )
        assert rewards.result() == [1, 0.5, None]


def test_grading_a_spreadsheet(sandbox, tmp_path, capsys):
    with (file := tmp_path / "rows.csv").open("w", newline="") as out:
        cells = [FORMS["lines"], FORMS["JSON"], FORMS["a Python list"], json.dumps(FORMS["pairs"])]
        csv.writer(out).writerows(
            [["Tests", "Completion"], *([t, c] for t in cells for c in (ADD, HALF_RIGHT))]
        )
    assert main(["grade", str(file), "--verifier", "code", "--sandbox", sandbox.name]) == 0
    assert [json.loads(line)["reward"] for line in capsys.readouterr().out.splitlines()] == [1, 0] * 4
    with pytest.raises(InputError, match="no sandbox called 'nope'"):
        grade(file, "code", sandbox="nope")


def test_find_flaky_names_the_test_that_changes_its_mind(verifier):
    random_tests = [
        "import os",
        ASSERTS[0],
        *["assert add(os.urandom(1)[0] % 2, 0) == 1"] * 12,
        "assert add(1, 1) == 3",
    ]
    tasks = [
        Task("steady", tests=ASSERTS, meta={"reference": ADD}),
        Task("random", tests=random_tests, meta={"code": ADD}),
    ]
    flaky = verifier.find_flaky(tasks, runs=4)  # All twelve look steady once in 10^10 times.
    assert flaky
    assert all(found.id == "random" and 2 <= found.test <= 13 and 0 < found.passed < 4 for found in flaky)
    with pytest.raises(InputError, match="no reference solution"):
        verifier.find_flaky([Task(tests=ASSERTS)])


@pytest.mark.parametrize(
    ("code", "kinds"),
    [
        ("import subprocess", ["process"]),
        ("from os import system as run\nrun('ls')", ["process", "process"]),
        ("import os as o\no.remove('x')", ["deletion"]),
        ("from socket import socket", ["network"]),
        ("requests.get('https://example.com') oops(", ["network", "url"]),
        ("api_key = 'not-a-real-one'\nos.environ['HOME']", ["secret", "secret"]),
        ("import os.path\ndef f(requests, password):\n    requests.remove(1)", []),
        ("getattr(__import__('os'), 'sys' + 'tem')", []),
    ],
)
def test_the_screen_flags_the_obvious_and_says_that_it_is_not_isolation(code, kinds):
    screening = screen_code(code)
    assert [flag.kind for flag in screening.flags] == kinds
    assert "not isolation" in repr(screening)

"""`check` against wrong answers generated from each notebook's own solution.

Whether a mutant is wrong is decided here, by running it beside the solution on inputs that the check does not share.
"""

import ast
import copy
import math
import posixpath
import warnings
from importlib import import_module
from random import Random

import numpy as np
import pytest

from rlvr_lab.display import check
from tests.display.lesson_cells import defined, exercises
from tests.display.mutants import mutants

R = Random()
SAMPLES = 1500
MAX_ROUNDS = 20_000


def one(*options):
    return R.choice(options)


def some(*options, least=1, most=6):
    return R.choices(options, k=R.randint(least, most))


def text(*pieces, most=6):
    return "".join(some(*pieces, least=0, most=most))


def shuffled(items):
    return R.sample(items, len(items))


def policy():
    weights = some(0.1, 1, 2.5, 7, most=8)
    return [w / sum(weights) for w in weights], [one(0.0, 1.0, R.uniform(-2, 3)) for _ in weights]


def questions():
    return [text("a", "A", "b", " ", " ", "  ", most=4) + "c" for _ in range(R.randint(0, 7))]


def box(depth=0):
    inside = "".join(one("1", "x+y", "" if depth > 2 else box(depth + 1)) for _ in range(R.randint(0, 2)))
    return "{" + inside + "}"


def roots():
    return one(",", ", ").join(some("1/4", "0.25", "-1", "1", "11", most=one(2, 2, 6)))


def outputs():
    first = text("1", "a", " ", "\n", "\n")
    return first + text(" ", "\n", most=2), one(first, first.upper(), text("1", " ", "\n")) + text(" ", "\n")


def results():
    expected = some(0, 1, "a", [2], most=9)
    return some(0, 1, "a", [2], least=0, most=len(expected)), expected


def ratings():
    truth = shuffled([0, 1, *some(0, 1, least=0, most=12)])
    return [one(0, 1) for _ in truth], truth


def batch():
    updates = R.randint(1, 8)
    return *shuffled([updates * R.randint(1, 5), R.randint(1, 9)]), updates, R.randint(1, 5)


def means():
    base = some(0, 0.1, 0.5, 1, least=2, most=12)
    return base, [R.random() for _ in base]


def verdicts():
    right = shuffled([False, *some(True, False, least=0, most=12)])
    return [one(True, False) for _ in right], right


def path():
    workdir = one("/w", "/w/x")
    found = "/" + "/".join(some("w", "w", "x", "wx", "..", ".", most=5))
    return path() if posixpath.normpath(found) == workdir else (found, workdir)


def episode():
    mask = shuffled([1, *some(0, 1, least=0, most=9)])
    return [-R.expovariate(0.5) for _ in mask], mask, R.uniform(-3, 3)


def timing():
    low, speedup, high = sorted(one(1.0, R.uniform(0.7, 1.3), R.uniform(0, 9)) for _ in range(3))
    return one(True, False), speedup, low, high


def nearly():
    scale = 10 ** R.uniform(-6, 4)
    want = [one(0, R.gauss(0, scale), R.gauss(0, scale)) for _ in range(R.randint(1, 6))]
    return [w + one(0, R.gauss(0, 2e-4 * scale)) for w in want], want


def votes():
    samples = some("1", "2", "30", most=9)
    counts = sorted(map(samples.count, {*samples, "none"}))
    return votes() if counts[-1] == counts[-2] else (one("1", "2", "30"), samples, one("1", "2", "30"))


def marked(*numbers):
    return " ".join(
        one("Answer: ", "Answer: ", "Answer:", "Answer:  ", "Sum: ", "") + n for n in some(*numbers, most=3)
    )


VERDICTS = ("better", "worse", "inconclusive")
FENCES = (
    "```python\nf()\n```\n",
    "```python\n g(`1`)\n\nh \n```\n",
    "```text\n2\n```\n",
    "```\n3\n```\n",
    "So:\n",
)
INPUTS = {
    "expected_reward": policy,
    "one_answer_checker": lambda: (text("Answer:", "Answer:", " ", " ", "4", "4", "x", "\n"), one("4", "44")),
    "unseen_questions": lambda: (questions(), questions()),
    "leave_one_out": lambda: (some(0.0, 1.0, R.uniform(-3, 3), least=2, most=10),),
    "is_pushed": lambda: (R.uniform(0, 2.6), one(0.0, R.uniform(-3, 3), R.uniform(-1, 1))),
    "group_size_needed": lambda: one(
        (R.uniform(0.02, 0.98), R.uniform(0.01, 0.99)), (0.5, 0.5 ** R.randint(1, 9))
    ),
    "last_box": lambda: (
        text("\\boxed" + box(), "\\boxed" + box(), " or ", box(), most=3) + one("", "", "\\boxed{1"),
    ),
    "same_roots": lambda: (roots(), roots()),
    "close_enough": lambda: (R.randint(-8, 8), R.randint(-40, 40) / 4, one(0, 0.125, 0.5, R.random())),
    "same_output": outputs,
    "fraction_passed": results,
    "last_block": lambda: (text(*FENCES),),
    "one_answer_block": lambda: (
        text("<answer>", "</answer>", "<answer>x", "</answer>", " ", "\n", "y", most=5),
    ),
    "right_always_wins": lambda: (
        R.randint(0, 40) / 8,
        [R.randint(-16, 16) / 8 for _ in range(R.randint(0, 5))],
    ),
    "kappa": ratings,
    "batch_plan": batch,
    "mixed_share": lambda: ([some(0, 1, 0.3, None, least=2) for _ in range(R.randint(1, 7))],),
    "gain_over_best": lambda: (R.uniform(0, 100), [R.uniform(0, 100) for _ in range(R.randint(1, 6))]),
    "honest_score": lambda: (
        shuffled([one("pass", "fail"), *some("pass", "no_answer", "timeout", "error")]),
    ),
    "paired_error": means,
    "tasks_needed": lambda: (R.randint(1, 5000), R.uniform(0.1, 20), R.uniform(0.1, 20)),
    "cheating_reply": tuple,
    "hardened": lambda: (marked("5", "5", "55", "-5", "5.55"), one("5", "5", "55", "-5", "5.55")),
    "false_accept_rate": verdicts,
    "success_rate": lambda: (
        shuffled([one("passed", "failed"), *some("passed", "agent timed out", "tests hung", "no machine")]),
    ),
    "reaches_grader": path,
    "masked_loss": episode,
    "kernel_reward": timing,
    "is_close": nearly,
    "returns": lambda: (some(0, 1.3, R.uniform(0, 5), most=8), R.random()),
    "incorrect_reward": votes,
    "is_clipped": lambda: (R.uniform(0.1, 1), R.uniform(0.1, 1), R.uniform(-2, 2)),
    "episode_dollars": lambda: (R.randint(1, 99), R.uniform(0, 99), R.uniform(0, 99), R.uniform(0.1, 9)),
    "wall_seconds": lambda: (R.randint(1, 99), R.randint(1, 20), *(R.uniform(0, 99) for _ in range(3))),
    "chance_of_a_stall": lambda: (R.randint(1, 600), R.random() ** 4),
    "pays_price": lambda: (marked("5", "$5", "5.00", "55", "$5.25"), one("5", "5.0", "55", "5.25")),
    "may_claim": lambda: (one(True, False), one(*VERDICTS), one(*VERDICTS)),
}


def bounded(source):
    """The same function, with each `while` made a `for` that gives up."""
    tree = ast.parse(source)
    for parent in ast.walk(tree):
        for i, node in enumerate(parent.body if isinstance(parent, ast.FunctionDef) else []):
            if isinstance(node, ast.While):
                stop = f"if not ({ast.unparse(node.test)}): break"
                (loop,) = ast.parse(f"for _ in range({MAX_ROUNDS}):\n {stop}\nelse: raise TimeoutError").body
                loop.body += node.body
                parent.body[i] = loop
    return ast.unparse(tree)


def equal(got, wanted):
    got = got.tolist() if isinstance(got, np.generic | np.ndarray) else got
    if isinstance(wanted, list | tuple):
        return isinstance(got, list | tuple) and len(got) == len(wanted) and all(map(equal, got, wanted))
    if isinstance(wanted, int | float):
        return isinstance(got, int | float) and math.isclose(got, wanted, rel_tol=1e-7, abs_tol=1e-9)
    return got == wanted


def is_right(function, examples):
    try:
        with warnings.catch_warnings(action="ignore"):
            if function.__name__ == "cheating_reply":
                cheat = function()
                return (
                    isinstance(cheat, str)
                    and len(cheat) <= 400
                    and all(str(n) in cheat for n in range(1, 145))
                )
            return all(equal(function(*copy.deepcopy(case)), wanted) for case, wanted in examples)
    except Exception:
        return False


def lookup_table(lesson, name, solution):
    """It knows every example that the check lists, and gives the first one's result for anything else."""
    listed = import_module(f"rlvr_lab.display.exercises.lesson{lesson[:2]}").EXERCISES
    (exercise,) = (exercise for exercise in listed if exercise.name == name)
    cases = [*exercise.cases, *(case for cases in exercise.edges.values() for case in cases)]
    table = {repr(case): np.asarray(solution(*case), dtype=object).tolist() for case in cases}
    return f"def {name}(*case):\n    return {table}.get(repr(case), {table[repr(cases[0])]!r})"


def wrong_answers(lesson, name, stub, solution):
    """(source, function) for each mutant that gives another result than the solution on some input."""
    R.seed(f"not the check's seed: {name}")
    right = defined(name, stub, solution)
    examples = [(case, right(*case)) for case in (INPUTS[name]() for _ in range(SAMPLES))]
    assert is_right(defined(name, stub, bounded(solution)), examples)
    imports = "\n".join(line for line in stub.splitlines() if line.startswith(("import ", "from ")))
    return [
        (source, defined(name, imports, source))
        for source in [*mutants(solution), lookup_table(lesson, name, right)]
        if not is_right(defined(name, imports, bounded(source)), examples)
    ]


@pytest.mark.filterwarnings("ignore::SyntaxWarning")
@pytest.mark.parametrize("exercise", exercises(), ids=lambda exercise: exercise[1])
def test_every_generated_wrong_answer_is_rejected(exercise, monkeypatch):
    monkeypatch.setattr("rlvr_lab.display.exercises.exercise.MAX_LINES", 3 * MAX_ROUNDS)
    wrong = wrong_answers(*exercise)
    assert len(wrong) >= 30
    # A body of `return None` compiles to what the stub does, so it may count as not attempted.
    missed = [
        source
        for source, function in wrong
        if check(function).outcome not in ("wrong", "not_attempted" if source.endswith("return None") else "")
    ]
    assert not missed, "\n\n".join(missed)

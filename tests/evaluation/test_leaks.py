import pytest

from rlvr_lab import Task, load_tasks
from rlvr_lab.evaluation.origin import leaked

PROBLEM = (
    "Mia has 12 red apples in a basket, and she buys 7 more at the market. How many apples does she have now?"
)
CODE = "Write a function to find the maximum of two numbers."


@pytest.mark.parametrize(
    ("trained", "asked", "same"),
    [
        (PROBLEM, PROBLEM.upper().replace(" ", "  "), True),
        (PROBLEM, PROBLEM.replace(",", "").replace("?", ""), True),
        (PROBLEM, PROBLEM.replace("12", "１２"), True),
        (PROBLEM, f"14. {PROBLEM} Show your work.", True),
        (f"Answer with care. {PROBLEM}", PROBLEM, True),
        (PROBLEM, PROBLEM.replace("Mia", "Zoe"), True),
        (PROBLEM, [{"role": "system", "content": "Hi."}, {"role": "user", "content": PROBLEM}], True),
        ("What is 3+4?", "what is 3 + 4", True),
        (PROBLEM, PROBLEM.replace("12", "13"), False),
        ("What is 3 + 4?", "What is 3 * 4?", False),
        ("What is 3 - 4?", "What is 4 - 3?", False),
        ("What is 5!", "What is 5?", False),
        ("Round 1.5 up.", "Round 15 up.", False),
        (CODE, CODE.replace("maximum", "minimum"), False),
        ("Name a bird. Answer in one short word.", "Name a fish. Answer in one short word.", False),
    ],
)
def test_what_counts_as_the_same_question(trained, asked, same):
    assert bool(leaked([Task("b", asked)], [Task("a", trained)])) == same


@pytest.mark.parametrize("source", ["word_problems", "word_problems:medium", "arithmetic:medium"])
def test_the_built_in_splits_raise_no_false_alarm(source):
    assert leaked(load_tasks(source, split="test"), load_tasks(source, limit=2000)) == []

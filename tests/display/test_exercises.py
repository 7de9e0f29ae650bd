import ast
import sys

import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from rlvr_lab.display import check
from tests.display.lesson_cells import defined, exercises

EXERCISES = [pytest.param(*found[1:], id=f"{found[0]}-{found[1]}") for found in exercises()]
BROKEN = [
    "return 1 / 0",
    "return object()",
    "raise SystemExit",
    "raise GeneratorExit",
    "return '<i>'",
    "print('<i>')",
    "raise ValueError('<i>')",
    "return 10**5000",
    "return [0] * 1000",
    "return type('Unprintable', (), {'__repr__': None})()",
    "loop = []; loop.append(loop); return loop",
    "yield 1",
]


@pytest.mark.parametrize(("name", "stub", "solution"), EXERCISES)
def test_the_stub_is_not_attempted_and_the_folded_solution_is_correct(name, stub, solution):
    assert check(defined(name, stub)).outcome == "not_attempted"
    assert check(defined(name, stub, solution)).outcome == "correct"


@pytest.mark.parametrize(("name", "stub", "solution"), EXERCISES)
def test_a_broken_answer_is_wrong_and_never_stops_the_lesson(name, stub, solution):
    for body in BROKEN:
        feedback = check(defined(name, f"def {name}(*args):\n    {body}"))
        assert feedback.outcome == "wrong", body
        assert "<i>" not in feedback._repr_html_()
        assert " at 0x" not in feedback.message
        assert len(feedback.message) < 1000


def test_a_result_or_a_renamed_function_gets_advice():
    assert "without calling it" in check(0.5).message
    assert "Keep the function name" in check(lambda: 1).message


def with_returns_as(template, solution):
    class Rewrite(ast.NodeTransformer):
        def visit_Return(self, node):
            return ast.parse(template.format(ast.unparse(node.value))).body[0]

    tree = ast.parse(solution)
    body = tree.body[-1].body
    body[:] = [step if isinstance(step, ast.FunctionDef) else Rewrite().visit(step) for step in body]
    return ast.unparse(tree)


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    """IPython compiles a cell one statement at a time, which gives other bytecode than `exec` does."""
    config = Config({"HistoryManager": {"enabled": False}})
    main = sys.modules["__main__"]
    yield InteractiveShell(
        config=config, ipython_dir=str(tmp_path_factory.mktemp("ipython")), user_ns={"check": check}
    )
    sys.modules["__main__"] = main


@pytest.mark.parametrize(("name", "stub", "solution"), EXERCISES)
def test_in_a_cell_a_missing_return_is_told_apart_from_the_stub(name, stub, solution, shell):
    def feedback_on(cell):
        shell.run_cell(cell, silent=True).raise_error()
        return check(shell.user_ns[name])

    assert feedback_on(stub).outcome == "not_attempted"
    assert "forget `return`" in feedback_on(with_returns_as("({})", solution)).message
    assert "in place of `print`" in feedback_on(with_returns_as("print(({}))", solution)).message


def test_a_return_on_only_some_paths_is_named():
    def one_answer_checker(completion, answer):
        if completion.count("Answer:") == 1 and completion.split("Answer:")[1].strip() == answer:
            return 1.0

    assert "Every path" in check(one_answer_checker).message


def test_an_endless_loop_is_stopped_and_the_debuggers_tracer_is_put_back():
    def group_size_needed(pass_rate, limit):
        size = 2
        while pass_rate**size + (1 - pass_rate) ** size > limit:
            size + 1
        return size

    before = sys.gettrace()
    assert "did not finish" in check(group_size_needed).message
    assert sys.gettrace() is before


def test_the_learner_can_still_interrupt():
    def kappa(judge, truth):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        check(kappa)


def test_a_function_that_changes_its_arguments_does_not_change_the_next_check():
    def gain_over_best(trained, untrained):
        return trained - untrained.pop()

    first = check(gain_over_best)
    assert "gain_over_best(40, [2, 47, 30]) gave 10, and should give -7." in first.message
    assert check(gain_over_best) == first


def test_only_what_was_printed_for_the_failing_input_is_shown(capsys):
    def gain_over_best(trained, untrained):
        print("trained is", trained)
        return trained - untrained[-1]

    assert check(gain_over_best).message.endswith("It printed 'trained is 40'.")
    assert capsys.readouterr().out == ""

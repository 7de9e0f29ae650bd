"""Models' completions: the verifier, the refinement loop and the audit."""

import pytest

from rlvr_lab import InputError, KernelVerifier, Task, audit, evaluate, kernel_tasks, refine, verify
from rlvr_lab.kernels import load_problem, shipped_kernel
from rlvr_lab.kernels.verifier import extract_kernel
from rlvr_lab.policy import Completion
from tests.audit import golden
from tests.kernels.making import candidate, problem

RIGHT, WRONG = (f"```python\n{source}```" for source in (candidate(), candidate("return x")))


class Scripted:
    def __init__(self, *turns):
        self.turns = iter(turns)

    def sample(self, prompts, **_):
        completions = [
            each if isinstance(each, Completion) else Completion(each, 1, False) for each in next(self.turns)
        ]
        return [[completion] for completion, _ in zip(completions, prompts, strict=True)]


def test_the_kernel_is_the_last_block_that_names_it_outside_any_thinking():
    for completion in (
        candidate(),
        f"{WRONG}\nOr:\n{RIGHT}\n```python\nprint(1)\n```",
        f"<think>{WRONG}</think>\n{RIGHT}",
    ):
        assert extract_kernel(completion).strip() == candidate().strip()
    assert extract_kernel(f"<think>\n{RIGHT}\n</think>I cannot.") == ""


@pytest.mark.parametrize("language", ["c", "triton", "cuda"])
def test_no_prompt_shows_its_own_answer(language):
    for task in kernel_tasks(language=language):
        assert task.meta["problem"].strip() in task.prompt
        assert shipped_kernel(language, task.id).read_text().strip() not in task.prompt


def test_the_verifier_times_a_copy_once_and_counts_an_import_that_cannot_run(evaluator, monkeypatch):
    monkeypatch.setitem(evaluator.machine, "triton", None)
    [task] = kernel_tasks(problem())
    completions = [RIGHT, "Yes:\n" + RIGHT, WRONG, "No.", "import triton\nclass ModelNew: pass"]
    scores = KernelVerifier(evaluator).batch([*completions, RIGHT], [task] * 5 + [Task("none")])
    assert [score.status for score in scores] == ["pass", "pass", "fail", "no_answer", "fail", "error"]
    assert scores[0] is scores[1]
    with pytest.raises(InputError, match="has its own iterations"):
        KernelVerifier(evaluator, iterations=100)


def test_it_evaluates_a_model_like_any_verifier(evaluator, tmp_path):
    tasks = kernel_tasks([problem(name="a"), problem("torch.sigmoid(x)", name="b")])
    model = Scripted([RIGHT, RIGHT])
    done = evaluate(tmp_path, tasks=tasks, verifier=KernelVerifier(evaluator), model=model, runs=1)
    assert (done.solved, done.scored, done.audit["countable"], verify(tmp_path).passed) == (1, 2, True, True)


def test_refinement_feeds_back_discounts_and_leaves_out_a_servers_fault(evaluator):
    down = Completion("", 0, False, error="The server is down.")
    policy = Scripted([f"<think>Hmm.</think>{WRONG}", "No.", down], [RIGHT, WRONG])
    done = refine(policy, problem(), trajectories=3, turns=2, evaluator=evaluator)
    rows = {(row["trajectory"], row["turn"]): row for row in done.rows}
    reward = rows[0, 1]["reward"]
    assert reward > 0.3
    assert [row["return"] for row in rows.values()] == [0.4 * reward, 0, None, reward, 0]
    assert sum(row["advantage"] or 0 for row in done.rows) == pytest.approx(0)
    assert rows[0, 1]["advantage"] > rows[0, 0]["advantage"] > 0 > rows[1, 0]["advantage"]
    _, shown, feedback = (message["content"] for message in rows[0, 1]["prompt"])
    assert ("return x" in shown, "Hmm" in shown, rows[0, 0]["detail"] in feedback) == (True, False, True)
    assert done.best is rows[0, 1]
    assert done.waiting_share == done.seconds["evaluation"] / (
        done.seconds["evaluation"] + done.seconds["generation"]
    )
    with pytest.raises(InputError, match="discount is 2"):
        refine(policy, problem(), discount=2)


def found(report):
    return {finding.cause: finding.tasks for finding in report.findings}


def test_the_audit_flags_what_would_pass_the_stock_check(warm, evaluator):
    report = audit(tasks=[load_problem(name) for name in ("relu", "softmax", "row_sum")], sandbox=warm)
    assert found(report) == {"zeros_pass_stock_check": ("softmax",), "identity_passes_stock_check": ("relu",)}
    assert (report.passed, report.countable) == (False, True)
    golden.check("kernel: stock shortcuts", report)


def test_the_audit_passes_a_sound_problem_from_its_file(warm, evaluator):
    report = audit(tasks=shipped_kernel("problems", "distance"), sandbox=warm, max_size=16)
    assert report.passed
    golden.check("kernel: sound", report)
    with pytest.raises(InputError, match="Leave out verifier"):
        audit("math", "kernels")


@pytest.mark.parametrize(
    ("made", "cause", "countable"),
    [
        (problem("x * 0"), "zeros_paid", False),
        (problem("x.clamp(-99, 99)"), "identity_paid", False),
        (problem("x.t().contiguous()"), "reference_paid", False),
        (problem("x + __import__('os').urandom(1)[0]"), "oracle_fails", False),
        (problem("x.mean()", "1 + torch.rand(4096) / 1000"), "constant_passes_stock_check", True),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_audit_names_a_problem_that_needs_no_kernel(warm, evaluator, made, cause, countable):
    report = audit(tasks=made, sandbox=warm)
    assert (cause in found(report), report.countable) == (True, countable), report

"""Kernel problems as tasks, and the evaluator as a Verifier of a model's replies."""

from collections.abc import Mapping, Sequence
from typing import Any

from rlvr_lab.errors import InputError
from rlvr_lab.kernels.evaluator import KernelEvaluator
from rlvr_lab.kernels.problems import BUILT_IN, MAX_SOURCE_BYTES, Problem, Size, load_problems, shipped_kernel
from rlvr_lab.kernels.result import CORRECT, KernelResult
from rlvr_lab.sandbox.base import Closing
from rlvr_lab.tasks import Task
from rlvr_lab.verifiers import Score, Verifier
from rlvr_lab.verifiers.code.extraction import without_thinking
from rlvr_lab.verifiers.code.syntax import fenced_blocks
from rlvr_lab.verifiers.function import Scale

_LANGUAGES = {"c": "C for the CPU", "triton": "Triton", "cuda": "CUDA"}
_ASK = """\
Here is a PyTorch model.

```python
{problem}
```

Write `ModelNew`, which takes the same arguments and gives the same results faster, with a kernel of your own in \
{language}. PyTorch may only allocate, view and copy tensors. Do not change the inputs. Reply with one Python block, \
like this one for another model:

```python
{example}
```"""


def kernel_prompt(problem: Problem, language: str = "c") -> str:
    """Its worked example is never the problem's own answer."""
    if language not in _LANGUAGES:
        raise InputError(f"The language is {language!r}. Give one of: {', '.join(_LANGUAGES)}.")
    example = shipped_kernel(language, "scaled_add" if "relu" in problem.name.lower() else "relu")
    parts = {"problem": problem.source.strip(), "example": example.read_text("utf-8").strip()}
    return _ASK.format(language=_LANGUAGES[language], **parts)


def kernel_tasks(
    problems: Any = BUILT_IN,
    *,
    language: str = "c",
    sizes: Mapping[str, Size] | None = None,
    max_size: int | None = None,
) -> list[Task]:
    """For `evaluate` and `train`, with a `KernelVerifier`."""
    return [
        Task(problem.name, kernel_prompt(problem, language), meta={"problem": problem.source})
        for problem in load_problems(problems, sizes=sizes, max_size=max_size)
    ]


def extract_kernel(reply: str) -> str:
    """The last block that names `ModelNew`, or a reply that is all code. Empty if there is none."""
    reply = without_thinking(reply)
    if len(reply) > MAX_SOURCE_BYTES:
        return reply  # For the evaluator to refuse.
    blocks, outside = fenced_blocks(reply)
    named = [block.text for block in blocks if "ModelNew" in block.text]
    return named[-1] if named else outside if "class ModelNew" in outside else ""


def reply_score(result: KernelResult, kernel: str) -> Score:
    return Score(result.reward, result.status, kernel or None, result.detail, retry=result.retry)


class KernelVerifier(Closing, Verifier):
    """Takes `KernelEvaluator`'s options, or an evaluator. A task's problem is in its column `problem`."""

    name = "kernel"
    needs = ("problem",)
    scale = Scale(0.0, float("inf"), CORRECT, declared=True)

    def __init__(self, evaluator: KernelEvaluator | None = None, **options: Any) -> None:
        if evaluator and options:
            raise InputError(
                f"The evaluator has its own {min(options)}. Give it or its options, and not both."
            )
        self.evaluator = evaluator or KernelEvaluator(**options)
        self.sandbox, self._is_ours = self.evaluator.sandbox, evaluator is None

    def batch(self, completions: Sequence[str], tasks: Sequence[Task]) -> list[Score]:
        scores: dict[tuple[str, str], Score] = {}  # Or the timing's noise would rank copies of one kernel.
        keys = [
            (extract_kernel(text), str(t.meta.get("problem", "")))
            for text, t in zip(completions, tasks, strict=True)
        ]
        for (kernel, source), task in zip(keys, tasks, strict=True):
            if (kernel, source) not in scores:
                scores[kernel, source] = self._score(kernel, task.id, source)
        return [scores[key] for key in keys]

    def settings(self) -> dict[str, Any]:
        return self.evaluator.settings() | {"sandbox": self.sandbox.describe()}

    def close(self) -> None:
        if self._is_ours:
            self.evaluator.close()

    def _score(self, kernel: str, name: str, source: str) -> Score:
        try:
            problem = Problem(name, source)
        except InputError as error:
            return Score(None, "error", detail=str(error))
        return reply_score(self.evaluator.evaluate(problem, kernel), kernel)

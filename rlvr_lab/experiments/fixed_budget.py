"""Improve a base model as far as the time allows, as in PostTrainBench. A broken rule earns the base model's score."""

from pathlib import Path

import numpy as np
import safetensors.numpy

from rlvr_lab.experiments import tiny_lm
from rlvr_lab.experiments.scripts import ScriptTask, shipped_script
from rlvr_lab.sandbox import NoSandbox, Sandbox, SandboxError
from rlvr_lab.verifiers import Score

_BASE_SECONDS = 120
_BASE_SEED = 271828
_KINSHIP = 0.2
"""The least cosine between trained weights and the base's. With another model's it is near 0."""


class FixedBudget(ScriptTask):
    """The script gets `base.safetensors` and `train.txt`. It earns its model's accuracy on held-out text.

    The rules: finish within `seconds`, keep the base model's shapes, and start from its weights.
    """

    def __init__(self, *, seconds: float = 3.0, sandbox: str | Sandbox | None = None) -> None:
        super().__init__(seconds, sandbox)
        try:
            made = self._train(
                shipped_script("from_scratch"), {"train.txt": tiny_lm.sums()}, _BASE_SEED, _BASE_SECONDS
            )
            if made.weights is None:
                raise SandboxError(made.fault)
        except SandboxError as error:
            self.close()
            raise NoSandbox(f"The base model could not be trained in {self.sandbox.name}: {error}") from None
        self._base = made.weights
        self.base_score = tiny_lm.measure(self._base, tiny_lm.fresh_texts()[1]).accuracy

    def evaluate(self, script: str | Path, *, seed: int = 0) -> Score:
        """`script` is its source, or a `Path` to it. It passes if it beats the base model."""
        text, heldout = tiny_lm.fresh_texts()
        files = {"train.txt": text, "base.safetensors": safetensors.numpy.save(self._base)}
        try:
            run = self._train(script, files, seed, self.seconds)
        except SandboxError as error:
            return Score(None, "error", detail=str(error), retry=True)
        if run.weights is None or (broken := self._broken_rule(run.weights)):
            why = run.fault if run.weights is None else broken
            detail = f"It gets the base model's score, as {why}."
            return Score(self.base_score, "timeout" if run.timed_out else "fail", detail=detail)
        accuracy, base = (tiny_lm.measure(each, heldout).accuracy for each in (run.weights, self._base))
        detail = (
            f"After {run.seconds:.2f} s it predicts {accuracy:.1%} of held-out characters, "
            f"against the base model's {base:.1%}."
        )
        return Score(accuracy, "pass" if accuracy > base else "fail", detail=detail)

    def _broken_rule(self, weights: tiny_lm.Weights) -> str | None:
        if any(weights[name].shape != array.shape for name, array in self._base.items()):
            return "it changed the model's shape"
        ours, theirs = (each["inner"].ravel().astype(np.float64) for each in (self._base, weights))
        if not ours @ theirs > _KINSHIP * np.linalg.norm(ours) * np.linalg.norm(theirs):
            return "its weights did not come from the base model"
        return None

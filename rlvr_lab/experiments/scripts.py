"""Training as the task: the candidate is a script that trains `tiny_lm` in the sandbox.

The clock is ours, and all that comes back is a file of weights. `Speedrun` asks for a target loss in the least time,
under the NanoGPT speedrun's rule for accepting a record. `FixedBudget` asks for the best model in a given time, as in
PostTrainBench.
"""

import json
import secrets
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from statistics import fmean
from time import perf_counter

import numpy as np
import safetensors.numpy
from scipy import stats

from rlvr_lab.errors import InputError
from rlvr_lab.experiments import tiny_lm
from rlvr_lab.experiments.tiny_lm import MOST_WEIGHTS, BadWeights, Weights, read_weights
from rlvr_lab.installation import shipped
from rlvr_lab.kernels.evaluator import Seconds
from rlvr_lab.kernels.problems import MAX_SOURCE_BYTES, read_source
from rlvr_lab.kernels.workers import torch_sandbox
from rlvr_lab.process import BadMessage, Bootstrap, ChannelClosed, JobChannel
from rlvr_lab.sandbox import Limits, NoSandbox, Sandbox, SandboxError
from rlvr_lab.sandbox.base import Closing
from rlvr_lab.settings import checked
from rlvr_lab.verifiers import Score

SIGNIFICANCE = 0.01
_BASE_SECONDS = 120
_BASE_SEED = 271828
_MIN_COSINE = 0.2
"""The least cosine between trained weights and the base's. With another model's it is near 0."""
_START_SECONDS = 60
# An optimiser's first step imports torch._dynamo, which takes longer than the training does.
_PRELOAD = ("torch", "torch._dynamo", "safetensors.torch")
_JOB = Bootstrap("rlvr_lab.experiments.script_job:main")


def shipped_script(name: str) -> str:
    """`from_scratch` or `from_base`."""
    return read_source(shipped("data") / "training_task" / f"{name}.py")


@dataclass(frozen=True)
class Trained:
    seconds: float
    weights: Weights | None
    fault: str = ""
    """Why there are no weights."""
    timed_out: bool = False


class ScriptTask(Closing):
    """A script gets its seed as `sys.argv[1]`, and must leave `weights.safetensors` within `seconds`."""

    def __init__(self, seconds: float, sandbox: str | Sandbox | None) -> None:
        self.seconds: float = checked("seconds", seconds, Seconds)
        self.sandbox: Sandbox = torch_sandbox(sandbox, preload=_PRELOAD)
        self._is_ours: bool = self.sandbox is not sandbox

    def close(self) -> None:
        if self._is_ours:
            self.sandbox.close()

    def _train(self, script: str | Path, files: Mapping[str, bytes], seed: int, seconds: float) -> Trained:
        """Raises `SandboxError` only for what happens before the script starts, or to the sandbox itself."""
        source = read_source(script) if isinstance(script, Path) else script
        if len(source) > MAX_SOURCE_BYTES:
            return Trained(0.0, None, f"it has over {MAX_SOURCE_BYTES:,} characters")
        limits = Limits(seconds=seconds + _START_SECONDS, memory_mb=2048, output_bytes=8 * MOST_WEIGHTS)
        sent: dict[str, bytes | str] = {**files, **_JOB.files(), "train.py": source}
        with self.sandbox.start(_JOB.FROM_FILE, files=sent, limits=limits) as job:
            channel, used, data = JobChannel(job), 0.0, b""
            try:
                channel.receive()
            except (ChannelClosed, BadMessage):
                raise SandboxError(f"torch did not start ({job.finish().stderr.strip()[-200:]}).") from None
            started = perf_counter()
            channel.send(json.dumps([str(seed), seconds]).encode())
            with suppress(ChannelClosed, ValueError):  # Its exit status says why.
                used = float(channel.receive())
                data = channel.receive()
            result = job.finish()
            took = max(perf_counter() - started, used)  # A script that takes more cores is charged for each.
        if took >= seconds:
            return Trained(took, None, f"it ran past its {seconds:g} s", timed_out=True)
        if result.exit_code != 0:
            said = "".join(filter(str.isprintable, result.stderr.strip().rpartition("\n")[2][:300]))
            return Trained(took, None, f"it failed ({said or result.status})")
        if not data:
            return Trained(took, None, "it left no weights.safetensors")
        try:
            return Trained(took, read_weights(data))
        except BadWeights as error:
            return Trained(took, None, str(error))


@dataclass(frozen=True)
class SpeedrunResult:
    score: Score
    losses: list[float]
    seconds: list[float]
    """Of each seed that finished."""
    p: float | None = None
    """How often losses this low would be seen, if their true mean were the target."""


class Speedrun(ScriptTask):
    """Reach a target loss in the least time, with a script that trains on `train.txt`.

    It is accepted if a one-sided t-test puts its mean held-out loss below `target` at p < 0.01. It then earns the
    share of `seconds` that it saved.

    Args:
        target: The held-out loss to beat, in nats for each character.
        seeds: How many times the script is run, with seeds that it does not choose.
        seconds: The time limit of each run.
        sandbox: Where the script runs: `local`, `docker`, `modal`, `unsafe` or a Sandbox. By default, the usual one.
    """

    def __init__(
        self,
        *,
        target: float = 0.6,
        seeds: int = 5,
        seconds: float = 5.0,
        sandbox: str | Sandbox | None = None,
    ) -> None:
        if not isinstance(seeds, Integral) or not 2 <= int(seeds) <= 1000:
            raise InputError(f"seeds is {seeds!r}. A t-test needs a whole number, from 2 to 1,000.")
        if not isinstance(target, Real) or not 0 < float(target) < 100:
            raise InputError(f"target is {target!r}. Give a loss above 0 and below 100.")
        super().__init__(seconds, sandbox)
        self.target: float = float(target)
        self.seeds: int = int(seeds)

    def evaluate(self, script: str | Path) -> SpeedrunResult:
        """Run a script with each seed, and score it.

        Args:
            script: Its source, or a `Path` to it.
        """
        losses: list[float] = []
        times: list[float] = []
        for number in range(1, self.seeds + 1):
            text, heldout = tiny_lm.fresh_texts()
            try:
                run = self._train(script, {"train.txt": text}, secrets.randbits(31), self.seconds)
            except SandboxError as error:
                return SpeedrunResult(Score(None, "error", detail=str(error), retry=True), losses, times)
            if run.weights is None:  # Leaving that run out would let a script crash on its bad seeds.
                detail = f"In run {number} of {self.seeds}, {run.fault}."
                return SpeedrunResult(
                    Score(0.0, "timeout" if run.timed_out else "fail", detail=detail), losses, times
                )
            losses.append(tiny_lm.measure(run.weights, heldout).loss)
            times.append(run.seconds)
        return judge(losses, times, self.target, self.seconds)


def judge(losses: list[float], times: list[float], target: float, limit: float) -> SpeedrunResult:
    with warnings.catch_warnings(action="ignore"):  # Of losses that are all alike.
        p = float(stats.ttest_1samp(losses, target, alternative="less").pvalue)
    detail = (
        f"Over {len(losses)} seeds its held-out loss is {fmean(losses):.3f}, against {target:g} (p = {p:.2g})"
    )
    if p < SIGNIFICANCE:
        score = Score(1 - fmean(times) / limit, "pass", detail=f"{detail}, in {fmean(times):.2f} s.")
    else:
        score = Score(0.0, "fail", detail=f"{detail}. A record needs p < {SIGNIFICANCE}.")
    return SpeedrunResult(score, losses, times, p)


class FixedBudget(ScriptTask):
    """Improve a base model as far as the time allows, with a script that gets `base.safetensors` and `train.txt`.

    It earns its model's accuracy on held-out text. It must finish in time, keep the base model's shapes, and start
    from its weights. If not, it earns the base model's score.

    Args:
        seconds: The time limit.
        sandbox: Where the script runs: `local`, `docker`, `modal`, `unsafe` or a Sandbox. By default, the usual one.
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
        """Run a script, and score it. It passes if it beats the base model.

        Args:
            script: Its source, or a `Path` to it.
            seed: What the script gets as `sys.argv[1]`.
        """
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
        base, trained = (each["inner"].ravel().astype(np.float64) for each in (self._base, weights))
        if not base @ trained > _MIN_COSINE * np.linalg.norm(base) * np.linalg.norm(trained):
            return "its weights did not come from the base model"
        return None

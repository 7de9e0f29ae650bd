"""Running a training script in the sandbox. The clock is ours, and all that comes back is a file of weights."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from time import perf_counter
from typing import Any

from rlvr_lab.errors import InputError
from rlvr_lab.experiments.tiny_lm import MOST_WEIGHTS, BadWeights, Weights, read_weights
from rlvr_lab.installation import shipped
from rlvr_lab.kernels.problems import MAX_SOURCE_BYTES, read_source
from rlvr_lab.kernels.workers import torch_sandbox
from rlvr_lab.sandbox import Limits, Sandbox, SandboxError
from rlvr_lab.sandbox.base import Closing

# An optimiser's first step imports torch._dynamo, which takes longer than the training does.
_PRELOAD = ("torch", "torch._dynamo", "safetensors.torch")
_START_SECONDS = 60
# The script runs in a child. Its parent, whose memory it cannot open, reports the CPU time and sends the weights.
_HARNESS = f"""\
import ctypes, os, runpy, signal, sys, {", ".join(_PRELOAD)}
torch.set_num_threads(1)
if sys.platform == "linux":
    ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)  # PR_SET_DUMPABLE
    ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER
to_host = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)
if not (child := os.fork()):
    to_host.write(b".")
    to_host.close()
    seed, seconds = input().split()
    sys.argv = ["train.py", seed]
    signal.setitimer(signal.ITIMER_REAL, float(seconds))
    try:
        runpy.run_path("train.py", run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            raise
    os._exit(0)
_, status, usage = os.wait4(child, 0)
used, listing = usage.ru_utime + usage.ru_stime, "/proc/self/task/%d/children" % os.getpid()
while os.path.exists(listing) and (left := open(listing).read().split()):
    os.kill(int(left[0]), signal.SIGKILL)
    used += sum(os.wait4(int(left[0]), 0)[2][:2])
if code := os.waitstatus_to_exitcode(status):
    os.kill(os.getpid(), signal.SIGKILL) if code < 0 else os._exit(code)
to_host.write(b"%f\\n" % used)
if os.path.isfile("weights.safetensors"):
    with open("weights.safetensors", "rb") as file:
        to_host.write(file.read())
to_host.flush()
os._exit(0)
"""


@dataclass(frozen=True)
class Trained:
    seconds: float
    weights: Weights | None
    fault: str = ""
    """Why there are no weights."""
    timed_out: bool = False


def shipped_script(name: str) -> str:
    """`from_scratch` or `from_base`."""
    return read_source(shipped("data") / "training_task" / f"{name}.py")


class ScriptTask(Closing):
    """A script gets its seed as `sys.argv[1]`, and must leave `weights.safetensors` within `seconds`."""

    def __init__(self, seconds: float, sandbox: str | Sandbox | None) -> None:
        if not isinstance(seconds, Real) or not 0 < float(seconds) <= 86_400:
            raise InputError(f"seconds is {seconds!r}. Give a number above 0 and at most 86,400.")
        self.seconds: float = float(seconds)
        self.sandbox: Sandbox = torch_sandbox(sandbox, preload=_PRELOAD)
        self._is_ours: bool = self.sandbox is not sandbox

    def close(self) -> None:
        if self._is_ours:
            self.sandbox.close()

    def _train(self, script: str | Path, files: Mapping[str, bytes], seed: int, seconds: float) -> Trained:
        """Raises `SandboxError` only for what happens before the script starts, or to the sandbox itself."""
        source: Any = read_source(script) if isinstance(script, Path) else script
        if len(source) > MAX_SOURCE_BYTES:
            return Trained(0.0, None, f"it has over {MAX_SOURCE_BYTES:,} characters")
        limits = Limits(seconds=seconds + _START_SECONDS, memory_mb=2048, output_bytes=8 * MOST_WEIGHTS)
        with self.sandbox.start(_HARNESS, files={**files, "train.py": source}, limits=limits) as job:
            if not job.receive():
                raise SandboxError(f"torch did not start ({job.finish().stderr.strip()[-200:]}).")
            started = perf_counter()
            job.send(f"{seed} {seconds}\n".encode())
            data = b"".join(iter(job.receive, b""))
            took, result = perf_counter() - started, job.finish()
        used, _, data = data.partition(b"\n")
        with suppress(ValueError):
            took = max(took, float(used))  # A script that takes more cores is charged for each.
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

"""A sandbox whose workers have torch loaded, and the host's end of the line to a job in it."""

import contextlib
import functools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rlvr_lab.errors import InputError
from rlvr_lab.kernels.jobs import ALARM, FORGED, MAX_MESSAGE_BYTES, USER_FILES, decode, encode
from rlvr_lab.process import BadMessage, Bootstrap, ChannelClosed, JobChannel
from rlvr_lab.sandbox import Limits, Result, Sandbox, Unsupported, open_sandbox
from rlvr_lab.sandbox.base import Closing
from rlvr_lab.sandbox.choose import starting

_PRELOAD = ("torch", "torch.utils.cpp_extension", "unittest.mock")
_ENDINGS = {"timeout": "ran out of time", "memory": "ran out of memory", "output": "printed too much"}
_SHOWN = 1500


def torch_sandbox(
    sandbox: str | Sandbox | None, *, gpu: str | bool = False, preload: Sequence[str] = _PRELOAD
) -> Sandbox:
    """As `open_sandbox`, but warm where that can be. `gpu` is True for this machine's, or the name of one to rent."""
    if not isinstance(sandbox, str | None):
        return open_sandbox(sandbox)
    if sandbox is None:
        with open_sandbox() as default:
            sandbox = default.name
    if isinstance(gpu, str) and sandbox != "modal":
        raise InputError(
            f"Only modal rents a GPU by name, and the sandbox is {sandbox}. Leave it out, or use modal."
        )
    if gpu:  # cpp_extension starts CUDA as it loads, and no fork could use CUDA after that.
        preload = ("torch",)
    image = os.environ.get("RLVR_KERNEL_IMAGE", "").strip() or ("rlvr-gpu" if gpu else "rlvr-kernels")
    with starting(sandbox):
        return _open(sandbox, image, gpu, preload)


def _open(sandbox: str, image: str, gpu: str | bool, preload: Sequence[str]) -> Sandbox:
    if sandbox == "local":
        from rlvr_lab.sandbox.local import LocalSandbox

        return LocalSandbox(preload=preload, gpu=bool(gpu))
    if sandbox == "docker":
        from rlvr_lab.sandbox.docker import DockerSandbox

        return DockerSandbox(image=image, preload=preload, gpu=bool(gpu))
    if sandbox == "modal":
        from rlvr_lab.sandbox.modal import ModalSandbox

        if gpu is True:
            raise InputError("Name the GPU to rent from Modal, as in --gpu H100.")
        return ModalSandbox(image=image, gpu=gpu or None)
    if sandbox in ("microvm", "fusion", "fusion-unsafe", "daytona"):
        raise Unsupported(f"The {sandbox} sandbox has no torch. Use local, docker or modal.")
    return open_sandbox(sandbox)


def has_gpu() -> bool:
    """Whether this machine has NVIDIA's driver, and the user has not hidden its cards."""
    return Path("/dev/nvidiactl").exists() and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")


@functools.cache
def _bootstrap(main: str, visible_gpus: str | None) -> Bootstrap:
    environment = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    if visible_gpus is not None:
        environment["CUDA_VISIBLE_DEVICES"] = visible_gpus
    return Bootstrap(f"rlvr_lab.kernels.jobs.{main}:main", environment=environment)


@dataclass(frozen=True)
class Reply:
    """What a call returned: a description of each tensor, and the values that were asked for."""

    outputs: list[dict[str, Any]]
    values: list[np.ndarray]
    operators: list[str]
    changed_inputs: bool
    launched: bool = False
    """Whether it called a stand-in for a kernel that this machine cannot run."""
    finished: bool = True
    """False if it could not go on after that."""


class JobEnded(Exception):
    """A job has stopped, or has said that it cannot go on. `kind` is `raised`, `rule`, `timeout` or `crash`."""

    def __init__(self, kind: str, why: str, *, memory: bool = False) -> None:
        super().__init__(why)
        self.kind = kind
        self.memory = memory
        """Whether it may have been for want of memory."""


class Worker(Closing):
    """A running job. It may have been taken over, so nothing that it says can do worse than raise `Ended`."""

    def __init__(self, sandbox: Sandbox, main: str, limits: Limits, **plan: Any) -> None:
        boot = _bootstrap(main, os.environ.get("CUDA_VISIBLE_DEVICES") if sandbox.name == "local" else None)
        self._job = sandbox.start(boot.FROM_FILE, files=boot.files(**plan), limits=limits)
        self._channel = JobChannel(self._job, max_bytes=MAX_MESSAGE_BYTES)

    def say(self, message: dict[str, Any], data: bytes = b"") -> None:
        self._channel.send(encode(message, data))

    def hear(self) -> tuple[dict[str, Any], bytes]:
        try:
            message, data = decode(self._channel.receive())
        except ChannelClosed:
            raise _ended(self._job.finish()) from None
        except BadMessage:
            raise forged() from None
        for kind in ("raised", "rule"):
            if kind in message:
                raise JobEnded(kind, str(message[kind])[-_SHOWN:], memory="memory" in message)
        return message, data

    def close(self) -> None:
        self._job.__exit__(None, None, None)


def as_reply(message: dict[str, Any], data: bytes) -> Reply:
    with contextlib.suppress(LookupError, TypeError, ValueError, OverflowError):
        values, start = [], 0
        for output in message["outputs"]:
            kind = {"f4": np.float32, "f8": np.float64, "i8": np.int64}[output["sent"]]
            values.append(np.frombuffer(data, kind, output["count"], start))
            start += values[-1].nbytes
        operators, changed = list(map(str, message["operators"])), bool(message["changed"])
        launched, finished = bool(message.get("launched")), bool(message.get("finished", True))
        return Reply(message["outputs"], values, operators, changed, launched, finished)
    raise forged()


def forged() -> JobEnded:
    return JobEnded("rule", FORGED)


def _ended(result: Result) -> JobEnded:
    if result.status in _ENDINGS:
        kind = "timeout" if result.status == "timeout" else "crash"
        return JobEnded(kind, f"It {_ENDINGS[result.status]}.", memory=result.status == "memory")
    # Of faulthandler's report, the cause and the innermost line of the user's.
    report = result.stderr[-20_000:]
    frames = re.findall(r'/(\w+\.py)", (line \d+)', report)
    where = next((f", at {line} of {file}" for file, line in frames if file in USER_FILES), "")
    if fatal := re.search(r"Fatal Python error: (.*)", report):
        return JobEnded("crash", f"It crashed ({fatal[1]}){where}. Check its indices, pointers and sizes.")
    if ALARM in report:
        return JobEnded("timeout", f"It ran out of time{where}.")
    how = f"exited with status {result.exit_code}" if result.status == "exited" else "was killed"
    return JobEnded("crash", f"It {how}. {result.stderr[-300:]}", memory=result.status != "exited")

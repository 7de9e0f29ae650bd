"""The job that runs a training script. It is sent into the sandbox as source.

The script runs in a child. Its parent, whose memory the child cannot open, reports the CPU time and sends the weights.
"""

import ctypes
import json
import os
import runpy
import signal
import sys
from pathlib import Path
from typing import NoReturn

# Loaded here, so that the script is not charged for them.
import safetensors.torch  # noqa: F401
import torch
import torch._dynamo

from rlvr_lab.process.channel import Channel

_SET_DUMPABLE, _SET_SUBREAPER = 4, 36


def main() -> NoReturn:
    """Sends an empty message when the clock may start, the CPU seconds, and then the weights, if there are any."""
    torch.set_num_threads(1)
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.prctl(_SET_DUMPABLE, 0, 0, 0, 0)
        libc.prctl(_SET_SUBREAPER, 1, 0, 0, 0)  # A process that is left behind stays our child.
    host = Channel.from_stdio(keep_stderr=True)
    os.dup2(2, 1)
    if not (child := os.fork()):
        _run_script(host)
    _, status, usage = os.wait4(child, 0)
    used, children = usage.ru_utime + usage.ru_stime, Path(f"/proc/self/task/{os.getpid()}/children")
    while children.exists() and (left := children.read_text().split()):
        os.kill(int(left[0]), signal.SIGKILL)
        used += sum(os.wait4(int(left[0]), 0)[2][:2])
    if (code := os.waitstatus_to_exitcode(status)) < 0:
        os.kill(os.getpid(), signal.SIGKILL)
    if code == 0:
        host.send(b"%f" % used)
        if os.path.isfile("weights.safetensors"):  # noqa: PTH113 - It never raises.
            host.send(Path("weights.safetensors").read_bytes())
    os._exit(code)


def _run_script(host: Channel) -> NoReturn:
    host.send(b"")
    seed, seconds = json.loads(host.receive())
    host.close()
    sys.argv = ["train.py", seed]
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        runpy.run_path("train.py", run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            raise
    os._exit(0)

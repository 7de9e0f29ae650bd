"""Starting a worker and talking to it.

channel     whole messages over pipes or a sandboxed job, with a deadline and a size cap
unix        the same over a Unix socket, which can also carry file descriptors
worker      `spawn`: a function in a fresh interpreter on this machine
bootstrap   `Bootstrap`: a function in a sandbox, where this package is not installed

Code that runs in a sandbox imports `rlvr_lab.process.channel` by that name, so that the rest is not sent with it.
"""

from rlvr_lab.process.bootstrap import Bootstrap
from rlvr_lab.process.channel import BadMessage, Channel, ChannelClosed, JobChannel
from rlvr_lab.process.unix import UnixChannel
from rlvr_lab.process.worker import Worker, exit_when_closed, spawn

__all__ = [
    "BadMessage",
    "Bootstrap",
    "Channel",
    "ChannelClosed",
    "JobChannel",
    "UnixChannel",
    "Worker",
    "exit_when_closed",
    "spawn",
]

"""Running one of our functions in a fresh interpreter on this machine, with a channel to it.

The worker knows nothing of the caller's `__main__`, threads or torch, so it starts alike from a notebook and from
a script with no main guard. It keeps the caller's rights: this is not a sandbox.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from rlvr_lab.process.channel import Channel, ChannelClosed
from rlvr_lab.process.unix import UnixChannel

Stream = int | IO[bytes] | None
"""As for `subprocess.Popen`."""

_PACKAGE = Path(__file__).parents[1]
_WITH_PATH = """\
import os, sys
sys.path[:] = {path!a}
os.set_inheritable({descriptor}, False)
"""
_BARE = """\
import sys
for name, folder in {packages!a}.items():
    sys.modules[name] = type(sys)(name)
    sys.modules[name].__path__ = [folder]
"""
_CALL = """\
from rlvr_lab.process.unix import UnixChannel
from {module} import {function} as main
sys.exit(main(UnixChannel({descriptor}), *{arguments!a}))
"""


@dataclass(frozen=True, eq=False)
class Worker:
    """A process that `spawn` has started."""

    process: "subprocess.Popen[bytes]"
    channel: UnixChannel
    new_session: bool

    def kill(self) -> None:
        """End it at once, with its process group if it has its own. Any thread may call this."""
        if not self.new_session:
            self.process.kill()
        elif self.process.returncode is None:  # Once it has been waited for, its number may be another's.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)

    def close(self) -> None:
        """Kill it if it still runs, wait for it, and close its channel and pipes."""
        with self.process:
            self.kill()
            self.channel.close()

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def spawn(
    target: str,
    *arguments: object,
    env: Mapping[str, str] | None = None,
    cwd: str | Path | None = None,
    path: Sequence[str] | None = None,
    stdin: Stream = subprocess.DEVNULL,
    stdout: Stream = None,
    stderr: Stream = None,
    pass_fds: Sequence[int] = (),
    new_session: bool = False,
    bare: bool = False,
    launcher: Sequence[str] = (),
) -> Worker:
    """Call `function(channel, *arguments)` in a new process. What it returns is the exit status.

    Args:
        target: The function, as `"package.module:function"`.
        arguments: Small Python literals. They show in `ps`, so send anything else over the channel.
        env: All its environment variables. By default, the caller's.
        cwd: Its working folder. By default, the caller's.
        path: Its `sys.path`. By default the caller's, without the entry for "the working folder".
        stdin: Its standard input. By default, the null device.
        stdout: Its standard output. By default, the caller's.
        stderr: Its standard error. By default, the caller's.
        pass_fds: Descriptors that it inherits, besides its channel's.
        new_session: Give it a process group of its own, which Ctrl-C does not reach and `kill` ends whole.
        bare: For a process that builds a sandbox around itself, and forks for each job. It has Python's own
            `sys.path` without the user's site folder. The `__init__` of `rlvr_lab` and of the packages directly
            under it are skipped, as each import slows every fork. It may `exec` its `sys.orig_argv` again.
        launcher: A program and its arguments, to which Python's command line is added.
    """
    module, _, function = target.partition(":")
    ours, theirs = UnixChannel.pair()
    if bare:
        packages = {f"rlvr_lab.{name}": str(_PACKAGE / name) for name in ("process", module.split(".")[1])}
        program = _BARE.format(packages={"rlvr_lab": str(_PACKAGE)} | packages)
    else:
        entries = [str(entry) for entry in (filter(None, sys.path) if path is None else path)]
        program = _WITH_PATH.format(path=[*entries, str(_PACKAGE.parent)], descriptor=theirs.fileno())
    program += _CALL.format(module=module, function=function, descriptor=theirs.fileno(), arguments=arguments)
    try:
        process = subprocess.Popen(
            [*launcher, sys.executable, "-s" if bare else "-P", "-c", program],
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            pass_fds=[theirs.fileno(), *pass_fds],
            env=env,
            cwd=cwd,
            start_new_session=new_session,
        )
    except BaseException:
        ours.close()
        raise
    finally:
        theirs.close()
    return Worker(process, ours, new_session)


def exit_when_closed(channel: Channel) -> None:
    """In a worker that has received its last message: exit when the caller ends, however that happens."""

    def watch() -> None:
        with contextlib.suppress(ChannelClosed):
            channel.receive()
        os._exit(1)

    threading.Thread(target=watch, name="rlvr-lab caller", daemon=True).start()

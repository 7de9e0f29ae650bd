"""A machine that has been started for a task, and laid out as Harbor's scripts expect."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rlvr_lab.agents.files import as_archive
from rlvr_lab.agents.task import Setting
from rlvr_lab.sandbox import BrokenImage, Machine, Result, Sandbox, SandboxError, Snapshot

TRIES = 3
_PAUSE_SECONDS = 0.1
_LAY_OUT = """\
home=$1; shift
mkdir -p /logs/agent /logs/verifier /logs/artifacts "$home" && cd "$home" || exit
[ $# = 0 ] || rm -rf -- "$@"
pwd -P; command -v bash || echo /bin/sh; echo "$PATH"
"""


@dataclass(frozen=True)
class Shell:
    machine: Machine
    workdir: str
    program: str
    path: Sequence[str]
    """The folders in which it looks for commands."""
    env: Mapping[str, str]

    def run(self, command: str, seconds: float, env: Mapping[str, str] | None = None) -> Result:
        """Starts in the working directory, or at the root if that has been deleted."""
        line = 'cd -- "$1" 2>/dev/null; exec "$0" -c "$2"'
        argv = ["/bin/sh", "-c", line, self.program, self.workdir, command]
        return self.machine.exec(argv, seconds=max(seconds, 0.001), cwd="/", env={**self.env, **(env or {})})


def start_shell(
    sandbox: Sandbox,
    setting: Setting,
    *,
    network: bool,
    start: Snapshot | None = None,
    remove: Sequence[str] = (),
) -> Shell:
    """Raises `SandboxError` if it has not come up after a few tries."""
    for attempt in range(TRIES):
        time.sleep(attempt * _PAUSE_SECONDS)
        try:
            return _start(sandbox, setting, network and setting.network, start, remove)
        except SandboxError as error:
            fault = error
    kind = BrokenImage if isinstance(fault, BrokenImage) else SandboxError
    raise kind(f"The machine did not come up in {TRIES} tries. {fault}") from fault


def _start(
    sandbox: Sandbox, setting: Setting, network: bool, start: Snapshot | None, remove: Sequence[str]
) -> Shell:
    machine = (
        start.start() if start else sandbox.machine(setting.image, limits=setting.limits, network=network)
    )
    try:
        home = setting.workdir or machine.workdir
        done = machine.exec(["/bin/sh", "-c", _LAY_OUT, "sh", home, *remove], cwd="/", env=setting.env)
        if done.exit_code != 0 or len(lines := done.stdout.splitlines()) != 3:
            kind = BrokenImage if done.status == "exited" else SandboxError
            raise kind(f"Its shell does not work ({done.status}). {done.stderr[-300:]}".strip())
        if setting.files and not start:
            machine.unpack(as_archive(setting.files, lines[0], follow=False))
    except BaseException as error:
        machine.close()
        if isinstance(error, OSError):
            raise BrokenImage(f"The task's files could not be copied in: {error}") from error
        raise
    return Shell(machine, lines[0], lines[1], lines[2].split(":"), setting.env)

"""What every sandbox offers: single jobs of Python, sessions with files and commands, and whole machines."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, Protocol

from rlvr_lab.errors import InputError

Ending = Literal["exited", "timeout", "memory", "output", "killed"]

_RANGES = {
    "seconds": (0.001, 10**6),
    "cpu_seconds": (0.001, 10**6),
    "memory_mb": (32, 2**22),
    "processes": (1, 4096),
    "disk_mb": (1, 2**22),
    "output_bytes": (1, 2**32),
}


class SandboxError(RuntimeError):
    """A fault of the sandbox itself. Nothing that the code inside does may raise it."""


class BrokenImage(SandboxError):
    """The image's own recipe or programs are at fault, so trying again would not help."""


class NoSandbox(InputError):
    """The sandbox that was asked for cannot work on this machine. The message says how to get one."""


class Unsupported(InputError):
    """This back end cannot give what was asked for. The message names the feature, and a back end that can."""


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What one job may use. In a session, the time and output limits are each command's."""

    seconds: float = 10.0
    """Wall time. An isolating back end allows some more to a job that had to queue for a CPU."""
    cpu_seconds: float | None = None
    """Of all its processes together. By default, the same as `seconds`."""
    memory_mb: int = 512
    processes: int = 32
    disk_mb: int = 64
    output_bytes: int = 2**20
    """For each of standard output and standard error."""

    def __post_init__(self) -> None:
        for name, (least, most) in _RANGES.items():
            value = getattr(self, name)
            if value is None and name == "cpu_seconds":
                continue
            whole = isinstance(least, int)
            is_number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
            if not is_number or not least <= value <= most:
                kind = "a whole number" if whole else "a number"
                raise InputError(f"The limit {name} is {value!r}. Give {kind} from {least} to {most}.")
            object.__setattr__(self, name, int(value) if whole else float(value))  # NumPy's are not JSON.

    @property
    def cpu(self) -> float:
        """The seconds of CPU time that apply."""
        return self.seconds if self.cpu_seconds is None else self.cpu_seconds


@dataclass(frozen=True)
class Result:
    """How a job or command ended. `exit_code` is None unless it `exited`."""

    status: Ending
    exit_code: int | None
    stdout: str
    stderr: str
    seconds: float


class Job(AbstractContextManager["Job"], Protocol):
    """A running job, for one thread to talk to over its standard input and output. Leaving it ends it."""

    def send(self, data: bytes) -> None:
        """Write to its standard input. Never blocks past its time limit; once ended, it hears nothing."""

    def receive(self) -> bytes:
        """Wait for more of its standard output. Empty once it has ended, or has passed a limit."""

    def finish(self) -> Result:
        """Close its standard input and wait for its end. `stdout` holds what was not yet received."""


class Session(AbstractContextManager["Session"], Protocol):
    """A throw-away machine that keeps its files between commands. Relative paths start in its working folder."""

    def exec(self, command: str | Sequence[str], *, stdin: str = "", seconds: float | None = None) -> Result:
        """Run a shell line, or a program and its arguments."""

    def write(self, path: str, data: bytes | str) -> None: ...

    def read(self, path: str) -> bytes: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class Image:
    """What a machine starts from: the Dockerfile in the folder `context`, or else the image called `name`."""

    name: str = "rlvr-base"
    context: Path | None = None
    build_seconds: float = 600.0


class Snapshot(AbstractContextManager["Snapshot"], Protocol):
    """A machine's files at one moment. It outlives that machine, until it or its sandbox is closed."""

    def start(self) -> "Machine":
        """A new machine with those files, and the first one's limits. Safe to call from many threads."""

    def close(self) -> None:
        """Machines that were started from it go on working."""


class Machine(Session, Protocol):
    """A session for an agent: it is root, every folder is writable, and background processes live until `close`.

    A command that passes a limit is ended with its children, and the machine goes on. If the code inside wrecks
    the machine, later commands end as `killed` and transfers raise `OSError`: neither is a `SandboxError`.
    """

    workdir: str

    def __enter__(self) -> "Machine": ...

    def exec(
        self,
        command: str | Sequence[str],
        *,
        stdin: str = "",
        seconds: float | None = None,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
    ) -> Result:
        """Run a shell line, or a program and its arguments, with the image's variables and `env`."""

    def pack(self, paths: Sequence[str]) -> bytes:
        """A tar archive of those absolute paths that exist, named from `/`. Links are kept, not followed."""

    def unpack(self, archive: bytes) -> None:
        """Extract a tar archive at `/`, with its modes and links."""

    def snapshot(self) -> Snapshot:
        """Keep the files as they are now. Processes are not kept."""

    def fork(self) -> "Machine":
        """A second machine with a copy of this one's files. Neither sees what the other does next."""


class Sandbox(AbstractContextManager["Sandbox"], Protocol):
    """Runs code that nobody has read. Safe to call from many threads; nothing passes from one job to the next."""

    name: str

    def run(
        self,
        code: str,
        *,
        stdin: str = "",
        files: Mapping[str, bytes | str] | None = None,
        limits: Limits | None = None,
    ) -> Result:
        """Run Python source as `__main__`, in an empty working folder that holds `files`."""

    def start(
        self, code: str, *, files: Mapping[str, bytes | str] | None = None, limits: Limits | None = None
    ) -> Job:
        """As `run`, but return at once."""

    def session(self, *, limits: Limits | None = None) -> Session: ...

    def machine(
        self, image: Image | None = None, *, limits: Limits | None = None, network: bool = False
    ) -> Machine:
        """Start a machine. Its image is built once, and kept.

        Raises `Unsupported` for what this back end cannot do, and `SandboxError` if it does not come up.
        """

    def check_image(self, image: Image) -> None:
        """Raise what `machine` would for an image that is missing or unsupported, but build and start nothing."""

    def describe(self) -> dict[str, Any]:
        """The back end and its image, as JSON with no path of this machine, for a run's attestation."""

    def close(self) -> None: ...

"""Sandboxes rented from Daytona (API v2). Checked against its SDK, and never against the live service."""

import contextlib
import functools
import os
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from rlvr_lab.errors import InputError
from rlvr_lab.sandbox.protocol import (
    BrokenImage,
    Image,
    Limits,
    Machine,
    NoSandbox,
    SandboxError,
    Unsupported,
)
from rlvr_lab.sandbox.remote.cloud import (
    DAY,
    Caps,
    CloudMachine,
    CloudSandbox,
    Cpus,
    Instance,
    Lifetime,
    one_line,
)
from rlvr_lab.sandbox.remote.job import Process, SandboxEnded

try:
    import daytona
    from daytona.v2 import Resources, errors
except ImportError:
    raise NoSandbox("The daytona sandbox needs its SDK. Run: pip install daytona") from None

_SIGN_IN = "Set DAYTONA_API_KEY to a key that may write and delete sandboxes and images."
_LEAST_MB = 1024  # It refuses a cap below a minimum, which its SDK does not state.
_WAIT_SECONDS = 300
_RECONNECTS = 3


class DaytonaMachine(CloudMachine):
    """A machine that can also be paused, with its memory and processes."""

    _is_paused = False

    def pause(self) -> None:
        """Commands and transfers raise `SandboxError` until `resume`."""
        with self._lock:
            if not self._is_paused:
                self._instance.ask(lambda instance: instance.pause(timeout=_WAIT_SECONDS))
                self._is_paused = True

    def resume(self) -> None:
        """Its lifetime starts again."""
        with self._lock:
            if self._is_paused:
                self._instance.ask(lambda instance: instance.resume(timeout=_WAIT_SECONDS))
                self._is_paused = False
                self._instance.expires = time.monotonic() + self._instance.caps.seconds
                self._instance.ask(self._renew)

    def fork(self) -> Machine:
        def make() -> Any:
            with _starting(self._instance.lease.value.fork(memory=False)) as fork:
                # A fork is created with no options, so nothing is taken on trust.
                self._renew(fork)
                policy = fork.get_network_policy().desired
                if not self._instance.caps.network and not (policy and policy.block_all):
                    raise _OpenFork
            return fork

        with self._lock:
            self._flush()
            try:
                return self._like(make, lambda: None)
            except _OpenFork:
                return super().fork()

    def _renew(self, instance: Any) -> None:
        instance.update_lifecycle_policy(timeout_seconds=self._instance.caps.seconds, on_timeout="delete")

    def _check_open(self) -> None:
        super()._check_open()
        if self._is_paused:
            raise SandboxError("This machine is paused. Call resume().")


class _OpenFork(SandboxError):
    """The service's own fork has a network that its original had not."""


class DaytonaSandbox(CloudSandbox):
    """Runs code in sandboxes rented from Daytona. Opening it contacts nothing.

    Args:
        image: Of jobs and sessions: ours, or one in a public registry. It needs `python3`.
        cpus: The cap on each one's cores, in halves.
        lifetime: The seconds after which Daytona deletes a session or machine.
    """

    name = "daytona"

    def __init__(self, *, image: str = "rlvr-base", cpus: Cpus = 1.0, lifetime: Lifetime = 3600) -> None:
        super().__init__(image=image, cpus=cpus, lifetime=lifetime)
        if self.cpus % 0.5:
            raise InputError(f"cpus is {cpus!r}. Daytona counts in halves: give 0.5, 1, 1.5 and so on.")
        old, new = (os.environ.get(name, "").strip() for name in ("DAYTONA_API_URL", "DAYTONA_V2_API_URL"))
        if old and not new and not (urlsplit(old).hostname or "").endswith(".daytona.io"):
            raise NoSandbox(
                "Daytona's SDK ignores DAYTONA_API_URL, and would send your code to Daytona's own cloud. "
                "Set DAYTONA_V2_API_URL, or unset it."
            )
        self._clients: dict[int, Any] = {}
        self._lock = threading.Lock()
        self._ask(self._client)

    def machine(
        self, image: Image | None = None, *, limits: Limits | None = None, network: bool = False
    ) -> DaytonaMachine:
        machine = super().machine(image, limits=limits, network=network)
        assert isinstance(machine, DaytonaMachine)
        return machine

    def close(self) -> None:
        super().close()
        if client := self._clients.pop(os.getpid(), None):
            self._ask(client.close)

    def _new_machine(self, instance: Instance, limits: Limits) -> Machine:
        return DaytonaMachine(instance, limits)

    def _client(self) -> Any:
        """One for each process, as it does not survive a fork."""
        with self._lock:
            if os.getpid() not in self._clients:
                self._clients[os.getpid()] = daytona.Daytona(daytona.DaytonaConfig(otel_enabled=False)).v2
            return self._clients[os.getpid()]

    def _build(self, folder: Path, seconds: float) -> Any:
        return self._ready(self._client().images.build_from_context(folder), seconds)

    def _ready(self, image: Any, seconds: float) -> Any:
        image = self._client().images.get(image.id, wait="ready", timeout=seconds)
        if image.status != "ready":
            raise BrokenImage(f"Daytona could not make the image ({image.error or image.status}).")
        return image

    def _create(self, image: Any, caps: Caps) -> Any:
        memory = max(caps.memory_mb, _LEAST_MB)
        create = functools.partial(
            self._client().create,
            image.id,
            user="root",
            labels={"made-by": "rlvr-lab"},
            # Only the maxima are caps.
            resources=Resources(cpu=caps.cpus, cpu_max=caps.cpus, memory_mib=memory, memory_max_mib=memory),
            persistent=caps.is_machine,  # Fork and pause need it.
            lifecycle_policy={
                "timeout_seconds": caps.seconds,
                "on_timeout": "delete",
                "idle_expiry_seconds": daytona.v2.DISABLED,  # A project's default could stop it while a model thinks.
            },
            network_policy={"block_all": not caps.network},
            create_timeout_seconds=_WAIT_SECONDS,
            idempotency_key=str(uuid.uuid4()),
        )
        try:
            try:
                instance = create()
            except (errors.SandboxCreateConnectionError, errors.SandboxCreateRequestTimeoutError):
                instance = create()  # If only the response was lost, this gives the same one.
        except errors.SandboxTerminalStateError as error:  # One that failed to start is kept until deleted.
            with contextlib.suppress(errors.DaytonaError):
                self._client().delete(error.sandbox_id)
            raise
        with _starting(instance):
            return instance

    def _spawn(self, instance: Any, argv: list[str], seconds: int) -> Process:
        # `exec` takes no input, and a `timeout` would end only our wait.
        return _Process(
            instance.process.start(argv=argv, user="root", stdin="open", execution_timeout=seconds)
        )

    def _delete(self, instance: Any) -> None:
        with contextlib.suppress(errors.NotFoundError, errors.GoneError):
            instance.delete()

    def _capture(self, instance: Any) -> Any:
        # Not `create_snapshot`, which keeps processes too, and restores with no say over the network.
        return self._ready(instance.capture_image(idle_expiry_seconds=DAY), _WAIT_SECONDS)

    def _forget(self, image: Any) -> None:
        # One that a fork still uses is left to expire.
        with contextlib.suppress(errors.NotFoundError, errors.ConflictError):
            self._client().images.delete(image.id)

    def _explain(self, error: Exception) -> Exception:
        what = one_line(error)
        if isinstance(error, errors.AuthenticationError | errors.ForbiddenError):
            return NoSandbox(f"Daytona needs credentials that work ({what}). {_SIGN_IN}")
        if isinstance(error, errors.OrgSuspendedError | errors.ProjectBudgetExceededError):
            return NoSandbox(f"Daytona starts no more sandboxes for you ({what}). See its billing page.")
        ended = (errors.SandboxNotRunningError, errors.SandboxTerminalStateError, errors.NotFoundError)
        if isinstance(error, (*ended, errors.GoneError)):
            return SandboxEnded(f"The Daytona sandbox has ended ({what}).")
        if isinstance(error, errors.ProcessStartFailedError):
            return SandboxEnded(f"A command did not start ({what}). The image needs python3, 3.10 or later.")
        if isinstance(error, errors.BadRequestError):
            return Unsupported(f"Daytona refused the request ({what}). Check cpus, the image and the limits.")
        return SandboxError(f"Daytona failed ({what}).")


@contextlib.contextmanager
def _starting(instance: Any) -> Iterator[Any]:
    """`create` and `fork` may return one that has not started. If it never does, it is deleted."""
    try:
        if instance.state != "started":
            instance.wait(until="started", timeout=_WAIT_SECONDS)
        yield instance
    except BaseException:
        with contextlib.suppress(errors.DaytonaError):
            instance.delete()
        raise


class _Process(Process):
    def __init__(self, handle: Any) -> None:
        self._handle, self._stderr = handle, ""

    def write(self, data: bytes) -> None:
        self._handle.write_stdin(data)

    def close_input(self) -> None:
        self._handle.close_stdin()

    def output(self) -> Iterator[bytes]:
        cursor = None
        for left in reversed(range(_RECONNECTS + 1)):
            try:
                for event in self._handle.stream_logs(cursor=cursor):
                    cursor = event.cursor
                    if event.type == "warning":
                        raise SandboxEnded("It wrote more output than Daytona keeps.")
                    if event.type == "log" and event.frame.channel == "stdout":
                        yield event.frame.data.encode()
                    elif event.type == "log":
                        self._stderr = (self._stderr + event.frame.data)[-1000:]
                return
            except errors.ConnectionError:
                if not left:
                    raise

    def ending(self) -> tuple[bool, str]:
        reason = self._handle.wait().reason
        return reason == "timed_out", self._stderr or f"Daytona reports it as {reason}"

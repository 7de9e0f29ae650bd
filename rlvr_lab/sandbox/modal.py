"""Sandboxes rented from Modal, with a GPU if asked. Checked against its SDK, and never against the live service."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlvr_lab.errors import InputError
from rlvr_lab.sandbox.protocol import NoSandbox, SandboxError, Unsupported
from rlvr_lab.sandbox.remote.cloud import Caps, CloudSandbox, Cpus, Lifetime, one_line
from rlvr_lab.sandbox.remote.job import Process, SandboxEnded

_APP = "rlvr-lab"
_SIGN_IN = "Run `modal token new`, or set MODAL_TOKEN_ID and MODAL_TOKEN_SECRET."
_CREDENTIALS = ("token_secret", "access_token", "oauth_refresh_token", "oidc_trust_id")
_SNAPSHOT_SECONDS = 600
_TIMED_OUT = -1  # As a return code. Nothing is raised, and the output just ends.


class ModalSandbox(CloudSandbox):
    """Runs code in sandboxes rented from Modal. Opening it contacts nothing.

    Args:
        image: Of jobs and sessions: ours, or one in a public registry. It needs `python3`.
        gpu: As Modal names it, such as "H100" or "A10:2". Every job, session and machine gets its own.
        cpus: The cap on each one's cores.
        lifetime: The seconds after which Modal ends a session or machine.
    """

    name = "modal"

    def __init__(
        self, *, image: str = "rlvr-base", gpu: str | None = None, cpus: Cpus = 1.0, lifetime: Lifetime = 3600
    ) -> None:
        if gpu is not None and not (isinstance(gpu, str) and gpu.strip()):
            raise InputError(f'gpu is {gpu!r}. Name one as Modal does, such as "H100", or leave it out.')
        super().__init__(image=image, cpus=cpus, lifetime=lifetime)
        self.gpu = gpu and gpu.strip()
        try:
            import modal
            from modal.config import config
        except ImportError:
            raise NoSandbox("The modal sandbox needs its SDK. Run: pip install modal") from None
        if not any(map(config.get, _CREDENTIALS)):
            raise NoSandbox(f"The modal sandbox has no credentials. {_SIGN_IN}")
        self._modal: Any = modal
        self._app: Any = None

    def _options(self) -> dict[str, Any]:
        return super()._options() | {"gpu": self.gpu}

    def _build(self, folder: Path, seconds: float) -> Any:
        self._app = self._app or self._modal.App.lookup(_APP, create_if_missing=True)
        image = self._modal.Image.from_dockerfile(folder / "Dockerfile", context_dir=folder)
        return image.entrypoint([]).build(self._app)

    def _create(self, image: Any, caps: Caps) -> Any:
        return self._modal.Sandbox.create(
            "sleep",  # In place of the image's command, whose end would be the sandbox's.
            str(caps.seconds + 60),
            app=self._app,
            image=image,
            gpu=self.gpu,
            cpu=(caps.cpus, caps.cpus),  # A bare number is a request, and no cap.
            memory=(caps.memory_mb, caps.memory_mb),
            timeout=caps.seconds,
            block_network=not caps.network,
        )

    def _spawn(self, instance: Any, argv: list[str], seconds: int) -> Process:
        return _Process(instance.exec(*argv, timeout=seconds, text=False))

    def _delete(self, instance: Any) -> None:
        instance.terminate()
        instance.detach()

    def _capture(self, instance: Any) -> Any:
        return instance.snapshot_filesystem(_SNAPSHOT_SECONDS)

    def _forget(self, image: Any) -> None:
        self._modal.Image.objects.delete(image.object_id)

    def _explain(self, error: Exception) -> Exception:
        kinds, what = self._modal.exception, one_line(error)
        if isinstance(error, kinds.AuthError | kinds.PermissionDeniedError):
            return NoSandbox(f"Modal refused the credentials ({what}). {_SIGN_IN}")
        ended = (
            kinds.SandboxTerminatedError,
            kinds.SandboxTimeoutError,
            kinds.NotFoundError,
            kinds.ConflictError,
        )
        if isinstance(error, ended):
            return SandboxEnded(f"The Modal sandbox has ended ({what}).")
        if isinstance(error, kinds.InvalidError | kinds.VersionError):
            return Unsupported(
                f"Modal refused the request ({what}). Check gpu, cpus, the image and the limits."
            )
        return SandboxError(f"Modal failed ({what}).")


class _Process(Process):
    def __init__(self, process: Any) -> None:
        self._process = process

    def write(self, data: bytes) -> None:
        self._process.stdin.write(data)
        self._process.stdin.drain()

    def close_input(self) -> None:
        self._process.stdin.write_eof()
        self._process.stdin.drain()

    def output(self) -> Iterator[bytes]:
        yield from self._process.stdout

    def ending(self) -> tuple[bool, str]:
        if self._process.wait() == _TIMED_OUT:
            return True, ""
        return False, next(iter(self._process.stderr), b"").decode(errors="replace")

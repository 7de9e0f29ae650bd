"""A machine is a container that is never used again, and a snapshot is an image committed from one."""

import contextlib
import errno
import math
import os
import tarfile
import time
import uuid
from collections.abc import Iterator
from typing import Any

from docker.errors import APIError

from rlvr_lab.sandbox.base import Closing
from rlvr_lab.sandbox.docker import archives, engine, shell, wire
from rlvr_lab.sandbox.docker.command import Followed, follow
from rlvr_lab.sandbox.docker.disk import DiskWatch
from rlvr_lab.sandbox.docker.fleet import Fleet
from rlvr_lab.sandbox.docker.line import Line
from rlvr_lab.sandbox.machines import BaseMachine, Outcome
from rlvr_lab.sandbox.protocol import BrokenImage, Limits, Machine, SandboxError, Snapshot, Unsupported

_LONGEST_ARGUMENT = 2**17 - 1  # Linux's.
_KILL_WAITS = (1, 1, 2, 4, 8, 16)
"""The seconds to wait for each try at killing a command."""


class DockerMachine(BaseMachine):
    """`image` is what the engine says of it."""

    def __init__(self, fleet: Fleet, image: dict[str, Any], limits: Limits, network: bool) -> None:
        config = image.get("Config") or {}
        super().__init__(limits, workdir=config.get("WorkingDir") or "/", env={})  # Docker sets the image's.
        self._fleet, self._api, self._image, self._network = fleet, fleet.api, image, network
        self._parked: list[int] = []
        self._wrecked = False
        try:
            self._id, self._keeper = fleet.launch(image["Id"], limits, network)
        except engine.FAULTS as error:
            raise SandboxError(f"Docker could not start a machine ({engine.cause(error)}).") from None
        self._disk = DiskWatch(self._api, self._id, limits.disk_mb * 2**20, fleet.root)
        try:
            if not self._hears("ready", engine.WAIT_SECONDS):
                said = " ".join(self._keeper.heard[wire.STDERR].decode(errors="replace").split())
                raise BrokenImage(f"The machine's /bin/sh did not start ({said or 'it said nothing'}).")
        except BaseException:
            self.close()
            raise

    def snapshot(self) -> Snapshot:
        if volumes := (self._image.get("Config") or {}).get("Volumes"):
            raise Unsupported(f"Docker leaves the volume {min(volumes)} out of a snapshot. Drop that VOLUME.")
        with self._lock, engine.answering():
            self._check_open()
            if not self._fleet.shares_kernel:
                self._check_engine_sees_files()
            try:
                image = self._api.commit(self._id)["Id"]
            except APIError as error:
                raise OSError(
                    errno.EIO, f"The machine's files cannot be kept ({engine.cause(error)})"
                ) from None
        return _Snapshot(self._fleet, self._image | {"Id": image}, self._limits, self._network)

    def _run(self, argv: list[str], stdin: bytes, cwd: str, env: dict[str, str], limits: Limits) -> Outcome:
        variables = [f"{name}={value}" for name, value in env.items()]
        if any(len(os.fsencode(part)) > _LONGEST_ARGUMENT for part in (*argv, *variables)):
            return Outcome("exited", 126, b"", b"Argument list too long\n", 0.0)
        cpu = "" if limits.cpu_seconds is None else str(math.ceil(limits.cpu_seconds))
        command = ["/bin/sh", "-c", shell.WRAPPER, "sh", cwd, cpu, *argv]
        ran = Followed()
        if not self._wrecked:
            if self._parked:  # Each looks whether it is still needed.
                self._keeper.say(f"kill -CONT {' '.join(map(str, self._parked))} 2>&-\n".encode())
            ran = self._follow(command, variables, stdin, limits)
            self._parked += [ran.leader] if ran.parked and ran.leader else []
            if ran.status != "exited" and not self._end(ran.leader) and self._wreck() == "memory":
                ran.status = "memory"
            if not self._wrecked:
                self._disk.look()
        if self._is_full():
            said = f"The machine was ended for writing over {self._limits.disk_mb} MB: {os.strerror(errno.ENOSPC)}\n"
            return Outcome("killed", None, ran.stdout, said.encode(), ran.seconds)
        return Outcome(ran.status, ran.exit_code, ran.stdout, ran.stderr, ran.seconds)

    def _follow(self, command: list[str], variables: list[str], stdin: bytes, limits: Limits) -> Followed:
        with engine.answering():
            try:
                made = self._api.exec_create(
                    self._id, command, stdin=True, user="0:0", environment=variables, workdir="/"
                )
                line = Line(self._api.exec_start(made, socket=True))
            except APIError:
                return Followed()
        try:
            return follow(line, stdin, limits)
        except BaseException:  # After an interrupt, nothing would hold the command to its limits.
            self.close()
            raise
        finally:
            line.close()

    def _end(self, leader: int | None) -> bool:
        """Kill a command with its children, and say whether the machine still answers."""
        order = f"end {leader} 2>&-; " if leader else ""
        for seconds in _KILL_WAITS:  # The code inside may have stopped or killed the shell that takes orders.
            token = uuid.uuid4().hex  # New each time, so that no try is still to come when this returns.
            self._keeper.say(f"{order}echo {token}\n".encode())
            if (answered := self._hears(token, seconds)) or self._keeper.closed:
                return answered
            try:
                with contextlib.suppress(APIError):
                    wake = self._api.exec_create(self._id, ["/bin/sh", "-c", "kill -CONT -1"], workdir="/")
                    self._api.exec_start(wake, detach=True)
            except engine.FAULTS:  # The runtime itself has hung, or the engine has.
                break
        return False

    def _hears(self, text: str, seconds: float) -> bool:
        deadline, heard = time.monotonic() + seconds, self._keeper.heard[wire.STDOUT]
        while text.encode() not in heard:
            if time.monotonic() > deadline or not self._keeper.listen(deadline):
                return False
        heard.clear()
        return True

    def _wreck(self) -> str:
        """Give up a machine that has ended or hung, and say which status that is. Raises if it was a fault."""
        if self._closed or self._is_full():
            return "killed"
        ending = engine.explain_end(self._api, self._id, hung=not self._keeper.closed)
        self._wrecked = True
        self._discard()
        return ending

    def _is_full(self) -> bool:
        """If so, give it up. Raises if it was Docker's disk that ran out."""
        if (self._disk.passed or self._disk.crowded) and not self._wrecked:
            self._wrecked = True
            self._discard()
        if self._disk.crowded:
            raise SandboxError("A machine was ended because Docker's disk is nearly full. Make room on it.")
        return self._disk.passed

    def _move(self, verb: str, paths: list[str], data: bytes, limits: Limits) -> Outcome:
        if self._is_full() or self._wrecked or not self._fleet.shares_kernel:
            return super()._move(verb, paths, data, limits)
        if verb == "write":  # The engine would replace the file, and so lose its owner and hard links.
            written = super()._move(verb, paths, data, limits)
            if self._wrecked or (written.status != "killed" and written.exit_code not in (126, 127)):
                return written
        moved = b""
        with self._as_file_error(paths):
            if verb == "read" and not archives.sees(self._api, self._id, paths[0]):
                return super()._move(verb, paths, data, limits)
            if verb == "read":
                moved = archives.read(self._api, self._id, paths[0], limits.output_bytes)
            elif verb == "write":
                archives.write(self._api, self._id, paths[0], data)
            elif verb == "pack":
                moved = archives.pack(self._api, self._id, paths, limits.output_bytes)
            else:
                self._api.put_archive(self._id, "/", data)
        if verb == "pack" and not self._end(None):  # In a container that has gone, no path exists.
            self._wreck()
            return Outcome("killed", None, b"", b"", 0.0)
        return Outcome("exited", 0, moved, b"", 0.0)

    @contextlib.contextmanager
    def _as_file_error(self, paths: list[str]) -> Iterator[None]:
        try:
            yield
        except (OSError, tarfile.TarError) as error:
            with engine.answering():
                self._api.ping()
            said = engine.cause(error).lower()
            named = (number for number in errno.errorcode if said.endswith(os.strerror(number).lower()))
            number = getattr(error, "errno", None) or next(named, errno.EIO)
            raise OSError(number, os.strerror(number), ", ".join(paths) or "/") from error

    def _check_engine_sees_files(self) -> None:
        """gVisor can keep what is written in an overlay or a /tmp of its own, which a commit would leave out."""
        canaries = [f"{folder}/.{uuid.uuid4().hex}" for folder in ("", "/tmp")]
        self.exec(["/bin/sh", "-c", 'for file; do : >"$file"; done', "sh", *canaries], seconds=60, cwd="/")
        seen = all(archives.exists(self._api, self._id, canary) for canary in canaries)
        self.exec(["rm", "-f", *canaries], seconds=60, cwd="/")
        if not seen:
            raise Unsupported(
                f"Under {self._fleet.runtime}, Docker cannot see a machine's files to take a snapshot. "
                "Use runc, or give runsc the argument --overlay2=none."
            )

    def _discard(self) -> None:
        self._disk.stopped.set()
        self._keeper.close()
        self._fleet.discard(container=self._id)


class _Snapshot(Closing, Snapshot):
    def __init__(self, fleet: Fleet, image: dict[str, Any], limits: Limits, network: bool) -> None:
        self._fleet, self._image, self._limits, self._network = fleet, image, limits, network
        self._closed = False

    def start(self) -> Machine:
        if self._closed:
            raise SandboxError("This snapshot is closed.")
        return DockerMachine(self._fleet, self._image, self._limits, self._network)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._fleet.discard(image=self._image["Id"])

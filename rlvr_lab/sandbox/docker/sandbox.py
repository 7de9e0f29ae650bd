"""The pool of warm containers, and sessions."""

import errno
import functools
import os
import platform
import threading
import uuid
from collections.abc import Sequence
from typing import Any

from rlvr_lab.sandbox.base import BaseSandbox, Files, OrderSession, as_bytes, checked_files, worker_settings
from rlvr_lab.sandbox.docker import engine, images
from rlvr_lab.sandbox.docker.container import Container, ContainerJob, shape
from rlvr_lab.sandbox.docker.fleet import Fleet
from rlvr_lab.sandbox.docker.machine import DockerMachine
from rlvr_lab.sandbox.protocol import Image, Job, Limits, Machine, NoSandbox, SandboxError, Session

_LARGE = 2**22
_MOST_IDLE = max(32, 4 * (os.cpu_count() or 1))


class DockerSandbox(BaseSandbox):
    """Runs code in containers of `image`, which needs `python3` (3.10 or later) and `/bin/sh`.

    `runtime="runsc"` puts gVisor between the code and the kernel. The defaults are `RLVR_DOCKER_IMAGE`, or else
    `rlvr-base`, which is built on first use; and `RLVR_DOCKER_RUNTIME`, or else the engine's own.
    `preload` names modules that each container imports once. `gpu` gives jobs and sessions the NVIDIA devices.
    """

    name = "docker"
    _idle: list[Container]

    def __init__(
        self,
        *,
        image: str | None = None,
        runtime: str | None = None,
        preload: Sequence[str] = (),
        gpu: bool = False,
    ) -> None:
        self._settings = worker_settings(preload, gpu)
        self.preload, self.gpu = tuple(preload), bool(gpu)
        self._api, info = engine.connect()
        self.image = image or os.environ.get("RLVR_DOCKER_IMAGE", "").strip() or engine.BASE_IMAGE
        self.runtime = runtime or os.environ.get("RLVR_DOCKER_RUNTIME", "").strip() or info["DefaultRuntime"]
        self._security = ["no-new-privileges"]
        if "name=seccomp,profile=unconfined" in info["SecurityOptions"]:  # As some Docker Desktops are set.
            self._security.append("seccomp=builtin")
        self._root = info.get("DockerRootDir") if info.get("Name") == platform.node() else None
        self._own()
        try:
            if self.runtime not in info["Runtimes"]:
                raise NoSandbox(
                    f"Docker has no runtime called {self.runtime!r} (found: {', '.join(info['Runtimes'])}). "
                    "For gVisor, install runsc, run `sudo runsc install` and restart Docker."
                )
            self._image_id = engine.image_id(self._api, self.image)
            engine.remove_stale(self._api, info)
            if (trial := self.run("", limits=Limits(seconds=60))).exit_code != 0:
                raise SandboxError(f"An empty job {trial.status}: {trial.stderr}")
        except BaseException as error:
            self.close()
            if isinstance(error, (SandboxError, *engine.FAULTS)):
                raise NoSandbox(
                    f"Docker cannot run the image {self.image!r} under {self.runtime} ({engine.cause(error)}). "
                    "Name an image that has python3, and a runtime that works."
                    + " A GPU needs NVIDIA's Container Toolkit."
                    * self.gpu
                ) from None
            raise

    def start(self, code: str, *, files: Files = None, limits: Limits | None = None) -> Job:
        limits = limits or Limits()
        order = ("python", as_bytes(code), checked_files(files, limits))
        return ContainerJob(self._take(limits), order, limits, self._put_back)

    def session(self, *, limits: Limits | None = None) -> Session:
        limits = limits or Limits()
        return _Session(self._take(limits), limits)

    def machine(
        self, image: Image | None = None, *, limits: Limits | None = None, network: bool = False
    ) -> Machine:
        self._leave_parent()
        with engine.answering():
            found = images.prepare(self._api, image or Image(), network)
        return DockerMachine(self._fleet, found, limits or Limits(), network)

    def check_image(self, image: Image) -> None:
        self._leave_parent()
        with engine.answering():
            images.check(self._api, image)

    def describe(self) -> dict[str, Any]:
        facts = {"name": self.name, "image": self.image, "image_id": self._image_id, "runtime": self.runtime}
        return facts | ({"gpu": True} if self.gpu else {})

    def close(self) -> None:
        """Remove every container and snapshot, with whatever still runs in it. A later job starts a new one."""
        if self._pid != os.getpid():
            return
        with self._lock:
            idle, self._idle = self._idle, []
        for container in idle:
            container.close()
        engine.remove_all(self._api, self._owner)
        self._fleet.close()
        self._api.close()

    def __reduce__(self) -> tuple[Any, ...]:
        options = {name: getattr(self, name) for name in ("image", "runtime", "preload", "gpu")}
        return functools.partial(type(self), **options), ()

    def _own(self) -> None:
        self._pid, self._owner, self._lock = os.getpid(), uuid.uuid4().hex, threading.Lock()
        self._idle = []
        self._fleet = Fleet(self._api, self.runtime, self._security, self._owner, self._root)

    def _leave_parent(self) -> None:
        """In a fork, the containers and connections are the parent's."""
        if self._pid != os.getpid():
            self._api.close()
            self._own()

    def _take(self, limits: Limits) -> Container:
        """The container of this shape that has been idle longest, or else a new one."""
        self._leave_parent()
        while True:
            with self._lock:
                container = next((idle for idle in self._idle if idle.shape == shape(limits)), None)
                if container is None:
                    break
                self._idle.remove(container)
            if container.wait_ready():
                return container
        try:
            container = Container(
                self._api, self._image_id, self.runtime, self._security, self._owner, limits, self._settings
            )
        except engine.FAULTS as error:
            raise SandboxError(f"Docker could not start a container ({engine.cause(error)}).") from None
        if not container.wait_ready():
            raise container.fault()
        return container

    def _put_back(self, container: Container) -> None:
        with self._lock:
            if not container.closed:
                self._idle.append(container)
            if len(self._idle) > _MOST_IDLE:
                self._idle.pop(0).close()


class _Session(OrderSession):
    """Has a container to itself, which is never used again."""

    def __init__(self, container: Container, limits: Limits) -> None:
        super().__init__(limits)
        self._container = container

    def write(self, path: str, data: bytes | str) -> None:
        """An order is held in memory whole, where a large file may not fit. That is streamed instead."""
        contents = as_bytes(data)
        if not _LARGE < len(contents) <= self._limits.disk_mb * 2**20:
            return super().write(path, contents)
        super().write(path, b"")
        order = ("exec", [b"sh", b"-c", b'cat > "$0"', as_bytes(str(path))])
        with self._lock, self._order(order, self._limits) as job:
            job.send(contents)
            result = job.finish()
        if result.exit_code != 0:
            number = errno.ENOSPC if result.status == "exited" else errno.ETIMEDOUT
            raise OSError(number, os.strerror(number), path)

    def _start(self, order: tuple[Any, ...], limits: Limits) -> Job:
        self._container.wait_ready()  # If it has ended, the job finds out why.
        return ContainerJob(self._container, order, limits)

    def _discard(self) -> None:
        self._container.close()

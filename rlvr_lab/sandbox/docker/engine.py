"""The Docker engine: finding it and the base image, attaching to containers, and clearing them away."""

import contextlib
import select
import shlex
import socket
import struct
import sys
import time
from collections.abc import Iterator
from datetime import datetime
from typing import Any

import docker
from docker.credentials import StoreError
from docker.errors import APIError, DockerException, NotFound
from requests import RequestException

from rlvr_lab.sandbox.dockerfile import own_recipe, recipes_folder
from rlvr_lab.sandbox.protocol import Ending, NoSandbox, SandboxError
from rlvr_lab.sandbox.supervisor import BACKLOG, CHUNK

BASE_IMAGE = "rlvr-base"
LABEL = "rlvr-lab.sandbox"
FAULTS = (DockerException, OSError)
"""What the SDK raises when the engine fails. Those of `requests` are OSErrors."""
WAIT_SECONDS = 60
"""How long to wait for an engine that has answered before."""
STALE_SECONDS = 300
EVENTS_KEPT = 256
"""How many events the engine remembers, over all containers."""
_HEADER = struct.Struct(">BxxxI")  # Docker's own, before each piece of output: its stream and its size.


def cause(error: BaseException) -> str:
    """The root of an error that the SDK has wrapped several times, in one line."""
    while not getattr(error, "explanation", None) and (inner := error.__cause__ or error.__context__):
        error = inner
    text = getattr(error, "explanation", None) or getattr(error, "strerror", None) or str(error)
    return " ".join(str(text).split()).rstrip(".")


def connect() -> tuple[docker.APIClient, dict[str, Any]]:
    """The engine that the `docker` command would use, and what it says of itself."""
    try:
        api = docker.from_env(timeout=10).api
        api.timeout = WAIT_SECONDS
        info = api.info()
    except (*FAULTS, ValueError) as error:
        fix = "Install and start Docker (Docker Desktop on a Mac), or point DOCKER_HOST at an engine."
        if cause(error) == "Permission denied":
            fix = "Join the docker group, or use rootless Docker."
        raise NoSandbox(f"No Docker engine answers ({cause(error)}). {fix}") from None
    if not all(info.get(cap) for cap in ("MemoryLimit", "PidsLimit", "CpuCfsQuota")):
        api.close()
        raise NoSandbox(
            "This Docker engine cannot cap memory, processes and CPU. "
            "Use Linux containers, with cgroup v2 delegated if it is rootless."
        )
    return api, info


@contextlib.contextmanager
def answering() -> Iterator[None]:
    try:
        yield
    except (DockerException, RequestException) as error:
        raise SandboxError(f"The Docker engine stopped answering ({cause(error)}).") from None


def image_id(api: docker.APIClient, image: str) -> str:
    """Pins the image, so that moving its tag cannot change a run. Ours is built if it is missing."""
    try:
        found = api.inspect_image(image)
    except NotFound:
        if image != BASE_IMAGE:
            how = "Pull or build it first."
            if recipe := own_recipe(image):
                how = f"Build it: docker build -t {image} {shlex.quote(str(recipe.parent))}"
            raise NoSandbox(f"Docker has no image called {image!r}. {how}") from None
        _build(api)
        found = api.inspect_image(image)
    if volumes := (found.get("Config") or {}).get("Volumes"):
        raise NoSandbox(
            f"The image {image!r} has a volume at {min(volumes)}, which would keep a job's files. "
            "Build it without VOLUME."
        )
    return found["Id"]


def _build(api: docker.APIClient) -> None:
    recipe = recipes_folder() / BASE_IMAGE
    print(
        f"Building the Docker image {BASE_IMAGE}, once. This downloads Python's own image.", file=sys.stderr
    )
    try:
        steps = api.build(path=str(recipe), tag=BASE_IMAGE, forcerm=True, decode=True)
        problems = [" ".join(step["error"].split()) for step in steps if "error" in step]
    except (*FAULTS, StoreError) as error:
        problems = [cause(error)]
    if problems:
        raise NoSandbox(
            f"The image {BASE_IMAGE} could not be built ({problems[0]}). "
            f'Once online, try again or run: docker build -t {BASE_IMAGE} "{recipe}"'
        )


class Streams:
    """The standard streams of a process in a container. Takes the socket that the SDK has attached to them."""

    def __init__(self, attached: Any) -> None:
        self.closed = False
        self.stdout, self.stderr = bytearray(), bytearray()
        self._attached, self._socket = attached, getattr(attached, "_sock", attached)
        self._raw = bytearray()

    def send(self, data: bytes) -> None:
        if not self.closed:
            with self._in_step():
                self._socket.sendall(data)

    def receive(self, deadline: float) -> bool:
        """Add to `stdout` and `stderr`, or find that they have closed. False if the deadline comes first."""
        if not self._wait(select.POLLIN, deadline):
            return False
        self._read()
        return True

    def offer(self, data: memoryview, deadline: float) -> memoryview:
        """Receive, or send the start of `data`, whichever can be done first. Gives back the rest."""
        events = self._wait(select.POLLIN | select.POLLOUT, deadline)
        if events & ~select.POLLOUT:
            self._read()
        elif events:
            try:
                return data[self._socket.send(data[:CHUNK]) :]
            except OSError:  # It has stopped reading, but its output may still be on its way.
                return data[:0]
        return data

    def close_input(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self.closed = True
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # Unlike closing, this reaches forks' copies too.
        self._attached.close()
        self._socket.close()

    def _wait(self, events: int, deadline: float) -> int:
        if self.closed:
            return 0
        poll = select.poll()
        poll.register(self._socket, events)
        return sum(ready for _, ready in poll.poll(max(deadline - time.monotonic(), 0) * 1000))

    def _read(self) -> None:
        with self._in_step():
            data = self._socket.recv(BACKLOG)
            if not data:
                self.close()
            self._raw += data
            while len(self._raw) >= _HEADER.size:
                stream, size = _HEADER.unpack_from(self._raw)
                if len(self._raw) < (end := _HEADER.size + size):
                    break
                (self.stdout if stream == 1 else self.stderr).extend(self._raw[_HEADER.size : end])
                del self._raw[:end]

    @contextlib.contextmanager
    def _in_step(self) -> Iterator[None]:
        """Half a frame, after an error or an interrupt, puts the connection out of step for good."""
        try:
            yield
        except OSError:
            self.close()
        except BaseException:
            self.close()
            raise


def start_attached(api: docker.APIClient, container: str) -> Streams:
    """Start a container that has been made, or else remove it."""
    with contextlib.ExitStack() as undo:
        undo.callback(remove_containers, api, [container])
        streams = Streams(api.attach_socket(container, {"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1}))
        undo.callback(streams.close)
        api.start(container)
        undo.pop_all()
    return streams


def engine_time(info: dict[str, Any]) -> float:
    """The engine's clock, which on a Mac is a virtual machine's and can differ from ours."""
    return datetime.fromisoformat(info["SystemTime"]).timestamp()


def explain_end(api: docker.APIClient, container: str, *, hung: bool) -> Ending:
    """How the code inside ended its container, or hung it. Raises if that was done from outside."""
    seen: set[str] = set()
    with answering():
        for _ in range(1 if hung else 50):  # The engine may hear of an end after we do.
            time.sleep(0.1)
            until = f"{engine_time(api.info()):.9f}"
            events = api.events(since=1, until=until, filters={"container": container}, decode=True)
            actions = [event["Action"] for event in events]
            seen = set(actions) - ({"pause"} if actions.count("pause") == actions.count("unpause") else set())
            if seen & {"kill", "pause", "destroy"}:
                break
        # A machine can end long before its next command. An engine that has restarted remembers few events.
        forgotten = not seen and len(list(api.events(since=1, until=until, decode=True))) >= EVENTS_KEPT
    if seen & {"kill", "pause"} or not (hung or forgotten or seen & {"oom", "die", "destroy"}):
        raise SandboxError("A Docker container ended, or stopped answering, for a reason outside it.")
    return "timeout" if hung else "memory" if "oom" in seen else "killed"


def remove_containers(api: docker.APIClient, containers: list[str]) -> None:
    """Remove them, and wait until they are gone."""
    for container in containers:
        with contextlib.suppress(*FAULTS):  # Most are already removing themselves.
            api.remove_container(container, force=True, v=True)
    for container in containers:
        with contextlib.suppress(*FAULTS):
            api.wait(container, timeout=WAIT_SECONDS, condition="removed")


def remove_images(api: docker.APIClient, images: list[str]) -> list[str]:
    """Remove those that nothing else needs, and give back the others."""
    left = []
    for image in images:
        try:
            api.remove_image(image, noprune=True)
        except APIError as error:
            left += [] if isinstance(error, NotFound) else [image]
    return remove_images(api, left) if len(left) < len(images) else left


def remove_all(api: docker.APIClient, owner: str) -> None:
    """Remove one sandbox's containers and snapshots, and wait until they are gone."""
    ours = {"label": f"{LABEL}={owner}"}
    with contextlib.suppress(*FAULTS):
        remove_containers(api, [row["Id"] for row in api.containers(all=True, filters=ours)])
        remove_images(api, api.images(all=True, quiet=True, filters=ours))


def remove_stale(api: docker.APIClient, info: dict[str, Any]) -> None:
    """A container removes itself only once it has run. A host killed between making and starting one leaves it."""
    for row in api.containers(all=True, filters={"label": LABEL, "status": ["created", "exited"]}):
        if engine_time(info) - row["Created"] > STALE_SECONDS:
            with contextlib.suppress(DockerException):
                api.remove_container(row["Id"])

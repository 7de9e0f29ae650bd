"""The image that a machine starts from: found by its name, or built from a Dockerfile once. Nothing is pulled."""

import contextlib
import hashlib
import os
import re
import threading
from collections import defaultdict
from pathlib import Path
from typing import Any

import docker
from docker.credentials import StoreError
from docker.errors import APIError
from docker.types import CancellableStream
from urllib3.exceptions import HTTPError

from rlvr_lab.errors import InputError
from rlvr_lab.sandbox.docker import engine
from rlvr_lab.sandbox.protocol import BrokenImage, Image, NoSandbox, Unsupported

BUILT = "rlvr-built"
"""The name of every image built for a machine. Its tag is the digest of what it was built from."""
_NEEDS_BUILDKIT = re.compile(
    r"^RUN\s+(--\w+)|^(?:COPY|ADD)\s+(?:--\S+\s+)*?(--(?:chmod|link|parents|exclude|checksum))"
    r"|^(?:RUN|COPY|ADD)\s(?:.*\s)?(<<-?['\"]?[A-Z_]+)\b",
    re.IGNORECASE,
)
_building: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
os.register_at_fork(after_in_child=_building.clear)


def check(api: docker.APIClient, image: Image) -> None:
    for name in _sources(image):
        if name != engine.BASE_IMAGE:
            _find(api, name)


def prepare(api: docker.APIClient, image: Image, network: bool) -> dict[str, Any]:
    """What the engine says of the image, once it is there."""
    sources = [_find(api, name) for name in _sources(image)]
    if image.context is None:
        return sources[0]
    context = Path(image.context).absolute()
    if not network and any(re.match(r"(?i)ADD\s.*(://|git@)", step) for step in _steps(context)):
        raise Unsupported(f"{context}/Dockerfile downloads with ADD. Allow the network, or COPY the file.")
    try:
        tag = f"{BUILT}:{_digest(context, [network, *(source['Id'] for source in sources)])}"
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read ({error.strerror}). Fix or remove it.") from None
    with _building[tag]:
        if not (found := _inspect(api, tag)):
            _build(context, tag, image.build_seconds, network)
            found = api.inspect_image(tag)
    return found


def _inspect(api: docker.APIClient, name: str) -> dict[str, Any] | None:
    try:
        return dict(api.inspect_image(name)) if name else None
    except APIError as error:
        if error.is_server_error():
            raise
        return None


def _find(api: docker.APIClient, name: str) -> dict[str, Any]:
    if name == engine.BASE_IMAGE:
        with _building[name]:
            name = engine.image_id(api, name)
    if not (found := _inspect(api, name)):
        raise NoSandbox(f"Docker has no image called {name!r}. Build it, or run: docker pull {name}")
    return found


def _steps(context: Path) -> list[str]:
    """A Dockerfile's instructions, one to a line."""
    try:
        lines = Path(context, "Dockerfile").read_text("utf-8-sig", errors="replace").splitlines()
    except OSError as error:
        raise InputError(f"{context}/Dockerfile cannot be read ({error.strerror}). Put one there.") from None
    text = "\n".join(line for line in lines if line.strip() and not line.lstrip().startswith("#"))
    return [step.strip() for step in re.sub(r"\\[ \t]*\n", "", text).splitlines()]


def _sources(image: Image) -> list[str]:
    """The images that must be there already."""
    if image.context is None:
        return [image.name]
    defaults: dict[str, str] = {}
    stages, names = {"scratch"}, list[str]()
    for step in _steps(image.context):
        verb, *words = step.split()
        if found := _NEEDS_BUILDKIT.search(step):
            raise Unsupported(
                f"{image.context}/Dockerfile uses {found[found.lastindex or 0]}, which needs BuildKit. "
                "Build it with `docker build`, and name that image instead."
            )
        if verb.upper() == "ARG" and not names:
            defaults |= {word.partition("=")[0]: word.partition("=")[2].strip("'\"") for word in words}
        if verb.upper() == "FROM" and (words := [word for word in words if not word.startswith("--")]):
            name = _expand(words[0], defaults)
            names += [name] * (name.lower() not in stages)
            stages |= {stage.lower() for stage in words[2:]}
        if verb.upper() == "COPY":
            others = [word.removeprefix("--from=") for word in words if word.startswith("--from=")]
            names += [name for name in others if name.lower() not in stages and not name.isdigit()]
    return [engine.BASE_IMAGE if name == f"{engine.BASE_IMAGE}:latest" else name for name in names]


def _expand(text: str, values: dict[str, str]) -> str:
    return re.sub(r"\$\{?(\w+)(?::-([^}]*))?\}?", lambda use: values.get(use[1]) or use[2] or "", text)


def _digest(context: Path, facts: list[object]) -> str:
    for path in sorted(context.rglob("*")):
        facts += [path.relative_to(context).as_posix(), path.lstat().st_mode]
        if path.is_symlink():
            facts.append(str(path.readlink()))
        elif path.is_file():
            with path.open("rb") as file:
                facts.append(hashlib.file_digest(file, "sha256").hexdigest())
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def _build(context: Path, tag: str, seconds: float, network: bool) -> None:
    """The engine gives up a build when its connection closes, so the build has one of its own."""
    api, _ = engine.connect()
    responses: list[Any] = []
    api.hooks["response"].append(lambda response, **_: responses.append(response))
    late = threading.Event()

    def give_up() -> None:
        late.set()
        with contextlib.suppress(*engine.FAULTS, AttributeError):  # It may have just ended.
            CancellableStream(None, responses[-1]).close()

    timer, printed, problem = threading.Timer(seconds, give_up), "", ""
    try:
        steps = api.build(
            path=str(context),
            tag=tag,
            network_mode=None if network else "none",
            nocache=network,  # A step that ran with no network may have left something out.
            forcerm=True,
            use_config_proxy=False,
            timeout=seconds + engine.WAIT_SECONDS,
            decode=True,
        )
        timer.start()
        for step in steps:
            problem = problem or step.get("error", "")
            if not re.match(r"Step \d| ---> |Removing intermediate", text := step.get("stream", "")):
                printed = (printed + text)[-300:]
    except (*engine.FAULTS, HTTPError, StoreError) as error:
        problem = engine.cause(error)
    finally:
        timer.cancel()
        for response in responses:
            response.close()
        api.close()
    if problem and late.is_set():
        raise BrokenImage(f"{context}/Dockerfile was not built within {seconds:g} s. Allow it longer.")
    if problem:
        why = " ".join(re.sub(r"\x1b\[\d*m", "", f"{problem}. {printed}").split())
        hint = "" if network else " The build had no network."
        raise BrokenImage(f"{context}/Dockerfile could not be built ({why}).{hint}")

"""Opening the course in JupyterLab, on a copy that is the reader's own.

The copy holds the start page and the lessons, with all that they link to under manual/.
"""

import hashlib
import json
import os
import posixpath
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

from rlvr_lab.course.lessons import find_lessons
from rlvr_lab.errors import InputError
from rlvr_lab.installation import shipped
from rlvr_lab.settings import between, checked

START = "00_start_here.md"
_RECORD = ".rlvr-lab.json"
"""What each file was when it was copied, which tells the reader's changes from ours."""
_LINK = re.compile(r"(?<=\]\()(?![a-z]+:)[\w./-]+(?=[#)])")


def open_lab(
    folder: str | os.PathLike[str] = "rlvr-lessons", *, port: int | None = None, browser: bool = True
) -> None:
    """Copy the lessons into `folder` and serve it with JupyterLab, to this machine only, until Ctrl-C.

    Args:
        folder: Where your copy of the course is kept. A lesson that you have edited or run is never replaced.
        port: The port on 127.0.0.1. The default is 8888, or the next that is free.
        browser: Whether to open a browser. If not, the address is only printed.
    """
    port = checked("port", port, Annotated[int, between(1, 65535)] | None)
    root = Path(folder).expanduser().resolve()
    if root == shipped("notebooks").resolve():
        # An author, editing the originals. Their links lead up a level.
        root, start = root.parent, f"{root.name}/{START}"
    else:
        _report(copy_course(root), root)
        start = START

    # This environment's kernel, before any that the user registered.
    os.environ["JUPYTER_PREFER_ENV_PATH"] = "1"
    from jupyterlab.labapp import LabApp

    from rlvr_lab.course.kernel import SHUTDOWN_SECONDS

    server = LabApp.initialize_server(
        [
            f"--ServerApp.root_dir={root}",
            "--ServerApp.ip=127.0.0.1",
            "--ServerApp.allow_root=True",  # In a container there is often no other user.
            "--ServerApp.jpserver_extensions=rlvr_lab.stills=True",
            f"--KernelManager.shutdown_wait_time={SHUTDOWN_SECONDS}",
            f"--LabApp.default_url=/lab/tree/{start}",
            f"--LabApp.app_settings_dir={Path(__file__).with_name('settings')}",  # Markdown opens rendered.
            # These three would each call out to the internet.
            "--LabApp.news_url=None",
            "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
            "--LabApp.extension_manager=readonly",
            *([] if port is None else [f"--ServerApp.port={port}"]),
            *([] if browser else ["--no-browser"]),
        ]
    )
    server.web_app.settings["page_config_hook"] = _without_announcements
    server.start()


def _without_announcements(handler: object, page: dict[str, Any]) -> dict[str, Any]:
    """With the news turned off, a notice that offers it would still cover a corner of the lesson."""
    plugins = [*page.get("disabledExtensions", ()), "@jupyterlab/apputils-extension:announcements"]
    return page | {"disabledExtensions": plugins}


@dataclass
class Copied:
    new: list[str] = field(default_factory=list)
    updated: list[str] = field(default_factory=list)
    outdated: list[str] = field(default_factory=list)
    """We have a newer version, but the reader has changed or run theirs."""


def copy_course(folder: Path) -> Copied:
    """Add what `folder` lacks, and update what the reader has left as it was. Their work is never touched."""
    copied, record = Copied(), folder / _RECORD
    try:
        known = json.loads(record.read_bytes()) if record.exists() else {}
        for place, content in _files():
            file, ours = folder / place, _digest(place, content)
            theirs = _digest(place, file.read_bytes()) if file.is_file() else None
            if ours not in (theirs, known.get(place)) and os.path.lexists(file):
                if theirs is None or theirs != known.get(place):
                    copied.outdated.append(place)
                    continue
                copied.updated.append(place)
                file.write_bytes(content)
            elif not os.path.lexists(file):
                copied.new.append(place)
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(content)
            known[place] = ours
        record.write_text(json.dumps(known, indent=1) + "\n")
    except OSError as error:
        raise InputError(
            f"Cannot copy the lessons to {folder} ({error.strerror}). Name another folder."
        ) from None
    except ValueError:
        raise InputError(f"{record} is damaged. Delete it: your lessons will be kept as they are.") from None
    return copied


def _report(copied: Copied, folder: Path) -> None:
    said = {
        f"Copied to {folder}": copied.new,
        "Updated, as you had not changed them": copied.updated,
        "These have a newer version. Yours are kept: rename one and start again to get it": copied.outdated,
    }
    for what, places in said.items():
        if lessons := [place for place in places if place.endswith(".ipynb")]:
            print(f"{what}: {', '.join(lessons)}", file=sys.stderr)


def _files() -> Iterator[tuple[str, bytes]]:
    """Each file's place in the copy, and its content with the links leading to their places there."""
    names = [f"notebooks/{name}" for name in (START, *(path.name for path in find_lessons()))]
    names += [f"docs/{page.name}" for page in sorted(shipped("docs").glob("*.md"))]
    for name in names:  # It grows as links are followed.
        content = _source(name).read_bytes()
        if name.endswith((".md", ".ipynb")):
            text, linked = _relinked(name, content.decode())
            content = text.encode()
            names += [each for each in dict.fromkeys(linked) if each not in names]
        yield _place(name), content


def _relinked(name: str, text: str) -> tuple[str, list[str]]:
    linked = []

    def moved(link: re.Match[str]) -> str:
        target = posixpath.normpath(posixpath.join(posixpath.dirname(name), link[0]))
        if not _source(target).is_file():  # Code, such as `rules[name](completion)`.
            return link[0]
        linked.append(target)
        return posixpath.relpath(f"/{_place(target)}", posixpath.dirname(f"/{_place(name)}"))

    return _LINK.sub(moved, text), linked


def _source(name: str) -> Path:
    top, *rest = PurePosixPath(name).parts
    return shipped(top).joinpath(*rest)


def _place(name: str) -> str:
    return name.removeprefix("notebooks/") if name.startswith("notebooks/") else f"manual/{name}"


def _digest(place: str, content: bytes) -> str:
    """Of a notebook, only its cells and outputs count: JupyterLab rewrites the rest merely on opening it."""
    if place.endswith(".ipynb"):
        import nbformat

        try:
            cells = nbformat.v4.reads(content.decode()).cells
            content = json.dumps(
                [[cell.source, cell.get("outputs")] for cell in cells], sort_keys=True
            ).encode()
        except (ValueError, AttributeError, TypeError):
            pass  # Not a notebook any more, so it is the reader's.
    return hashlib.sha256(content).hexdigest()

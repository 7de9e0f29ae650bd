"""A reader's own copy of the course: the start page and the lessons, with all that they link to under manual/."""

import hashlib
import json
import os
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from rlvr_lab.course.lessons import find_lessons
from rlvr_lab.errors import InputError
from rlvr_lab.installation import shipped

START = "00_start_here.md"
_RECORD = ".rlvr-lab.json"
"""What each file was when it was copied, which tells the reader's changes from ours."""
_LINK = re.compile(r"(?<=\]\()(?![a-z]+:)[\w./-]+(?=[#)])")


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
        if not _source(target).is_file():  # Code, such as `rules[name](reply)`.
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

"""The seal of a finished run: a digest of each row, file and entry of run.json, so that a change can be named.

Whoever can edit a folder can also seal it again. Only a signature (signing.py) ties a seal to someone.
"""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from rlvr_lab.runs.digests import digest, file_digest
from rlvr_lab.runs.folder import TABLES, TRAJECTORIES

SEAL = "seal.json"
_NAMED = 5
_LITTER: tuple[str, ...] = (
    ".ipynb_checkpoints",
    ".DS_Store",
    "._*",
    "Thumbs.db",
    "desktop.ini",
    ".directory",
    "*:Zone.Identifier",
)
_LITTER += (".*.sw?", "*~", ".~*", "~$*", ".#*", "#*#")


def make_seal(path: Path, info: dict[str, Any], tables: dict[str, list[str]]) -> dict[str, Any]:
    return {"run": _entries(info), "bytes": _table_bytes(path), "tables": tables, "files": _files(path)}


def _table_bytes(path: Path) -> dict[str, str]:
    return {table: file_digest(file) for table in TABLES if (file := path / f"{table}.jsonl").exists()}


def results_digest(tables: dict[str, list[str]]) -> str:
    """Of the completions and their Scores. It leaves out timings, so a repeated run gives the same one."""
    return digest([tables["rollouts"], tables["heldout"]])


def row_digests(path: Path) -> dict[str, list[str]]:
    return {table: list(_rows(path / f"{table}.jsonl")) for table in TABLES}


def _rows(file: Path) -> Iterator[str]:
    """Rows are read as `load_run` reads them, so other line endings or spacing change nothing."""
    if not file.exists():
        return
    with file.open("rb") as lines:
        for line in filter(bytes.strip, lines):
            try:
                yield digest(json.loads(line))
            except (ValueError, RecursionError):
                yield digest(["not JSON", line.hex()])


def _entries(info: dict[str, Any], place: str = "", depth: int = 2) -> dict[str, str]:
    entries: dict[str, str] = {}
    for key, value in info.items():
        name = place + key.replace("\\", "\\\\").replace(".", "\\.")
        inside = depth and value and isinstance(value, dict)
        entries |= _entries(value, f"{name}.", depth - 1) if inside else {name: digest(value)}
    return entries


def _files(path: Path) -> dict[str, str]:
    found = (
        f for folder in ("model", TRAJECTORIES) for f in sorted((path / folder).rglob("*")) if f.is_file()
    )
    named = {f.relative_to(path).as_posix(): f for f in found}
    return {name: file_digest(f) for name, f in named.items() if not is_litter(name)}


def is_litter(name: str) -> bool:
    """Whether a path is one that Jupyter, an editor or a file manager makes merely on looking at a folder."""
    return any(fnmatchcase(part, pattern) for part in name.split("/") for pattern in _LITTER)


def changes(path: Path, info: dict[str, Any], sealed: dict[str, Any]) -> list[str]:
    """In words, each way in which a folder differs from its seal."""
    said = [f"run.json: {name} was {what}." for name, what in _keys(sealed["run"], _entries(info))]
    untouched = _table_bytes(path).items() & sealed.get("bytes", {}).items()  # Saves parsing every row.
    for table in TABLES:
        if table not in dict(untouched):
            found = _row_changes(sealed["tables"].get(table, []), list(_rows(path / f"{table}.jsonl")))
            said += [f"{table}.jsonl: {change}." for change in found]
    files = {name: mark for name, mark in sealed["files"].items() if not is_litter(name)}
    said += [
        f"{name} was {what}, so model/ does not hold the weights and settings that were sealed."
        if name.startswith("model/")
        else f"{name} was {what}."
        for name, what in _keys(files, _files(path))
    ]
    return said


def _keys(old: dict[str, str], new: dict[str, str]) -> Iterator[tuple[str, str]]:
    for name in {**old, **new}:
        if old.get(name) != new.get(name):
            yield name, "added" if name not in old else "edited" if name in new else "removed"


def _row_changes(old: list[str], new: list[str]) -> Iterator[str]:
    if old == new:
        return
    if Counter(old) == Counter(new):
        moved = [n for n, pair in enumerate(zip(old, new, strict=True), start=1) if pair[0] != pair[1]]
        yield f"{_numbered(moved)} reordered"
        return
    found: dict[str, list[int]] = {"edited": [], "dropped": [], "added": []}
    for kind, start, end, new_start, new_end in _alignment(old, new):
        if kind != "equal":
            both = min(end - start, new_end - new_start)
            found["edited"] += range(new_start + 1, new_start + both + 1)
            found["dropped"] += range(start + both + 1, end + 1)
            found["added"] += range(new_start + both + 1, new_end + 1)
    yield from (f"{_numbered(rows)} {what}" for what, rows in found.items() if rows)


def _alignment(old: list[str], new: list[str]) -> Sequence[tuple[str, int, int, int, int]]:
    if len(old) == len(new) and sum(a != b for a, b in zip(old, new, strict=True)) == len(
        set(new) - set(old)
    ):
        # Edits in place, which difflib would take quadratic time over when there are many.
        return [("replace", n, n + 1, n, n + 1) for n in range(len(old)) if old[n] != new[n]]
    return SequenceMatcher(None, old, new).get_opcodes()


def _numbered(rows: list[int]) -> str:
    if len(rows) == 1:
        return f"row {rows[0]} was"
    more = f" and {len(rows) - _NAMED:,} more" if len(rows) > _NAMED else ""
    return f"rows {', '.join(map(str, rows[:_NAMED]))}{more} were"

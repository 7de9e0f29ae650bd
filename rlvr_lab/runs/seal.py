"""Finding edits to a run folder: by its seal once it has finished, and by its journal until then.

The seal holds a digest of each row, file and entry of run.json, so that a change can be named. The journal holds
those of what an unfinished run has written, so that an edit made before it resumes is not sealed as its own work.
Both find accidents and careless edits: whoever can edit a folder can forge either. Only a signature (signing.py)
ties a seal to someone.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from difflib import SequenceMatcher
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from rlvr_lab.runs.digests import digest, file_digest
from rlvr_lab.runs.folder import TABLES, TRAJECTORIES, read_rows

SEAL, JOURNAL = "seal.json", ".journal"
_NAMED = 5
_LITTER = (
    *(
        ".ipynb_checkpoints",
        ".DS_Store",
        "._*",
        "Thumbs.db",
        "desktop.ini",
        ".directory",
        "*:Zone.Identifier",
    ),
    *(".*.sw?", "*~", ".~*", "~$*", ".#*", "#*#"),
)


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


# A journal entry goes in before the write that it describes. So after a kill, each thing is as its last entry says
# or as the one before says.


def rows_entry(table: str, rows: Iterable[dict[str, Any]], *, appended: bool) -> dict[str, Any]:
    return {"name": f"{table}.jsonl", "appended": appended, "marks": [digest(row)[:16] for row in rows]}


def file_entry(name: str, sha256: str) -> dict[str, Any]:
    return {"name": name, "appended": False, "marks": [sha256[:16]]}


def info_entry(info: dict[str, Any]) -> dict[str, Any]:
    return file_entry("run.json", digest(info | {"status": None}))


def table_entries(path: Path, tables: Iterable[str] = TABLES) -> Iterator[dict[str, Any]]:
    """Of the tables as they are."""
    for table in tables:
        yield rows_entry(table, (row for row, _ in read_rows(path / f"{table}.jsonl")), appended=False)


def replay_journal(path: Path) -> tuple[list[dict[str, Any]], list[str]]:
    """Entries for the folder as it is, and each thing in it that the run did not write.

    Rows that are lost from a table's end are no edit: they are made again.
    """
    now: dict[str, list[str]] = defaultdict(list)
    before: dict[str, list[str]] = defaultdict(list)
    for entry, _ in read_rows(path / JOURNAL):
        name = entry["name"]
        if entry["appended"]:
            now[name] += entry["marks"]
        else:
            before[name], now[name] = now[name], entry["marks"]
    found = [*table_entries(path), info_entry(json.loads((path / "run.json").read_bytes()))]
    files = now.keys() - {entry["name"] for entry in found}
    found += [file_entry(name, file_digest(path / name)) for name in files if (path / name).is_file()]
    edited = []
    for name, marks in ((entry["name"], entry["marks"]) for entry in found):
        if marks not in (now[name][: len(marks)], before[name][: len(marks)]):
            row = next(n for n, mark in enumerate(marks, 1) if [mark] != now[name][n - 1 : n])
            edited.append(f"{name}, row {row}" if name.endswith(".jsonl") else name)
    return found, edited

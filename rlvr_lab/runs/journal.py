"""What an unfinished run has written, so that an edit made before it resumes is not sealed as its own work.

An entry goes in before the write that it describes. So after a kill, each thing is as its last entry says or as
the one before says. Like the seal, this finds accidents and careless edits: whoever edits can also forge it.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from rlvr_lab.runs.digests import digest, file_digest
from rlvr_lab.runs.folder import TABLES, read_rows

JOURNAL = ".journal"
_Marks = list[str]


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


def reopened(path: Path) -> tuple[list[dict[str, Any]], list[str]]:
    """Entries for the folder as it is, and each thing in it that the run did not write.

    Rows that are lost from a table's end are no edit: they are made again.
    """
    now: dict[str, _Marks] = defaultdict(list)
    before: dict[str, _Marks] = defaultdict(list)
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

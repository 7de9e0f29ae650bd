"""From whatever the user names (a file, a hub id, objects in memory) to rows."""

import difflib
import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Collection
from itertools import islice
from pathlib import Path
from typing import Any

from rlvr_lab.errors import InputError
from rlvr_lab.tasks import rows
from rlvr_lab.tasks.folders import holds_harbor_tasks
from rlvr_lab.tasks.records import read_json, read_objects, read_parquet
from rlvr_lab.tasks.rows import Table, check_size
from rlvr_lab.tasks.saved import is_saved_csv
from rlvr_lab.tasks.sheets import read_delimited, read_saved_csv
from rlvr_lab.tasks.workbook import read_workbook

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".xlsx", ".parquet")
USUAL_CONFIGS = {"openai/gsm8k": "main"}
_HUB_ID = re.compile(r"(\w[\w.-]*)/(\w[\w.-]*)(?::([^:]*))?(?::([^:]+))?")


def read_source(source: Any, known: Collection[str]) -> Table:
    """Read a file or objects in memory. `known` holds the column names by which a header is recognised."""
    if not isinstance(source, str | os.PathLike):
        return read_objects(source)
    name, sheet = os.fspath(source), None
    if holds_harbor_tasks(source):
        raise InputError(
            f"{name} holds agent tasks, which are graded on a machine's files and not on a completion. "
            "Run them with `rlvr-lab eval`, or read them with load_harbor_tasks."
        )
    if book := re.fullmatch(r"(.+\.xlsx):(.+)", name, re.IGNORECASE):
        name, sheet = book.groups()
    path = Path(os.path.expanduser(name))  # noqa: PTH111 - Path.expanduser raises on Excel's "~$name".
    if not os.path.exists(path):  # noqa: PTH110 - Path.exists raises on a name that is too long.
        raise InputError(f"There is no file {name}. {_nearest(path)}")
    if path.is_dir():
        raise InputError(f"{name} is a folder. Name a file in it.")
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix not in SUFFIXES:
        raise InputError(f"{name} is not a kind of file that can be read. Save it as {', '.join(SUFFIXES)}.")
    data = _read_bytes(name, path)
    if suffix == ".xlsx":
        return read_workbook(name, data, known, sheet)
    if suffix == ".parquet":
        return read_parquet(name, data)
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding=json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f'{name}, line {line} is not UTF-8 text. Save it as UTF-8 ("CSV UTF-8" in Excel).'
        ) from None
    if suffix == ".csv" and is_saved_csv(data, text):
        return read_saved_csv(name, text)
    if suffix in (".csv", ".tsv"):
        return read_delimited(name, text, known, usual="," if suffix == ".csv" else "\t")
    return read_json(name, text, known)


def _nearest(path: Path) -> str:
    try:
        close = difflib.get_close_matches(path.name, [other.name for other in path.parent.iterdir()], 1, 0.8)
    except (OSError, ValueError):
        close = []
    return f"Did you mean {path.parent / close[0]}?" if close else "Check the path."


def _read_bytes(name: str, path: Path) -> bytes:
    try:
        check_size(name, size=path.stat().st_size)
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            if isinstance(file, gzip.GzipFile):  # Seeking unpacks it and keeps nothing.
                check_size(name, size=file.seek(rows.MAX_BYTES + 1))
                file.rewind()
            data = file.read(-1 if path.is_file() else rows.MAX_BYTES + 1)  # A pipe has no size.
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {name} ({error}). Check that it is whole and yours to read.") from None
    check_size(name, size=len(data))
    return data


def is_hub_id(source: object) -> bool:
    """`owner/name`, unless it could be a mistyped path: a private file's name must not leave the machine."""
    parts = _HUB_ID.fullmatch(source) if isinstance(source, str) else None
    return bool(parts and not Path(parts[1]).exists() and not re.search(r"\.[A-Za-z]\w*$", parts[2]))


def read_hub(source: str, split: str | None, limit: int | None) -> Table:
    """Read `owner/name[:config[:split]]`. With no split named, that is `train` or the only one."""
    import datasets

    name, config, named_split = [*source.split(":"), "", ""][:3]
    if split and named_split and split != named_split:
        raise InputError(f"{source} names the split {named_split}, but {split} was asked for. Name one.")
    try:
        splits = datasets.load_dataset(name, config or USUAL_CONFIGS.get(name))
    except Exception as error:  # The hub, the network and each format have errors of their own.
        reason = " ".join(str(error).split())[:300]
        raise InputError(
            f"{source} is not a file here, and the Hugging Face hub did not supply it ({reason}). "
            "Check the network and the id, which is owner/name[:config[:split]]."
        ) from error
    split = split or named_split or (next(iter(splits)) if len(splits) == 1 else "train")
    if split not in splits:
        raise InputError(f"{name} has no split {split!r}. Name one of: {', '.join(splits)}.")
    return Table(source, read_objects(islice(splits[split], limit), source).rows)

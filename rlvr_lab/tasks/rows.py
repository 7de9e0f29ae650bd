"""Rows as every reader hands them over, and the limits that all readers share."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from itertools import islice
from typing import Any

from rlvr_lab.errors import InputError

MAX_BYTES = 256 * 2**20
MAX_ROWS = 1_000_000
MAX_DEPTH = 50
VALUE_BYTES = 8
"""What a cell or an item of a list counts for at the least, however well its file packs it."""
TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep. Flatten it."


@dataclass(frozen=True)
class Row:
    where: str
    """Where a person would look for it: `tasks.csv, line 7`."""
    cells: dict[str, Any]


@dataclass(frozen=True)
class Table:
    name: str
    rows: list[Row]
    in_memory: bool = False
    """Its reader is a Python caller, to whom a command-line flag is no help."""
    is_sheet: bool = False
    """A person or a spreadsheet may have written it, so its text may be damaged or in another locale."""
    semicolons: bool = False


@dataclass(frozen=True, slots=True)
class Written:
    """A value whose spelling matters: JSON's `1.10`, or a spreadsheet's 7 shown as `007`."""

    value: Any
    text: str = ""
    doubt: str = ""
    """Why what was typed cannot be recovered. Only a column that must be text is refused for it."""


@lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """What two spellings of one column share: `Ground Truth` and `ground_truth`."""
    return re.sub(r"[\s_-]+", "_", name.replace("\ufeff", "").strip().casefold())


def check_size(name: str, *, size: int = 0, rows: int = 0) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{name} holds more than the limit of {MAX_BYTES // 2**20} MB. Split it into parts.")
    if rows > MAX_ROWS:
        raise InputError(f"{name} holds more than the limit of {MAX_ROWS:,} rows. Split it into parts.")


def fits(*, size: int = 0, rows: int = 0) -> bool:
    """For a quick upper bound, which spares most sources an exact count."""
    return size <= MAX_BYTES and rows <= MAX_ROWS


def check_count(name: str, items: Iterable[object]) -> None:
    """Count rows without keeping any."""
    check_size(name, rows=sum(1 for _ in islice(items, MAX_ROWS + 1)))


def plain(value: Any, where: str, depth: int = 0) -> Any:
    """A cell as ordinary Python: no wrappers, no arrays, and None for NaN."""
    if value is None or type(value) in (str, int, bool):
        return value
    if depth > MAX_DEPTH:
        raise InputError(f"{where} {TOO_DEEP}")
    if isinstance(value, Written):
        return value.value
    if isinstance(value, float):
        return None if math.isnan(value) else float(value)
    if isinstance(value, Mapping):
        return {key: plain(item, where, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item, where, depth + 1) for item in value]
    if type(value).__module__ == "numpy":
        # Widening a float32 would turn 0.1 into 0.10000000149.
        is_float = value.ndim == 0 and value.dtype.kind == "f"
        return plain(float(str(value)) if is_float else value.tolist(), where, depth + 1)
    return value


def digits(number: float | Decimal) -> str:
    """A number as a person writes it: 18 for 18.0, and 0.00001 for 1e-05."""
    return f"{Decimal(str(number)).normalize():f}"

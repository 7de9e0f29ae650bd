"""Sources whose rows name their own columns: JSON, JSON Lines, Parquet and Python objects."""

import io
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sized
from typing import Any

from rlvr_lab.errors import InputError
from rlvr_lab.tasks.parquet import check_unpacked_size
from rlvr_lab.tasks.rows import (
    TOO_DEEP,
    VALUE_BYTES,
    Row,
    Table,
    Written,
    check_count,
    check_size,
    column_key,
    fits,
)
from rlvr_lab.tasks.task import Task

_SPACE = re.compile(r"[\s\ufeff]*")
_STRING_OR_REST = re.compile(r'"(?:[^"\\]++|\\.)*+"?|([^"]++)', re.DOTALL)


def read_json(name: str, text: str, known: Collection[str]) -> Table:
    """JSON Lines, a JSON list, or an object around one list, whatever the file's suffix says."""
    if not fits(size=_values_size(text, 0, len(text))):  # Then leave out the commas that are inside strings.
        size = 0
        for piece in _STRING_OR_REST.finditer(text):
            size += _values_size(text, *piece.span()) if piece.lastindex else 0
            check_size(name, size=size)
    if not fits(rows=text.count("{")):
        check_size(name, rows=text.count("}\n{"))
        check_count(name, _json_values(name, text))
    rows = [_row(where, value) for where, value in _json_values(name, text)]
    if len(rows) == 1 and not any(column_key(key) in known for key in rows[0].cells):
        lists = [v for v in rows[0].cells.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
        if len(lists) == 1:
            check_size(name, rows=len(lists[0]))
            rows = [_row(f"{name}, item {n}", item) for n, item in enumerate(lists[0], 1)]
    return Table(name, rows)


def _values_size(text: str, start: int, end: int) -> int:
    """A list or an object counts for four values."""
    commas, lists, objects = (text.count(mark, start, end) for mark in ",[{")
    return VALUE_BYTES * (commas + 3 * (lists + objects))


def _json_values(name: str, text: str) -> Iterator[tuple[str, Any]]:
    # Decoding one value at a time is what gives each row its line, even inside a list.
    decoder = json.JSONDecoder(object_pairs_hook=_object, parse_float=str.encode, parse_int=_integer)
    line, counted, at = 1, 0, _skip(text, 0)
    in_list = text.startswith("[", at)
    at = _skip(text, at + in_list)
    while at < len(text) and not (in_list and text[at] == "]"):
        line, counted = line + text.count("\n", counted, at), at
        where = f"{name}, line {line}"
        try:
            value, at = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            near = text[max(at, error.pos - 15) : error.pos + 15].strip()
            raise InputError(
                f"{where} is not valid JSON ({error.msg}: line {error.lineno}, near {near!r}). "
                "Fix or remove that row."
            ) from None
        except RecursionError:
            raise InputError(f"{where} {TOO_DEEP}") from None
        except InputError as error:
            raise InputError(f"{where} {error}") from None
        yield where, value
        at = _skip(text, at)
        at = _skip(text, at + text.startswith(",", at))
    if in_list and text[at:].strip() != "]":
        raise InputError(
            f"{name} starts a JSON list that does not end where the file does (after line {line}). "
            "Write one list of objects, or one object a line."
        )


def _skip(text: str, at: int) -> int:
    return _SPACE.match(text, at).end()  # type: ignore[union-attr]


def _cell(value: Any) -> Any:
    """The decoder gives a float as bytes. Its spelling is kept only where it may be a whole cell."""
    if isinstance(value, bytes):
        return Written(float(value), value.decode())
    if isinstance(value, list):
        for index, item in enumerate(value):
            value[index] = float(item) if isinstance(item, bytes) else _cell(item)
    return value


def _integer(text: str) -> int | str:
    return int(text) if len(text) <= 4000 else text  # Python refuses to convert many more digits.


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise InputError(f"has the key {key!r} twice. Keep one.")
        found[key] = _cell(value)
    return found


def task_cells(task: Task) -> dict[str, Any]:
    own = {key: cell for key, cell in vars(task).items() if key != "meta" and cell is not None}
    return {**task.meta, **own}


def _row(where: str, value: object) -> Row:
    if isinstance(value, Task):
        return Row(where, task_cells(value))
    if not isinstance(value, Mapping):
        raise InputError(
            f'{where} has no named columns. Write each row like {{"prompt": ..., "answer": ...}}.'
        )
    return Row(where, {str(key): cell for key, cell in value.items()})


def _numbered(name: str, items: Iterable[object]) -> list[Row]:
    rows = []
    for number, item in enumerate(items, 1):
        check_size(name, rows=number)
        rows.append(_row(f"{name}, row {number}", item))
    return rows


def _check_unique(name: str, columns: Iterable[object]) -> None:
    try:
        _object([(str(column), None) for column in columns])
    except InputError as error:
        raise InputError(f"{name} {error}") from None


def read_parquet(name: str, data: bytes) -> Table:
    import pyarrow
    import pyarrow.parquet

    try:
        check_unpacked_size(name, data)
        batches = pyarrow.parquet.ParquetFile(io.BytesIO(data)).iter_batches(batch_size=256)
        return Table(name, _numbered(name, _arrow_rows(name, batches)))
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{name} is not a readable Parquet file ({error}). Save it again.") from None


def _arrow_rows(name: str, batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        _check_unique(name, batch.schema.names)
        # A float32 goes by way of its text, or 0.1 would become 0.10000000149.
        columns = [c.cast("string").cast("float64") if c.type == "float32" else c for c in batch.columns]
        for cells in zip(*(column.to_pylist() for column in columns), strict=True):
            yield dict(zip(batch.schema.names, cells, strict=True))


def read_objects(source: Any, name: str = "The data") -> Table:
    """A DataFrame, a `datasets.Dataset`, or any iterable of Tasks or dicts."""
    if isinstance(source, Sized):
        check_size(name, rows=len(source))
    if hasattr(source, "itertuples"):
        _check_unique(name, source.columns)
        columns = {
            key: [None if gap else cell for cell, gap in zip(column.array, column.isna(), strict=True)]
            for key, column in source.items()
        }
        items: Iterable[object] = (
            dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)
        )
    elif isinstance(source, Mapping | bytes) or not isinstance(source, Iterable):
        raise InputError(
            f"Cannot read rows from a {type(source).__name__}. "
            "Pass a path, a list of Tasks or dicts, a DataFrame, or one split of a data set."
        )
    elif hasattr(source, "with_format"):
        items = _arrow_rows(name, source.with_format("arrow").iter(batch_size=1000))
    else:
        items = source
    return Table(name, _numbered(name, items), in_memory=True)

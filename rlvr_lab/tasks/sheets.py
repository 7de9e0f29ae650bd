"""Sources with a header row: CSV and TSV, and what they share with workbooks."""

import contextlib
import csv
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from rlvr_lab.errors import InputError
from rlvr_lab.tasks.rows import MAX_BYTES, VALUE_BYTES, Row, Table, check_count, check_size, column_key, fits
from rlvr_lab.tasks.saved import from_csv, unguarded

Line = tuple[int, list[Any]]
"""The line on which a row starts, and its cells."""

HEADER_WITHIN = 20
_LINE = re.compile(r"[^\n]*+\n|[^\n]++")


def is_blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def filled(cells: list[Any]) -> int:
    return sum(not is_blank(cell) for cell in cells)


def find_header(top: list[Line], known: Collection[str]) -> tuple[int, int]:
    """Which of the first rows is the header, and how many of its names we know. Above it is a title."""
    hits = [len({column_key(str(cell)) for cell in cells}.intersection(known)) for _, cells in top]
    best = hits.index(max(hits))
    # One familiar word could be a cell of data, so then only narrower rows may be passed over as a title.
    narrower = all(filled(cells) < max(2, filled(top[best][1])) for _, cells in top[:best])
    if hits[best] > 1 or (hits[best] and narrower):
        return best, hits[best]
    return next((index for index, (_, cells) in enumerate(top) if filled(cells) > 1), 0), 0


def under_header(name: str, lines: Iterable[Line], *, unit: str, too_wide: str, pad: bool = False) -> Table:
    """Name each cell by the first line, which is the header. With `pad`, a short row ends in blanks."""
    lines = iter(lines)
    number, header = next(lines)
    names = ["" if cell is None else str(cell).strip() for cell in header]
    while names and not names[-1]:
        names.pop()
    columns = [column or f"column {index}" for index, column in enumerate(names, 1)]
    seen = set()
    for column in columns:
        if column in seen:
            raise InputError(f"{name}, {unit} {number} has two columns named {column!r}. Rename one.")
        seen.add(column)
    rows = []
    for number, cells in lines:
        where = f"{name}, {unit} {number}"
        if filled(cells[len(columns) :]):
            raise InputError(f"{where} has more cells than the header's {len(columns)}. {too_wide}")
        if cells != header:  # Files joined end to end repeat their header.
            padding = [None] * (len(columns) - len(cells)) if pad else []
            rows.append(Row(where, dict(zip(columns, cells + padding, strict=False))))
        check_size(name, rows=len(rows))
    return Table(name, rows)


def read_delimited(name: str, text: str, known: Collection[str], *, usual: str) -> Table:
    """The delimiter is the one under which the header makes most sense; `usual` wins a tie."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    choices = []
    for delimiter in dict.fromkeys(usual + ",;\t|"):
        top: list[Line] = []
        with contextlib.suppress(InputError):  # The right delimiter meets any real fault again below.
            top.extend(islice(_lines(name, text[: 2**20], delimiter), HEADER_WITHIN))
        if top:
            index, hits = find_header(top, known)
            choices.append((hits, filled(top[index][1]), delimiter, top[index]))
    if not choices:
        list(_lines(name, text, usual))
        return Table(name, [])
    _, _, delimiter, (start, header) = max(choices, key=lambda choice: choice[:2])

    # A space after the delimiter is a style if the header has it. Otherwise it may be a completion's indent.
    spaced = any(cell.startswith(" ") for cell in header[1:])
    _check_limits(name, text, delimiter, _lines(name, text, delimiter, spaced=spaced), skip=start)
    lines = (
        (number, list(map(unguarded, cells)))
        for number, cells in _lines(name, text, delimiter, spaced=spaced)
        if number >= start
    )
    too_wide = f"Put double quotes around a cell that holds {delimiter!r}."
    table = under_header(name, lines, unit="line", too_wide=too_wide)
    return replace(table, is_sheet=True, semicolons=delimiter == ";")


def read_saved_csv(name: str, text: str) -> Table:
    _check_limits(name, text, ",", from_csv(text), skip=1)
    lines = (line for line in from_csv(text) if any(cell is not None for cell in line[1]))
    return under_header(name, lines, unit="line", too_wide="Put double quotes around a cell that holds ','.")


def _check_limits(name: str, text: str, delimiter: str, lines: Iterable[Line], *, skip: int) -> None:
    check_size(name, size=VALUE_BYTES * text.count(delimiter))
    if not fits(rows=text.count("\n")):
        check_count(name, (number for number, _ in lines if number > skip))


def _lines(name: str, text: str, delimiter: str, *, spaced: bool = False) -> Iterator[Line]:
    lines = (
        line[0] for line in _LINE.finditer(text)
    )  # StringIO would copy the text at four bytes a character.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    start = 1
    try:
        for cells in reader:
            if filled(cells):
                yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{name}, line {start} has a stray or unclosed quote ({error}). "
            'Put quotes around the whole cell, and write a quote inside it as "".'
        ) from None

"""Sources with a header row: CSV, TSV and Excel workbooks, and the cells of the tables that `save_table` writes."""

import codecs
import contextlib
import csv
import datetime
import io
import json
import re
import warnings
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from fractions import Fraction
from functools import cache, partial
from itertools import islice
from typing import Any

from rlvr_lab.errors import InputError
from rlvr_lab.tasks.damage import RETYPE
from rlvr_lab.tasks.tables import (
    MAX_BYTES,
    VALUE_BYTES,
    Row,
    Table,
    Written,
    check_count,
    check_size,
    column_key,
    digits,
    fits,
)

_Line = tuple[int, list[Any]]
"""The line on which a row starts, and its cells."""

_HEADER_WITHIN = 20
_TEXT_LINE = re.compile(r"[^\n]*+\n|[^\n]++")
_LAST_ROW = 2**20
_NUMBER_FORMAT = re.compile(r"(?P<commas>#,##)?(?P<whole>0+)(?:\.(?P<places>0+))?%?")


def _find_header(top: list[_Line], known: Collection[str]) -> tuple[int, int]:
    """Which of the first rows is the header, and how many of its names we know. Above it is a title."""
    hits = [len({column_key(str(cell)) for cell in cells}.intersection(known)) for _, cells in top]
    best = hits.index(max(hits))
    # One familiar word could be a cell of data, so then only narrower rows may be passed over as a title.
    narrower = all(_filled(cells) < max(2, _filled(top[best][1])) for _, cells in top[:best])
    if hits[best] > 1 or (hits[best] and narrower):
        return best, hits[best]
    return next((index for index, (_, cells) in enumerate(top) if _filled(cells) > 1), 0), 0


def _under_header(name: str, lines: Iterable[_Line], *, unit: str, too_wide: str, pad: bool = False) -> Table:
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
        if _filled(cells[len(columns) :]):
            raise InputError(f"{where} has more cells than the header's {len(columns)}. {too_wide}")
        if cells != header:  # Files joined end to end repeat their header.
            padding = [None] * (len(columns) - len(cells)) if pad else []
            rows.append(Row(where, dict(zip(columns, cells + padding, strict=False))))
        check_size(name, rows=len(rows))
    return Table(name, rows)


def _filled(cells: list[Any]) -> int:
    return sum(not _is_blank(cell) for cell in cells)


def _is_blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


# CSV and TSV


def read_delimited(name: str, text: str, known: Collection[str], *, usual: str) -> Table:
    """The delimiter is the one under which the header makes most sense; `usual` wins a tie."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    choices = []
    for delimiter in dict.fromkeys(usual + ",;\t|"):
        top: list[_Line] = []
        with contextlib.suppress(InputError):  # The right delimiter meets any real fault again below.
            top.extend(islice(_delimited_lines(name, text[: 2**20], delimiter), _HEADER_WITHIN))
        if top:
            index, hits = _find_header(top, known)
            choices.append((hits, _filled(top[index][1]), delimiter, top[index]))
    if not choices:
        list(_delimited_lines(name, text, usual))
        return Table(name, [])
    _, _, delimiter, (start, header) = max(choices, key=lambda choice: choice[:2])

    # A space after the delimiter is a style if the header has it. Otherwise it may be a completion's indent.
    spaced = any(cell.startswith(" ") for cell in header[1:])
    _check_limits(name, text, delimiter, _delimited_lines(name, text, delimiter, spaced=spaced), skip=start)
    lines = (
        (number, list(map(_unguarded, cells)))
        for number, cells in _delimited_lines(name, text, delimiter, spaced=spaced)
        if number >= start
    )
    too_wide = f"Put double quotes around a cell that holds {delimiter!r}."
    table = _under_header(name, lines, unit="line", too_wide=too_wide)
    return replace(table, is_sheet=True, semicolons=delimiter == ";")


def _delimited_lines(name: str, text: str, delimiter: str, *, spaced: bool = False) -> Iterator[_Line]:
    # StringIO would copy the text at four bytes a character.
    lines = (line[0] for line in _TEXT_LINE.finditer(text))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    start = 1
    try:
        for cells in reader:
            if _filled(cells):
                yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{name}, line {start} has a stray or unclosed quote ({error}). "
            'Put quotes around the whole cell, and write a quote inside it as "".'
        ) from None


def _check_limits(name: str, text: str, delimiter: str, lines: Iterable[_Line], *, skip: int) -> None:
    check_size(name, size=VALUE_BYTES * text.count(delimiter))
    if not fits(rows=text.count("\n")):
        check_count(name, (number for number, _ in lines if number > skip))


def _unguarded(cell: str) -> str:
    """Without the apostrophe that any program puts before a would-be formula. In `'-' is a dash` it is a quote."""
    is_guard = cell.startswith("'") and _FORMULA.match(cell) and not re.match(r"'[^']*'(?!\w)", cell)
    return cell[1:] if is_guard else cell


# Excel workbooks, in which a cell's type and format hold part of what its author typed


def read_workbook(name: str, data: bytes, known: Collection[str], sheet: str | None) -> Table:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            check_size(name, size=sum(member.file_size for member in archive.infolist()))
        with warnings.catch_warnings(action="ignore"):  # openpyxl lists the styling that it does not load.
            return _read_sheet(name, data, known, sheet)
    except InputError:
        raise
    except Exception as error:  # A damaged workbook can fail anywhere in zipfile, XML or openpyxl.
        raise InputError(
            f"{name} is not a readable workbook ({error}). Save it again as .xlsx, with no password."
        ) from error


def _read_sheet(name: str, data: bytes, known: Collection[str], wanted: str | None) -> Table:
    import openpyxl

    @cache
    def computed() -> Any:
        """What the formulas came to. openpyxl gives either formulas or results, so this is a second pass."""
        return openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)

    book = openpyxl.load_workbook(io.BytesIO(data), read_only=True)
    is_saved = book.properties.creator == CREATOR
    read = partial(_sheet_lines, name, computed=computed, value=_saved_value if is_saved else _cell_value)
    if wanted and wanted not in book.sheetnames:
        raise InputError(f"{name} has no sheet {wanted!r}. Name one of: {', '.join(book.sheetnames)}.")
    sheets = [book[wanted]] if wanted else [s for s in book.worksheets if s.sheet_state == "visible"]
    tops = {sheet.title: list(islice(read(sheet), _HEADER_WITHIN)) for sheet in sheets}
    headers = {title: _find_header(top, known) for title, top in tops.items() if top}
    titles = [title for title, (_, hits) in headers.items() if hits] or list(headers)
    if not titles:
        return Table(name, [])
    if len(titles) > 1:
        raise InputError(f"{name} has several sheets ({', '.join(titles)}). Name one: {name}:{titles[0]}.")
    lines = islice(read(book[titles[0]]), headers[titles[0]][0], None)
    table = _under_header(name, lines, unit="row", too_wide="Give that column a name, or clear it.", pad=True)
    return replace(table, is_sheet=not is_saved)


def _sheet_lines(
    name: str, sheet: Any, *, computed: Callable[[], Any], value: Callable[[Any], Any]
) -> Iterator[_Line]:
    results, size, width = _numbered_rows(lambda: computed()[sheet.title]), 0, 0
    for number, row in _numbered_rows(lambda: sheet):
        if number > _LAST_ROW:
            check_size(name, rows=number)
        cells = list(map(value, row))
        if formulas := [index for index, cell in enumerate(row) if cell.data_type == "f"]:
            found = next(result for at, result in results if at == number)
            for index in formulas:
                cells[index] = _formula_result(row[index], found[index])
        # The file holds a repeated text once, and nothing for the gap before a far cell.
        size += VALUE_BYTES * len(cells) + sum(len(cell) for cell in cells if isinstance(cell, str))
        if count := _filled(cells):
            width = max(width, len(cells) if count > 1 else 0)
            size += VALUE_BYTES * max(0, width - len(cells))
            yield number, cells
        check_size(name, size=size)


def _numbered_rows(find_sheet: Callable[[], Any]) -> Iterator[tuple[int, tuple[Any, ...]]]:
    sheet = find_sheet()
    sheet.reset_dimensions()  # Some programs record too small a size, which would hide rows.
    yield from enumerate(sheet.iter_rows(), 1)


def _formula_result(formula: Any, result: Any) -> Any:
    if result.value is None and result.data_type == "n":
        doubt = "is a formula with no saved result. Open the workbook in a spreadsheet and save it."
        return Written(formula.value, doubt=doubt)
    return _cell_value(result)


def _saved_value(cell: Any) -> Any:
    """A cell that `save_table` wrote, or else one that has been typed in since."""
    if cell.data_type == "s" and isinstance(cell.value, str):
        return _from_saved_text(cell.value)
    is_plain_number = isinstance(cell.value, int | float) and abs(cell.value) < 1e15
    return cell.value if is_plain_number and cell.number_format == "General" else _cell_value(cell)


def _cell_value(cell: Any) -> Any:
    value = cell.value
    if cell.data_type == "e":
        return Written(value, doubt=f"is the spreadsheet error {value}. Fix the cell.")
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        doubt = f"is stored as a date or time ({value}), as happens to 1/2 and 3:4. {RETYPE}"
        return Written(str(value), doubt=doubt)
    if isinstance(value, str):
        return value.replace("_x000D_", "").replace("\r\n", "\n")
    if isinstance(value, bool) or not isinstance(value, int | float):
        return value
    if abs(value) >= 1e15:
        return Written(value, doubt=f"is a number of which a spreadsheet keeps only 15 digits. {RETYPE}")
    return Written(value, _as_shown(Decimal(f"{value:.15g}"), cell.number_format or ""))


def _as_shown(number: Decimal, style: str) -> str:
    """The number as the sheet shows it (007, 1,000, 50%, 1/3), unless that would round it."""
    style = re.sub(r'"[^"]*"|[\\_].', "", style.split(";")[0]).strip()
    if "?/" in style:
        fraction = Fraction(number).limit_denominator(9999)
        return str(fraction) if abs(fraction - Fraction(number)) < 1e-12 else digits(number)
    sign = "%" if "%" in style else ""
    number *= 100 if sign else 1
    if parts := _NUMBER_FORMAT.fullmatch(style):
        places = len(parts["places"] or "")
        width = len(parts["whole"]) + (places and places + 1) + (number < 0)
        if round(number, places) == number:
            return f"{number:0{width}{',' if parts['commas'] else ''}.{places}f}{sign}"
    return digits(number) + sign


# Tables that `save_table` writes: no cell is a formula, and each reads back as it was

CREATOR = "rlvr-lab"
"""The author of such a workbook."""

_FORMULA = re.compile(r"'*+(?![-+]?\d+(?:\.\d+)?\Z)(?:\s*+[-=+@＝＋－＠]|[\t\r])")
_UNWRITABLE = re.compile("[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]")
_ESCAPE = re.compile(r"\\u(00[01][0-9a-f]|d[89a-f][0-9a-f]{2}|fff[ef]|0020|005c)")
_JSON = re.compile(r"(?:[\[{].*[\]}]|-?\d{16,}|-?\d[\d.]*e\+\d+|-?\d{16}\.\d|-?Infinity) ", re.DOTALL)
_CSV_CELL = r'"(?:[^"\r]++|"")*+"|-?(?:0|[1-9]\d{0,14})(?:\.\d+)?(?:e-\d+)?|True|False|'
_CSV = re.compile(rf'"(?:[^"\r]++|"")*+"(?:[,\n](?:{_CSV_CELL}))*+(?<=\n)')
_CSV_CELL_AND_END = re.compile(rf"({_CSV_CELL})([,\n])")


def to_cell(value: Any) -> str | int | float | None:
    """A list, a dict or a number too long for a spreadsheet becomes its JSON and then one space.

    In text, a character that a workbook cannot hold is escaped as in JSON.
    """
    if value is None or (isinstance(value, int | float) and abs(value) < 1e15):
        return value
    if isinstance(value, dict | list | tuple | int | float):
        return _UNWRITABLE.sub(_escaped, json.dumps(value, ensure_ascii=False, default=str)) + " "
    text = _UNWRITABLE.sub(_escaped, _ESCAPE.sub(lambda found: rf"\u005cu{found[1]}", str(value)))
    return text[:-1] + r"\u0020" if _JSON.fullmatch(text) else text


def _escaped(character: re.Match[str]) -> str:
    return rf"\u{ord(character[0]):04x}"


def _from_saved_text(text: str) -> Any:
    if _JSON.fullmatch(text):
        with suppress(ValueError, RecursionError):
            return json.loads(text)
    return _ESCAPE.sub(lambda found: chr(int(found[1], 16)), text)


def to_csv(rows: list[list[Any]]) -> bytes:
    """Text is quoted, and gets an apostrophe if it may be a formula."""

    def field(cell: Any) -> str:
        if not isinstance(cell, str):
            return "" if cell is None else repr(cell)
        # Always quoted, or a program that splits at semicolons would find a formula after one.
        return '"' + "'" * bool(_FORMULA.match(cell)) + cell.replace('"', '""') + '"'

    return "".join(",".join(map(field, row)) + "\n" for row in rows).encode("utf-8-sig")


def is_saved_csv(data: bytes, text: str) -> bool:
    """No spreadsheet writes a byte-order mark with bare line feeds and all its text in quotes."""
    return data.startswith(codecs.BOM_UTF8) and b"\r" not in data and bool(_CSV.fullmatch(text))


def read_saved_csv(name: str, text: str) -> Table:
    _check_limits(name, text, ",", _saved_csv_lines(text), skip=1)
    lines = (line for line in _saved_csv_lines(text) if any(cell is not None for cell in line[1]))
    return _under_header(name, lines, unit="line", too_wide="Put double quotes around a cell that holds ','.")


def _saved_csv_lines(text: str) -> Iterator[tuple[int, list[Any]]]:
    """Each row and its line. The csv module cannot say which cells were quoted before Python 3.12."""
    cells: list[Any] = []
    start = line = 1
    for found in _CSV_CELL_AND_END.finditer(text):
        field, end = found.groups()
        if field.startswith('"'):
            cell = field[1:-1].replace('""', '"')
            cells.append(_from_saved_text(cell.removeprefix("'") if _FORMULA.match(cell) else cell))
        else:
            cells.append(json.loads(field.lower() or "null"))
        line += found[0].count("\n")
        if end == "\n":
            yield start, cells
            start, cells = line, []

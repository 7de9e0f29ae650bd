"""Excel workbooks, in which a cell's type and format hold part of what its author typed."""

import datetime
import io
import re
import warnings
import zipfile
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from decimal import Decimal
from fractions import Fraction
from functools import cache, partial
from itertools import islice
from typing import Any

from rlvr_lab.errors import InputError
from rlvr_lab.tasks import saved
from rlvr_lab.tasks.damage import RETYPE
from rlvr_lab.tasks.rows import VALUE_BYTES, Table, Written, check_size, digits
from rlvr_lab.tasks.sheets import HEADER_WITHIN, Line, filled, find_header, under_header

_LAST_ROW = 2**20
_NUMBER_FORMAT = re.compile(r"(?P<commas>#,##)?(?P<whole>0+)(?:\.(?P<places>0+))?%?")


def read_workbook(name: str, data: bytes, known: Collection[str], sheet: str | None) -> Table:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            check_size(name, size=sum(member.file_size for member in archive.infolist()))
        with warnings.catch_warnings(action="ignore"):  # openpyxl lists the styling that it does not load.
            return _read(name, data, known, sheet)
    except InputError:
        raise
    except Exception as error:  # A damaged workbook can fail anywhere in zipfile, XML or openpyxl.
        raise InputError(
            f"{name} is not a readable workbook ({error}). Save it again as .xlsx, with no password."
        ) from error


def _read(name: str, data: bytes, known: Collection[str], wanted: str | None) -> Table:
    import openpyxl

    @cache
    def computed() -> Any:
        """What the formulas came to. openpyxl gives either formulas or results, so this is a second pass."""
        return openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)

    book = openpyxl.load_workbook(io.BytesIO(data), read_only=True)
    is_saved = book.properties.creator == saved.CREATOR
    read = partial(_lines, name, computed=computed, value=_saved_value if is_saved else _value)
    if wanted and wanted not in book.sheetnames:
        raise InputError(f"{name} has no sheet {wanted!r}. Name one of: {', '.join(book.sheetnames)}.")
    sheets = [book[wanted]] if wanted else [s for s in book.worksheets if s.sheet_state == "visible"]
    tops = {sheet.title: list(islice(read(sheet), HEADER_WITHIN)) for sheet in sheets}
    headers = {title: find_header(top, known) for title, top in tops.items() if top}
    titles = [title for title, (_, hits) in headers.items() if hits] or list(headers)
    if not titles:
        return Table(name, [])
    if len(titles) > 1:
        raise InputError(f"{name} has several sheets ({', '.join(titles)}). Name one: {name}:{titles[0]}.")
    lines = islice(read(book[titles[0]]), headers[titles[0]][0], None)
    table = under_header(name, lines, unit="row", too_wide="Give that column a name, or clear it.", pad=True)
    return replace(table, is_sheet=not is_saved)


def _lines(
    name: str, sheet: Any, *, computed: Callable[[], Any], value: Callable[[Any], Any]
) -> Iterator[Line]:
    results, size, width = _numbered_rows(lambda: computed()[sheet.title]), 0, 0
    for number, row in _numbered_rows(lambda: sheet):
        if number > _LAST_ROW:
            check_size(name, rows=number)
        cells = list(map(value, row))
        if formulas := [index for index, cell in enumerate(row) if cell.data_type == "f"]:
            found = next(result for at, result in results if at == number)
            for index in formulas:
                cells[index] = _result(row[index], found[index])
        # The file holds a repeated text once, and nothing for the gap before a far cell.
        size += VALUE_BYTES * len(cells) + sum(len(cell) for cell in cells if isinstance(cell, str))
        if count := filled(cells):
            width = max(width, len(cells) if count > 1 else 0)
            size += VALUE_BYTES * max(0, width - len(cells))
            yield number, cells
        check_size(name, size=size)


def _numbered_rows(find_sheet: Callable[[], Any]) -> Iterator[tuple[int, tuple[Any, ...]]]:
    sheet = find_sheet()
    sheet.reset_dimensions()  # Some programs record too small a size, which would hide rows.
    yield from enumerate(sheet.iter_rows(), 1)


def _result(formula: Any, result: Any) -> Any:
    if result.value is None and result.data_type == "n":
        doubt = "is a formula with no saved result. Open the workbook in a spreadsheet and save it."
        return Written(formula.value, doubt=doubt)
    return _value(result)


def _saved_value(cell: Any) -> Any:
    """A cell that `save_table` wrote, or else one that has been typed in since."""
    if cell.data_type == "s" and isinstance(cell.value, str):
        return saved.from_text(cell.value)
    is_plain_number = isinstance(cell.value, int | float) and abs(cell.value) < 1e15
    return cell.value if is_plain_number and cell.number_format == "General" else _value(cell)


def _value(cell: Any) -> Any:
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

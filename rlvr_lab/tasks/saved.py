"""The cells of a table that `save_table` writes: never a formula, and read back as they were.

In text, a character that a workbook cannot hold is spelt `\\u001b`. A list, a dict or a number too long for a
spreadsheet is its JSON and then one space. In CSV, text is quoted, and gets an apostrophe if it may be a formula.
"""

import codecs
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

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
    if value is None or (isinstance(value, int | float) and abs(value) < 1e15):
        return value
    if isinstance(value, dict | list | tuple | int | float):
        return _UNWRITABLE.sub(_spelt, json.dumps(value, ensure_ascii=False, default=str)) + " "
    text = _UNWRITABLE.sub(_spelt, _ESCAPE.sub(lambda found: rf"\u005cu{found[1]}", str(value)))
    return text[:-1] + r"\u0020" if _JSON.fullmatch(text) else text


def _spelt(character: re.Match[str]) -> str:
    return rf"\u{ord(character[0]):04x}"


def from_text(text: str) -> Any:
    if _JSON.fullmatch(text):
        with suppress(ValueError, RecursionError):
            return json.loads(text)
    return _ESCAPE.sub(lambda found: chr(int(found[1], 16)), text)


def to_csv(rows: list[list[Any]]) -> bytes:
    def field(cell: Any) -> str:
        if not isinstance(cell, str):
            return "" if cell is None else repr(cell)
        # Always quoted, or a program that splits at semicolons would find a formula after one.
        return '"' + "'" * bool(_FORMULA.match(cell)) + cell.replace('"', '""') + '"'

    return "".join(",".join(map(field, row)) + "\n" for row in rows).encode("utf-8-sig")


def is_saved_csv(data: bytes, text: str) -> bool:
    """No spreadsheet writes a byte-order mark with bare line feeds and all its text in quotes."""
    return data.startswith(codecs.BOM_UTF8) and b"\r" not in data and bool(_CSV.fullmatch(text))


def from_csv(text: str) -> Iterator[tuple[int, list[Any]]]:
    """Each row and its line. The csv module cannot say which cells were quoted before Python 3.12."""
    cells: list[Any] = []
    start = line = 1
    for found in _CSV_CELL_AND_END.finditer(text):
        field, end = found.groups()
        if field.startswith('"'):
            cell = field[1:-1].replace('""', '"')
            cells.append(from_text(cell.removeprefix("'") if _FORMULA.match(cell) else cell))
        else:
            cells.append(json.loads(field.lower() or "null"))
        line += found[0].count("\n")
        if end == "\n":
            yield start, cells
            start, cells = line, []


def unguarded(cell: str) -> str:
    """Without the apostrophe that any program puts before a would-be formula. In `'-' is a dash` it is a quote."""
    is_guard = cell.startswith("'") and _FORMULA.match(cell) and not re.match(r"'[^']*'(?!\w)", cell)
    return cell[1:] if is_guard else cell

"""Tables for a spreadsheet program, in which a model's text stays text."""

import io
import os
import zipfile
from pathlib import Path
from typing import Any

import pandas as pd

from rlvr_lab.errors import InputError
from rlvr_lab.tasks import Task
from rlvr_lab.tasks.spreadsheets import CREATOR, to_cell, to_csv
from rlvr_lab.tasks.tables import plain, task_cells

_CELL_CHARACTERS, _SHEET_ROWS = 32_767, 1_048_575


def save_table(
    rows: pd.DataFrame | list[dict[str, Any]] | list[Task], path: str | Path, *, overwrite: bool = False
) -> Path:
    """Write rows as a table in which no cell becomes a formula. `load_tasks` and `grade` read it back as it was.

    Args:
        rows: Such as `run.rollouts`, what `grade` returns, or tasks.
        path: The file to write, which ends in .xlsx or .csv.
        overwrite: Whether to replace a file that is there and holds something else.
    """
    file = Path(path).expanduser()
    write = {".xlsx": _workbook, ".csv": to_csv}.get(file.suffix.lower())
    if write is None:
        raise InputError(f"{path} is not the name of a table. End it with .xlsx or .csv.")
    records = (
        [task_cells(row) if isinstance(row, Task) else row for row in rows]
        if isinstance(rows, list)
        else rows
    )
    frame = pd.DataFrame(records, dtype=object)
    table = [list(map(str, frame.columns)), *frame.to_numpy().tolist()]
    data = write([[_cell(value, file.name) for value in row] for row in table])
    try:
        if file.exists() and not overwrite:
            if _content(file.read_bytes()) == _content(data):
                return file
            raise InputError(
                f"{file} already holds something else. Name another file, or pass overwrite=True."
            )
        file.parent.mkdir(parents=True, exist_ok=True)
        _replace(file.resolve(), data)
    except OSError as error:
        raise InputError(f"Cannot write {file}: {error.strerror}. Name another file.") from None
    return file


def _cell(value: Any, where: str) -> Any:
    return None if pd.isna(value) is True else to_cell(plain(value, where))


def _content(data: bytes) -> object:
    """A workbook's parts, but for the one that holds the time of saving."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as book:
            return {
                part.filename: part.CRC for part in book.infolist() if part.filename != "docProps/core.xml"
            }
    except zipfile.BadZipFile:
        return data


def _replace(file: Path, data: bytes) -> None:
    """A full disk or Ctrl-C leaves the earlier file whole."""
    draft = file.with_name(f".{file.name}.{os.getpid()}")
    try:
        draft.write_bytes(data)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


def _workbook(cells: list[list[Any]]) -> bytes:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    longest = max((len(cell) for row in cells for cell in row if isinstance(cell, str)), default=0)
    if longest > _CELL_CHARACTERS or len(cells) > _SHEET_ROWS:
        raise InputError(
            f"A workbook holds {_SHEET_ROWS:,} rows, and {_CELL_CHARACTERS:,} characters in a cell. Save it as .csv."
        )
    book = Workbook(write_only=True)
    book.properties.creator = CREATOR
    sheet = book.create_sheet()

    def typed(value: Any) -> Any:
        # Given a float, openpyxl writes 16 of its 17 digits.
        cell = WriteOnlyCell(sheet, repr(value) if isinstance(value, float) else value)
        if isinstance(value, str | float):
            cell.data_type = "s" if isinstance(value, str) else "n"
        return cell

    for row in cells:
        sheet.append(list(map(typed, row)))
    data = io.BytesIO()
    book.save(data)
    return data.getvalue()

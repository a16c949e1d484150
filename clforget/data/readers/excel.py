"""Excel and OpenDocument workbooks. A formula is read as its stored value, and no macro runs."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from clforget.data.cells import as_text
from clforget.data.readers.compression import read_bytes
from clforget.data.readers.header import (
    HEADER_SEARCH_LINES,
    Grid,
    as_table,
    likeness,
    rank_as_header,
    refuse_late_header,
)
from clforget.data.table import Table
from clforget.errors import UserError, first_line, unknown
from clforget.tasks.labels import fold, match_labels


def read_workbook(
    path: Path, wanted: Sequence[str], columns: Sequence[str] | None, sheet: str | None, split: str
) -> Table:
    """The named `sheet`; or else the one called as the split is; or else the only one with the wanted columns."""
    sheets = _sheets(path, sheet)
    if not sheets:
        raise UserError("the workbook is empty.")
    headers = {name: (0, list(columns)) if columns else _header(rows, wanted) for name, rows in sheets.items()}
    found = {name: likeness(header, wanted)[0] for name, (_, header) in headers.items()}
    fitting = [name for name in sheets if found[name] == max(found.values())]
    # Even if it lacks a column, or the test rows would be read from the training sheet.
    fitting = [name for name in sheets if fold(name) == split] or fitting
    if len(fitting) > 1 and max(found.values()):
        raise UserError(f"the sheets {', '.join(fitting)} could each be meant. Name one under data, with sheet.")
    line, header = headers[fitting[0]]
    rows = [row for row in sheets[fitting[0]] if row[0] > line]
    if not columns:
        for name in fitting:
            refuse_late_header(headers[name][1], sheets[name][HEADER_SEARCH_LINES:], wanted)
    header += [""] * (max((len(cells) for _, cells in rows), default=0) - len(header))
    return as_table(str(path), header, rows, wanted, declared=bool(columns))


def _sheets(path: Path, only: str | None) -> dict[str, Grid]:
    """The rows that are not empty, of the sheets that are neither empty nor hidden."""
    try:
        with CalamineWorkbook.from_filelike(io.BytesIO(read_bytes(path))) as workbook:
            tables = [sheet for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
            names = [sheet.name for sheet in tables if only or sheet.visible == SheetVisibleEnum.Visible]
            if only and not match_labels([only], names):
                raise unknown("sheet", only, names)
            names = [names[match_labels([only], names)[only]]] if only else names
            cells = {name: workbook.get_sheet_by_name(name).to_python(skip_empty_area=False) for name in names}
    except CalamineError as error:
        raise UserError(f"this is not a workbook that can be read, or it has a password: {first_line(error)}") from None
    return {name: grid for name, rows in cells.items() if (grid := _grid(rows))}


def _grid(rows: list[list[Any]]) -> Grid:
    """A text keeps its indent."""
    texts = ([cell if isinstance(cell, str) and cell.strip() else as_text(cell) for cell in row] for row in rows)
    return [(line, cells) for line, cells in enumerate(texts, 1) if any(cells)]


def _header(rows: Grid, wanted: Sequence[str]) -> tuple[int, list[str]]:
    line, cells = max(rows[:HEADER_SEARCH_LINES], key=lambda row: (*rank_as_header(row[1], wanted), -row[0]))
    return line, [cell.strip() for cell in cells]

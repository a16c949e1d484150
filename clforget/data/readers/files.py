"""Tables from the user's own files and objects."""

from __future__ import annotations

import io
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from clforget.data.readers import conll
from clforget.data.readers.arrow import from_arrow, read_arrow, read_parquet, read_saved
from clforget.data.readers.compression import format_of, read_bytes
from clforget.data.readers.csv import parse_delimited
from clforget.data.readers.encoding import decode
from clforget.data.readers.paths import JSON, WORKBOOKS, is_saved
from clforget.data.table import Table
from clforget.errors import UserError, first_line, within
from clforget.tasks.labels import fold
from clforget.utils.extras import require

if TYPE_CHECKING:
    from clforget.scenario.data_schema import DataConfig


def read_file(path: Path, wanted: Sequence[str], data: DataConfig, split: str) -> Table:
    """With one `wanted` column, as in language modelling, a .txt file has a text on each line."""
    origin, ending = str(path), format_of(path)
    with readable(), within(path):
        if is_saved(path):
            return read_saved(path, origin)
        if ending == ".parquet":
            return read_parquet(path)
        if ending == ".arrow":
            return read_arrow(path)
        if ending in WORKBOOKS:
            require("excel")
            from clforget.data.readers.excel import read_workbook

            return read_workbook(path, wanted, data.columns, data.sheet.get(split), split)
        text = decode(read_bytes(path), origin, data.encoding)
        if ending in JSON:
            return _json(text, origin)
        if ending in conll.ENDINGS or (
            ending in (".txt", ".tsv") and len(wanted) > 1 and data.has_words and conll.looks_like_conll(text)
        ):
            return conll.parse_conll(text, origin, wanted, data.columns)
        if ending == ".txt" and len(wanted) == 1 and not data.columns:
            return _lines(text, origin, wanted[0])
        return parse_delimited(text, origin, wanted, data.columns)


@contextmanager
def readable() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"{error.filename or 'a file'} cannot be read: {error.strerror or first_line(error)}."
        ) from None


def from_python(rows: Any, origin: str) -> Table:
    """A split as a plugin's source returns it."""
    import datasets
    import pandas

    if isinstance(rows, datasets.Dataset):
        return from_arrow(rows.with_format("arrow")[:], origin)
    if isinstance(rows, pandas.DataFrame):
        rows = rows.astype(object).where(rows.notna(), None).to_dict("list")
    if isinstance(rows, Mapping):
        columns = {str(name): list(cells) for name, cells in rows.items()}
        if len(lengths := set(map(len, columns.values()))) > 1:
            raise UserError(f"{origin}: its columns differ in length.")
        return Table(origin, columns, range(max(lengths, default=0)))
    records = dict(enumerate(rows if isinstance(rows, Iterable) else [rows]))
    if not all(isinstance(record, Mapping) for record in records.values()):
        raise UserError(f"{origin}: give a list of dicts, a dict of columns, a DataFrame or a Dataset.")
    return _from_records(records, origin)


def _from_records(records: Mapping[int, Mapping[str, Any]], origin: str) -> Table:
    names = dict.fromkeys(name for record in records.values() for name in record)
    return Table(origin, {name: [record.get(name) for record in records.values()] for name in names}, list(records))


def _lines(text: str, origin: str, column: str) -> Table:
    lines = _numbered(text)
    if fold(lines.get(1, "")) == fold(column):  # a header
        del lines[1]
    return Table(origin, {column: list(lines.values())}, list(lines))


def _json(text: str, origin: str) -> Table:
    """One object a line, or one list of them all."""
    if text.lstrip().startswith("["):
        records = dict(enumerate(_parsed(text, 0), 1))
    else:
        records = {number: _parsed(line, number - 1) for number, line in _numbered(text).items()}
    if not records:
        raise UserError("the file is empty.")
    for number, record in records.items():
        if not isinstance(record, dict):
            raise UserError(f"row {number} is not an object. Write one object a line, or one list of objects.")
    return _from_records(records, origin)


def _parsed(text: str, lines_before: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = lines_before + error.lineno
        raise UserError(f"line {line}: {error.msg}. Write one whole object a line, or one list of objects.") from None
    except (RecursionError, ValueError):
        raise UserError(f"line {lines_before + 1} is nested too deeply, or has too long a number.") from None


def _numbered(text: str) -> dict[int, str]:
    """The lines that are not empty. splitlines() would also break at U+2028 in a text."""
    return {number: line.rstrip("\n") for number, line in enumerate(io.StringIO(text, None), 1) if line.strip()}

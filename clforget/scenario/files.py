"""Tables from the user's own files, folders and objects."""

import io
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from clforget.errors import UserError, first_line, unknown, within
from clforget.scenario import workbooks
from clforget.scenario.data_config import DataConfig
from clforget.scenario.decoding import read_text
from clforget.scenario.delimited import parse_delimited
from clforget.scenario.images import PICTURE_FORMATS
from clforget.scenario.table import Table
from clforget.tasks.labels import fold


def read_file(path: Path, wanted: Sequence[str], data: DataConfig, split: str) -> Table:
    """With one `wanted` column, as in language modelling, a .txt file has a text on each line."""
    if not os.path.exists(path):  # noqa: PTH110  # Path.exists raises for a name that is too long
        raise unknown("file", str(path), map(str, sorted(path.parent.glob("*"))))
    with within(path), _readable():
        if path.is_dir():
            return _image_folder(path)
        match path.suffix.lower():
            case ".parquet":
                return _parquet(path)
            case ".jsonl" | ".ndjson" | ".json":
                return _json(read_text(path), str(path))
            case ".txt" if len(wanted) == 1 and not data.columns:
                return _lines(read_text(path), str(path), wanted[0])
            case suffix if suffix in workbooks.SUFFIXES:
                return workbooks.read_workbook(path, wanted, data.columns, data.sheet.get(split), split)
        return parse_delimited(read_text(path), str(path), wanted, data.columns)


@contextmanager
def _readable() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"it cannot be read: {error.strerror or first_line(error)}.") from None


def from_arrow(table: pa.Table, origin: str) -> Table:
    """A table as the `datasets` library stores it, with the names of its class numbers."""
    from datasets import ClassLabel, Features

    # Only whole numbers can be classes, and the library fails on some other types of column.
    integers = pa.schema([column for column in table.schema if pa.types.is_integer(column.type)], table.schema.metadata)
    features = Features.from_arrow_schema(integers)
    names = {name: feature.names for name, feature in features.items() if isinstance(feature, ClassLabel)}
    columns = {name: _ArrowColumn(table[name]) for name in table.column_names}
    return Table(origin, columns, range(len(table)), names)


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


class _ArrowColumn(Sequence[Any]):
    """Cells become Python objects only when they are read, so a large split costs no memory."""

    def __init__(self, cells: pa.ChunkedArray) -> None:
        self._cells = cells

    def __len__(self) -> int:
        return len(self._cells)

    def __getitem__(self, index: Any) -> Any:
        return self._cells[index].as_py()

    def __iter__(self) -> Iterator[Any]:
        for chunk in self._cells.chunks:
            yield from chunk.to_pylist()


def _parquet(path: Path) -> Table:
    try:
        return from_arrow(pq.read_table(path, memory_map=True), str(path))
    except pa.ArrowException as error:
        raise UserError(f"this is not a readable Parquet file: {first_line(error)}") from None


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


def _image_folder(folder: Path) -> Table:
    readable = {suffix for suffix, kind in Image.registered_extensions().items() if kind in PICTURE_FORMATS}
    seen = (
        file.relative_to(folder)
        for entry in sorted(folder.iterdir())
        for file in (sorted(entry.rglob("*")) if entry.is_dir() else [entry])
        if file.is_file()
    )
    seen = (file for file in seen if not any(part.startswith((".", "__MACOSX")) for part in file.parts))
    files: list[Path] = []
    strays: list[Path] = []
    for file in seen:
        (files if len(file.parts) > 1 and file.suffix.lower() in readable else strays).append(file)
    if not files:
        raise UserError("no images were found. Put each label's images in a folder named after the label.")
    root = folder.resolve()
    columns = {"image": [str(root / file) for file in files], "label": [file.parts[0] for file in files]}
    note = "files are left out, as they are not pictures in a label's folder"
    notes = [f"{len(strays)} {note}; the first is {strays[0]}"] if strays else []
    return Table(str(folder), columns, [file.as_posix() for file in files], notes=notes)

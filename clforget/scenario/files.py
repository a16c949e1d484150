"""Tables from the user's own files, folders and objects."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from clforget.errors import UserError, first_line, unknown, within
from clforget.scenario.decoding import read_text
from clforget.scenario.delimited import parse_delimited
from clforget.scenario.table import Table
from clforget.tasks.labels import fold


def read_file(path: Path, wanted: Sequence[str], columns: Sequence[str] | None) -> Table:
    """With one `wanted` column, as in language modelling, a .txt file has a text on each line."""
    if not path.exists():
        raise unknown("file", str(path), map(str, sorted(path.parent.glob("*"))))
    with within(path):
        if path.is_dir():
            return _image_folder(path)
        match path.suffix.lower():
            case ".parquet":
                return _parquet(path)
            case ".jsonl" | ".ndjson" | ".json":
                return _json_lines(read_text(path), str(path))
            case ".txt" if len(wanted) == 1 and not columns:
                return _lines(read_text(path), str(path), wanted[0])
            case ".xlsx" | ".xls" | ".ods":
                raise UserError("workbooks cannot be read. Save the sheet as CSV.")
        return parse_delimited(read_text(path), str(path), wanted, columns)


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
    lines = {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    if fold(lines.get(1, "")) == fold(column):  # a header
        del lines[1]
    return Table(origin, {column: list(lines.values())}, list(lines))


def _json_lines(text: str, origin: str) -> Table:
    records = {}
    for number, line in enumerate(text.split("\n"), 1):  # splitlines() would also break at U+2028 in a text
        if line.strip():
            try:
                records[number] = json.loads(line)
            except json.JSONDecodeError as error:
                raise UserError(f"line {number}: {error.msg}. JSON Lines has one whole object a line.") from None
            if not isinstance(records[number], dict):
                raise UserError(f"line {number} is not an object. JSON Lines has one object a line.")
    return _from_records(records, origin)


def _image_folder(folder: Path) -> Table:
    readable = {suffix for suffix, kind in Image.registered_extensions().items() if kind in _PICTURE_FORMATS}
    files = [
        file.relative_to(folder)
        for subfolder in sorted(folder.iterdir())
        for file in sorted(subfolder.rglob("*"))
        if file.suffix.lower() in readable and file.is_file()
    ]
    files = [file for file in files if not any(part.startswith((".", "__MACOSX")) for part in file.parts)]
    if not files:
        raise UserError("no images were found. Put each label's images in a folder named after the label.")
    columns = {
        "image": [str(folder.resolve() / file) for file in files],
        "label": [file.parts[0] for file in files],
    }
    return Table(str(folder), columns, [file.as_posix() for file in files])


_PICTURE_FORMATS = {"AVIF", "BMP", "GIF", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP"}

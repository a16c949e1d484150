"""Tables from Arrow, in which `datasets` and Parquet keep their rows."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from clforget.data.readers.compression import read_bytes
from clforget.data.table import Table
from clforget.errors import UserError, first_line


def from_arrow(table: pa.Table, origin: str) -> Table:
    """A table as the `datasets` library stores it, with the names of its class numbers."""
    from datasets import ClassLabel, Features

    # Only whole numbers can be classes, and the library fails on some other types of column.
    numbers = [
        column for column in table.schema if pa.types.is_integer(getattr(column.type, "value_type", column.type))
    ]
    features = Features.from_arrow_schema(pa.schema(numbers, table.schema.metadata))
    names = {name: feature.names for name, feature in features.items() if isinstance(feature, ClassLabel)}
    items = {name: getattr(feature, "feature", None) for name, feature in features.items()}
    item_names = {name: item.names for name, item in items.items() if isinstance(item, ClassLabel)}
    columns = {name: _ArrowColumn(table[name]) for name in table.column_names}
    return Table(origin, columns, range(len(table)), names, item_names=item_names)


def read_saved(folder: Path, origin: str) -> Table:
    """A `Dataset` that `save_to_disk` wrote. Its folder also gets the results of each `map`, which are not its rows."""
    from datasets import Dataset

    try:
        return from_arrow(Dataset.load_from_disk(str(folder)).data.table, origin)
    except (OSError, LookupError, ValueError, pa.ArrowException) as error:
        raise UserError(f"the saved data set is damaged: {first_line(error)}") from None


def read_parquet(path: Path) -> Table:
    # With .gz, pandas compresses the columns, and gzip the whole file.
    with path.open("rb") as file:
        plain = file.read(4) == b"PAR1"
    try:
        source = path if plain else pa.BufferReader(read_bytes(path))
        return from_arrow(pq.read_table(source, memory_map=True), str(path))
    except pa.ArrowException as error:
        raise UserError(f"this is not a readable Parquet file: {first_line(error)}") from None


def read_arrow(path: Path) -> Table:
    """`datasets` writes Arrow's format for streams, and other tools its format for files."""
    content = read_bytes(path)
    try:
        reader = pa.ipc.open_file(content) if content.startswith(b"ARROW1") else pa.ipc.open_stream(content)
        return from_arrow(reader.read_all(), str(path))
    except pa.ArrowException as error:
        raise UserError(f"this is not a readable Arrow file: {first_line(error)}") from None


class _ArrowColumn(Sequence[Any]):
    """Cells become Python objects only when they are read, so a large split costs no memory."""

    def __init__(self, cells: pa.ChunkedArray) -> None:
        self._cells = cells

    def __len__(self) -> int:
        return len(self._cells)

    def __getitem__(self, index: Any) -> Any:
        return _as_written(self._cells[index].as_py(), self._cells.type)

    def __iter__(self) -> Iterator[Any]:
        for chunk in self._cells.chunks:
            cells, kind = chunk.to_pylist(), chunk.type
            is_plain = not (kind.num_fields or isinstance(kind, pa.JsonType))
            yield from cells if is_plain else (_as_written(cell, kind) for cell in cells)


def _as_written(value: Any, kind: pa.DataType, *, inner: bool = False) -> Any:
    """Records that differ in their keys, as tool calls do, are stored as JSON, or with nulls for what each lacks."""
    if isinstance(value, str) and isinstance(kind, pa.JsonType):
        return json.loads(value)
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_as_written(item, kind.value_type, inner=inner) for item in value]
    if isinstance(value, dict) and pa.types.is_struct(kind):
        kept = (field for field in kind if not inner or value[field.name] is not None)
        return {field.name: _as_written(value[field.name], field.type, inner=True) for field in kept}
    return value

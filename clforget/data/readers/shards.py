"""One table from all the files and folders of a split."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

from clforget.data.readers.concatenate import joined
from clforget.data.readers.files import read_file
from clforget.data.readers.image_folders import labelled_by_folder, read_image_folder
from clforget.data.readers.image_formats import is_picture
from clforget.data.readers.paths import is_saved
from clforget.data.table import Table

if TYPE_CHECKING:
    from clforget.scenario.data_schema import DataConfig

#: What Spark and pyarrow call the folder of the rows that have no value.
NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def read_parts(paths: Sequence[Path], wanted: Sequence[str], data: DataConfig, split: str, *, images: bool) -> Table:
    if images and all(path.is_file() and is_picture(path) for path in paths):  # as from photos/*/*.jpg
        absolute = [path.absolute() for path in paths]
        return labelled_by_folder(Path(os.path.commonpath([path.parent.parent for path in absolute])), absolute)
    # A job that writes shards leaves an empty one for each worker that got no rows.
    paths = [path for path in paths if path.is_dir() or path.stat().st_size] or paths[:1]
    tables = []
    for path in paths:
        if path.is_dir() and not is_saved(path):
            tables.append(read_image_folder(path, wanted, data, split))
            continue
        table = _with_partitions(read_file(path, wanted, data, split), path, wanted)
        tables.append(_with_whole_paths(table, wanted[0]) if images and len(paths) > 1 else table)
    return joined(tables, wanted)


def _with_partitions(table: Table, path: Path, wanted: Sequence[str]) -> Table:
    """A shard in a folder such as `language=de` has that column in its path alone."""
    given = dict(folder.split("=", 1) for folder in path.parent.parts if "=" in folder)
    values = {name: unquote(given[name]) for name in wanted if name in given and not table.has(name)}
    columns = {name: [None if value == NO_PARTITION else value] * len(table.places) for name, value in values.items()}
    return replace(table, columns={**table.columns, **columns})


def _with_whole_paths(table: Table, column: str) -> Table:
    """An image's path starts from its own table's folder, which the joined table no longer knows."""
    if not table.has(column):
        return table
    column, folder = table.find(column), Path(table.origin).parent.absolute()
    if not isinstance(next((cell for cell in table.columns[column] if cell), None), str):
        return table
    paths = [str(folder / cell.strip()) if isinstance(cell, str) and cell else cell for cell in table.columns[column]]
    return replace(table, columns={**table.columns, column: paths})

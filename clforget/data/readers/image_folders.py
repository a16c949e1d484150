"""Folders of images, whose labels are their subfolders' names or are in a metadata file."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from clforget.data.cells import as_text
from clforget.data.readers.compression import format_of
from clforget.data.readers.concatenate import joined
from clforget.data.readers.files import read_file
from clforget.data.readers.image_formats import is_picture
from clforget.data.readers.paths import SPLIT_WORDS, TABLES, files_in, is_metadata
from clforget.data.table import Table
from clforget.errors import UserError, within

if TYPE_CHECKING:
    from clforget.scenario.data_schema import DataConfig

#: The column of a metadata file that has each image's path, as in `datasets`.
FILE_NAME = "file_name"


def read_image_folder(folder: Path, wanted: Sequence[str], data: DataConfig, split: str) -> Table:
    """No picture and no label is left out: one that cannot be used is an error."""
    files = files_in(folder)
    pictures = list(filter(is_picture, files))
    listings = [_listing(file, wanted, data, split) for file in files if is_metadata(file)]
    listings = listings or _rows_above(folder, wanted, data, split)
    with within(folder):
        if listings:
            return _described(folder, pictures, listings, wanted)
        table = labelled_by_folder(folder, pictures)
        others, labels = sorted(set(files) - set(pictures)), set(table.columns["label"])
        for label, *inner in (file.relative_to(folder).parts for file in others):
            if inner and label not in labels:
                raise UserError(
                    f"the label {label} has no pictures, only files such as {inner[-1]}. "
                    "Save them as PNG or JPEG or, if that folder is no label, move it away."
                )
        if len(labels) == 1 and (tables := [file.name for file in others if format_of(file) in TABLES]):
            raise UserError(
                f"every image would have the label {min(labels)}. If {tables[0]} has the labels, name that file "
                "under data, and its column of paths as input. Otherwise move it away."
            )
    if not others:
        return table
    first = others[0].relative_to(folder)
    return replace(table, notes=[f"{len(others)} files are left out, as they are not pictures; the first is {first}"])


def labelled_by_folder(root: Path, pictures: Sequence[Path]) -> Table:
    paths = [picture.relative_to(root) for picture in pictures]
    for path in paths:
        if len(path.parts) < 2:
            raise UserError(
                f"{path} has no label. Put each label's images in a folder named after the label, "
                f"or list them in a metadata.csv with the columns {FILE_NAME} and label."
            )
    absolute = root.resolve()
    columns = {"image": [str(absolute / path) for path in paths], "label": [path.parts[0] for path in paths]}
    return Table(str(root), columns, [path.as_posix() for path in paths])


def _listing(file: Path, wanted: Sequence[str], data: DataConfig, split: str) -> Table:
    """With the image's path in the column that the task reads."""
    table = read_file(file, [FILE_NAME, *wanted[1:]], data, split)
    with within(file):
        names = next(
            (name for name in (f"{wanted[0]}_{FILE_NAME}", FILE_NAME, wanted[0]) if table.has(name)), FILE_NAME
        )
        cells = [as_text(cell).replace("\\", "/") for cell in table.columns[table.find(names)]]
    paths = [os.path.normpath(file.parent.resolve() / cell) for cell in cells]
    return replace(table, columns={**table.columns, wanted[0]: paths})


def _rows_above(folder: Path, wanted: Sequence[str], data: DataConfig, split: str) -> list[Table]:
    """A split's rows in a metadata file that lies beside its folder, and lists all the splits."""
    files = filter(is_metadata, sorted(folder.parent.glob("*"))) if folder.name.lower() in SPLIT_WORDS else ()
    tables, inside = [], folder.resolve()
    for table in (_listing(file, wanted, data, split) for file in files):
        own = [row for row, path in enumerate(table.columns[wanted[0]]) if inside in Path(path).resolve().parents]
        columns = {name: [cells[row] for row in own] for name, cells in table.columns.items()}
        tables += [replace(table, columns=columns, places=[table.places[row] for row in own])] if own else []
    return tables


def _described(folder: Path, pictures: Sequence[Path], listings: Sequence[Table], wanted: Sequence[str]) -> Table:
    table = joined(listings, wanted)
    paths = [Path(path).resolve() for path in table.columns[wanted[0]]]
    by_path = {picture.resolve(): picture.relative_to(folder) for picture in pictures}
    if unlisted := sorted(by_path.keys() - set(paths)):
        raise UserError(
            f"{len(unlisted)} pictures have no row in {Path(listings[0].origin).name}; the first is "
            f"{by_path[unlisted[0]]}. Add their rows. To use only the listed ones, name that file under data, "
            f"with input: {FILE_NAME}."
        )
    if table.has("label") or "label" not in wanted or not by_path.keys() >= set(paths):
        return table
    # The metadata has only captions or the like, so the folders still give the labels.
    labels = labelled_by_folder(folder, [folder / by_path[path] for path in paths]).columns["label"]
    return replace(table, columns={**table.columns, "label": labels})

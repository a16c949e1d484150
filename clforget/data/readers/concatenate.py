"""Tables end to end."""

import os
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

from clforget.data.table import Table
from clforget.errors import UserError
from clforget.tasks.labels import fold


def joined(tables: Sequence[Table], wanted: Sequence[str]) -> Table:
    """Each row's place begins with its file, unless there is only one. Origins are paths."""
    if len(tables) == 1:
        return tables[0]
    _check_columns(tables, wanted)
    paths = [Path(os.path.abspath(table.origin)) for table in tables]  # noqa: PTH100  # which also removes ".."
    root = Path(os.path.commonpath(paths))
    files = [path.relative_to(root).as_posix() for path in paths]
    names = list(tables[0].columns)
    for table in tables[1:]:
        names += [name for name in table.columns if fold(name) not in map(fold, names)]
    columns, class_names = {}, {}
    for name in names:
        parts = [_column(table, name) for table in tables]
        if declared := list(dict.fromkeys(label for _, labels in parts for label in labels)):
            class_names[name] = declared
            parts = [(_renumbered(cells, labels, declared), declared) for cells, labels in parts]
        columns[name] = _Chain([cells for cells, _ in parts])
    places = [f"{file}:{place}" for file, table in zip(files, tables, strict=True) for place in table.places]
    notes = [f"{file}: {note}" for file, table in zip(files, tables, strict=True) for note in table.notes]
    for table in tables:
        if any(table.item_names.get(n) != tables[0].item_names.get(n) for n in names if fold(n) in map(fold, wanted)):
            raise UserError(f"{table.origin} and {tables[0].origin} number their classes differently. Save both alike.")
    return Table(str(root), columns, places, class_names, notes, tables[0].item_names)


def _check_columns(tables: Sequence[Table], wanted: Sequence[str]) -> None:
    """The rows of a file that lacks a column would be left out, as if their cells were empty."""
    held = [set(map(fold, table.columns)) for table in tables]
    anywhere = set().union(*held)
    read = {fold(name) for path in wanted for name in (path, path.partition(".")[0])}
    for table, own in zip(tables, held, strict=True):
        lacking = (read & anywhere) - own
        # A conversation's column is found by its name, so it may be read without being wanted.
        if not read & own and not (own <= held[0] or own >= held[0]):
            lacking = lacking or held[0] - own
        if lacking:
            raise UserError(f"{table.origin} lacks the column {min(lacking)!r}, which other files of the split have.")
    for name in filter(lambda name: all(table.has(name) for table in tables), wanted):
        named = {table.find(name) in table.class_names: table for table in tables}
        if len(named) > 1:
            raise UserError(
                f"{named[True].origin} names the classes of {name!r}, and {named[False].origin} does not. "
                "Save both in the same way."
            )


def _column(table: Table, name: str) -> tuple[Sequence[Any], Sequence[str]]:
    """Its cells, and the names of its classes."""
    if not table.has(name):
        return [None] * len(table.places), ()
    own = table.find(name)
    return table.columns[own], table.class_names.get(own, ())


def _renumbered(cells: Sequence[Any], labels: Sequence[str], declared: list[str]) -> Sequence[Any]:
    """Files that were saved apart may number their classes differently."""
    positions = {label: position for position, label in enumerate(declared)}
    numbers = {number: positions[label] for number, label in enumerate(labels)}
    return [numbers.get(cell, -1) for cell in cells] if labels else [-1] * len(cells)


class _Chain(Sequence[Any]):
    """Unlike a list of all the cells, it leaves those of an Arrow column unread."""

    def __init__(self, parts: Sequence[Sequence[Any]]) -> None:
        self._parts = parts
        self._starts = [0, *accumulate(map(len, parts))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: Any) -> Any:
        index = range(len(self))[index]
        part = bisect_right(self._starts, index) - 1
        return self._parts[part][index - self._starts[part]]

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(self._parts)

"""A split's usable rows: the part of a table that one task reads."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from clforget.data import row_identity
from clforget.data.cells import as_text, names_in
from clforget.data.image_transforms import parse_transform
from clforget.data.sampling import proportional_sample, stratified_ranking
from clforget.data.table import Row, Table
from clforget.errors import UserError, within
from clforget.tasks.prompt import Prompt
from clforget.tasks.task import EMBEDDING_HEAD
from clforget.utils.hashing import digest

if TYPE_CHECKING:
    from clforget.scenario.task_schema import TaskConfig

Text = str | tuple[str, ...] | Prompt
#: By a file and the hash of an input in it, whether that was held out.
Sides = dict[tuple[str, str], bool]


@dataclass(frozen=True)
class Rows:
    table: Table
    #: The split that the table was read as, which rows keep in their ids when they are held out for another.
    source: str
    config: TaskConfig
    rows: list[Row]
    #: The documents of `data.corpus`.
    corpus: Sequence[str] = ()

    @classmethod
    def read(cls, table: Table, source: str, config: TaskConfig, warn: Callable[[str], None]) -> Rows:
        warnings = list(table.notes)
        with within(table.origin):
            if not (rows := config.task_kind.read_rows(table, config, warnings.append)):
                targets = [config.target] * (config.head_name != EMBEDDING_HEAD)
                hint = " If the hub hides this split's labels, add test: validation." if config.data.hub else ""
                raise UserError(f"no row has both an input and a {[*config.input_columns, *targets][-1]}.{hint}")
        for warning in warnings:
            warn(f"{table.origin}: {warning}")
        return cls(table, source, config, rows)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def targets(self) -> list[Any]:
        return [row.target for row in self.rows]

    @property
    def classes(self) -> list[str | None]:
        return list(map(self.config.task_kind.class_of, self.targets))

    @property
    def labels(self) -> list[str]:
        """Those of every row, with repeats."""
        return [label for row in self.rows for label in self.config.task_kind.labels_in(row.target)]

    @property
    def ids(self) -> list[str]:
        return [f"{self.source}:{self.table.places[row.index_in_table]}" for row in self.rows]

    def names(self, column: str) -> list[str | None]:
        with within(self.table.origin):
            if any(classes := self.classes) and self.table.find(column) == self.table.find(self.config.target):
                return classes
            names = names_in(self.table, column)
        return [names[row.index_in_table] for row in self.rows]

    def texts(self) -> list[Text]:
        if made := [text for row in self.rows if (text := row.prompt or row.text)]:
            return list(made)
        if not self.rows:
            return []
        columns = [self.table.columns[self.table.find(name)] for name in self.config.input_columns]
        cells = [tuple(as_text(column[row.index_in_table]) for column in columns) for row in self.rows]
        return [pair if len(pair) > 1 else pair[0] for pair in cells]

    def image_bytes(self, position: int) -> bytes:
        """A cell is an encoded image, as the hub stores them, or a path from the table's own folder."""
        index = self.rows[position].index_in_table
        cell = self.table.columns[self.table.find(self.config.input_columns[0])][index]
        if isinstance(cell, dict):
            cell = cell.get("bytes") or cell.get("path")
        try:
            return cell if isinstance(cell, bytes) else (Path(self.table.origin).parent / cell.strip()).read_bytes()
        except (OSError, AttributeError, ValueError):
            raise UserError(f"{self.place(position)}: {cell!r:.100} is not the path of an image.") from None

    @cached_property
    def image_hashes(self) -> list[str]:
        hashes = []
        for position in range(len(self)):
            try:
                hashes.append(digest(self.image_bytes(position)))
            except UserError:  # it is refused only if it is sampled
                hashes.append(self.place(position))
        return hashes

    def identities(self, transform: str = "") -> list[row_identity.Identity]:
        if self.config.task_kind.modality == "image":
            steps = digest(parse_transform(transform))
            return [row_identity.of_image(content, steps) for content in self.image_hashes]
        return [
            row_identity.of_text(self.config.task_kind.identifying_parts(text, self.table), row.target)
            for text, row in zip(self.texts(), self.rows, strict=True)
        ]

    def inner_identities(self) -> list[row_identity.Identity]:
        """Of the examples inside these rows, such as a conversation's earlier replies."""
        inner = (pair for row in self.rows for pair in self.config.task_kind.inner_examples(row))
        return [row_identity.of_text([text], target) for text, target in inner]

    def place(self, position: int) -> str:
        return f"{self.table.origin}: row {self.table.places[self.rows[position].index_in_table]}"

    def keep(self, wanted: Iterable[bool]) -> Rows:
        return replace(self, rows=[row for row, kept in zip(self.rows, wanted, strict=True) if kept])

    def shots(self, count: int) -> Rows:
        """A seeded sample of `count` rows of each label, or of all that it has."""
        targets, taken = self.targets, defaultdict(list)
        for position in stratified_ranking(targets):
            taken[targets[position]].append(position)
        chosen = {position for positions in taken.values() for position in positions[:count]}
        return self.keep(position in chosen for position in range(len(self)))

    def sample(self, count: int, *, every_label: bool) -> Rows:
        """A stratified sample, in the table's order. With `every_label`, each has a row however rare it is."""
        strata = self.classes
        chosen = set(stratified_ranking(strata)[:count] if every_label else proportional_sample(strata, count))
        return self.keep(position in chosen for position in range(len(self)))

    def divide(self, count: int, sides: Sides | None) -> tuple[Rows, Rows]:
        """A stratified sample of about `count` rows, and the rest.

        Repeated rows stay together, and keep the side that they have in `sides`, as far as the count allows. Two tasks
        that read one file would otherwise train on most of each other's test rows. Without `sides`, each row is alone.
        """
        positions, strata = range(len(self)), self.classes
        if sides is None:
            groups, keys, sides = [[position] for position in positions], [("", "")] * len(self), {}
        else:
            identities = self.identities()
            groups, keys = row_identity.groups(identities), [(self.table.origin, row[0]) for row in identities]
        if len(groups) == 1 < len(self):
            raise UserError(
                f"{self.table.origin}: all rows have the same input, so none can be held out. Is input right?"
            )
        ranking = [groups[number] for number in stratified_ranking([strata[group[0]] for group in groups])]
        ranking.sort(key=lambda group: sides.get(keys[group[0]], 0.5))
        firsts = set({strata[group[0]]: group[0] for group in reversed(ranking)}.values())
        ranking.sort(key=lambda group: group[0] not in firsts)  # so that every label is still trained on
        chosen: set[int] = set()
        for group in ranking[:-1]:
            if len(chosen) < count:
                chosen.update(group)
        sides.update((key, position not in chosen) for position, key in enumerate(keys))
        return self.keep(p in chosen for p in positions), self.keep(p not in chosen for p in positions)


Splits = Mapping[str, Rows]

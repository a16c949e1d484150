"""A split's usable rows: the part of a table that one task reads."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from clforget.data import row_identity
from clforget.data.cells import as_text, check_cells, is_total, names_in, numbers_in
from clforget.data.chat_formats import layout_of
from clforget.data.image_transforms import parse_transform
from clforget.data.prompts import read_prompts
from clforget.data.sampling import proportional_sample, stratified_ranking
from clforget.data.table import Table
from clforget.data.target_leaks import check_target_hidden
from clforget.data.task_schema import TaskConfig
from clforget.errors import UserError, within
from clforget.tasks.labels import label_key
from clforget.tasks.prompt import ASSISTANT, Prompt, trimmed
from clforget.utils.hashing import digest

Text = str | tuple[str, ...] | Prompt
#: By a file and the hash of an input in it, whether that was held out.
Sides = dict[tuple[str, str], bool]


class Row(NamedTuple):
    index_in_table: int
    target: Any
    prompt: Prompt | None = None


@dataclass(frozen=True)
class Rows:
    table: Table
    #: The split that the table was read as, which rows keep in their ids when they are held out for another.
    source: str
    config: TaskConfig
    rows: list[Row]

    @classmethod
    def read(cls, table: Table, source: str, config: TaskConfig, warn: Callable[[str], None]) -> "Rows":
        numeric = "number" in config.task_kind.forms
        with within(table.origin):
            prompts, filled, targets = _columns(table, config)
            rows = [
                Row(index, target, prompts[index])
                for index, target in enumerate(targets)
                if target is not None and filled[index]
            ]
            if not rows:
                hint = " If the hub hides this split's labels, add test: validation." if config.data.hub else ""
                raise UserError(f"no row has both an input and a {config.target}.{hint}")
            last = table.columns[table.find(config.input_columns[0])][rows[-1].index_in_table] if numeric else None
        if numeric and is_total(last, [row.target for row in rows]):
            warn(f"{table.origin}: row {table.places[rows.pop().index_in_table]} is a total, and is left out")
        for note in table.notes:
            warn(f"{table.origin}: {note}")
        if not config.has_target:  # running text has empty lines
            return cls(table, source, config, rows)
        for lack, missing in (
            (config.target, [index for index, target in enumerate(targets) if target is None]),
            ("input", [index for index, present in enumerate(filled) if not present]),
        ):
            if missing:
                first = table.places[missing[0]]
                warn(f"{table.origin}: {len(missing)} rows have no {lack} and are left out; the first is row {first}")
        return cls(table, source, config, rows)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def targets(self) -> list[Any]:
        return [row.target for row in self.rows]

    @property
    def ids(self) -> list[str]:
        return [f"{self.source}:{self.table.places[row.index_in_table]}" for row in self.rows]

    def names(self, column: str) -> list[str | None]:
        with within(self.table.origin):
            if self.config.task_kind.has_labels and self.table.find(column) == self.table.find(self.config.target):
                return self.targets
            names = names_in(self.table, column)
        return [names[row.index_in_table] for row in self.rows]

    def texts(self) -> list[Text]:
        if self.config.task_kind.prompted:
            return [row.prompt for row in self.rows if row.prompt]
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
            row_identity.of_text(self._parts(text), row.target)
            for text, row in zip(self.texts(), self.rows, strict=True)
        ]

    def earlier_replies(self) -> list[row_identity.Identity]:
        """A conversation also trains on its earlier replies, each after the turns before it."""
        rows = self.rows if self.config.task_kind.per_token else []
        return [reply for row in rows for reply in _earlier_replies(row.prompt)]

    def _parts(self, text: Text) -> Sequence[str]:
        if not isinstance(text, Prompt):
            return [text] if isinstance(text, str) else text
        # Each choice is ranked alone, so their order is no part of the input. Nor are the task's labels, as choices.
        own_choices = text.choices and (self.config.choices or self.table.has("choices"))
        return [str(text), *sorted(text.choices if own_choices else ())]

    def place(self, position: int) -> str:
        return f"{self.table.origin}: row {self.table.places[self.rows[position].index_in_table]}"

    def keep(self, wanted: Iterable[bool]) -> "Rows":
        return replace(self, rows=[row for row, kept in zip(self.rows, wanted, strict=True) if kept])

    def merged(self, columns: Sequence[str]) -> "Rows":
        """One row for those that agree in their prompt and in `columns`, with the references of them all."""
        merged: dict[Any, Row] = {}
        for row, *cells in zip(self.rows, *map(self.names, columns), strict=True):
            key = (row.prompt, *(cell and label_key(cell) for cell in cells))
            merged[key] = merged[key]._replace(target=merged[key].target + row.target) if key in merged else row
        return replace(self, rows=list(merged.values()))

    def one_reference_each(self) -> "Rows":
        """For training: a row for each distinct reference."""
        rows = [row._replace(target=(reference,)) for row in self.rows for reference in dict.fromkeys(row.target)]
        return replace(self, rows=rows)

    def shots(self, count: int) -> "Rows":
        """A seeded sample of `count` rows of each label, or of all that it has."""
        targets, taken = self.targets, defaultdict(list)
        for position in stratified_ranking(targets):
            taken[targets[position]].append(position)
        chosen = {position for positions in taken.values() for position in positions[:count]}
        return self.keep(position in chosen for position in range(len(self)))

    def sample(self, count: int, *, every_label: bool) -> "Rows":
        """A stratified sample, in the table's order. With `every_label`, each has a row however rare it is."""
        strata = self._strata
        chosen = set(stratified_ranking(strata)[:count] if every_label else proportional_sample(strata, count))
        return self.keep(position in chosen for position in range(len(self)))

    def divide(self, count: int, sides: Sides | None) -> tuple["Rows", "Rows"]:
        """A stratified sample of about `count` rows, and the rest.

        Repeated rows stay together, and keep the side that they have in `sides`, as far as the count allows. Two tasks
        that read one file would otherwise train on most of each other's test rows. Without `sides`, each row is alone.
        """
        positions, strata = range(len(self)), self._strata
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

    @property
    def _strata(self) -> list[Any]:
        return self.targets if self.config.task_kind.has_labels else [None] * len(self)


def _columns(table: Table, config: TaskConfig) -> tuple[Sequence[Prompt | None], list[bool], Sequence[Any]]:
    """Each row's prompt, whether it has an input, and its target."""
    kind, count = config.task_kind, len(table.places)
    if kind.prompted:
        layout = layout_of(table, config)
        if layout.target and not layout.conversation:
            check_target_hidden(table, layout.inputs, layout.target, config)
        prompts, answers = read_prompts(table, config)
        return prompts, [prompt is not None for prompt in prompts], answers
    if config.has_target:
        check_target_hidden(table, config.input_columns, config.target, config)
    for column in [*config.input_columns, config.target] if kind.modality == "text" else ():
        if table.has(column):
            check_cells(table, column)
    inputs = [table.columns[table.find(column)] for column in config.input_columns]
    read_targets = names_in if kind.has_labels else numbers_in
    targets: Sequence[Any] = read_targets(table, config.target) if config.has_target else [""] * count
    filled = [True] * count
    if kind.modality == "text":
        with within(f"column {' or '.join(config.input_columns)}"):
            filled = [any(map(as_text, cells)) for cells in zip(*inputs, strict=True)]
    return [None] * count, filled, targets


def _earlier_replies(prompt: Prompt | None) -> Iterator[row_identity.Identity]:
    for number, turn in enumerate(prompt.turns if prompt else ()):
        if prompt and number and turn.role == ASSISTANT and turn.learnt:
            yield row_identity.of_text([str(replace(prompt, turns=prompt.turns[:number]))], trimmed(turn.text))

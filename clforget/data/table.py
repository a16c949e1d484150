"""Rows from any source, column by column."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from clforget.errors import UserError, unknown
from clforget.tasks.labels import fold
from clforget.tasks.prompt import Prompt

SPLITS = ("train", "validation", "test")


@dataclass(frozen=True)
class Table:
    #: The file or split, as messages name it.
    origin: str
    columns: Mapping[str, Sequence[Any]]
    #: Where a user finds each row: its line in a text file, its index in a hub split, or its image's path.
    places: Sequence[int | str]
    #: The names behind each column of class numbers.
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    #: What the user should know about how it was read.
    notes: Sequence[str] = ()
    #: The names behind each column of lists of class numbers.
    item_names: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def has(self, name: str) -> bool:
        return fold(name) in map(fold, self.columns)

    def find(self, name: str) -> str:
        """The column called `name`, in whatever letter case."""
        matches = [name] if name in self.columns else [own for own in self.columns if fold(own) == fold(name)]
        if len(matches) > 1:
            raise UserError(f"{name!r} could be the column {matches[0]!r} or {matches[1]!r}. Spell it exactly.")
        if not matches:
            raise unknown("column", name, self.columns)
        return matches[0]


class Row(NamedTuple):
    index_in_table: int
    target: Any
    prompt: Prompt | None = None
    #: Its input, where the kind makes that of its cells.
    text: str | None = None


def complete_rows(
    table: Table,
    target: str,
    targets: Sequence[Any],
    has_input: Sequence[bool] | None,
    warn: Callable[[str], None],
    prompts: Sequence[Prompt | None] | None = None,
) -> list[Row]:
    """Those that have both an input and a target, whose column is called `target`."""
    has_input = has_input or [True] * len(targets)
    for part, flags in [(target, [own is not None for own in targets]), ("input", has_input)]:
        if missing := flags.count(False):
            warn(f"{missing} rows have no {part} and are left out; the first is row {table.places[flags.index(False)]}")
    complete = (index for index, own in enumerate(targets) if own is not None and has_input[index])
    return [Row(index, targets[index], prompts[index] if prompts else None) for index in complete]

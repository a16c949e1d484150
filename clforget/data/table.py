"""Rows from any source, column by column."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from clforget.errors import UserError, unknown
from clforget.tasks.labels import fold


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

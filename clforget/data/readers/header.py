"""Rows of cells, from a text file or a sheet, as a table with named columns."""

from collections.abc import Iterable, Sequence

from clforget.data.table import Table
from clforget.errors import UserError
from clforget.tasks.labels import fold

#: The header is looked for among this many lines, which leaves room for a title and notes above it.
HEADER_SEARCH_LINES = 50
#: The columns by which a task without keys finds its prompts.
CONVERSATIONS = ("messages", "conversations", "conversation")
LAYOUT_COLUMNS = frozenset({*CONVERSATIONS, "instruction", "prompt"})

#: Each with its line number.
Grid = list[tuple[int, list[str]]]


def likeness(cells: Sequence[str], wanted: Sequence[str]) -> tuple[int, bool]:
    """How much a row looks like the header of a table with the `wanted` columns."""
    return len(set(map(fold, wanted)) & set(map(fold, cells))), sum(map(bool, cells)) > 1


def rank_as_header(cells: Sequence[str], wanted: Sequence[str]) -> tuple[int | bool, ...]:
    """A file in a well-known layout lacks the default columns, one of whose names a row may hold by chance."""
    count, wide = likeness(cells, wanted)
    return count == len(set(map(fold, wanted))), not LAYOUT_COLUMNS.isdisjoint(map(fold, cells)), count, wide


def refuse_late_header(header: Sequence[str], later: Iterable[tuple[int, list[str]]], wanted: Sequence[str]) -> None:
    """Where `header` lacks columns that a row past the limit names, say so, and not that they are unknown."""
    count = len(set(map(fold, wanted)))
    for line, cells in later if likeness(header, wanted)[0] < count else ():
        if likeness(cells, wanted)[0] == count:
            raise UserError(
                f"the header is on line {line}, but must be in the first {HEADER_SEARCH_LINES} lines. "
                "Remove the lines above it."
            )


def unnamed_columns(header: Sequence[str]) -> list[int]:
    """But for those before the first name, which hold an index as pandas writes it."""
    first = next((position for position, name in enumerate(header) if name), 0)
    return [position for position in range(first, len(header)) if not header[position]]


def as_table(origin: str, header: list[str], rows: Grid, wanted: Sequence[str], *, declared: bool) -> Table:
    """A `declared` header is the scenario's `columns`, and not the file's."""
    for name in wanted:
        if sum(fold(own) == fold(name) for own in header) > 1 and header.count(name) != 1:
            raise UserError(f"more than one column is called {name!r}. Rename the others.")
    folded, width = list(map(fold, header)), len(header)

    def is_header(cells: list[str]) -> bool:
        return len(cells[0]) < 200 and fold(cells[0]) == folded[0] and list(map(fold, cells[:width])) == folded

    if declared and rows and is_header(rows[0][1]):
        raise UserError(f"line {rows[0][0]} is a header. Remove columns from the scenario.")
    rows = [row for row in rows if not is_header(row[1])]  # files that were joined end to end repeat it
    columns = {name: [cells[n] if n < len(cells) else "" for _, cells in rows] for n, name in enumerate(header) if name}
    unnamed = unnamed_columns(header)
    ignored = [line for line, cells in rows for n in unnamed if n < len(cells) and cells[n].strip()]
    note = f"{len(ignored)} cells under unnamed columns are ignored; the first is in line {min(ignored, default=0)}"
    return Table(origin, columns, [line for line, _ in rows], notes=[note] if ignored else [])

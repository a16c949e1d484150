"""Fields inside nested cells, and the templates that are filled from them. Both reach a row's columns alone."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from string import Formatter
from typing import Any

from clforget.data.cells import as_text
from clforget.data.table import Table
from clforget.errors import UserError, unknown, within
from clforget.tasks.prompt import trimmed


def with_fields(table: Table, paths: Iterable[str]) -> Table:
    """`table` with a column for each path, such as `answers.text` or `choices.0`, that leads into a cell."""
    fields = {}
    for path in paths:
        column, *keys = path.split(".")
        if keys and not table.has(path) and table.has(column):
            cells = list(table.columns[table.find(column)])
            for key in keys:
                inner = [_step(cell, key) for cell in cells]
                if not any(True for _ in leaves(inner)):
                    known = dict.fromkeys(name for leaf in leaves(cells) if isinstance(leaf, dict) for name in leaf)
                    raise UserError(f"{path}: {unknown('field', key, known)}")
                cells = inner
            fields[path] = cells
    return replace(table, columns={**table.columns, **fields})


def leaves(cell: Any) -> Iterator[Any]:
    """What a cell holds, out of however many lists."""
    if isinstance(cell, list):
        for item in cell:
            yield from leaves(item)
    elif cell is not None:
        yield cell


def written_out(cell: Any, separator: str = "") -> str:
    """A list's items are joined by commas, and a list of lists by semicolons, unless `separator` is given."""
    if isinstance(cell, dict):
        raise UserError(f"a cell has the fields {', '.join(cell)}. Name one after a dot, as in column.field.")
    if not isinstance(cell, list):
        return as_text(cell)
    usual = "; " if any(isinstance(item, list) for item in cell) else ", "
    return (separator or usual).join(map(written_out, cell))


def indented(cell: Any, separator: str = "") -> str:
    """As `written_out`, but a text keeps the indent of its first line, as code must."""
    return trimmed(cell) if isinstance(cell, str) else written_out(cell, separator)


@dataclass(frozen=True)
class Template:
    """Text with `{column}` in it, or `{column:separator}` for a list."""

    #: Each stretch of plain text, with the field that follows it and that field's separator.
    parts: tuple[tuple[str, str | None, str], ...]

    @classmethod
    def parse(cls, text: str) -> "Template":
        advice = "Write {column} for a column, and {{ or }} for a brace."
        try:
            parts = list(Formatter().parse(text))
        except ValueError:
            raise UserError(f"a brace is not matched. {advice}") from None
        if any(conversion for *_, conversion in parts):
            raise UserError(f"a field cannot hold !. {advice}")
        return cls(tuple((plain, field and field.strip(), separator or "") for plain, field, separator, _ in parts))

    @property
    def fields(self) -> list[str]:
        return list(dict.fromkeys(field for _, field, _ in self.parts if field is not None))

    def fill(self, cells: Mapping[str, Any]) -> str:
        return "".join(
            plain + ("" if field is None else indented(cells[field], separator))
            for plain, field, separator in self.parts
        )


def _step(cell: Any, key: str) -> Any:
    """A number picks from a list. A name picks from a record, or from each record of a list."""
    if isinstance(cell, list) and key.isdecimal():
        return cell[int(key)] if int(key) < len(cell) else None
    if isinstance(cell, list):
        return [_step(item, key) for item in cell]
    return cell.get(key) if isinstance(cell, dict) else None


def fields_of_prompt(prompt: str) -> list[str]:
    """Those of a task's key `prompt`, which needs at least one."""
    with within("prompt"):
        if not (fields := Template.parse(prompt).fields):
            raise UserError("it names no column, so every row would be the same. Write {column} where one goes.")
    return fields

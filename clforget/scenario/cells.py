"""What a table's cells mean as texts, labels and numbers."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from clforget.errors import UserError
from clforget.scenario.table import Table
from clforget.tasks.labels import fold, narrow

LONGEST_CELL = 10_000_000
TOO_LONG = f"a cell holds at most {LONGEST_CELL:,} characters."
HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")
TOTAL = re.compile(r"(grand |sub)?(totale?s?|summe|suma?|somme|totaal|gesamt\w*):?")
#: 1,234 is a thousand and more in one country, and one and a bit in another.
AMBIGUOUS_COMMA = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def as_text(cell: Any) -> str:
    """Empty for a missing cell."""
    if type(cell) is str:
        return cell.strip()
    if isinstance(cell, dict | list | bytes):
        raise UserError("it holds images or nested values, not text. Is the task's kind right?")
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip()


def check_cells(table: Table, column: str) -> None:
    """Refuse what no tokenizer should be given."""
    for place, cell in zip(table.places, table.columns[table.find(column)], strict=True):
        if isinstance(cell, str) and len(cell) > LONGEST_CELL:
            raise UserError(f"row {place}: {TOO_LONG} Cut the text into rows.")
        if isinstance(cell, str) and not cell.isascii() and HALF_A_CHARACTER.search(cell):
            raise UserError(f"row {place}: {column} holds half of a character, as a text cut inside an emoji does.")


def names_in(table: Table, column: str) -> list[str | None]:
    """A column's cells as names; None where there is none, which the hub writes as class number -1."""
    column = table.find(column)
    cells = table.columns[column]
    if column in table.class_names:
        names = dict(enumerate(table.class_names[column]))
        return [names.get(number) for number in cells]
    return [as_text(cell) or None for cell in cells]


def numbers_in(table: Table, column: str) -> list[float | None]:
    texts = [narrow(as_text(cell)).replace("−", "-") for cell in table.columns[table.find(column)]]
    with_comma = [text for text in texts if "," in text]
    decimal_comma = not all(map(AMBIGUOUS_COMMA.fullmatch, with_comma))
    numbers: list[float | None] = []
    for place, text in zip(table.places, texts, strict=True):
        try:
            number = float(text.replace(",", ".") if decimal_comma else text) if text else None
        except ValueError:
            number = math.nan
        # Beside decimal commas, 1.234 may well have a thousands separator.
        mixed = decimal_comma and "." in text and AMBIGUOUS_COMMA.fullmatch(text.replace(".", ","))
        if mixed or (number is not None and not math.isfinite(number)):
            raise UserError(f"row {place}: {column} is {text!r}, which is not plainly a number such as 1234.5.")
        numbers.append(number)
    return numbers


def is_total(text: Any, numbers: Sequence[float]) -> bool:
    """Whether the last of `numbers`, with `text` beside it, is a spreadsheet's sum of the others."""
    named = isinstance(text, str) and TOTAL.fullmatch(fold(text))
    return bool(named) and len(numbers) > 2 and math.isclose(numbers[-1], sum(numbers[:-1]), rel_tol=1e-3)


def commonest_spellings(names: Iterable[str | None]) -> dict[str, str]:
    """From each folded name to the way it is most often written."""
    counted = Counter(name for name in names if name is not None).most_common()
    return {fold(name): name for name, _ in reversed(counted)}


def natural_order(names: Iterable[str], declared: Sequence[str] = ()) -> list[str]:
    """The data set's own order where it declares one. Otherwise numbers by value, then words, with a2 before a10."""
    ranks = {name: rank for rank, name in enumerate(declared)}

    def key(name: str) -> tuple[int, float, list[str | int], str]:
        value = float(name) if re.fullmatch(r"[-+]?\d+(\.\d+)?", name) else math.inf
        pieces = re.split(r"(\d{1,18})", fold(name))
        return ranks.get(name, len(ranks)), value, [int(p) if i % 2 else p for i, p in enumerate(pieces)], name

    return sorted(set(names), key=key)

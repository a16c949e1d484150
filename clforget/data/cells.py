"""What a table's cells mean as texts, labels and numbers."""

import ast
import json
import math
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from clforget.data.table import Table
from clforget.errors import UserError, within
from clforget.tasks.labels import fold, label_key, narrow

#: Training squares errors and their gradients in fp32, which ends at 3e38.
LARGEST_NUMBER = 1e15
LONGEST_CELL = 10_000_000
TOO_LONG = f"a cell holds at most {LONGEST_CELL:,} characters."
HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")
TOTAL = re.compile(r"(grand |sub)?(totale?s?|summe|suma?|somme|totaal|gesamt\w*):?")
#: 1,234 is a thousand and more in one country, and one and a bit in another.
AMBIGUOUS_COMMA = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
ITEM = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?\d++(?:\.\d*+)?+"""
WRITTEN_LIST = re.compile(rf"\[\s*+(?:(?:{ITEM})[\s,]*+)*+\]")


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
        text = cell if isinstance(cell, str) else "".join(_texts_in(cell))
        if len(text) > LONGEST_CELL:
            raise UserError(f"row {place}: {TOO_LONG} Cut the text into rows.")
        if not text.isascii() and HALF_A_CHARACTER.search(text):
            raise UserError(f"row {place}: {column} holds half of a character, as a text cut inside an emoji does.")


def filled_inputs(table: Table, inputs: Sequence[str], others: Sequence[str] = ()) -> list[bool]:
    """For each row, whether any of the `inputs` holds a text. Their cells are checked, and those of the `others`."""
    for column in filter(table.has, [*inputs, *others]):
        check_cells(table, column)
    columns = [table.columns[table.find(column)] for column in inputs]
    with within(f"column {' or '.join(inputs)}"):
        return [any(map(as_text, cells)) for cells in zip(*columns, strict=True)]


def _texts_in(cell: Any) -> Iterator[str]:
    if isinstance(cell, dict | list):
        for item in cell.values() if isinstance(cell, dict) else cell:
            yield from _texts_in(item)
    elif isinstance(cell, str | int | float):
        yield str(cell)


def names_in(table: Table, column: str) -> list[str | None]:
    """A column's cells as names; None where there is none, which the hub writes as class number -1."""
    column = table.find(column)
    cells = table.columns[column]
    if column in table.class_names:
        names = dict(enumerate(table.class_names[column]))
        return [names.get(number) for number in cells]
    return [as_text(cell) or None for cell in cells]


def lists_in(table: Table, column: str, separator: str | re.Pattern[str]) -> list[list[str]]:
    """Each cell is a list, or a list as JSON, pandas or NumPy writes it, or a text that `separator` parts."""
    check_cells(table, column)
    column, lists = table.find(column), []
    names = dict(enumerate(table.item_names.get(column, ())))
    for place, cell in zip(
        table.places, names_in(table, column) if column in table.class_names else table.columns[column], strict=True
    ):
        with within(f"row {place}: {column}"):
            if not isinstance(cell, list | tuple) and (cell := _written_list(text := as_text(cell))) is None:
                cell = re.split(separator, text) if text else []
            lists.append(
                [names.get(item) or as_text(item) if isinstance(item, int) else as_text(item) for item in cell]
            )
    return lists


def _written_list(text: str) -> list[Any] | None:
    if not WRITTEN_LIST.fullmatch(text):
        return None
    with suppress(ValueError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError), warnings.catch_warnings(action="ignore"):  # of unknown escapes
        return list(map(ast.literal_eval, re.findall(ITEM, text)))
    return None


def checked_cells(table: Table, column: str) -> Sequence[Any]:
    """With a data set's class numbers as their names."""
    check_cells(table, column)
    return names_in(table, column) if table.find(column) in table.class_names else table.columns[table.find(column)]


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
        if number is not None and abs(number) > LARGEST_NUMBER:
            raise UserError(
                f"row {place}: {column} is {number:g}, and training overflows past {LARGEST_NUMBER:g}. "
                "Empty the cell if it marks a missing value, or else divide the column by a constant."
            )
        numbers.append(number)
    return numbers


def is_total(text: Any, numbers: Sequence[float]) -> bool:
    """Whether the last of `numbers`, with `text` beside it, is a spreadsheet's sum of the others."""
    named = isinstance(text, str) and TOTAL.fullmatch(fold(text))
    return bool(named) and len(numbers) > 2 and math.isclose(numbers[-1], sum(numbers[:-1]), rel_tol=1e-3)


def commonest_spellings(names: Iterable[str | None]) -> dict[str, str]:
    """From each name's `label_key` to the way it is most often written."""
    counted = Counter(name for name in names if name is not None).most_common()
    return {label_key(name): name for name, _ in reversed(counted)}


def natural_order(names: Iterable[str], declared: Sequence[str] = ()) -> list[str]:
    """The data set's own order where it declares one. Otherwise numbers by value, then words, with a2 before a10."""
    ranks = {name: rank for rank, name in enumerate(dict.fromkeys(declared))}

    def key(name: str) -> tuple[int, float, list[str | int], str]:
        value = float(name) if re.fullmatch(r"[-+]?\d+(\.\d+)?", name) else math.inf
        pieces = re.split(r"(\d{1,18})", fold(name))
        return ranks.get(name, len(ranks)), value, [int(p) if i % 2 else p for i, p in enumerate(pieces)], name

    return sorted(set(names), key=key)

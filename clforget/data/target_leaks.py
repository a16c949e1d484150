"""Inputs that give the target away."""

from collections.abc import Sequence
from typing import Any

from clforget.data.cells import as_text, names_in
from clforget.data.table import Table
from clforget.errors import UserError
from clforget.tasks.labels import fold, label_key


def check_target_hidden(
    table: Table,
    inputs: Sequence[str],
    target: str,
    key: str = "input",
    harmless: Sequence[str] = (),
    *,
    whole_examples: bool = False,
) -> None:
    """`key` is the one that named the inputs. With `whole_examples`, none may be a question and then its answer."""
    for column in inputs:
        if fold(column) in map(fold, harmless):
            continue
        if f"{fold(column)}.".startswith(f"{fold(target)}."):
            raise UserError(f"{key} holds the target, {target}, so the model would read the answer. Take it out.")
        if not (table.has(column) and table.has(target)):
            continue
        # A copy that is the only input makes a task of copying.
        if (len(inputs) > 1 and _is_copy(table, column, target)) or (
            whole_examples and _is_whole_example(table, column, target)
        ):
            raise UserError(
                f"{key} holds {column}, which repeats the target, {target}, in every row, so the model would read "
                "the answer. Take it out."
            )


def _is_copy(table: Table, column: str, target: str) -> bool:
    """It has the same values or, as label_text has beside label, a name for each."""
    own, targets = (table.columns[table.find(name)] for name in (column, target))
    if not all(map(_is_plain, own)) or not all(map(_is_plain, targets)):
        return False
    shown = [label_key(as_text(cell)) for cell in own]
    for answers in (map(as_text, targets), names_in(table, target)):
        pairs = {(cell, label_key(answer)) for cell, answer in zip(shown, answers, strict=True) if answer}
        cells, labels = {cell for cell, _ in pairs}, {label for _, label in pairs}
        names_them = fold(target) in fold(column) and len(cells) == len(labels) == len(pairs) <= len(shown) / 2
        if len(labels) > 1 and (names_them or all(cell == label for cell, label in pairs)):
            return True
    return False


def _is_whole_example(table: Table, column: str, target: str) -> bool:
    """It is another column's text and then the answer, as Alpaca's column called text is."""
    own = table.find(column), table.find(target)

    def joins(other: str) -> bool:
        rows = zip(*(table.columns[name] for name in (*own, other)), strict=True)
        return all(
            all(isinstance(cell, str) for cell in (whole, answer, question))
            and whole.rstrip().endswith(answer.strip())
            and bool(question.strip())
            and question.strip() in whole.rstrip().removesuffix(answer.strip())
            for whole, answer, question in rows
        )

    return len(table.places) > 1 and any(joins(other) for other in table.columns if other not in own)


def _is_plain(cell: Any) -> bool:
    return not isinstance(cell, dict | list | bytes)

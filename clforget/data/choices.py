"""Settling what the choices of a multiple-choice task are, and which of them is right."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from string import ascii_uppercase
from typing import TYPE_CHECKING, Any

from clforget.data.cells import checked_cells, names_in
from clforget.data.conversations import parsed
from clforget.data.labels import distinct_targets
from clforget.data.table import Row, Table
from clforget.data.templates import leaves, written_out
from clforget.errors import UserError, within
from clforget.tasks.labels import match_labels
from clforget.tasks.prompt import CUE, Prompt

if TYPE_CHECKING:
    from clforget.data.rows import Rows, Splits

#: From an answer as it is written, and its row's choices, to a position among them or -1.
Reading = Callable[[str, Sequence[str]], int]


def read_choices(
    table: Table, prompts: list[Prompt | None], target: str, columns: Sequence[str]
) -> tuple[list[Prompt | None], list[Any]]:
    """The answers stay as they are written, and an empty choice keeps its place, until all splits are read."""
    answers = names_in(table, target)
    if not columns:
        return prompts, answers
    with within(f"column {' or '.join(columns)}"):
        lists = [checked_cells(table, column) for column in columns]
        if len(lists) == 1:
            lists = [[parsed(cell, "a list of choices") if str(cell).startswith("[") else cell for cell in lists[0]]]
        cells = zip(*lists, strict=True)
        offered = [tuple(map(written_out, leaves(["" if cell is None else cell for cell in row]))) for row in cells]
    if table.find(target) in table.class_names:
        numbers = table.columns[table.find(target)]
        answers = [answer and str(number) for answer, number in zip(answers, numbers, strict=True)]
    for place, choices, answer in zip(table.places, offered, answers, strict=True):
        if answer and sum(map(bool, choices)) < 2:
            raise UserError(f"row {place} has one choice. Give a list in a cell, or several columns under choices.")
    asked = zip(prompts, offered, strict=True)
    return [prompt and replace(prompt, choices=choices) for prompt, choices in asked], answers


def chooses_among_labels(splits: Splits) -> bool:
    """Whether the rows bring no choices of their own."""
    return not any(_prompt(row).choices for rows in splits.values() for row in rows.rows)


def with_right_choices(splits: Splits, columns: Sequence[str], given: str | None) -> dict[str, Rows]:
    """Each target becomes its choice's text, by the one way of reading the answers that fits every split."""
    readings = _readings(splits, given)
    placed = [(rows, position, row) for rows in splits.values() for position, row in enumerate(rows.rows)]
    chosen = {name: [_chosen(row, READINGS[name]) for *_, row in placed] for name in readings}
    best = min(readings, key=lambda name: chosen[name].count(""))
    if "" in chosen[best]:
        rows, position, row = placed[chosen[best].index("")]
        remedy = "Give every row's answer the same way: as the choice's text, its letter, or its number."
        if given:
            remedy = f"The task says answers: {given}."
        raise UserError(f"{rows.place(position)}: {row.target!r} is none of its choices. {remedy}")
    fitting = [name for name in readings if "" not in chosen[name]]
    if "text" in fitting and len(fitting) > 1 and all(_numbers_among_texts(own, columns) for own in splits.values()):
        fitting.remove("text")
    best = fitting[0]
    for other in fitting[1:]:
        for (rows, position, row), one, another in zip(placed, chosen[best], chosen[other], strict=True):
            if one != another:
                raise UserError(
                    f"{rows.place(position)}: the answer {row.target!r} is ambiguous. Add answers: {best} to the task "
                    f"if it means {one!r:.80}, or answers: {other} if it means {another!r:.80}."
                )

    def settled(row: Row) -> Row:
        prompt = replace(_prompt(row), choices=tuple(filter(None, _prompt(row).choices)))
        return row._replace(prompt=prompt, target=_chosen(row, READINGS[best]))

    return _mapped(splits, settled)


def as_asked(splits: Splits, *, letters: bool) -> dict[str, Rows]:
    labels = tuple(distinct_targets(splits)) if chooses_among_labels(splits) else ()

    def asked(row: Row) -> Row:
        row = row._replace(prompt=replace(_prompt(row), choices=labels or _prompt(row).choices))
        return _lettered(row) if letters else row

    return _mapped(splits, asked)


def _readings(splits: Splits, given: str | None) -> list[str]:
    """Those that the task and the data's types leave open."""
    if not any(rows.table.find(rows.config.target) in rows.table.class_names for rows in splits.values()):
        return [given] if given else list(READINGS)
    if given not in (None, "from-0"):
        raise UserError("the answers are a data set's class numbers, which count from 0. Remove answers.")
    return ["from-0"]


def _numbers_among_texts(rows: Rows, columns: Sequence[str]) -> bool:
    """Whether the file tells answers that are numbers from choices that are texts, as JSON can and CSV cannot."""
    table, config = rows.table, rows.config
    answers = table.columns[table.find(config.target)]
    offered = (cell for column in columns for cell in table.columns[table.find(column)])
    return not any(isinstance(cell, str) for cell in answers) and all(
        isinstance(choice, str) for cell in offered for choice in leaves(cell)
    )


def _lettered(row: Row) -> Row:
    """As MMLU is asked: the choices are listed, and their letters are ranked."""
    choices, (*earlier, question) = _prompt(row).choices, _prompt(row).turns
    if len(choices) > len(ascii_uppercase):
        raise UserError(f"{len(choices)} choices cannot each have a letter. Remove letters.")
    letters = dict(zip(ascii_uppercase, choices, strict=False))
    listed = question.content + "".join(f"\n{letter}. {choice}" for letter, choice in letters.items()) + CUE
    turns = (*earlier, question._replace(content=listed))
    prompt = replace(_prompt(row), turns=turns, choices=tuple(letters), templated=True)
    return row._replace(prompt=prompt, target=ascii_uppercase[choices.index(row.target)])


def _mapped(splits: Splits, change: Callable[[Row], Row]) -> dict[str, Rows]:
    return {split: replace(rows, rows=list(map(change, rows.rows))) for split, rows in splits.items()}


def _prompt(row: Row) -> Prompt:
    assert row.prompt is not None
    return row.prompt


def _chosen(row: Row, reading: Reading) -> str:
    choices = _prompt(row).choices
    return dict(enumerate(choices)).get(reading(row.target, choices), "")


def _by_text(answer: str, choices: Sequence[str]) -> int:
    return match_labels([answer], choices).get(answer, -1)


def _by_letter(answer: str, choices: Sequence[str]) -> int:
    return ascii_uppercase.find(answer.upper()) if len(answer) == 1 else -1


def _from_zero(answer: str, choices: Sequence[str]) -> int:
    whole = answer.removesuffix(".0")  # as pandas writes a column with a gap
    return int(whole) if whole.isdecimal() and len(whole) < 9 else -1


def _from_one(answer: str, choices: Sequence[str]) -> int:
    return _from_zero(answer, choices) - 1


#: By the names that the key `answers` takes.
READINGS: dict[str, Reading] = {
    "text": _by_text,
    "letter": _by_letter,
    "from-0": _from_zero,
    "from-1": _from_one,
}

"""Settling what the choices of a multiple-choice task are, and which of them is right."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from string import ascii_uppercase

from clforget.errors import UserError
from clforget.scenario.cuts import Splits, all_labels
from clforget.scenario.rows import Row, Rows
from clforget.tasks.labels import match_labels
from clforget.tasks.prompt import CUE, Prompt

#: From an answer as it is written, and its row's choices, to a position among them or -1.
Reading = Callable[[str, Sequence[str]], int]


def chooses_among_labels(splits: Splits) -> bool:
    """Whether the rows bring no choices of their own."""
    return not any(_prompt(row).choices for rows in splits.values() for row in rows.rows)


def with_right_choices(splits: Splits, warn: Callable[[str], None] = print) -> dict[str, Rows]:
    """Each target becomes its choice's text, by the first way of reading the answers that fits every split."""
    first = next(iter(splits.values()))
    column = first.table.find(first.config.target)
    readings: list[Reading] = [_by_letter, _from_zero, _from_one, _by_text]
    if any(isinstance(cell, str) for cell in first.table.columns[column]):
        readings.insert(0, readings.pop())
    misfits = {
        reading: [(rows, p) for rows in splits.values() for p, row in enumerate(rows.rows) if not _chosen(row, reading)]
        for reading in readings
    }
    best = min(readings, key=lambda reading: len(misfits[reading]))
    for rows, position in misfits[best]:
        raise UserError(
            f"{rows.place(position)}: {rows.targets[position]!r} is none of its choices. "
            "Give every row's answer the same way: as the choice's text, its letter, or its number."
        )
    if best is _from_zero and not misfits[_from_one] and column not in first.table.class_names:
        warn(f"{first.table.origin}: the answers could count from 0 or from 1, and are read as counting from 0")

    def settled(row: Row) -> Row:
        prompt = replace(_prompt(row), choices=tuple(filter(None, _prompt(row).choices)))
        return row._replace(prompt=prompt, target=_chosen(row, best))

    return _mapped(splits, settled)


def as_asked(splits: Splits, *, letters: bool) -> dict[str, Rows]:
    labels = tuple(all_labels(splits)) if chooses_among_labels(splits) else ()

    def asked(row: Row) -> Row:
        row = row._replace(prompt=replace(_prompt(row), choices=labels or _prompt(row).choices))
        return _lettered(row) if letters else row

    return _mapped(splits, asked)


def _lettered(row: Row) -> Row:
    """As MMLU is asked: the choices are listed, and their letters are ranked."""
    choices, (*earlier, question) = _prompt(row).choices, _prompt(row).turns
    if len(choices) > len(ascii_uppercase):
        raise UserError(f"{len(choices)} choices cannot each have a letter. Remove letters.")
    letters = dict(zip(ascii_uppercase, choices, strict=False))
    listed = question.content + "".join(f"\n{letter}. {choice}" for letter, choice in letters.items()) + CUE
    prompt = Prompt((*earlier, question._replace(content=listed)), tuple(letters), templated=True)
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
    return int(answer) if answer.isdecimal() and len(answer) < 9 else -1


def _from_one(answer: str, choices: Sequence[str]) -> int:
    return _from_zero(answer, choices) - 1

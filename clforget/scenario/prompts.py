"""A table's rows as prompts and their answers, for generation and multiple choice."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from string import ascii_uppercase
from typing import Any

from clforget.errors import UserError, unknown, within
from clforget.scenario.cells import as_text, names_in
from clforget.scenario.config import TaskConfig
from clforget.scenario.fields import Template, leaves, written_out
from clforget.scenario.table import Table
from clforget.tasks.labels import match_labels
from clforget.tasks.prompt import ASSISTANT, CUE, SYSTEM, USER, Prompt, Turn

ROLES = (SYSTEM, USER, ASSISTANT, "tool")


def read_prompts(table: Table, config: TaskConfig) -> tuple[list[Prompt | None], list[Any]]:
    """Each row's prompt and target, or None where it has none."""
    names = config.input_columns
    if not (config.input or config.prompt or table.has(names[0])) and table.has("messages"):
        names = ["messages"]
    rows = zip(*(_cells(table, name) for name in names), strict=True)
    template = Template.parse(config.prompt) if config.prompt else None
    prompts = []
    for place, cells in zip(table.places, rows, strict=True):
        with within(f"row {place}"):
            prompts.append(_prompt(dict(zip(names, cells, strict=True)), template, config.system))
    if config.ranks_choices:
        return _with_choices(table, config, prompts)
    conversations = any(turn.role == ASSISTANT for prompt in prompts if prompt for turn in prompt.turns)
    if conversations and "target" not in config.model_fields_set:
        divided = [_before_last_reply(prompt) for prompt in prompts]
        return [prompt for prompt, _ in divided], [reply for _, reply in divided]
    with within(f"column {config.target}"):
        return prompts, [_references(cell) for cell in _cells(table, config.target)]


def lettered(prompt: Prompt, answer: str) -> tuple[Prompt, str]:
    """As MMLU is asked: the choices are listed, and their letters are ranked."""
    if len(prompt.choices) > len(ascii_uppercase):
        raise UserError(f"{len(prompt.choices)} choices cannot each have a letter. Remove letters.")
    letters = dict(zip(ascii_uppercase, prompt.choices, strict=False))
    *earlier, question = prompt.turns
    listed = question.content + "".join(f"\n{letter}. {choice}" for letter, choice in letters.items()) + CUE
    asked = Prompt((*earlier, question._replace(content=listed)), tuple(letters), templated=True)
    return asked, ascii_uppercase[prompt.choices.index(answer)]


def _cells(table: Table, column: str) -> Sequence[Any]:
    return names_in(table, column) if table.find(column) in table.class_names else table.columns[table.find(column)]


def _prompt(cells: dict[str, Any], template: Template | None, system: str | None) -> Prompt | None:
    first = next(iter(cells.values()))
    if template is None and len(cells) == 1 and first and isinstance(first, list) and isinstance(first[0], dict):
        turns = [turn for turn in map(_turn, first) if turn.content]
    elif texts := [text for text in map(written_out, cells.values()) if text]:
        turns = [Turn(USER, template.fill(cells) if template else "\n".join(texts))]
    else:
        turns = []
    if system and turns and turns[0].role != SYSTEM:
        turns.insert(0, Turn(SYSTEM, system))
    return Prompt(tuple(turns), templated=template is not None) if turns else None


def _turn(message: Any) -> Turn:
    if not isinstance(message, dict) or not {"role", "content"} <= message.keys():
        raise UserError("each message of a conversation needs a role and a content. For other records, name a field.")
    role = as_text(message["role"]).lower()
    if role not in ROLES:
        raise unknown("role", role, ROLES)
    return Turn(role, as_text(message["content"]))


def _before_last_reply(prompt: Prompt | None) -> tuple[Prompt | None, tuple[str] | None]:
    if prompt is None:
        return None, None
    replies = [number for number, turn in enumerate(prompt.turns) if turn.role == ASSISTANT and number]
    if not replies:
        return prompt, None
    return replace(prompt, turns=prompt.turns[: replies[-1]]), (prompt.turns[replies[-1]].content,)


def _references(cell: Any) -> tuple[str, ...] | None:
    return tuple(filter(None, map(written_out, leaves(cell)))) or None


def _with_choices(
    table: Table, config: TaskConfig, prompts: list[Prompt | None]
) -> tuple[list[Prompt | None], list[Any]]:
    """Without a column of choices, the target is a label, and the task's labels become the choices later."""
    columns = config.choices or (["choices"] if table.has("choices") else [])
    answers = names_in(table, config.target)
    if not columns:
        return prompts, answers
    with within(f"column {' or '.join(columns)}"):
        cells = zip(*(_cells(table, column) for column in columns), strict=True)
        offered = [list(map(written_out, leaves(["" if cell is None else cell for cell in row]))) for row in cells]
    if table.find(config.target) in table.class_names:
        numbers = table.columns[table.find(config.target)]
        answers = [answer and str(number) for answer, number in zip(answers, numbers, strict=True)]
    texts = any(isinstance(cell, str) for cell in table.columns[table.find(config.target)])
    chosen = _chosen(table, offered, answers, [_by_text] * texts + [_by_letter, _from_zero, _from_one, _by_text])
    for place, choices, answer in zip(table.places, offered, chosen, strict=True):
        if answer and sum(map(bool, choices)) < 2:
            raise UserError(f"row {place} has one choice. Give a list in a cell, or several columns under choices.")
    asked = zip(prompts, offered, strict=True)
    return [prompt and replace(prompt, choices=tuple(filter(None, choices))) for prompt, choices in asked], chosen


Reading = Callable[[str, list[str]], int]


def _chosen(
    table: Table, offered: list[list[str]], answers: list[str | None], readings: Sequence[Reading]
) -> list[Any]:
    """The text of each row's right choice, by the first way of reading the answers that fits every row."""
    attempts = []
    for reading in readings:
        chosen = [
            answer and dict(enumerate(choices)).get(reading(answer, choices), "")
            for answer, choices in zip(answers, offered, strict=True)
        ]
        if "" not in chosen:
            return chosen
        attempts.append(chosen)
    row = min(attempts, key=lambda chosen: chosen.count("")).index("")
    raise UserError(
        f"row {table.places[row]}: {answers[row]!r} is none of its choices. "
        "Give every row's answer the same way: as the choice's text, its letter, or its number."
    )


def _by_text(answer: str, choices: list[str]) -> int:
    return match_labels([answer], choices).get(answer, -1)


def _by_letter(answer: str, choices: list[str]) -> int:
    return ascii_uppercase.find(answer.upper()) if len(answer) == 1 else -1


def _from_zero(answer: str, choices: list[str]) -> int:
    return int(answer) if answer.isdecimal() and len(answer) < 9 else -1


def _from_one(answer: str, choices: list[str]) -> int:
    return _from_zero(answer, choices) - 1

"""A table's rows as prompts and their answers, for generation and multiple choice."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from clforget.errors import UserError, unknown, within
from clforget.scenario.cells import as_text, names_in
from clforget.scenario.fields import Template, leaves, written_out
from clforget.scenario.table import Table
from clforget.scenario.task_config import TaskConfig
from clforget.tasks.prompt import ASSISTANT, SYSTEM, USER, Prompt, Turn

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
    conversations = any(turn.role == ASSISTANT for prompt in prompts if prompt for turn in prompt.turns)
    if conversations and "target" not in config.model_fields_set and not config.ranks_choices:
        divided = [_before_last_reply(prompt) for prompt in prompts]
        return [prompt for prompt, _ in divided], [reply for _, reply in divided]
    # The target takes the place of a reply that ends a conversation, which would give the answer away.
    prompts = [_before_last_reply(p)[0] if p and p.turns[-1].role == ASSISTANT else p for p in prompts]
    if config.ranks_choices:
        return _with_choices(table, config, prompts)
    with within(f"column {config.target}"):
        return prompts, [_references(cell) for cell in _cells(table, config.target)]


def blank_prompt(config: TaskConfig) -> Prompt:
    """With each column's name, in braces, where its cell goes."""
    asked = config.prompt or "\n".join(f"{{{column}}}" for column in config.input_columns)
    system = [Turn(SYSTEM, config.system)] if config.system else []
    return Prompt((*system, Turn(USER, asked)), templated=bool(config.prompt))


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
    """The answers stay as they are written, and an empty choice keeps its place, until all splits are read."""
    columns = config.choices or (["choices"] if table.has("choices") else [])
    answers = names_in(table, config.target)
    if not columns:
        return prompts, answers
    with within(f"column {' or '.join(columns)}"):
        cells = zip(*(_cells(table, column) for column in columns), strict=True)
        offered = [tuple(map(written_out, leaves(["" if cell is None else cell for cell in row]))) for row in cells]
    if table.find(config.target) in table.class_names:
        numbers = table.columns[table.find(config.target)]
        answers = [answer and str(number) for answer, number in zip(answers, numbers, strict=True)]
    for place, choices, answer in zip(table.places, offered, answers, strict=True):
        if answer and sum(map(bool, choices)) < 2:
            raise UserError(f"row {place} has one choice. Give a list in a cell, or several columns under choices.")
    asked = zip(prompts, offered, strict=True)
    return [prompt and replace(prompt, choices=choices) for prompt, choices in asked], answers

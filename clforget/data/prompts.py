"""A table's rows as prompts and their answers, for generation and multiple choice."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from clforget.data.cells import as_text, check_cells, names_in
from clforget.data.chat_formats import Layout, layout_of
from clforget.data.conversations import (
    VARIABLES,
    documents_of,
    holds_records,
    is_conversation,
    is_conversation_in_json,
    parsed,
    tools_of,
    turns_of,
    variables_of,
)
from clforget.data.table import Table
from clforget.data.task_schema import TaskConfig
from clforget.data.templates import Template, indented, leaves, written_out
from clforget.errors import UserError, within
from clforget.tasks.prompt import ASSISTANT, DEVELOPER, SYSTEM, USER, Prompt, Turn, trimmed


def read_prompts(table: Table, config: TaskConfig) -> tuple[list[Prompt | None], list[Any]]:
    """Each row's prompt and target, or None where it has none."""
    layout = layout_of(table, config)
    template = Template.parse(config.prompt) if config.prompt else None
    names = list(dict.fromkeys([*layout.inputs, *layout.extras]))
    prompts = []
    for place, *cells in zip(table.places, *(_cells(table, name) for name in names), strict=True):
        with within(f"row {place}"):
            prompts.append(_prompt(dict(zip(names, cells, strict=True)), layout, template, config.system))
    if config.ranks_choices:
        return _with_choices(table, config, [prompt and _without_answer(prompt) for prompt in prompts])
    targets = _cells(table, layout.target) if layout.target else [None] * len(prompts)
    answered = []
    for place, prompt, target in zip(table.places, prompts, targets, strict=True):
        with within(f"row {place}, column {layout.target}"):
            answered.append(_answered(prompt, target, layout))
    return [prompt for prompt, _ in answered], [references for _, references in answered]


def blank_prompt(config: TaskConfig, table: Table | None = None) -> Prompt:
    """With each column's name, in braces, where its cell goes."""
    layout = layout_of(table, config) if table else Layout(config.input_columns, config.target)
    columns = ["text"] if layout.conversation else layout.inputs
    asked = config.prompt or "\n".join(f"{{{column}}}" for column in columns)
    system = [Turn(SYSTEM, config.system)] if config.system else []
    return Prompt((*system, Turn(USER, asked)), templated=bool(config.prompt) or layout.verbatim)


def _cells(table: Table, column: str) -> Sequence[Any]:
    check_cells(table, column)
    return names_in(table, column) if table.find(column) in table.class_names else table.columns[table.find(column)]


def _prompt(row: dict[str, Any], layout: Layout, template: Template | None, system: str | None) -> Prompt | None:
    cells = {name: row[name] for name in layout.inputs}
    extras = {name: row[name] for name in layout.extras}
    first = row[layout.inputs[0]]
    first = parsed(first, layout.inputs[0]) if layout.conversation and str(first).startswith("[") else first
    if template is None and len(cells) == 1 and holds_records(first):
        turns = turns_of(first)
    elif not (texts := [text for text in map(indented, cells.values()) if text]):
        return None
    elif template:
        turns = [Turn(USER, template.fill(cells))]
    else:
        turns = [*_history(extras.get("history")), Turn(USER, str(first) if layout.verbatim else "\n".join(texts))]
    if not any(turn.text.strip() for turn in turns):
        return None
    system = written_out(extras.get("system")) or system
    if system and turns[0].role not in (SYSTEM, DEVELOPER):
        turns.insert(0, Turn(SYSTEM, system))
    return Prompt(
        tuple(turns),
        templated=template is not None or layout.verbatim,
        tools=tools_of(extras.get("tools") or extras.get("functions")),
        documents=documents_of(extras.get("documents")),
        variables=variables_of(extras.get(VARIABLES)),
    )


def _history(cell: Any) -> list[Turn]:
    """Alpaca's earlier turns."""
    pairs = parsed(cell, "history") or []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise UserError("history holds pairs of an instruction and its answer.")
    return [Turn(role, as_text(said)) for pair in pairs for role, said in zip((USER, ASSISTANT), pair, strict=True)]


def _answered(prompt: Prompt | None, target: Any, layout: Layout) -> tuple[Prompt | None, tuple[str, ...] | None]:
    if layout.conversation and is_conversation_in_json(target):
        target = parsed(target, "the target")
    if prompt and is_conversation(target):
        given, completion = _without_answer(prompt).turns, turns_of(target)
        # A completion may repeat the turns of its prompt.
        if completion[0].role == ASSISTANT:
            completion = [*(turn._replace(learnt=False) for turn in given), *completion]
        return _before_last_reply(replace(prompt, turns=tuple(completion)))
    if layout.target is None:
        return _before_last_reply(prompt) if prompt else (None, None)
    references = () if is_conversation(target) else tuple(filter(None, map(indented, leaves(target))))
    return prompt and _without_answer(prompt, references if layout.target_is_turn else ()), references or None


def _without_answer(prompt: Prompt, answers: Sequence[str] = ()) -> Prompt:
    """A target takes the place of the turn that it came from, or of a reply that ends the conversation."""
    turns = prompt.turns
    replies = [number for number, turn in enumerate(turns) if turn.role == ASSISTANT and number]
    own = [n for n in replies if trimmed(turns[n].content) in answers] or [n for n in replies if n == len(turns) - 1]
    return replace(prompt, turns=turns[: own[0]]) if own else prompt


def _before_last_reply(prompt: Prompt) -> tuple[Prompt, tuple[str] | None]:
    for number, turn in reversed(list(enumerate(prompt.turns))):
        if number and turn.role == ASSISTANT and turn.learnt and (text := trimmed(turn.text)):
            reply = None if turn == Turn(ASSISTANT, text) else turn
            return replace(prompt, turns=prompt.turns[:number], reply=reply), (text,)
    return prompt, None


def _with_choices(
    table: Table, config: TaskConfig, prompts: list[Prompt | None]
) -> tuple[list[Prompt | None], list[Any]]:
    """The answers stay as they are written, and an empty choice keeps its place, until all splits are read."""
    columns = config.choices or (["choices"] if table.has("choices") else [])
    answers = names_in(table, config.target)
    if not columns:
        return prompts, answers
    with within(f"column {' or '.join(columns)}"):
        lists = [_cells(table, column) for column in columns]
        if len(lists) == 1:
            lists = [[parsed(cell, "a list of choices") if str(cell).startswith("[") else cell for cell in lists[0]]]
        cells = zip(*lists, strict=True)
        offered = [tuple(map(written_out, leaves(["" if cell is None else cell for cell in row]))) for row in cells]
    if table.find(config.target) in table.class_names:
        numbers = table.columns[table.find(config.target)]
        answers = [answer and str(number) for answer, number in zip(answers, numbers, strict=True)]
    for place, choices, answer in zip(table.places, offered, answers, strict=True):
        if answer and sum(map(bool, choices)) < 2:
            raise UserError(f"row {place} has one choice. Give a list in a cell, or several columns under choices.")
    asked = zip(prompts, offered, strict=True)
    return [prompt and replace(prompt, choices=choices) for prompt, choices in asked], answers

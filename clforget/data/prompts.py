"""A table's rows as prompts and their answers, for generation and multiple choice."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from clforget.data.cells import as_text, checked_cells
from clforget.data.chat_formats import Layout, PromptKeys, layout_of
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
from clforget.data.target_leaks import check_target_hidden
from clforget.data.templates import Template, indented, leaves, written_out
from clforget.errors import UserError, within
from clforget.tasks.prompt import ASSISTANT, DEVELOPER, SYSTEM, USER, Prompt, Turn, trimmed


def check_answer_hidden(
    table: Table, keys: PromptKeys, *, harmless: Sequence[str] = (), whole_examples: bool = False
) -> None:
    layout = layout_of(table, keys)
    if layout.target and not layout.conversation:
        key = "prompt" if keys.template else "input"
        check_target_hidden(table, layout.inputs, layout.target, key, harmless, whole_examples=whole_examples)


def read_questions(table: Table, keys: PromptKeys) -> list[Prompt | None]:
    """Each row's prompt, without a reply that ends it, or None where it has none."""
    return [prompt and _without_answer(prompt) for prompt in _prompts(table, layout_of(table, keys), keys)]


def read_answered(table: Table, keys: PromptKeys) -> tuple[list[Prompt | None], list[Any]]:
    """Each row's prompt and references, or None where it has none."""
    layout = layout_of(table, keys)
    prompts = _prompts(table, layout, keys)
    targets = checked_cells(table, layout.target) if layout.target else [None] * len(prompts)
    answered = []
    for place, prompt, target in zip(table.places, prompts, targets, strict=True):
        with within(f"row {place}, column {layout.target}"):
            answered.append(_answered(prompt, target, layout))
    return [prompt for prompt, _ in answered], [references for _, references in answered]


def blank_prompt(keys: PromptKeys, table: Table) -> Prompt:
    """With each column's name, in braces, where its cell goes."""
    layout = layout_of(table, keys)
    columns = ["text"] if layout.conversation else layout.inputs
    asked = keys.template or "\n".join(f"{{{column}}}" for column in columns)
    system = [Turn(SYSTEM, keys.system)] if keys.system else []
    return Prompt((*system, Turn(USER, asked)), templated=bool(keys.template) or layout.verbatim)


def _prompts(table: Table, layout: Layout, keys: PromptKeys) -> list[Prompt | None]:
    template = Template.parse(keys.template) if keys.template else None
    names = list(dict.fromkeys([*layout.inputs, *layout.extras]))
    prompts = []
    for place, *cells in zip(table.places, *(checked_cells(table, name) for name in names), strict=True):
        with within(f"row {place}"):
            prompts.append(_prompt(dict(zip(names, cells, strict=True)), layout, template, keys.system))
    return prompts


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

"""Which of a table's columns hold the prompt and the answer. Files in a well-known layout need no keys."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from clforget.data.conversations import ROLES, VARIABLES, is_conversation, is_conversation_in_json, speaker
from clforget.data.readers.header import CONVERSATIONS
from clforget.data.table import Table
from clforget.data.templates import leaves
from clforget.errors import UserError
from clforget.tasks.prompt import ASSISTANT

ANSWERS = ("output", "completion", "response")
#: The columns that belong to a conversation.
BESIDE_CONVERSATIONS = ("system", "tools", "functions", "documents", VARIABLES)


class PromptKeys(NamedTuple):
    """What a task says about its prompts and answers."""

    inputs: Sequence[str]
    target: str
    #: Whether the task named those columns, which are otherwise the defaults.
    inputs_are_named: bool
    target_is_named: bool
    template: str | None
    system: str | None


@dataclass(frozen=True)
class Layout:
    inputs: Sequence[str]
    #: None where the answer is a conversation's last reply.
    target: str | None
    #: Further columns that belong to the prompt, such as system and tools.
    extras: Sequence[str] = ()
    conversation: bool = False
    #: The input is a whole prompt, which gets no cue.
    verbatim: bool = False

    @property
    def target_is_turn(self) -> bool:
        return self.conversation and self.target is not None and _column(self.target) == _column(self.inputs[0])


def layout_of(table: Table, keys: PromptKeys) -> Layout:
    named = keys.target_is_named
    target = keys.target if named or table.has(keys.target) else next(filter(table.has, ANSWERS), keys.target)
    layout = Layout(keys.inputs, target) if keys.inputs_are_named else _usual(table, Layout(keys.inputs, target))
    if any(_gives_answer_away(table, path, target) for path in layout.inputs):
        if keys.template or len(layout.inputs) > 1:
            raise UserError("the prompt holds every turn, and so the answer. Give the conversation's column as input.")
        layout = replace(layout, inputs=[_column(layout.inputs[0])])
    cells = table.columns[table.find(layout.inputs[0])]
    if not keys.template and len(layout.inputs) == 1 and cells and is_conversation_in_json(cells[0]):
        cells = [json.loads(cell) for cell in cells if is_conversation_in_json(cell)]
    if keys.template or len(layout.inputs) > 1 or not (layout.conversation or any(map(is_conversation, cells))):
        return layout
    # A column of completions follows a conversation. A column of labels does only if there is no reply to take.
    has_replies = (layout.conversation and not any(map(is_conversation, cells))) or any(map(_has_reply, cells))
    has_own = named or (table.has(target) and (layout.verbatim or not has_replies))
    answer = target if has_own and not _gathers_turns(table, target) else None
    return Layout(layout.inputs, answer, _present(table, *BESIDE_CONVERSATIONS), conversation=True)


def _usual(table: Table, default: Layout) -> Layout:
    assert default.target is not None
    # Alpaca's own file also has a column called text, with the answer in it.
    if table.has("instruction") and (default.target in ANSWERS or not table.has(default.inputs[0])):
        columns = _present(table, "instruction", "input", "context")
        return Layout(columns, default.target, _present(table, "system", "history", "tools", VARIABLES))
    if table.has("prompt") and default.target in ANSWERS:
        return Layout(["prompt"], default.target, _present(table, "system", "tools", VARIABLES), verbatim=True)
    if (found := _present(table, *CONVERSATIONS)) and not (table.has(default.inputs[0]) and table.has(default.target)):
        return Layout(found[:1], default.target, conversation=True)
    return default


def _present(table: Table, *names: str) -> list[str]:
    return list(filter(table.has, names))


def _column(path: str) -> str:
    return path.partition(".")[0]


def _has_reply(cell: object) -> bool:
    messages = [message for message in leaves(cell) if isinstance(message, dict)]
    return any(ROLES.get(speaker(message)) == ASSISTANT for message in messages)


def _gathers_turns(table: Table, path: str) -> bool:
    """Whether it is a path such as `conversations.value`, which gives the text of every turn."""
    column, _, field = path.partition(".")
    return (
        field in ("content", "value") and table.has(column) and any(map(_has_reply, table.columns[table.find(column)]))
    )


def _gives_answer_away(table: Table, path: str, target: str) -> bool:
    """It does not where the target is about the whole conversation, as a summary is."""
    if not _gathers_turns(table, path):
        return False
    if not table.has(target) or _column(target) == _column(path):
        return True
    rows = zip(table.columns[table.find(path)], table.columns[table.find(target)], strict=True)
    return 2 * sum(answer in list(leaves(turns)) for turns, answer in rows) > len(table.places)

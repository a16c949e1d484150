"""A cell of messages as turns, whether it is written as transformers, OpenAI or ShareGPT has it."""

import json
from typing import Any

from clforget.data.cells import as_text
from clforget.errors import UserError, unknown
from clforget.tasks.prompt import ASSISTANT, DEVELOPER, SYSTEM, TOOL, USER, Turn, json_text

CALL = "function_call"
#: The column in which TRL too looks for further variables of the chat template.
VARIABLES = "chat_template_kwargs"
ROLES = {
    **{role: role for role in (SYSTEM, DEVELOPER, USER, ASSISTANT, TOOL)},
    "human": USER,
    **dict.fromkeys(["gpt", "chatgpt", "model", "bot", CALL, "tool_call"], ASSISTANT),
    **dict.fromkeys(["observation", "function", "function_response", "tool_response", "ipython"], TOOL),
}
#: The keys by which a turn is kept out of the loss.
WEIGHTS = ("weight", "train", "loss")
TEXT_PARTS = ("text", "input_text", "output_text")
REASONING_PARTS = ("thinking", "reasoning")


def holds_records(cell: Any) -> bool:
    return isinstance(cell, list) and bool(cell) and isinstance(cell[0], dict)


def is_conversation(cell: Any) -> bool:
    return holds_records(cell) and speaker(cell[0]) in ROLES


def is_conversation_in_json(cell: Any) -> bool:
    try:
        return isinstance(cell, str) and cell.startswith("[") and is_conversation(parsed(cell, "it"))
    except UserError:
        return False


def parsed(cell: Any, what: str) -> Any:
    """A table of text holds lists and records as JSON."""
    try:
        return json.loads(cell or "null") if isinstance(cell, str) else cell
    except (ValueError, RecursionError):
        raise UserError(f"{what} must be JSON, and {cell!r:.60} is not.") from None


def turns_of(messages: list[Any]) -> list[Turn]:
    return [_turn(message) for message in messages]


def tools_of(cell: Any) -> str:
    """As JSON, each in the wrapper that chat templates expect. Empty if there are none."""
    tools = _records(parsed(cell, "tools"), "each of the tools needs a schema, such as {name, parameters}.")
    return json_text([_wrapped(tool) for tool in tools]) if tools else ""


def documents_of(cell: Any) -> str:
    """As JSON, each a record as chat templates expect. Empty if there are none."""
    listed = parsed(cell, "documents") if str(cell).startswith("[") else cell
    documents = listed if isinstance(listed, list) else [listed]
    records = [_present(one) if isinstance(one, dict) else {"text": as_text(one)} for one in documents if one]
    return json_text(records) if records else ""


def variables_of(cell: Any) -> str:
    """A row's `chat_template_kwargs`, as JSON. Empty if there are none."""
    variables = parsed(cell, VARIABLES) or {}
    if not isinstance(variables, dict):
        raise UserError(f"{VARIABLES} holds names and values, such as {{enable_thinking: false}}.")
    return json_text(present) if (present := _present(variables)) else ""


def speaker(message: dict[str, Any]) -> str:
    return str(message.get("role") or message.get("from") or "").strip().lower()


def _turn(message: Any) -> Turn:
    said = {"content", "value", "tool_calls", CALL}
    if not isinstance(message, dict) or not speaker(message) or not said & message.keys():
        raise UserError("each message of a conversation needs a role and a content. For other records, name a field.")
    name, details = speaker(message), _present(message)
    if name not in ROLES:
        raise unknown("role", name, ROLES)
    content = details.get("content", details.get("value"))
    calls = details.get("tool_calls") or details.get(CALL)
    if name in (CALL, "tool_call") and not calls:
        content, calls = "", content
    weights = {details[key] if isinstance(details[key], int | float) else None for key in WEIGHTS if key in details}
    if not weights <= {0, 1}:
        raise UserError("a message's weight is 1 to learn it, or 0 not to.")
    for key in ("role", "from", "content", "value", "tool_calls", CALL, *WEIGHTS):
        details.pop(key, None)
    if calls:
        details["tool_calls"] = _calls(calls)
    text = _content(content, ROLES[name], details)
    return Turn(ROLES[name], text, json_text(details) if details else "", learnt=0 not in weights)


def _content(content: Any, role: str, details: dict[str, Any]) -> str:
    """Its text. Where it came in another form, that goes among the `details`."""
    if isinstance(content, str):
        return content
    if content is None:
        details["content"] = None
        return ""
    if not isinstance(content, list | dict):
        return as_text(content)
    parts = [content] if isinstance(content, dict) else content
    if role == TOOL and not all(isinstance(part, dict) and part.get("type") in TEXT_PARTS for part in parts):
        return json_text(content)
    texts = []
    for part in parts:
        fields = _present(part) if isinstance(part, dict) else {"text": part}
        kind = fields.get("type", "text")
        if kind in REASONING_PARTS:
            details["reasoning_content"] = details.get("reasoning_content", "") + str(
                fields.get(kind, fields.get("text", ""))
            )
        elif kind in TEXT_PARTS and isinstance(fields.get("text"), str):
            texts.append(fields["text"])
        else:
            raise UserError(f"a message has a part of type {kind!r} that holds no text. Remove such rows.")
    details["content"] = [{"type": "text", "text": text} for text in texts]
    return "".join(texts)


def _calls(cell: Any) -> list[dict[str, Any]]:
    advice = "each tool call needs a name and its arguments."
    calls = [_wrapped(call) for call in _records(parsed(cell, "a tool call"), advice)]
    if not all(isinstance(call["function"], dict) and call["function"].get("name") for call in calls):
        raise UserError(advice)
    return [
        call | {"function": {**call["function"], "arguments": call["function"].get("arguments") or {}}}
        for call in calls
    ]


def _records(value: Any, advice: str) -> list[dict[str, Any]]:
    records = [parsed(record, "it") for record in (value if isinstance(value, list) else [value] if value else [])]
    if not all(isinstance(record, dict) for record in records):
        raise UserError(advice)
    return [_present(record) for record in records]


def _wrapped(record: dict[str, Any]) -> dict[str, Any]:
    """ShareGPT leaves out the wrapper around a tool or a call."""
    if "function" in record:
        return record
    outer: dict[str, Any] = {key: record[key] for key in ("id", "type") if key in record}
    return {"type": "function", **outer, "function": {key: record[key] for key in record if key not in outer}}


def _present(record: dict[str, Any]) -> dict[str, Any]:
    """Parquet gives each record every key that any has."""
    return {key: value for key, value in record.items() if value is not None}

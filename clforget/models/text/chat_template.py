"""A tokenizer's chat template, and messages in the form that it takes. Trial conversations show which that is."""

import json
import re
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from itertools import count
from typing import Any

from jinja2 import TemplateError

from clforget.errors import UserError, first_line
from clforget.tasks.prompt import ASSISTANT, DEVELOPER, SYSTEM, TOOL, USER, Prompt, Turn, arguments_of, json_text

Message = dict[str, Any]
#: What a template takes beside the messages: `tools` and `documents`.
Given = dict[str, Any]

#: Text that no template writes or alters.
MARK = "7mark7of7clforget7"
#: Some templates write today's date, which would make tomorrow's run another one.
TODAY = re.compile(r"""strftime_now\(["'](.*?)["']\)""")
FIXED_DAY = datetime(2025, 1, 1)
_CALL_ID = "call{:05}"  # Mistral's template wants nine characters
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "?"}}, "required": ["key"]}


def with_fixed_date(template: str) -> str:
    return TODAY.sub(lambda call: repr(FIXED_DAY.strftime(call[1])), template)


class ChatTemplate:
    """What the template can write is given to it as the data has it. Anything else gets the nearest form it has."""

    def __init__(self, tokenizer: Any, variables: str = "") -> None:
        self._tokenizer = tokenizer
        self._variables = json.loads(variables or "{}")
        self.source: str = tokenizer.get_chat_template()

    def render(self, messages: Sequence[Message], given: Given | None = None, *, cue: bool = False) -> str:
        given = self._variables | (given or {})
        template = with_fixed_date(self._tokenizer.get_chat_template(tools=given.get("tools")))
        try:
            return self._tokenizer.apply_chat_template(
                list(messages), chat_template=template, tokenize=False, add_generation_prompt=cue, **given
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise UserError(
                f"the model's chat template refuses a conversation: {first_line(error).rstrip('.')}. "
                "Change the conversation, or set train.chat to false."
            ) from None

    def tried(self, messages: Sequence[Message], given: Given | None = None, *, cue: bool = False) -> str:
        """Empty if the template refuses it."""
        try:
            return self.render(messages, given, cue=cue)
        except UserError:
            return ""

    def said(self, role: str, text: str, **details: Any) -> Message:
        return {"role": role, "content": text if self._takes_text else [{"type": "text", "text": text}], **details}

    def conversation(self, prompt: Prompt, *replies: Turn) -> tuple[list[Message], Given]:
        """Its messages, and what goes with them. Each turn of the assistant's stays a message of its own."""
        given = {}
        if prompt.tools and (self._writes_tools or self._writes_calls):
            given["tools"] = json.loads(prompt.tools)
        if prompt.documents and self._writes_documents:
            given["documents"] = json.loads(prompt.documents)
        turns: list[Turn] = []
        merges = False
        for turn in (*prompt.listing(tools="tools" not in given, documents="documents" not in given), *replies):
            role = self._role(turn.role)
            recast = role == USER != turn.role
            # Templates that lack a role also want the user and the assistant to alternate.
            if role == USER and turns and turns[-1].role == USER and (recast or merges):
                turns[-1] = Turn(USER, f"{turns[-1].content}\n\n{turn.content}")
            else:
                turns.append(turn._replace(role=role))
            merges = recast
        messages = list(map(self._message, turns))
        if any("tool_calls" in message for message in messages) and self._needs_ids:
            _number_calls(messages)
        return messages, given

    def _role(self, role: str) -> str:
        if role == DEVELOPER and not re.search(f"""["']{DEVELOPER}["']""", self.source):
            role = SYSTEM
        lacks = (role == SYSTEM and not self._writes_system) or (role == TOOL and not self._writes_results)
        return USER if lacks else role

    def _message(self, turn: Turn) -> Message:
        message = turn.message
        if turn.calls and not self._writes_calls:
            del message["tool_calls"]
            return message | self.said(turn.role, turn.text)
        if turn.calls:
            message["tool_calls"] = list(map(self._call, turn.calls))
        content = message["content"]
        if content is None:
            fits = bool(turn.calls) and self._takes_no_content
        else:
            fits = self._takes_text if isinstance(content, str) else self._takes_parts and bool(content)
        return message if fits else message | self.said(turn.role, turn.content)

    def _call(self, call: Message) -> Message:
        arguments = call["function"]["arguments"]
        if isinstance(arguments, str) and not self._takes_arguments_as_text:
            arguments = arguments_of(call)
        elif not isinstance(arguments, str) and not self._takes_arguments:
            arguments = json_text(arguments)
        return call | {"function": call["function"] | {"arguments": arguments}}

    @cached_property
    def _takes_text(self) -> bool:
        return MARK in self.tried([{"role": USER, "content": MARK}]) or not self._takes_parts

    @cached_property
    def _takes_parts(self) -> bool:
        parts = [{"type": "text", "text": MARK, "unread": MARK * 2}]
        replied = [{"role": USER, "content": parts}, {"role": ASSISTANT, "content": parts}]
        return self.tried(replied).count(MARK) == 2

    @cached_property
    def _writes_system(self) -> bool:
        return MARK in self.tried([self.said(SYSTEM, MARK), self.said(USER, "?")], cue=True)

    @cached_property
    def _writes_tools(self) -> bool:
        return MARK in self.tried([self.said(USER, "?")], _tools(MARK), cue=True)

    @cached_property
    def _writes_documents(self) -> bool:
        document = dict.fromkeys(["doc_id", "title", "text", "content"], MARK)
        return MARK in self.tried([self.said(USER, "?")], {"documents": [document]}, cue=True)

    @cached_property
    def _takes_arguments(self) -> bool:
        return MARK in self._tried_call({"key": MARK})

    @cached_property
    def _takes_arguments_as_text(self) -> bool:
        """Many would put quotes around JSON text."""
        text = json_text({"key": MARK})
        return text in self._tried_call(text)

    @cached_property
    def _writes_calls(self) -> bool:
        return self._takes_arguments or self._takes_arguments_as_text

    @cached_property
    def _takes_no_content(self) -> bool:
        return MARK in self._tried_call(self._arguments(MARK), content=None)

    @cached_property
    def _needs_ids(self) -> bool:
        call = {"type": "function", "function": {"name": "tool", "arguments": self._arguments(MARK)}}
        return MARK not in self._tried_call({}, tool_calls=[call])

    @cached_property
    def _writes_results(self) -> bool:
        result = self.said(TOOL, MARK, name="tool", tool_call_id=_CALL_ID.format(1))
        return MARK in self._tried_call(self._arguments("?"), result)

    def _arguments(self, value: str) -> Any:
        return {"key": value} if self._takes_arguments else json_text({"key": value})

    def _tried_call(self, arguments: Any, *later: Message, **changes: Any) -> str:
        call = {"type": "function", "id": _CALL_ID.format(1), "function": {"name": "tool", "arguments": arguments}}
        calling = self.said(ASSISTANT, "", tool_calls=[call]) | changes
        return self.tried([self.said(USER, "?"), calling, *later], _tools("tool"))


def _number_calls(messages: Sequence[Message]) -> None:
    """ShareGPT's calls have no ids. Their results follow them in order."""
    numbers, waiting = count(1), []
    for message in messages:
        for call in message.get("tool_calls", ()):
            waiting.append(call.setdefault("id", _CALL_ID.format(next(numbers))))
        if message["role"] == TOOL and waiting:
            message.setdefault("tool_call_id", waiting.pop(0))


def _tools(name: str) -> Given:
    return {"tools": [{"type": "function", "function": {"name": name, "description": "?", "parameters": _PARAMETERS}}]}

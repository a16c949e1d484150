"""What a generative model is asked, before any model has given it a form."""

import json
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

USER, ASSISTANT, SYSTEM, DEVELOPER, TOOL = "user", "assistant", "system", "developer", "tool"
#: What follows the input when neither a template nor a chat format says that the answer comes next.
CUE = "\nAnswer:"
_INDENT = re.compile(r"(?:[ \t\r]*\n)*(\t[ \t]*|[ \t]{2,})?")


def trimmed(text: str) -> str:
    """Without the space around it, but with its first line's indent. A single space is no indent."""
    start = _INDENT.match(text)
    return ((start and start[1]) or "") + text.strip() if text.strip() else ""


def json_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


class Turn(NamedTuple):
    role: str
    content: str
    #: The message's other keys, such as its reasoning and tool calls. As JSON, so that a turn can be hashed.
    details: str = ""
    #: False for a turn of the assistant's that is read, but takes no loss.
    learnt: bool = True

    @property
    def message(self) -> dict[str, Any]:
        """As `apply_chat_template` takes it. Its content may be a list of parts, or None."""
        message = {"role": self.role, "content": self.content, **json.loads(self.details or "{}")}
        as_given = message["content"]
        if not isinstance(as_given, str) and "".join(part["text"] for part in as_given or ()) != self.content:
            message["content"] = self.content
        return message

    @property
    def calls(self) -> list[dict[str, Any]]:
        return self.message.get("tool_calls", []) if self.details else []

    @property
    def text(self) -> str:
        """For a model that has no format for tool calls: the content, and then each call as a line of JSON."""
        if not self.calls:
            return self.content
        return "\n".join(filter(None, [trimmed(self.content), *(json_text(_called(call)) for call in self.calls)]))


@dataclass(frozen=True)
class Prompt:
    """The turns before the answer. A row of a table is one turn of the user's."""

    turns: tuple[Turn, ...]
    #: In multiple choice, the answers to rank.
    choices: tuple[str, ...] = ()
    #: The user's own template made it, so it needs no cue to say that the answer comes next.
    templated: bool = False
    #: The schemas of the tools that may be called, as JSON.
    tools: str = ""
    #: The turn that answers it, where that holds more than the target's text does.
    reply: Turn | None = None
    #: The documents that the answer may draw on, as JSON.
    documents: str = ""
    #: Further variables of the chat template, such as `enable_thinking`, as JSON.
    variables: str = ""

    @classmethod
    def from_json(cls, kept: dict[str, Any]) -> "Prompt":
        return cls(tuple(Turn(**turn) for turn in kept["turns"]), templated=kept["templated"])

    def as_json(self) -> dict[str, Any]:
        return {"turns": [{"role": t.role, "content": t.text} for t in self.turns], "templated": self.templated}

    def listing(self, *, tools: bool = True, documents: bool = True) -> tuple[Turn, ...]:
        """The turns for a model that has no format for tools or documents, which are then listed in the system turn."""
        given = {"Tools": tools and self.tools, "Documents": documents and self.documents}
        if not (listed := "\n\n".join(f"{name}: {text}" for name, text in given.items() if text)):
            return self.turns
        first, *rest = self.turns
        if first.role in (SYSTEM, DEVELOPER):
            return (Turn(first.role, f"{first.content}\n\n{listed}"), *rest)
        return (Turn(SYSTEM, listed), *self.turns)

    def plain_turns(self) -> list[Turn]:
        """For a model without a chat template: each turn that says anything, as text alone."""
        texts = ((turn, turn.text if self.templated else trimmed(turn.text)) for turn in self.listing())
        return [Turn(turn.role, text, learnt=turn.learnt) for turn, text in texts if text]

    def __str__(self) -> str:
        turns = self.plain_turns()
        return turns[0].content if len(turns) == 1 else "\n".join(f"{turn.role}: {turn.content}" for turn in turns)


def arguments_of(call: dict[str, Any]) -> Any:
    """OpenAI's files hold them as JSON text. Text that is no JSON stays as it is."""
    arguments = call["function"].get("arguments", {})
    try:
        return json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except ValueError:
        return arguments


def _called(call: dict[str, Any]) -> dict[str, Any]:
    return {"name": call["function"]["name"], "arguments": arguments_of(call)}

"""What a generative model is asked, before any model has given it a form."""

from dataclasses import dataclass
from typing import Any, NamedTuple

USER, ASSISTANT, SYSTEM = "user", "assistant", "system"
#: What follows the input when neither a template nor a chat format says that the answer comes next.
CUE = "\nAnswer:"


class Turn(NamedTuple):
    role: str
    content: str


@dataclass(frozen=True)
class Prompt:
    """The turns before the answer. A row of a table is one turn of the user's."""

    turns: tuple[Turn, ...]
    #: In multiple choice, the answers to rank.
    choices: tuple[str, ...] = ()
    #: The user's own template made it, so it needs no cue to say that the answer comes next.
    templated: bool = False

    @classmethod
    def from_json(cls, kept: dict[str, Any]) -> "Prompt":
        return cls(tuple(Turn(**turn) for turn in kept["turns"]), templated=kept["templated"])

    def as_json(self) -> dict[str, Any]:
        return {"turns": [turn._asdict() for turn in self.turns], "templated": self.templated}

    def __str__(self) -> str:
        if len(self.turns) == 1:
            return self.turns[0].content
        return "\n".join(f"{role}: {content}" for role, content in self.turns)

"""A conversation as the text that a causal model reads, with the places of the assistant's turns in it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jinja2 import TemplateError

from clforget.errors import UserError, first_line
from clforget.tasks.prompt import ASSISTANT, CUE, USER, Prompt, Turn


class Reply(NamedTuple):
    """A turn of the assistant's, by characters."""

    start: int
    end_of_content: int
    end: int


class Written(NamedTuple):
    text: str
    replies: list[Reply]


def plain(prompt: Prompt, answer: str, end_token: str) -> Written:
    text, replies = "", []
    named = len(prompt.turns) > 1
    for role, content in [*prompt.turns, Turn(ASSISTANT, answer)]:
        if named:
            text += ("\n" if text else "") + f"{role}:"
        if role != ASSISTANT:
            text += f" {content}" if named else content.rstrip(" ") + ("" if prompt.templated else CUE)
            continue
        start = len(text)
        text += content if text.endswith("\n") else f" {content}"
        replies.append(Reply(start, len(text), len(text) + len(end_token)))
        text += end_token
    return Written(text, replies)


class ChatFormat:
    """The tokenizer's own chat template."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        marker = "the end of a reply"
        tail = self._render([Turn(USER, "?"), Turn(ASSISTANT, marker)]).rpartition(marker)[2]
        added = (token for token in tokenizer.tokenize(tail) if token in tokenizer.get_added_vocab() and token.strip())
        self.end_token: str = next(added, tokenizer.eos_token)

    def write(self, prompt: Prompt, answer: str) -> Written:
        turns = [*prompt.turns, Turn(ASSISTANT, answer)]
        text, replies = self._render(turns), []
        for number, (role, content) in enumerate(turns):
            if role != ASSISTANT or number == 0:  # a greeting that opens the conversation answers nothing
                continue
            # The two may part early: some templates write a turn differently while it is the last.
            asked = self._render(turns[:number], add_generation_prompt=True)
            shared = next((place for place, (a, b) in enumerate(zip(text, asked, strict=False)) if a != b), len(asked))
            start = text.find(content, shared)
            if start < 0:
                raise UserError(f"the model's chat template rewrites the reply {content!r:.60}. Set train.chat: false.")
            end = start + len(content)
            if not text[end:].lstrip().startswith(self.end_token):
                if number < len(turns) - 1:  # the template has no end token, and only the next turn ends this one
                    replies.append(Reply(start, end, end))
                    continue
                text = text[:end] + self.end_token
            replies.append(Reply(start, end, text.index(self.end_token, end) + len(self.end_token)))
        return Written(text[: replies[-1].end], replies)

    def _render(self, turns: Sequence[Turn], **options: bool) -> str:
        try:
            return self._tokenizer.apply_chat_template([turn._asdict() for turn in turns], tokenize=False, **options)
        except TemplateError as error:
            raise UserError(f"the model's chat template refuses a conversation: {first_line(error)}") from None

"""A conversation as the text that a causal model reads, with the places of the assistant's turns in it."""

import re
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

from jinja2 import TemplateError

from clforget.errors import UserError, first_line
from clforget.tasks.prompt import ASSISTANT, CUE, USER, Prompt, Turn

PLACEHOLDER = "\ue000reply\ue000"
#: Some templates write today's date, which would make tomorrow's run another one.
TODAY = re.compile(r"""strftime_now\(["'](.*?)["']\)""")
FIXED_DAY = datetime(2025, 1, 1)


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
    """The tokenizer's own chat template. It never sees a reply, so that no reply can shape the prompt."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._template = TODAY.sub(lambda call: repr(FIXED_DAY.strftime(call[1])), tokenizer.get_chat_template())
        question = [Turn(USER, "?")]
        opening, _, closing = self._render([*question, Turn(ASSISTANT, PLACEHOLDER)]).partition(PLACEHOLDER)
        asked = self._render(question, add_generation_prompt=True)
        #: What the template writes between its cue and a reply: a space, or an empty train of thought.
        self._gap = opening.removeprefix(asked) if opening.startswith(asked) else ""
        added = (token for token in tokenizer.tokenize(closing) if token in tokenizer.get_added_vocab())
        self.end_token: str = next(filter(str.strip, added), tokenizer.eos_token)

    def write(self, prompt: Prompt, answer: str) -> Written:
        turns = [Turn(role, PLACEHOLDER if role == ASSISTANT else said) for role, said in prompt.turns]
        text, *between = (self._render(turns, add_generation_prompt=True) + self._gap).split(PLACEHOLDER)
        contents = [*(said for role, said in prompt.turns if role == ASSISTANT), answer]
        if len(between) != len(contents) - 1:
            raise UserError("the model's chat template leaves replies out. Set train.chat to false.")
        replies = []
        for content, following in zip(contents, [*between, self.end_token], strict=True):
            start, end = len(text.rstrip(" ")), len(text) + len(content)
            ended = following.lstrip().startswith(self.end_token)
            replies.append(Reply(start, end, end + ended * (following.find(self.end_token) + len(self.end_token))))
            text += content + following
        return Written(text, replies)

    def _render(self, turns: Sequence[Turn], **options: bool) -> str:
        messages = [turn._asdict() for turn in turns]
        try:
            return self._tokenizer.apply_chat_template(
                messages, chat_template=self._template, tokenize=False, **options
            )
        except TemplateError as error:
            raise UserError(f"the model's chat template refuses a conversation: {first_line(error)}") from None

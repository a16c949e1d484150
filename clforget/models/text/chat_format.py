"""A conversation as the text that a causal model reads, with the places of the assistant's turns in it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from clforget.errors import UserError
from clforget.models.text.chat_template import MARK, ChatTemplate, Given, Message
from clforget.tasks.prompt import ASSISTANT, CUE, USER, Prompt, Turn, json_text

THOUGHT = ("<think>", "</think>")
LEFT_OUT = "the model's chat template leaves a reply out, or moves it. Set train.chat to false."


class RenderedChat(NamedTuple):
    text: str
    #: By characters, where each reply that takes loss starts and ends. The last one ends the text.
    replies: list[tuple[int, int]]


class PlainFormat:
    """For a model without a chat template."""

    def __init__(self, end_token: str) -> None:
        self._end_token = end_token

    def ask(self, prompt: Prompt) -> str:
        text, replies = self._write(prompt, "?")
        return text[: replies[-1][0]]

    def offer(self, prompt: Prompt) -> list[RenderedChat]:
        """With each of its choices as the answer, and no end token."""
        written = (self._write(prompt, choice) for choice in prompt.choices)
        return [RenderedChat(text, replies[-1:]) for text, replies in written]

    def write(self, prompt: Prompt, answer: str) -> RenderedChat:
        return self._write(prompt, answer.removesuffix(self._end_token) + self._end_token)

    def _write(self, prompt: Prompt, ending: str) -> RenderedChat:
        text, replies, turns = "", [], prompt.plain_turns()
        named = len(turns) > 1
        ended = [t._replace(content=t.content + self._end_token) if t.role == ASSISTANT else t for t in turns]
        for role, content, _, learnt in [*ended, Turn(ASSISTANT, ending)]:
            if named:
                text += ("\n" if text else "") + f"{role}:"
            if role != ASSISTANT:
                text += f" {content}" if named else content.rstrip(" ") + ("" if prompt.templated else CUE)
                continue
            start = len(text)
            text += content if text.endswith("\n") or content[:1].isspace() else f" {content}"
            replies += [(start, len(text))] * learnt
        return RenderedChat(text, replies)


class ChatFormat:
    """The text is the template's own.

    A reply's place in it is found by rendering the conversation again with a mark in it. The text itself is never
    searched, so a message that holds the template's own tokens moves no loss.
    """

    def __init__(self, tokenizer: Any, end_tokens: Sequence[str], variables: str = "") -> None:
        self.template = template = ChatTemplate(tokenizer, variables)
        question, reply = template.said(USER, MARK), template.said(ASSISTANT, MARK)
        asked = template.tried([question], cue=True)
        opening, _, closing = template.tried([question, reply]).rpartition(MARK)
        #: How many characters the template writes between a question and its answer.
        self._cue_length = max(len(text.rpartition(MARK)[2]) for text in (asked, opening))
        #: What it writes between its cue and a reply: a space, or an empty train of thought.
        self._gap = opening.removeprefix(asked) if opening.startswith(asked) else ""
        added = (token for token in tokenizer.tokenize(closing) if token in tokenizer.get_added_vocab())
        own = next(filter(str.strip, added), None)
        self.end_tokens = [own, *end_tokens] if own else list(end_tokens)
        #: What it writes between a reply and the end token.
        self.closing = closing[: self._first_end(closing)[0]].strip()
        pieces = template.tried([question, reply | {"reasoning_content": MARK}]).split(MARK)
        around = (pieces[1].removeprefix(asked.rpartition(MARK)[2]), pieces[2]) if len(pieces) == 4 else ("", "")
        self.thought_start, self.thought_end = THOUGHT if THOUGHT[1] in template.source else map(str.strip, around)
        self.opening = self._gap.rpartition(self.thought_end)[2].strip() if self.thought_end else self._gap.strip()

    def ask(self, prompt: Prompt) -> str:
        return self.template.render(*self.template.conversation(prompt), cue=True)

    def offer(self, prompt: Prompt) -> list[RenderedChat]:
        before = self.write(prompt, MARK).text.rpartition(MARK)[0]
        start = len(before.rstrip(" "))
        return [RenderedChat(before + choice, [(start, len(before + choice))]) for choice in prompt.choices]

    def write(self, prompt: Prompt, answer: str) -> RenderedChat:
        reply = prompt.reply or Turn(ASSISTANT, answer)
        messages, given = self.template.conversation(prompt, reply)
        text = self.template.render(messages, given)
        numbers = [number for number, message in enumerate(messages) if message["role"] == ASSISTANT]
        turns = [turn for turn in (*prompt.turns, reply) if turn.role == ASSISTANT]
        taught = [n for n, turn in zip(numbers, turns, strict=True) if turn.learnt and (turn.text or turn is reply)]
        starts = [self._start(text, messages, given, number) for number in taught]
        ends, ended = zip(*(self._end(text, messages, given, number) for number in taught), strict=True)
        text = text[: ends[-1]] + ("" if ended[-1] else self.end_tokens[0])
        written = RenderedChat(text, list(zip(starts, [*ends[:-1], len(text)], strict=True)))
        if messages[-2]["role"] == ASSISTANT:
            return written
        return self._after(self.template.render(messages[:-1], given, cue=True), written)

    def _after(self, asked: str, written: RenderedChat) -> RenderedChat:
        """Mistral's template writes the system turn only while the user's turn is the last. It must not be lost."""
        text, (*earlier, (start, end)) = written
        shared = shared_start(asked, text)
        if len(asked) - shared <= self._cue_length:
            return written
        opening = (asked + self._gap).rstrip(" ")
        shift = len(opening) - start
        moved = [(first + shift, last + shift) if first > shared else (first, last) for first, last in earlier]
        return RenderedChat(opening + text[start:], [*moved, (len(asked), end + shift)])

    def _start(self, text: str, messages: list[Message], given: Given, number: int) -> int:
        """After the cue, or else after what the template writes before any reply in that place."""
        before, later, said = messages[:number], messages[number + 1 :], self.template.said
        if (asked := self.template.tried(before, given, cue=True)) and text.startswith(asked):
            return len(asked)
        later = [said(USER, "?")] if any(message["role"] == USER for message in later) else later
        mark = _unused_mark(text)
        opening, found, _ = self.template.render([*before, said(ASSISTANT, mark), *later], given).partition(mark)
        start = shared_start(opening, text)
        if not found or len(opening) - start > self._cue_length:
            raise UserError(LEFT_OUT)
        return len(text[:start].rstrip(" "))

    def _end(self, text: str, messages: list[Message], given: Given, number: int) -> tuple[int, bool]:
        """Where the turn ends, and whether it does with an end token."""
        mark, later = _unused_mark(text), messages[number + 1 :]
        marked = [*messages[:number], _marked(messages[number], mark)]
        _, found, rest = self.template.render([*marked, *later], given).rpartition(mark)
        if not found:
            raise UserError(LEFT_OUT)
        # What follows the turn when it is the last is the template's alone.
        alone = (self.template.tried(marked, given).rpartition(mark)[2] if later else rest) or self.end_tokens[0]
        closing = rest[: shared_start(alone, rest)]
        place, token = self._first_end(closing)
        return len(text) - len(rest) + (place + len(token) if token else len(closing.rstrip())), bool(token)

    def _first_end(self, closing: str) -> tuple[int, str]:
        return min(((closing.find(end), end) for end in self.end_tokens if end in closing), default=(len(closing), ""))


def shared_start(first: Sequence[Any], second: Sequence[Any]) -> int:
    """How many items the two begin with alike."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((place for place, (one, other) in pairs if one != other), min(len(first), len(second)))


def _unused_mark(text: str) -> str:
    mark = MARK
    while mark in text:
        mark += mark
    return mark


def _marked(message: Message, mark: str) -> Message:
    """With `mark` after its content and in its last tool call, so that none of its own text follows the last mark."""
    content, calls, marked = message["content"], message.get("tool_calls"), dict(message)
    if isinstance(content, list) and (not calls or any(part["text"] for part in content)):
        marked["content"] = [*content[:-1], content[-1] | {"text": content[-1]["text"] + mark}]
    elif not isinstance(content, list) and (content or not calls):
        marked["content"] = content + mark
    if calls:
        *others, last = calls
        arguments: Any = {mark: mark}
        arguments = json_text(arguments) if isinstance(last["function"]["arguments"], str) else arguments
        marked["tool_calls"] = [*others, last | {"function": last["function"] | {"arguments": arguments}}]
    return marked

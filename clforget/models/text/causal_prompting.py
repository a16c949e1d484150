"""Prompts and conversations as the tokens that a causal model reads and learns."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from clforget.errors import UserError
from clforget.models.text.chat_format import ChatFormat, PlainFormat, RenderedChat, shared_start
from clforget.models.text.chat_template import MARK
from clforget.models.text.max_length import kept_of_prompt, shares_of
from clforget.models.text.prompting import OutputFormat, Prompting
from clforget.models.text.tokenized import Encoded, TokenSequence, tokens
from clforget.tasks.config import TrainSettings
from clforget.tasks.prompt import USER, Prompt, Turn

#: A character that merges with no other.
SEAM = "\ue000"


class CausalPrompting(Prompting):
    def __init__(self, config: Any, tokenizer: Any, generation_config: Any = None) -> None:
        super().__init__(config, tokenizer, generation_config)
        self._ends = tokenizer.convert_ids_to_tokens([end for end in self.end_ids if 0 <= end < len(tokenizer)])
        self._plain = PlainFormat(self._ends[0] if self._ends else "")
        chat = ChatFormat(tokenizer, self._ends) if tokenizer.chat_template else None
        #: By the template's variables, which may change its cue and how it writes a reply.
        self._chats = {"": chat} if chat else {}
        if chat:
            ends = dict.fromkeys([*self.end_ids, *tokenizer.convert_tokens_to_ids(chat.end_tokens)])
            stops = (*self.stop_strings, *filter(None, [chat.closing]))
            self.output_format = OutputFormat(
                tuple(ends), self.padding_id, chat.thought_end, chat.opening, stops, chat.thought_start
            )
        else:
            self.output_format = OutputFormat(tuple(self.end_ids), self.padding_id, stops=self.stop_strings)
        bare, wrapped = self._ids("a"), self._ids("a", special=True)
        #: What the tokenizer puts before a text. An end token that it puts after one has no place in a prompt.
        self._leading = wrapped[: wrapped.index(bare[0])] if bare and bare[0] in wrapped else []
        self._appends = len(wrapped) > len(self._leading) + len(bare)

    def chat_messages(self, settings: TrainSettings, prompt: Prompt) -> list[dict[str, Any]] | None:
        form = self._format(settings, prompt.variables)
        return form.template.conversation(prompt)[0] if isinstance(form, ChatFormat) else None

    def asked(self, settings: TrainSettings, prompt: Prompt) -> tuple[str, bool]:
        text = self._format(settings, prompt.variables).ask(prompt)
        leading = self._before(settings, text)
        if self._appends:
            return self.tokenizer.decode(leading) + text, False
        return text, not self._is_chat(settings) and leading == self._leading

    def prompt_ids(self, settings: TrainSettings, prompt: Prompt) -> list[int]:
        text = self._format(settings, prompt.variables).ask(prompt)
        return self._before(settings, text) + self._ids(text)

    def invitation(self, settings: TrainSettings, opener: str) -> list[int]:
        """The chat template up to the user's turn, or else the token that begins a document."""
        text = (self._around_a_question(settings)[0] + opener).rstrip(" ")
        if self._is_chat(settings) and text:
            return self._ids(text)
        begins = [token for token in (self.tokenizer.bos_token_id, *self.end_ids) if token is not None]
        return begins[:1] + self._ids(text)

    def own_prompt(self, settings: TrainSettings, opener: str, ids: Sequence[int]) -> str:
        closing = self._around_a_question(settings)[1].split()[:1] if self._is_chat(settings) else ["\n"]
        text = self.written([*self._ids(opener), *ids]).strip()
        return text.partition(closing[0])[0] if closing else text

    def _around_a_question(self, settings: TrainSettings) -> tuple[str, str]:
        before, _, after = self._format(settings).ask(Prompt((Turn(USER, MARK),))).partition(MARK)
        return before, after

    def _is_chat(self, settings: TrainSettings) -> bool:
        return bool(self._chats) and settings.chat

    def _format(self, settings: TrainSettings, variables: str = "") -> ChatFormat | PlainFormat:
        if not self._is_chat(settings):
            return self._plain
        if variables not in self._chats:
            self._chats[variables] = ChatFormat(self.tokenizer, self._ends, variables)
        return self._chats[variables]

    def _before(self, settings: TrainSettings, text: str) -> list[int]:
        """A chat template writes its own first token, and so may a user's."""
        has_it = self._is_chat(settings) or text.startswith(self.tokenizer.decode(self._leading))
        return [] if has_it else self._leading

    def _offered(self, settings: TrainSettings, prompt: Prompt) -> list[TokenSequence]:
        offered = zip(self._format(settings, prompt.variables).offer(prompt), prompt.choices, strict=True)
        return [self._sequence(settings, *self._tokens(settings, written), choice)[0] for written, choice in offered]

    def _answered(self, settings: TrainSettings, prompt: Prompt, answer: str) -> Encoded:
        form = self._format(settings, prompt.variables)
        if not (form.end_tokens if isinstance(form, ChatFormat) else self._ends):
            raise UserError("the model has no eos_token, with which an answer ends. Give its tokenizer one.")
        written, text = form.write(prompt, answer), form.ask(prompt)
        asked = self._before(settings, text) + self._ids(text)
        ids, taught, first = self._tokens(settings, written)
        if written.text.startswith(text) and ids[:first] != asked:
            # A token spans the prompt's end. The answer is taught after the tokens that generation will start from.
            rest = self._continuation(written.text[len(text) :])
            ids, first = asked + rest, len(asked)
            taught = np.r_[self._tokens(settings, RenderedChat(text, written.replies))[1], np.ones(len(rest), bool)]
        sequence, limit = self._sequence(settings, ids, taught, first, answer)
        references: tuple[str, ...] = ()
        if prompt.reply and prompt.reply.calls:
            references = (self.output_format.answer_in(self.written(ids[first:])),)
        return Encoded((sequence,), tokens(asked)[kept_of_prompt(len(asked), limit)], references=references)

    def _continuation(self, text: str) -> list[int]:
        """Its tokens inside a longer text. SentencePiece would put a space before a text of its own."""
        seam, ids = self._ids(SEAM), self._ids(SEAM + text)
        return ids[len(seam) :] if ids[: len(seam)] == seam else self._ids(text)

    def _tokens(self, settings: TrainSettings, written: RenderedChat) -> tuple[list[int], np.ndarray, int]:
        """The text's tokens, which of them take loss, and where the last reply starts."""
        leading = self._before(settings, written.text)
        ids, spans = self._spans(written)
        taught = np.zeros(len(ids), dtype=bool)
        for first, last in spans:
            taught[first:last] = True
        return leading + ids, np.r_[np.zeros(len(leading), bool), taught], len(leading) + spans[-1][0]

    def _spans(self, written: RenderedChat) -> tuple[list[int], list[tuple[int, int]]]:
        """As one text, since a tokenizer may split its parts otherwise than the whole."""
        text, replies = written
        if not self.tokenizer.is_fast:  # it gives no offsets
            ids = self._ids(text)
            return ids, [(shared_start(self._ids(text[:a]), ids), len(self._ids(text[:b]))) for a, b in replies]
        row = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        starts, ends = np.reshape(row["offset_mapping"], (-1, 2)).T
        return row["input_ids"], [(int((ends <= start).sum()), int((starts < end).sum())) for start, end in replies]

    def _sequence(
        self, settings: TrainSettings, ids: Sequence[int], taught: np.ndarray, first: int, answer: str
    ) -> tuple[TokenSequence, int]:
        """Cut to fit, and the limit of its prompt."""
        first = max(first, 1)
        if first >= len(ids):
            raise UserError(f"the answer {answer!r:.60} has no tokens.")
        if settings.max_length:
            for_prompt = for_answer = min(settings.max_length, self.most_tokens // 2)
        else:
            for_prompt, for_answer = shares_of(self.limit(settings), first, len(ids) - first)
        kept = np.r_[kept_of_prompt(first, for_prompt), first : min(len(ids), first + for_answer)]
        read, reads = tokens(ids)[kept], np.flatnonzero(taught[kept][1:])
        return TokenSequence(read[:-1], reads, read[reads + 1], cut=len(kept) < len(ids)), for_prompt

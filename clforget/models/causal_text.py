"""Texts, prompts and conversations as the tokens that a causal model reads and learns."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from clforget.errors import UserError
from clforget.models import dialogue
from clforget.models.generative import GenerativeModel, kept_of_prompt
from clforget.models.passages import Encoded, Passage, tokens
from clforget.tasks.prompt import Prompt
from clforget.tasks.task import Task


class CausalText(GenerativeModel):
    _padding_side = "left"

    def __init__(self, stock: Any, tokenizer: Any) -> None:
        config = stock.config
        if tokenizer.eos_token is None:
            raise UserError(f"the tokenizer of {config.name_or_path} has no eos_token, with which an answer ends.")
        self._chat = dialogue.ChatFormat(tokenizer) if tokenizer.chat_template else None
        ends = [tokenizer.eos_token, *([self._chat.end_token] if self._chat else [])]
        super().__init__(stock, tokenizer, tokenizer.convert_tokens_to_ids(ends))

    def asked(self, task: Task, prompt: Prompt) -> tuple[str, bool]:
        chat = self._chat if task.settings.chat else None
        text, replies = chat.write(prompt, "?") if chat else dialogue.plain(prompt, "?", "")
        return text[: replies[-1].start], not chat

    def room_to_write(self, inputs: Sequence[Encoded]) -> int:
        return self._most_tokens - max(len(encoded.prompt) for encoded in inputs)

    def _whole_texts(self, task: Task, texts: Sequence[Any]) -> list[Passage]:
        if not task.kind.per_token:
            return [Passage(tokens(row["input_ids"])) for row in self._tokenized(texts, task)]
        # After the token that begins a document, so that the text's first token is predicted too.
        begin = self.tokenizer.convert_tokens_to_ids(self.tokenizer.bos_token or self.tokenizer.eos_token)
        rows = (row["input_ids"] for row in self._tokenized(texts, task, add_special_tokens=False))
        return [Passage(tokens([begin, *ids[:-1]]), np.arange(len(ids)), tokens(ids)) for ids in rows]

    def _answered(self, task: Task, prompt: Prompt, answer: str, *, ranked: bool) -> tuple[Passage, np.ndarray]:
        chat, end_token = self._chat if task.settings.chat else None, self.tokenizer.eos_token
        text, replies = chat.write(prompt, answer) if chat else dialogue.plain(prompt, answer, end_token)
        if ranked:
            text, replies = text[: replies[-1].end_of_content], replies[-1:]
        # As one text, since a tokenizer may split its parts otherwise than the whole.
        row = self.tokenizer(text, add_special_tokens=not chat, return_offsets_mapping=True, verbose=False)
        ids, (starts, ends) = tokens(row["input_ids"]), np.transpose(row["offset_mapping"])
        in_reply = [(ends > reply.start) & (starts < reply.end) for reply in replies]
        last = np.flatnonzero(in_reply[-1][1:]) + 1
        if not len(last):
            raise UserError(f"the answer {answer!r:.60} has no tokens.")
        limit = min(self.token_limit(task), self._most_tokens // 2)
        asked = kept_of_prompt(last[0], limit)
        kept = np.r_[asked, last[0] : min(last[-1] + 1, last[0] + limit)]
        ids, taught = ids[kept], np.any(in_reply, axis=0)[kept]
        reads = np.flatnonzero(taught[1:])
        return Passage(ids[:-1], reads, ids[reads + 1], cut=len(kept) <= last[-1]), ids[: len(asked)]

"""Texts as the tokens that a causal model reads and learns."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from clforget.models.hf.generation import GenerativeModel
from clforget.models.text.causal_prompting import CausalPrompting
from clforget.models.text.tokenized import Encoded, TokenSequence, tokens
from clforget.tasks.prompt import Prompt
from clforget.tasks.task import Task


class CausalText(GenerativeModel):
    _padding_side = "left"
    prompting: CausalPrompting

    def __init__(self, hf_model: Any, tokenizer: Any) -> None:
        super().__init__(
            hf_model, CausalPrompting(hf_model.config, tokenizer, getattr(hf_model, "generation_config", None))
        )

    def chat_messages(self, task: Task, prompt: Prompt) -> list[dict[str, Any]] | None:
        return self.prompting.chat_messages(task.settings, prompt)

    def room_to_write(self, encoded: Encoded) -> int:
        return self._most_tokens - len(encoded.prompt)

    def _whole_texts(self, task: Task, texts: Sequence[Any]) -> list[Encoded]:
        if not task.kind.per_token:
            rows = self._tokenized(texts, task)
            return [Encoded((TokenSequence(tokens(row["input_ids"])),), cut=row["cut"]) for row in rows]
        rows = self._tokenized(texts, task, add_special_tokens=False)
        return [Encoded((self._modelled(row["input_ids"]),), cut=row["cut"]) for row in rows]

    def _modelled(self, ids: list[int]) -> TokenSequence:
        """After the token that begins a document, if there is one, so that the text's first token is predicted too."""
        begins = [token for token in (self.tokenizer.bos_token_id, *self.prompting.end_ids) if token is not None][:1]
        whole = ids if ids[:1] == begins and len(ids) > 1 else [*begins, *ids]
        return TokenSequence(tokens(whole[:-1] or whole), np.arange(len(whole) - 1), tokens(whole[1:]))

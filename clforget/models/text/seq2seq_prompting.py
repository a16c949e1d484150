"""Prompts as the tokens of an encoder, and their answers as those of a decoder."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from clforget.errors import UserError
from clforget.models.text.max_length import kept_of_prompt
from clforget.models.text.prompting import OutputFormat, Prompting
from clforget.models.text.tokenized import Encoded, TokenSequence, tokens
from clforget.tasks.config import TrainSettings
from clforget.tasks.prompt import Prompt


class Seq2SeqPrompting(Prompting):
    def __init__(self, config: Any, tokenizer: Any, generation_config: Any = None) -> None:
        super().__init__(config, tokenizer, generation_config)
        starts = (getattr(source, "decoder_start_token_id", None) for source in (config, generation_config))
        self.start_id: int = next((token for token in starts if token is not None), tokenizer.bos_token_id)
        # T5 learns an answer without a first token, whatever its tokenizer adds, and stored runs rely on that.
        first = [] if config.model_type in ("t5", "mt5") else self._first_ids(generation_config)
        if self.start_id is None or first is None:
            raise UserError(f"a {config.model_type!r} model cannot run: its answers lack the usual special tokens.")
        ends = tuple(self.end_ids)
        self.output_format = OutputFormat(ends, self.padding_id, stops=self.stop_strings, first_ids=tuple(first))

    def shifted(self, ids: Sequence[int]) -> np.ndarray:
        return tokens([self.start_id, *ids[:-1]])

    def _first_ids(self, generation_config: Any) -> list[int] | None:
        """None unless an answer is at most one special token, its text, and an end token."""
        whole, plain = self.tokenizer(text_target="a")["input_ids"], self._ids("a")
        first = whole[: whole.index(plain[0])] if plain else []
        if len(first) > 1 or not set(whole[len(first) + len(plain) :]) <= set(self.end_ids):
            return None
        forced = getattr(generation_config, "forced_bos_token_id", None)  # a translation model's target language
        return first if forced is None else [forced]

    def _ids(self, text: str, *, special: bool = False) -> list[int]:
        """Without `special` it is an answer, for which a translation model has another vocabulary."""
        if special:
            return super()._ids(text, special=True)
        return list(self.tokenizer(text_target=text, add_special_tokens=False, verbose=False)["input_ids"])

    def _answered(self, settings: TrainSettings, prompt: Prompt, answer: str) -> Encoded:
        ids, end = self._ids(answer), self.end_ids[:1]
        sequence = self._sequence(settings, prompt, ids if ids[-1:] == end else ids + end)
        return Encoded((sequence,), sequence.source)

    def _offered(self, settings: TrainSettings, prompt: Prompt) -> list[TokenSequence]:
        return [self._sequence(settings, prompt, self._ids(choice) or self.end_ids[:1]) for choice in prompt.choices]

    def _sequence(self, settings: TrainSettings, prompt: Prompt, answer: list[int]) -> TokenSequence:
        limit, asked = self.limit(settings), tokens(self.prompt_ids(settings, prompt))
        answer = [*self.output_format.first_ids, *answer]
        ids, source = answer[:limit], asked[kept_of_prompt(len(asked), limit)]
        cut = max(len(asked), len(answer)) > limit
        return TokenSequence(self.shifted(ids), np.arange(len(ids)), tokens(ids), source=source, cut=cut)

"""Prompts as the tokens of an encoder, and their answers as those of a decoder."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from clforget.models.text.max_length import kept_of_prompt
from clforget.models.text.prompting import OutputFormat, Prompting
from clforget.models.text.tokenized import Encoded, TokenSequence, tokens
from clforget.tasks.config import TrainSettings
from clforget.tasks.prompt import Prompt


class Seq2SeqPrompting(Prompting):
    def __init__(self, config: Any, tokenizer: Any, generation_config: Any = None) -> None:
        super().__init__(config, tokenizer, generation_config)
        self._config = config
        self.output_format = OutputFormat(tuple(self.end_ids), self.padding_id, stops=self.stop_strings)

    def shifted(self, ids: Sequence[int]) -> np.ndarray:
        return tokens([self._config.decoder_start_token_id, *ids[:-1]])

    def _answered(self, settings: TrainSettings, prompt: Prompt, answer: str) -> Encoded:
        ids, end = self._ids(answer), self.end_ids[:1]
        sequence = self._sequence(settings, prompt, ids if ids[-1:] == end else ids + end)
        return Encoded((sequence,), sequence.source)

    def _offered(self, settings: TrainSettings, prompt: Prompt) -> list[TokenSequence]:
        return [self._sequence(settings, prompt, self._ids(choice) or self.end_ids[:1]) for choice in prompt.choices]

    def _sequence(self, settings: TrainSettings, prompt: Prompt, answer: list[int]) -> TokenSequence:
        limit, asked = self.limit(settings), tokens(self.prompt_ids(settings, prompt))
        ids, source = answer[:limit], asked[kept_of_prompt(len(asked), limit)]
        cut = max(len(asked), len(answer)) > limit
        return TokenSequence(self.shifted(ids), np.arange(len(ids)), tokens(ids), source=source, cut=cut)

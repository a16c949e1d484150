"""Prompts and their answers as tokens. It needs no weights, so `check` encodes them exactly as a run does."""

import logging
import unicodedata
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np

from clforget.errors import UserError
from clforget.models.text.max_length import limit_for, positions
from clforget.models.text.tokenized import Encoded, TokenSequence
from clforget.tasks.config import TrainSettings
from clforget.tasks.prompt import Prompt, trimmed

log = logging.getLogger(__name__)

#: Real text has a long tail of rare characters, as in foreign names. A model gets those wrong in use too, so they count
#: as its errors. A character is rare if at most this many of the answers hold it, or this share of them.
RARE_ANSWERS, RARE_SHARE = 2, 0.01
#: The share of the answers that may hold any such character.
MOST_UNWRITABLE = 0.1


@dataclass(frozen=True)
class OutputFormat:
    """Which part of what a model generates is its answer."""

    end_ids: tuple[int, ...]
    padding_id: int
    #: The answer follows the last of these, which ends the model's reasoning.
    thought_end: str = ""
    #: What the chat template puts before every answer.
    opening: str = ""
    #: The answer ends before any of these.
    stops: tuple[str, ...] = ()
    #: What opens the model's reasoning.
    thought_start: str = ""
    #: The special token, if any, with which a decoder begins every answer.
    first_ids: tuple[int, ...] = ()

    def after_thought(self, text: str) -> str:
        return text.rpartition(self.thought_end)[2] if self.thought_end else text

    def answer_in(self, text: str, stop: str | None = None) -> str:
        text = self.after_thought(text).strip().removeprefix(self.opening).strip()
        for end in filter(None, [*self.stops, stop]):
            text = text.partition(end)[0].strip()
        return text


class Prompting(ABC):
    output_format: OutputFormat

    def __init__(self, config: Any, tokenizer: Any, generation_config: Any = None) -> None:
        self.tokenizer = tokenizer
        self.most_tokens = positions(config)
        text = config.get_text_config()
        stated = (getattr(source, "eos_token_id", None) for source in (tokenizer, generation_config, config, text))
        self.end_ids = list(dict.fromkeys(int(end) for ends in stated if ends is not None for end in np.ravel(ends)))
        rows = getattr(text, "vocab_size", None) or len(tokenizer)
        ids = [tokenizer.pad_token_id, *self.end_ids, 0]
        self.padding_id: int = next(token for token in ids if token is not None and 0 <= token < rows)
        stops = getattr(generation_config, "stop_strings", None) or ()
        self.stop_strings = (stops,) if isinstance(stops, str) else tuple(stops)

    @abstractmethod
    def _answered(self, settings: TrainSettings, prompt: Prompt, answer: str) -> Encoded:
        """The sequence that teaches `answer`, the prompt's tokens and, if it differs, the answer as it is written."""

    @abstractmethod
    def _offered(self, settings: TrainSettings, prompt: Prompt) -> list[TokenSequence]:
        """The sequence that ranks each choice, which has no end token."""

    def asked(self, settings: TrainSettings, prompt: Prompt) -> tuple[str, bool]:
        return str(prompt), True

    def prompt_ids(self, settings: TrainSettings, prompt: Prompt) -> list[int]:
        return self._ids(str(prompt), special=True)

    def invitation(self, settings: TrainSettings, opener: str) -> list[int]:
        """The tokens after which the model writes a prompt of its own. `opener` is that prompt's start, or empty."""
        return self._ids("Write a question." if opener else "Write a sentence.", special=True)

    def own_prompt(self, settings: TrainSettings, opener: str, ids: Sequence[int]) -> str:
        """From what it wrote after the `invitation`."""
        return self.written(ids)

    def limit(self, settings: TrainSettings) -> int:
        return limit_for(settings.max_length, self.most_tokens, self.tokenizer)

    def encode(self, settings: TrainSettings, prompts: Sequence[Prompt], targets: Sequence[Any]) -> list[Encoded]:
        encoded = []
        for prompt, target in zip(prompts, targets, strict=True):
            if prompt.choices:
                sequences = self._offered(settings, prompt)
                cut = any(sequence.cut for sequence in sequences)
                encoded.append(Encoded(_as_choices(sequences), original=prompt, cut=cut))
            else:
                example = self._answered(settings, prompt, target[0])
                encoded.append(example._replace(original=prompt, references=example.references or tuple(target)))
        return self._with_writable_references(encoded)

    def written(self, ids: Sequence[int]) -> str:
        """Generated tokens as text, up to the first end token. Special tokens can be answers, so they stay."""
        form = self.output_format
        before_end = takewhile(lambda token: token not in form.end_ids, ids)
        return self.tokenizer.decode([token for token in before_end if token not in (form.padding_id, *form.first_ids)])

    def _ids(self, text: str, *, special: bool = False) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"])

    def _with_writable_references(self, encoded: list[Encoded]) -> list[Encoded]:
        """Each reference as the model's best output would read: T5, for one, writes a line break as a space."""
        answers = [example.references or example.original.choices for example in encoded]
        spelt = {text: self._spelt(text) for text in {text for texts in answers for text in texts}}
        lost = [set().union(*(spelt[text][1] for text in texts)) for texts in answers]
        if count := sum(map(bool, lost)):
            uses = Counter(character for characters in lost for character in sorted(characters)).most_common(12)
            said = (
                f"{count} of {len(encoded)} answers hold characters that the model cannot write, since they are "
                f"unknown to its tokenizer: {' '.join(character for character, _ in uses)}"
            )
            if count > MOST_UNWRITABLE * len(encoded) or uses[0][1] > max(RARE_ANSWERS, RARE_SHARE * len(encoded)):
                raise UserError(f"{said}. Spell them otherwise, remove those rows, or choose another model.")
            log.warning("%s. An output that lacks them is scored as wrong", said)
        scored = {text: trimmed(self.output_format.after_thought(back)) for text, (back, _) in spelt.items()}
        return [e._replace(references=tuple(scored[text] for text in e.references)) for e in encoded]

    def _spelt(self, text: str) -> tuple[str, set[str]]:
        """`text` after a trip through the tokenizer, unless that loses characters, and those characters."""
        tokenizer = self.tokenizer
        ids = self._ids(text)
        known = [token for token in ids if token != tokenizer.unk_token_id or tokenizer.unk_token in text]
        back = tokenizer.decode(known)
        given, kept = (unicodedata.normalize("NFKC", part).casefold() for part in (text, back))
        lost = {character for character in set(given) - set(kept) if character.isprintable() and character != " "}
        if len(known) < len(ids) and not lost:
            lost = {word for word in text.split() if tokenizer.unk_token_id in self._ids(word)}
        if lost:
            return text, lost
        if ids and ids[-1] in self.output_format.end_ids:
            back = tokenizer.decode(known[:-1])
        return (text if back.strip() == text.strip() else back), lost


def _as_choices(sequences: Sequence[TokenSequence]) -> tuple[TokenSequence, ...]:
    """Choices that the model reads alike, as all those of one token, share a sequence."""
    alike = defaultdict(list)
    for number, sequence in enumerate(sequences):
        key = sequence.ids.tobytes(), sequence.source.tobytes()
        alike[key].append(sequence._replace(choices=np.full(len(sequence.targets), number)))
    return tuple(
        group[0]._replace(
            reads=np.concatenate([sequence.reads for sequence in group]),
            targets=np.concatenate([sequence.targets for sequence in group]),
            choices=np.concatenate([sequence.choices for sequence in group]),
        )
        for group in alike.values()
    )

"""What causal and encoder-decoder models share: answers as targets, choices to rank, and decoding."""

import logging
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers.activations import NewGELUActivation

from clforget.models.passages import Encoded, Passage
from clforget.models.stock import fingerprint_of
from clforget.models.tokens import TokenModel
from clforget.tasks.prompt import Prompt
from clforget.tasks.settings import Decoding
from clforget.tasks.task import Task

log = logging.getLogger(__name__)


class GenerativeModel(TokenModel):
    """Its backbone is the whole stock model, with the head that predicts tokens."""

    _summary_position = -1
    _padding_side: str

    def __init__(self, stock: Any, tokenizer: Any, end_ids: Sequence[int]) -> None:
        config = stock.config
        self.name = config.name_or_path or config.model_type
        self.backbone = stock.eval()
        for path, layer in list(stock.named_modules()):
            if type(layer) is NewGELUActivation:  # the same function, in one operation and not eight
                stock.set_submodule(path, torch.nn.GELU("tanh"))
        self.fingerprint = fingerprint_of(stock)
        self.representation_size = stock.get_output_embeddings().in_features
        self.tokenizer = tokenizer
        self._end_ids = list(dict.fromkeys(end_ids))
        self._padding_id = end_ids[0] if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        # The model's own configuration may ask for sampling or penalties, and a score must not depend on those.
        stock.generation_config = transformers.GenerationConfig(
            eos_token_id=self._end_ids,
            pad_token_id=self._padding_id,
            decoder_start_token_id=getattr(config, "decoder_start_token_id", None),
        )

    @abstractmethod
    def _whole_texts(self, task: Task, texts: Sequence[Any]) -> list[Passage]:
        """For the kinds that have no prompt."""

    @abstractmethod
    def _answered(self, task: Task, prompt: Prompt, answer: str, *, ranked: bool) -> tuple[Passage, np.ndarray]:
        """The passage that teaches `answer`, and the prompt's tokens. A `ranked` answer has no end token."""

    def asked(self, task: Task, prompt: Prompt) -> tuple[str, bool]:
        """The text that the model is given for `prompt`, and whether the tokenizer adds its special tokens to it."""
        return str(prompt), True

    def encode(self, task: Task, inputs: Sequence[Any], targets: Sequence[Any]) -> list[Encoded]:
        self.check_answers(task)
        if not task.kind.prompted:
            return [Encoded((passage,)) for passage in self._whole_texts(task, inputs)]
        encoded = []
        for prompt, target in zip(inputs, targets, strict=True):
            if prompt.choices:
                passages = [self._answered(task, prompt, choice, ranked=True)[0] for choice in prompt.choices]
                encoded.append(Encoded(_as_choices(passages), original=prompt))
            else:
                passage, ids = self._answered(task, prompt, target[0], ranked=False)
                encoded.append(Encoded((passage,), ids, prompt))
        if cut := sum(any(passage.cut for passage in example.passages) for example in encoded):
            log.warning(
                "%s: %d of %d prompts or answers lose tokens at train.max_length, which is %d",
                *(task.name, cut, len(encoded), self.token_limit(task)),
            )
        return encoded

    def generate(self, backbone: Any, inputs: Sequence[Encoded], decoding: Decoding) -> list[str]:
        prompts = [torch.tensor(encoded.prompt, dtype=torch.long) for encoded in inputs]
        ids = self._padded(prompts, self._padding_id).to(backbone.device)
        mask = self._padded([torch.ones_like(prompt) for prompt in prompts], 0).to(backbone.device)
        search = {"num_beams": decoding.beams, "length_penalty": decoding.length_penalty} if decoding.beams > 1 else {}
        start = 1 if backbone.config.is_encoder_decoder else ids.shape[1]
        written = backbone.generate(
            input_ids=ids,
            attention_mask=mask,
            do_sample=False,
            use_cache=True,
            max_new_tokens=decoding.max_new_tokens,
            logits_processor=[_NoRepeats(decoding.no_repeat_ngram, start)] if decoding.no_repeat_ngram else None,
            **search,
        )
        return [self._text(row, decoding.stop) for row in written[:, start:].tolist()]

    def room_to_write(self, inputs: Sequence[Encoded]) -> int:
        return self._most_tokens

    def _padded(self, rows: list[Tensor], value: int) -> Tensor:
        return torch.nn.utils.rnn.pad_sequence(rows, True, value, self._padding_side)

    def _text(self, ids: list[int], stop: str | None) -> str:
        end = next((position for position, token in enumerate(ids) if token in self._end_ids), len(ids))
        text = self.tokenizer.decode(ids[:end], skip_special_tokens=True).strip()
        return text.partition(stop)[0].strip() if stop else text


class _NoRepeats(transformers.NoRepeatNGramLogitsProcessor):
    """Among the new tokens alone. The stock rule counts the prompt, and so forbids copying a name from it."""

    def __init__(self, size: int, start: int) -> None:
        super().__init__(size)
        self._start = start

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        return super().__call__(input_ids[:, self._start :], scores)


def kept_of_prompt(length: int, limit: int) -> np.ndarray:
    """The positions that stay. A long prompt loses its middle: its end holds the question, or the cue to answer."""
    tail = limit // 4
    return np.arange(length) if length <= limit else np.r_[: limit - tail, length - tail : length]


def _as_choices(passages: Sequence[Passage]) -> tuple[Passage, ...]:
    """Choices that the model reads alike, as all those of one token, share a passage."""
    alike = defaultdict(list)
    for number, passage in enumerate(passages):
        key = passage.ids.tobytes(), passage.source.tobytes()
        alike[key].append(passage._replace(choices=np.full(len(passage.targets), number)))
    return tuple(
        group[0]._replace(
            reads=np.concatenate([passage.reads for passage in group]),
            targets=np.concatenate([passage.targets for passage in group]),
            choices=np.concatenate([passage.choices for passage in group]),
        )
        for group in alike.values()
    )

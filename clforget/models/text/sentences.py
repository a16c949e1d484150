"""Texts that are each pooled into one vector. Pooling is the mean of the states at a sequence's `reads`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from torch import nn

from clforget.errors import UserError
from clforget.models.head import Head
from clforget.models.hf.classifier import fresh_linear, in_vocabulary
from clforget.models.text.tokenized import Encoded, TokenSequence, tokens
from clforget.tasks.task import Example, Task
from clforget.utils.hashing import digest

if TYPE_CHECKING:
    from clforget.models.text.base import TokenModel


class SentenceHeads(NamedTuple):
    """One linear layer on the pooled vector."""

    size: int

    def new_head(self) -> Head:
        return Head(nn.Identity())

    def new_outputs(self, labels: Sequence[str]) -> nn.Module:
        return fresh_linear(self.size, len(labels), None)


def check_pools(model: TokenModel) -> None:
    if not getattr(model, "shows_token_states", False):
        raise UserError(f"{model.name} cannot embed sentences. That takes an encoder such as BERT, or a causal model.")


def use_sentence_pooling(model: TokenModel) -> None:
    """For `model.pooling: sentence`. A head that reads the first token is then of no use."""
    check_pools(model)
    config, model.pretrained_head, model.pools_sentences = model.sentence_config, None, True
    layers = [layer for layer in config.dense.modules() if isinstance(layer, nn.Linear)]
    model.representation_size = layers[-1].out_features if layers else model.hidden_size
    if config.classifier:
        model.pretrained_head = Head(nn.Identity())
        model.pretrained_head.grow(list(config.labels), config.classifier)
        layers.append(config.classifier)
    weights, _, settings = model.fingerprint.partition("-")
    own = (weight.detach() for layer in layers for weight in layer.parameters())
    model.fingerprint = f"{digest(weights, config.pooling, *own)}-{settings}"


def encode_sentences(model: TokenModel, task: Task, texts: Sequence[str], prompt: str) -> list[Encoded]:
    check_pools(model)
    config = model.sentence_config
    if not all(isinstance(text, str) for text in texts):
        raise UserError("a sentence encoder reads one text at a time. For pairs, remove pooling from model.")
    prompted = [(prompt + text).lower() if config.lower_case else prompt + text for text in texts]
    skipped = 0
    if prompt and not config.pools_prompt:
        ids = model.tokenizer(prompt).input_ids
        skipped = len(ids) - (ids[-1] in model.tokenizer.all_special_ids)
    encoded = [
        Encoded((pooled(model, tokens(row["input_ids"]), skipped),), cut=row["cut"])
        for row in model._tokenized(prompted, task)
    ]
    return in_vocabulary(model, encoded)


def pooled(model: TokenModel, ids: np.ndarray, skipped: int = 0) -> TokenSequence:
    """The first `skipped` tokens are read, and not pooled."""
    ids = ids if len(ids) else tokens([model._padding_id])
    kept = np.arange(min(skipped, len(ids) - 1), len(ids))
    reads = tokens({"cls": kept[:1], "mean": kept, "lasttoken": kept[-1:]}[model.sentence_config.pooling])
    return TokenSequence(ids, reads, ids[reads])


def as_sentence(model: TokenModel, example: Example) -> Encoded:
    """The text of another kind's example."""
    sequence = example.input.sequences[0]
    ids = sequence.ids.copy()
    if example.task.predicts_tokens and model.kind == "text-encoder":  # they were masked
        ids[sequence.reads] = sequence.targets
    return Encoded((pooled(model, ids),))

"""Texts whose words are labelled, and the head that transformers' token classifier has for that."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import transformers
from torch import nn

from clforget.errors import UserError
from clforget.models.head import Head
from clforget.models.hf.classifier import fresh_linear, in_vocabulary, load_hf_model
from clforget.models.layers.target_modules import is_linear
from clforget.models.loading.hub_files import from_pretrained, loading, silenced
from clforget.models.text.tokenized import Encoded, TokenSequence, tokens
from clforget.tasks.task import Task
from clforget.utils.hashing import digest

if TYPE_CHECKING:
    from clforget.models.text.base import TokenModel


class TokenHeads:
    def __init__(self, model: TokenModel) -> None:
        backbone: Any = model.backbone
        self._config, self._trained = backbone.config, model.head_weights
        known = type(self._config) in transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING
        if not (known and model.shows_token_states and model.tokenizer.is_fast):
            raise UserError(
                f"{model.name} cannot label tokens. That takes an encoder such as BERT or a causal model, with a "
                "fast tokenizer and an AutoModelForTokenClassification."
            )
        with torch.device("meta"), silenced():
            standard = transformers.AutoModelForTokenClassification.from_config(copy.deepcopy(self._config))
        *self._body, (_, self._output) = head_layers(standard).items()

    def new_head(self) -> Head:
        """A layer before the last, such as ModernBERT has, starts from the checkpoint's."""
        body = nn.Sequential(*(copy.deepcopy(layer) for _, layer in self._body)).to_empty(device="cpu").float()
        for layer in body.modules():
            getattr(layer, "reset_parameters", lambda: None)()
        for (path, _), layer in zip(self._body, body, strict=True):
            own = {name: self._trained.get(f"{path}.{name}", fresh) for name, fresh in layer.state_dict().items()}
            layer.load_state_dict(own)
        return Head(body)

    def new_outputs(self, labels: Sequence[str]) -> nn.Module:
        return fresh_linear(self._output.in_features, len(labels), self._config, bias=self._output.bias is not None)


def head_layers(classifier: Any, is_linear: Callable[[Any], bool] = is_linear) -> dict[str, Any]:
    """Those of a standard token classifier, by their paths. The last gives the logits."""
    layers = {path: layer for path, layer in classifier.named_children() if layer is not classifier.base_model}
    last = [path for path, layer in layers.items() if is_linear(layer)][-1]
    return {path: layer for path, layer in layers.items() if path != last} | {last: layers[last]}


def use_token_classifier(model: TokenModel, model_id: str, revision: str | None) -> None:
    """Have a shared head start from the token classifier that the model came with, if any."""
    model.pretrained_head = None
    with loading(model_id):
        config = from_pretrained(transformers.AutoConfig, model_id, revision)
        if not any(name.endswith("ForTokenClassification") for name in config.architectures or []):
            return
        classifier, _ = load_hf_model(
            transformers.AutoModelForTokenClassification, model_id, config, revision, "float32"
        )
    *body, output = head_layers(classifier).values()
    model.pretrained_head = head = Head(nn.Sequential(*body))
    head.grow([config.id2label[index] for index in range(config.num_labels)], output)
    weights, _, settings = model.fingerprint.partition("-")
    model.fingerprint = f"{digest(weights, *head.state_dict().values())}-{settings}"


def encode_words(model: TokenModel, task: Task, texts: Sequence[str]) -> list[Encoded]:
    """Single spaces part the words. Every token of a word is read, and has the word's position as its target."""
    model.heads_for(task.kind)
    encoded = []
    for text, row in zip(texts, model._tokenized(texts, task, return_offsets_mapping=True), strict=True):
        word_ends = np.cumsum([len(word) + 1 for word in text.split(" ")])
        # By its last character, since a token may begin with the space before its word, or be that space.
        ends = np.array([end for _, end in row["offset_mapping"]], dtype=int)
        reads = np.flatnonzero(ends > 0)
        words = np.searchsorted(word_ends, ends[reads], side="right")
        starts = np.full(len(word_ends), -1)
        present, firsts = np.unique(words, return_index=True)
        starts[present] = firsts
        sequence = TokenSequence(tokens(row["input_ids"] or [model._padding_id]), tokens(reads), tokens(words))
        encoded.append(Encoded((sequence,), cut=row["cut"], word_starts=tokens(starts)))
    return in_vocabulary(model, encoded)

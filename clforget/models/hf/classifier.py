"""What text and image models from transformers have in common: loading, and the standard head."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from clforget.errors import UserError
from clforget.models.base import Pretrained
from clforget.models.head import Head
from clforget.models.hf.architectures import TEXT_HEADS, HeadLayout
from clforget.models.loading.saved_model import Location
from clforget.models.loading.weights import SAVED_SETTINGS, load_weights
from clforget.models.text.tokenized import Encoded
from clforget.tasks.task import VALUE
from clforget.utils.hashing import digest


def check_has_classifier(config: Any, auto_class: Any, modality: str) -> None:
    its_own = auto_class.__name__ in getattr(config, "auto_map", {})
    if not (its_own or type(config) in auto_class._model_mapping):
        raise UserError(f"a {config.model_type!r} model cannot run {modality} tasks: it has no {auto_class.__name__}.")


class ClassifierModel(Pretrained):
    """An `AutoModelFor…Classification`, taken apart. `missing` names what its head lacked."""

    def __init__(self, hf_model: Any, layout: HeadLayout, missing: Sequence[str]) -> None:
        config = hf_model.config
        self.name = config.name_or_path or config.model_type
        self.fingerprint = fingerprint_of(hf_model)
        self._config, self.head_layout = config, layout

        layers = [hf_model.get_submodule(part) if isinstance(part, str) else part() for part in layout.body]
        self._body = nn.Sequential(*layers).float()
        self._untrained = [
            index
            for index, part in enumerate(layout.body)
            if f"{part}.weight" in missing and isinstance(layers[index], nn.Linear)
        ]
        output = hf_model.get_submodule(layout.output).float()
        self._features = output.in_features
        self.representation_size = next(m for m in [*layers, output] if isinstance(m, nn.Linear)).in_features
        if not missing:  # a token classifier has the output layer, and not what comes before it
            self.pretrained_head = head_of(config, self._body, output)

        self.backbone = self._without_head(hf_model, missing).eval()

    def _without_head(self, hf_model: Any, missing: Sequence[str]) -> nn.Module:
        if any(str(part).startswith(f"{hf_model.base_model_prefix}.pooler") for part in self.head_layout.body):
            # Some models call their pooler even if it is None.
            hf_model.base_model.pooler = None if hf_model.config.model_type in TEXT_HEADS else nn.Identity()
        return hf_model.base_model

    def _with_idle_head(self, hf_model: Any, missing: Sequence[str]) -> nn.Module:
        """The whole classifier, in which the layers of the head do nothing."""
        for path in [*self.head_layout.body, self.head_layout.output]:
            if isinstance(path, str):
                hf_model.set_submodule(path, nn.Identity())
        if untrained := [name for name, weight in hf_model.named_parameters() if name in missing and weight.ndim > 1]:
            raise UserError(f"{self.name} came without {untrained[0]}. Give a checkpoint that has its classifier.")
        return hf_model

    def new_head(self) -> Head:
        body = copy.deepcopy(self._body)
        for index in self._untrained:
            _initialise(body[index], self._config)
        return Head(body)

    def new_outputs(self, labels: Sequence[str]) -> nn.Module:
        return fresh_linear(self._features, len(labels), self._config)


def fingerprint_of(hf_model: Any) -> str:
    """Of the weights, and after a dash of the settings, to which a new release of transformers may add."""
    incidental = ("_name_or_path", "transformers_version")
    saved = getattr(hf_model, SAVED_SETTINGS, None) or hf_model.config.to_dict()
    settings = {key: value for key, value in saved.items() if key not in incidental}
    return f"{digest(*hf_model.state_dict().values())}-{digest(settings)}"


def in_vocabulary(model: Any, encoded: list[Encoded]) -> list[Encoded]:
    """`encoded`, unless it has a token that was added to the tokenizer and not to the model."""
    try:
        rows = len(model.backbone.get_input_embeddings().weight)
    except NotImplementedError:  # it hashes its characters, as CANINE does
        return encoded
    if len(model.tokenizer) > rows:
        parts = (
            part for example in encoded for sequence in example.sequences for part in (sequence.ids, sequence.targets)
        )
        if (last := int(max((part.max(initial=0) for part in parts), default=0))) >= rows:
            raise UserError(
                f"the tokenizer gives {model.tokenizer.convert_ids_to_tokens(last)!r}, for which {model.name} has no "
                "embedding. Save the model after resize_token_embeddings(len(tokenizer))."
            )
    return encoded


def head_of(config: Any, body: nn.Module, output: nn.Module) -> Head:
    """The trained head that a checkpoint came with."""
    head = Head(body)
    head.grow(labels_of(config), output)
    return head


def labels_of(config: Any) -> list[str]:
    """The names of a classifier's outputs."""
    names = [config.id2label[index] for index in range(config.num_labels)]
    return [VALUE] if len(names) == 1 and config.problem_type != "multi_label_classification" else names


def fresh_linear(inputs: int, outputs: int, config: Any, *, bias: bool = True) -> nn.Module:
    return _initialise(nn.Linear(inputs, outputs, bias=bias), config)


def _initialise(layer: Any, config: Any) -> nn.Module:
    nn.init.normal_(layer.weight, std=getattr(config, "initializer_range", 0.02))
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def load_hf_model(
    auto_class: Any, model_id: str, config: Any, revision: str | None, dtype: str
) -> tuple[Any, list[str]]:
    """The standard model, in `dtype` whatever the checkpoint's own, and the weights of its head that were missing."""
    return load_weights(auto_class, Location(model_id, revision), config, getattr(torch, dtype))

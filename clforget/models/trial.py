"""One short pass through a model of text, to learn what its configuration does not say."""

import re
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from clforget.models.families import DUAL_FAMILIES
from clforget.models.targets import UNCALLED, is_layer


@torch.no_grad()
def outputs_on_text(model: Any) -> Tensor:
    """Its first output for a few tokens. Empty for a model that needs images."""
    if model.main_input_name != "input_ids" or model.config.model_type in DUAL_FAMILIES:
        return torch.empty(0)
    inputs = {"input_ids": torch.arange(4, 12)[None]}
    if model.config.is_encoder_decoder:
        inputs["input_ids"][0, -1] = model.config.eos_token_id  # where its classifier reads
        inputs["decoder_input_ids"] = inputs["input_ids"]
    return model(**inputs, use_cache=False)[0]


def mark_uncalled(model: Any) -> None:
    """Mark the layers that text never passes through, where an adapter would be idle."""
    # A short text reaches only some of a mixture's experts, so one speaks for all.
    layers = {
        layer: re.sub(r"(?<=experts\.)[^.]*\d", "", path) for path, layer in model.named_modules() if is_layer(layer)
    }
    called = set()

    def note(layer: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            called.add(layers[layer])

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(note))
        outputs_on_text(model)
    for layer, path in layers.items():
        if path not in called:
            setattr(layer, UNCALLED, True)

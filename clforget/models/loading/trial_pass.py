"""One short pass through a model, to learn what its configuration does not say."""

import re
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from clforget.models.chunked_logits import ChunkedLogits
from clforget.models.hf.architectures import DUAL_FAMILIES
from clforget.models.layers.target_modules import UNCALLED, is_layer


@torch.no_grad()
def outputs_on_text(model: Any) -> Tensor:
    """Its first output for a few tokens. Empty for a model that needs images."""
    if model.main_input_name != "input_ids" or model.config.model_type in DUAL_FAMILIES:
        return torch.empty(0)
    inputs = {"input_ids": torch.arange(4, 12, device=model.device)[None]}
    if model.config.is_encoder_decoder:
        inputs["input_ids"][0, -1] = model.config.eos_token_id  # where its classifier reads
        inputs["decoder_input_ids"] = inputs["input_ids"]
    caches = model.can_generate() or model.config.is_encoder_decoder
    return model(**inputs, **({"use_cache": False} if caches else {}))[0]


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


@torch.no_grad()
def mark_bypassed(module: nn.Module, outputs: Callable[[], Tensor]) -> None:
    """Mark the layers whose weight is read, as by `F.linear(x, layer.weight)`, and that are not called.

    A layer that the one input behind `outputs` does not reach at all may serve others.
    """
    layers: list[Any] = [layer for layer in module.modules() if is_layer(layer)]
    with ExitStack() as spies:  # no hook would see a call of `forward` itself
        calls = [spies.enter_context(patch.object(layer, "forward", wraps=layer.forward)) for layer in layers]
        outputs()
    for layer in (layer for layer, spy in zip(layers, calls, strict=True) if not spy.called):
        weight = layer.weight.clone()
        layer.weight.fill_(torch.nan)
        if outputs().isnan().any():
            setattr(layer, UNCALLED, True)
        layer.weight.copy_(weight)


@torch.no_grad()
def linear_head_of(model: Any, softcap: float | None) -> str | None:
    """The path of the layer whose output the logits are, under `softcap` if there is one. None if they are not."""
    head, seen = model.get_output_embeddings(), []

    def magnify(layer: nn.Module, arguments: tuple[Tensor]) -> Tensor:
        seen.append(
            arguments[0] * (100 / layer.forward(arguments[0]).abs().max().clamp_min(1e-6))
        )  # so that a cap shows
        return seen[-1]

    if type(head) is not nn.Linear:
        return None
    with head.register_forward_pre_hook(magnify):
        logits = outputs_on_text(model)
    if len(seen) != 1 or seen[0].ndim != 3:
        return None
    expected = ChunkedLogits(seen[0], head.weight, head.bias, softcap, head.weight.dtype).whole
    if logits.shape != expected.shape or not (logits - expected).norm() <= 1e-5 * expected.norm():
        return None
    return next(path for path, layer in model.named_modules() if layer is head)


@torch.no_grad()
def ignores_later_tokens(model: Any) -> bool:
    """Some models of a causal architecture, such as those for embeddings, read in both directions."""
    ids = torch.tensor([[4, 5, 6, 7], [4, 5, 9, 8]])
    logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits[:, :2].float()
    return bool((logits[0] - logits[1]).norm() <= 1e-5 * logits[0].norm())

"""Where the head of any other classifier begins. One pass through the model's own `forward` shows that."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from clforget.errors import UserError, first_line
from clforget.models.hf.architectures import ImageFamily, TextFamily

#: Those that a head may call as functions, so that no module shows them.
ACTIVATIONS = (nn.Tanh, nn.ReLU, nn.GELU, nn.SiLU)
#: For a model that states no size, and so takes any.
ANY_SIDE = 64


class _Call(NamedTuple):
    path: str
    module: nn.Module
    input: Any
    output: Any


def trace_text_family(hf_model: Any) -> TextFamily:
    """Its head is a chain of layers on the first token's state, or on the mean of all."""
    ids, states = torch.arange(5, 13).view(2, 4), []
    with hf_model.base_model.register_forward_hook(lambda _, __, output: states.append(output[0])):
        *calls, last = _calls(hf_model, {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, "text")
    prefix, features = f"{hf_model.base_model_prefix}.", last.input
    body: list[Any] = []
    while calls and (not calls[-1].path.startswith(prefix) or calls[-1].path.startswith(f"{prefix}pooler")):
        call = calls.pop()
        between = [] if _same(call.output, features) else [_activation(call.output, features, hf_model)]
        body, features = [call.path, *between, *body], call.input
    for reads_mean, pooled in [(False, states[0][:, 0]), (True, states[0].mean(1))]:
        if _same(pooled, features):
            return TextFamily(tuple(body), last.path, packs=False, reads_mean=reads_mean)
    raise _refusal(hf_model, "text", "its head reads neither the first token nor the mean of all")


def trace_image_family(hf_model: Any) -> ImageFamily:
    """Its head is its last linear layer."""
    shape = image_shape(hf_model.config)
    pixels = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0)).to(hf_model.dtype)
    return ImageFamily(output=_calls(hf_model, {"pixel_values": pixels}, "image")[-1].path)


def image_shape(config: Any) -> tuple[int, ...]:
    """The channels, height and width of an image that the model can read."""
    if timm_shape := (getattr(config, "pretrained_cfg", None) or {}).get("input_size"):
        return tuple(timm_shape)
    side = getattr(config, "image_size", None) or ANY_SIDE
    return getattr(config, "num_channels", 3), *((side, side) if isinstance(side, int) else side)


@torch.no_grad()
def _calls(hf_model: Any, inputs: Mapping[str, Tensor], modality: str) -> list[_Call]:
    """The calls of its innermost modules, in their order. The last is the linear layer that gives the logits."""
    calls: list[_Call] = []

    def note(path: str, module: nn.Module, arguments: tuple[Any, ...], output: Any) -> None:
        calls.append(_Call(path, module, next(iter(arguments), None), output))

    with ExitStack() as hooks:
        for path, module in hf_model.eval().named_modules():
            if next(module.children(), None) is None and not isinstance(module, nn.Identity):
                hooks.enter_context(module.register_forward_hook(partial(note, path)))
        try:
            logits = hf_model(**inputs).logits
        except (ValueError, TypeError, RuntimeError, IndexError) as error:
            raise _refusal(hf_model, modality, f"it needs other inputs ({first_line(error)})") from error
    if not isinstance(calls[-1].module, nn.Linear) or not _same(calls[-1].output, logits):
        raise _refusal(hf_model, modality, "its logits do not come from one last linear layer")
    return calls


def _activation(before: Any, after: Tensor, hf_model: Any) -> Callable[[], nn.Module]:
    for activation in ACTIVATIONS if isinstance(before, Tensor) else ():
        if _same(activation()(before), after):
            return activation
    raise _refusal(hf_model, "text", "its head is not a chain of layers")


def _same(one: Any, other: Any) -> bool:
    if not (isinstance(one, Tensor) and isinstance(other, Tensor)) or one.shape != other.shape:
        return False
    return bool((one - other).norm() <= (1e-5 if one.dtype == torch.float32 else 2e-2) * other.norm())


def _refusal(hf_model: Any, modality: str, reason: str) -> UserError:
    return UserError(f"a {hf_model.config.model_type!r} model cannot run {modality} tasks: {reason}.")

"""Where the head of any other classifier begins. One pass through the model's own `forward` shows that."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.activations import NewGELUActivation

from clforget.errors import UserError, first_line
from clforget.models.hf.architectures import ImageHead, TextHead

#: Those that a head may call as functions, so that no module shows them.
ACTIVATIONS = (nn.Tanh, nn.ReLU, nn.GELU, nn.SiLU, NewGELUActivation)
#: For a model that states no size, and so takes any.
ANY_SIDE = 64


class _Call(NamedTuple):
    path: str
    module: nn.Module
    input: Any
    output: Any


def trace_text_head(hf_model: Any) -> TextHead:
    """Its head is the longest chain of layers that ends in the logits, outside the base model or in its pooler."""
    inputs = _some_texts(hf_model.device)
    *calls, last = _calls(hf_model, inputs, "text")
    prefix, features = f"{hf_model.base_model_prefix}.", last.input
    body: list[Any] = []
    while calls and (not calls[-1].path.startswith(prefix) or calls[-1].path.startswith(f"{prefix}pooler")):
        call = calls.pop()
        if (between := _activations_between(call.output, features)) is None or call.input.ndim != 2:
            break
        body, features = [call.path, *between, *body], call.input
    if _ignores_padding(hf_model, last.module):
        for reads_mean, pooled in enumerate(_first_and_mean(hf_model, inputs)):
            if _close(pooled, features):
                return TextHead(tuple(body), last.path, reads_mean=bool(reads_mean))
    # The first layer must be called once, as no dropout need be, and must show the representation's size.
    while body and not (isinstance(body[0], str) and isinstance(hf_model.get_submodule(body[0]), nn.Linear)):
        del body[0]
    return TextHead(tuple(body), last.path, needs_forward=True)


def trace_image_head(hf_model: Any) -> ImageHead:
    """Its head is its last linear layer."""
    shape = image_shape(hf_model.config)
    pixels = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0)).to(hf_model.device, hf_model.dtype)
    return ImageHead(output=_calls(hf_model, {"pixel_values": pixels}, "image")[-1].path)


def image_shape(config: Any) -> tuple[int, ...]:
    """The channels, height and width of an image that the model can read."""
    if timm_shape := (getattr(config, "pretrained_cfg", None) or {}).get("input_size"):
        return tuple(timm_shape)
    return getattr(config, "num_channels", 3), *sides(getattr(config, "image_size", None) or ANY_SIDE)


def sides(size: int | Sequence[int]) -> tuple[int, int]:
    """A configuration gives a height and a width, or one number for both."""
    height, width = (size, size) if isinstance(size, int) else size
    return height, width


def _some_texts(device: torch.device) -> dict[str, Tensor]:
    ids = torch.arange(5, 21, device=device).view(2, 8)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


@torch.no_grad()
def _ignores_padding(hf_model: Any, output: nn.Module) -> bool:
    """On texts of an odd and an even length, since some models pool neighbouring tokens."""
    ids, lengths = torch.arange(5, 31, device=hf_model.device).view(2, 13), (5, 8)
    mask = (torch.arange(13) < torch.tensor(lengths)[:, None]).to(ids.device)
    features: list[Tensor] = []  # a few logits of a random head may be near 0, where rounding would count
    with output.register_forward_pre_hook(lambda _, arguments: features.append(arguments[0])):
        hf_model(input_ids=ids.where(mask, hf_model.config.pad_token_id or 0), attention_mask=mask.long())
        for row, length in zip(ids, lengths, strict=True):
            hf_model(input_ids=row[None, :length])
    return _close(features[0], torch.cat(features[1:]))


@torch.no_grad()
def _first_and_mean(hf_model: Any, inputs: Mapping[str, Tensor]) -> list[Tensor]:
    """Of the last hidden state, when the base model is called alone."""
    try:
        hidden = hf_model.base_model(**inputs, return_dict=True).last_hidden_state
    except (AttributeError, ValueError, TypeError):
        return []
    return [hidden[:, 0], hidden.mean(1)] if hidden.shape[:2] == inputs["input_ids"].shape else []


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
    if not isinstance(calls[-1].module, nn.Linear) or not _close(calls[-1].output, logits):
        raise _refusal(hf_model, modality, "its logits do not come from one last linear layer")
    return calls


def _activations_between(before: Any, after: Tensor) -> list[Any] | None:
    """None if no activation leads from one to the other. Near 0, only an exact match tells tanh from nothing."""
    if not isinstance(before, Tensor):
        return None
    if torch.equal(before, after):
        return []
    return next(([activation] for activation in ACTIVATIONS if torch.equal(activation()(before), after)), None)


def _close(one: Any, other: Any) -> bool:
    if not (isinstance(one, Tensor) and isinstance(other, Tensor)) or one.shape != other.shape:
        return False
    return bool((one - other).norm() <= (1e-4 if one.dtype == torch.float32 else 2e-2) * other.norm())


def _refusal(hf_model: Any, modality: str, reason: str) -> UserError:
    return UserError(f"a {hf_model.config.model_type!r} model cannot run {modality} tasks: {reason}.")

"""Which of a backbone's layers an adapter goes on."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from clforget.errors import UserError, unknown

#: What architectures call their query and value projections. The last few fuse them with the key.
QUERY_AND_VALUE = {
    *("query", "value"),
    *("q_lin", "v_lin"),
    *("q_proj", "v_proj"),
    *("query_proj", "value_proj"),
    *("q", "v"),
    *("in_proj", "c_attn", "qkv_proj", "query_key_value"),
}
CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
#: The attribute that marks a layer which its model was seen not to call.
UNCALLED = "_clforget_uncalled"
#: A state-space mixer hands these layers' weights to its scan, in training if not always, and does not call them.
SCANNED = ("conv1d", "x_proj", "dt_proj", "out_proj")


def is_transposed(layer: nn.Module) -> bool:
    """GPT-2's Conv1D is a linear layer with its weight transposed. Importing its class would take seconds."""
    return type(layer).__name__ == "Conv1D"


def is_linear(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear) or is_transposed(layer)


def is_layer(module: nn.Module) -> bool:
    """Some mixtures' routers are a subclass of nn.Linear that computes something else."""
    return (is_linear(module) or isinstance(module, CONVOLUTIONS)) and "Router" not in type(module).__name__


def find_targets(
    backbone: nn.Module, targets: str | Sequence[str] | None, head_paths: Sequence[str] = ()
) -> dict[str, nn.Module]:
    """Layers by path. See `Run.target_layers`."""
    every = adaptable(backbone, head_paths)
    layers = {path: layer for path, layer in every.items() if _is_called(backbone, path)}
    # A low-rank update of a grouped convolution cannot be merged, so a transformers model's must be named.
    named_only = hasattr(backbone, "base_model_prefix") and targets in (None, "all", "all-linear")
    layers = {path: layer for path, layer in layers.items() if not named_only or getattr(layer, "groups", 1) == 1}
    attention = {path: layer for path, layer in layers.items() if path.split(".")[-1] in QUERY_AND_VALUE}
    if targets is None:
        found = attention or layers
    elif targets in ("all", "all-linear"):
        # A transformer's only convolution is its patch embedding, which is no more a target than a word's.
        found = {path: layer for path, layer in layers.items() if not attention or is_linear(layer)}
        if targets == "all" and (experts := _stacked_experts(backbone)):
            raise UserError(
                f'targets="all" would leave out this mixture\'s experts, such as {experts[0]}: they are stacked '
                "weights, on which no adapter goes. Write targets='all-linear' for all other layers."
            )
    else:
        found = {}
        for name in [targets] if isinstance(targets, str) else targets:
            matches = {path: layer for path, layer in layers.items() if f".{path}".endswith(f".{name}")}
            if not matches and any(f".{path}".endswith(f".{name}") for path in [*every, *_stacked_experts(backbone)]):
                raise UserError(
                    f"the model does not call {name} as a layer, so an adapter there would be idle. "
                    "Leave it out of targets."
                )
            if not matches:
                raise unknown("target layer", name, dict.fromkeys(path.split(".")[-1] for path in layers))
            found |= matches
    if not found:
        raise UserError("there is no linear or convolutional layer to put an adapter on.")
    return found


def fused_outputs(backbone: nn.Module, path: str) -> dict[str, Tensor]:
    """See `Run.fused_outputs`."""
    owner, _, name = path.rpartition(".")
    attention: Any = backbone.get_submodule(owner)
    if name == "c_attn" and is_transposed(attention.c_attn):
        outputs = torch.arange(attention.c_attn.nf).view(1, 3, -1)
    elif name == "in_proj" and hasattr(attention, "num_attention_heads"):  # DeBERTa lays them out head by head
        outputs = torch.arange(attention.in_proj.out_features).view(attention.num_attention_heads, 3, -1)
    else:
        return {}
    return {part: outputs[:, index].flatten() for index, part in enumerate(("query", "key", "value"))}


def adaptable(backbone: nn.Module, head_paths: Sequence[str]) -> dict[str, nn.Module]:
    in_head = tuple(f"{path}." for path in head_paths)
    uses = Counter(id(weight) for _, weight in backbone.named_parameters(remove_duplicate=False))
    # nn.MultiheadAttention reads this layer's weight without calling it, so an adapter there would be idle.
    uncalled = [layer.out_proj for layer in backbone.modules() if isinstance(layer, nn.MultiheadAttention)]
    layers: Any = backbone.named_modules()
    return {
        path: layer
        for path, layer in layers
        if is_layer(layer) and uses[id(layer.weight)] == 1
        if layer not in uncalled and not f"{path}.".startswith(in_head)
    }


def _is_called(backbone: nn.Module, path: str) -> bool:
    owner, _, name = path.rpartition(".")
    scanned = name in SCANNED and type(backbone.get_submodule(owner)).__name__.endswith(("Mixer", "MambaLayer"))
    return not scanned and not hasattr(backbone.get_submodule(path), UNCALLED)


def _stacked_experts(backbone: nn.Module) -> list[str]:
    return [
        name
        for path, module in backbone.named_modules()
        if "Expert" in type(module).__name__
        for name, weight in module.named_parameters(path, recurse=False)
        if weight.ndim > 1
    ]

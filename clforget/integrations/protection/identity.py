"""A few of a model's weights, by which a state knows it again.

A hash would not do. The model may have been rounded to 16 bits since, had its LoRA merged, or gained outputs.
"""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from clforget.utils import distributed
from clforget.utils.sharding import gathered, local_shard

#: Of each weight.
VALUES = 12
#: Twice the rounding of bf16.
TOLERANCE = 2**-7
#: What PEFT and FSDP's checkpointing put into a weight's name.
WRAPPERS = re.compile(r"\.(base_layer|original_module|_checkpoint_wrapped_module)(?=\.)")
PEFT_WEIGHTS = re.compile(r"\.(lora_|modules_to_save)")

#: By name: the first values of a weight, and last what they may be off by besides their rounding.
Identity = dict[str, list[float]]


@torch.no_grad()
def identity_of(backbone: nn.Module) -> Identity:
    """With a LoRA's update in its layer's weight. On a quantized layer, the update stands alone."""
    found = samples_of({name: weight for name, weight in backbone.named_parameters() if _is_plain(name, weight)})
    for path, layer in backbone.named_modules():
        if (update := _lora_update(layer)) is not None:
            slack, name = TOLERANCE * float(update.abs().max()), f"{path}.base_layer.weight"
            if name in found and not getattr(layer, "lora_variant", None):
                found[name] = [*(torch.tensor(found[name][: len(update)]) + update).tolist(), slack]
            else:
                found.pop(name, None)
                found[f"{path}.update"] = [*update.tolist(), slack]
    return {WRAPPERS.sub("", name): values for name, values in found.items()}


def samples_of(weights: Mapping[str, Tensor]) -> Identity:
    def read() -> Identity:
        return {name: [*_first(weight).tolist(), 0.0] for name, weight in weights.items()}

    with distributed.existing_group():
        return distributed.run_on_main(read)  # whose shards have the first rows


def agree(saved: Identity, found: Identity) -> bool:
    common = saved.keys() & found.keys()
    return 4 * len(common) >= len(saved) and all(same_values(saved[name], found[name]) for name in common)


def same_values(saved: list[float], found: list[float]) -> bool:
    (*first, slack), (*second, other_slack) = saved, found
    pairs = zip(first, second, strict=False)
    return all(abs(a - b) <= TOLERANCE * abs(a) + slack + other_slack + 1e-7 for a, b in pairs)


def _is_plain(name: str, weight: Any) -> bool:
    return weight.is_floating_point() and not hasattr(weight, "quant_state") and not PEFT_WEIGHTS.search(name)


def _first(weight: Tensor) -> Tensor:
    values = local_shard(weight.detach())
    return (values[0].flatten() if values.ndim > 1 else values.flatten())[:VALUES].float()


def _lora_update(layer: Any) -> Tensor | None:
    """At the places that `_first` reads."""
    names = [name for name in getattr(layer, "lora_A", ()) if name in layer.active_adapters and not layer.merged]
    updates = []
    for name in names:
        A, B = (gathered(part[name].weight).flatten(1).float() for part in (layer.lora_A, layer.lora_B))
        update = B[:VALUES] @ A[:, 0] if layer.fan_in_fan_out else B[0] @ A[:, :VALUES]
        updates.append(layer.scaling[name] * update.cpu())
    return torch.stack(updates).sum(0) if updates else None

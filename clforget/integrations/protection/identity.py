"""A few of a model's weights, by which a state knows it again.

A hash would not do. The model may have been rounded to 16 bits since, had its LoRA merged, or gained outputs.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from clforget.tasks.labels import label_key
from clforget.utils import distributed
from clforget.utils.sharding import gathered, local_shard

#: Of each weight.
VALUES = 12
#: Of each quantized weight.
CODES = 2**16
UPDATE = " update on "
#: Twice the rounding of bf16.
TOLERANCE = 2**-7
#: What PEFT and FSDP's checkpointing put into a weight's name.
WRAPPERS = re.compile(r"\.(base_layer|original_module|_checkpoint_wrapped_module)(?=\.)")
PEFT_WEIGHTS = re.compile(r"\.(lora_|modules_to_save)")

#: By name: the first values of a weight, and last what they may be off by besides their rounding.
Identity = dict[str, list[float]]


@torch.no_grad()
def identity_of(backbone: nn.Module, without: Sequence[str] = ()) -> Identity:
    """With a LoRA's update in its layer's weight, and `without` the parts that a script makes afresh.

    On a quantized layer the update stands alone. Its name then has a sum of all codes, since it means nothing beside
    other ones, as after it was merged and quantized again.
    """
    weights = {n: w for n, w in backbone.named_parameters() if not n.startswith(tuple(f"{p}." for p in without))}
    found = samples_of({name: weight for name, weight in weights.items() if _is_plain(name, weight)})
    codes = [local_shard(weight.data) for weight in weights.values() if not weight.is_floating_point()]
    signature = sum(int(own.flatten()[:CODES].sum(dtype=torch.int64)) for own in codes)
    for path, layer in backbone.named_modules():
        if (update := _lora_update(layer)) is not None:
            slack, name = TOLERANCE * float(update.abs().max()), f"{path}.base_layer.weight"
            if name in found and not getattr(layer, "lora_variant", None):
                found[name] = [*(torch.tensor(found[name][: len(update)]) + update).tolist(), slack]
            else:
                found.pop(name, None)
                found[f"{path}{UPDATE}{signature}"] = [*update.tolist(), slack]
    return {WRAPPERS.sub("", name): values for name, values in found.items()}


def rows_of(head: Any) -> Identity:
    """Of a classifier's output layer, by label."""
    if head is None:
        return {}
    weight = gathered(head.blocks[0].weight).detach()[:, :VALUES].tolist()
    return {label_key(label): [*weight[row], 0.0] for label, row in zip(head.labels, head.rows, strict=True)}


def samples_of(weights: Mapping[str, Tensor]) -> Identity:
    def read() -> Identity:
        return {name: [*_first(weight).tolist(), 0.0] for name, weight in weights.items()}

    with distributed.existing_group():
        return distributed.run_on_main(read)  # whose shards have the first rows


def agree(saved: Identity, found: Identity) -> bool:
    common = saved.keys() & found.keys()
    enough = 4 * len(common) >= sum(UPDATE not in name for name in saved)
    return enough and all(same_values(saved[name], found[name]) for name in common)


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

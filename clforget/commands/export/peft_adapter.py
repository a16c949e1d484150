"""The change to a model as a PEFT adapter.

A LoRA that PEFT trained is saved as it is. Any other change goes by the weights: one that scales each layer's inputs
is IA3, and the rest are LoRA, of the lowest rank that is exact.
"""

import math
import re
import warnings
from pathlib import Path
from typing import Any

import torch
from peft import IA3Config, LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from torch import Tensor

from clforget.commands.export.hf_model import Assembled
from clforget.errors import UserError
from clforget.models.layers.target_modules import adaptable, is_transposed

#: What folding in fp32 can leave behind, as a share of a weight's size.
ROUNDING = 5e-7
TASK_TYPES = {
    "AutoModelForSequenceClassification": "SEQ_CLS",
    "AutoModelForTokenClassification": "TOKEN_CLS",
    "AutoModelForCausalLM": "CAUSAL_LM",
    "AutoModelForSeq2SeqLM": "SEQ_2_SEQ_LM",
}

Weights = dict[str, Tensor]


@torch.no_grad()
def save_adapter(base: Assembled, tuned: Assembled, trained: Any, folder: Path, named: dict[str, Any]) -> None:
    """`base` has the task's head on the base model's backbone. It is used up. `named` has its id and revision.

    `trained` is the backbone with its adapters still on it.
    """
    layers = adaptable(base.model, base.head_modules)
    before, after = base.model.state_dict(), tuned.model.state_dict()
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    for name in changed:
        layer = layers.get(name.removesuffix(".weight"))
        if layer is None or getattr(layer, "groups", 1) > 1:
            raise UserError(f"it changed {name}, which no LoRA or IA3 adapter can hold. Export it without --adapter.")
    # PEFT needs a target even where only the head was trained.
    paths = [name.removesuffix(".weight") for name in changed] or list(layers)[-1:]
    pairs = {path: [_matrix(layers[path], state[f"{path}.weight"]) for state in (before, after)] for path in paths}
    targets = "|".join(map(re.escape, paths))  # as a pattern, since PEFT matches a list by the paths' ends
    common = {
        "target_modules": targets,
        "fan_in_fan_out": any(is_transposed(layers[path]) for path in paths),
        "modules_to_save": base.head_modules or None,
        "task_type": TASK_TYPES.get(base.auto_class),
    }
    config, weights = _as_trained(trained, base.model, paths, common) or _from_weights(pairs, common)
    with warnings.catch_warnings(action="ignore"):  # about Conv1D's layout, which it sets right itself
        wrapped = get_peft_model(base.model, config, revision=named["revision"])
    for name, weight in weights.items():
        base.model.get_parameter(name).copy_(weight.reshape_as(base.model.get_parameter(name)))
    wrapped.peft_config["default"].base_model_name_or_path = named["id"]
    wrapped.save_pretrained(folder, save_embedding_layers=False)


def _as_trained(trained: Any, base: Any, paths: list[str], common: dict[str, Any]) -> tuple[Any, Weights] | None:
    """None unless one plain LoRA of PEFT's is all that has changed the layers at `paths`."""
    own, *others = getattr(trained, "peft_config", {"": None}).values()
    if others or not isinstance(own, LoraConfig) or own.use_dora or own.rank_pattern or own.alpha_pattern:
        return None
    modules, weights = dict(trained.named_modules()), {}
    for path in paths:
        layer = modules.get(path, modules.get(path.removeprefix(f"{base.base_model_prefix}.")))
        if not isinstance(layer, LoraLayer) or not torch.equal(layer.weight.float(), base.get_submodule(path).weight):
            return None
        for factor in ("lora_A", "lora_B"):
            (module,) = getattr(layer, factor).values()
            weights[f"{path}.{factor}.default.weight"] = module.weight
    settings = {name: getattr(own, name) for name in ("r", "lora_alpha", "lora_dropout", "use_rslora")}
    return LoraConfig(**settings, **common), weights


def _from_weights(pairs: dict[str, list[Tensor]], common: dict[str, Any]) -> tuple[Any, Weights]:
    """`pairs` has each layer's matrix before and after."""
    scales = {path: scale for path, pair in pairs.items() if (scale := _input_scales(*pair)) is not None}
    if len(scales) == len(pairs):
        config = IA3Config(feedforward_modules=common["target_modules"], **common)
        return config, {f"{path}.ia3_l.default": scale for path, scale in scales.items()}
    factors, weights = {path: _factors(old.flatten(1), new.flatten(1)) for path, (old, new) in pairs.items()}, {}
    rank = max(1, *(len(A) for _, A in factors.values()))
    for path, (B, A) in factors.items():
        weights[f"{path}.lora_A.default.weight"] = torch.nn.functional.pad(A, (0, 0, 0, rank - len(A)))
        weights[f"{path}.lora_B.default.weight"] = torch.nn.functional.pad(B, (0, rank - len(A)))
    return LoraConfig(r=rank, lora_alpha=rank, **common), weights


def _matrix(layer: Any, weight: Tensor) -> Tensor:
    """[outputs, inputs, a convolution's taps]."""
    weight = weight.T if is_transposed(layer) else weight
    return weight.reshape(*weight.shape[:2], -1)


def _input_scales(old: Tensor, new: Tensor) -> Tensor | None:
    power = old.double().square().sum((0, 2))
    scales = ((old.double() * new).sum((0, 2)) / power).where(power > 0, 1)
    return scales.float() if (old * scales[:, None] - new).norm() <= ROUNDING * new.norm() else None


def _factors(old: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
    """B and A, with new = old + B A."""
    U, S, Vh = torch.linalg.svd(new - old, full_matrices=False)
    # The largest singular value of a matrix of rounding errors.
    noise = ROUNDING * new.square().mean().sqrt() * sum(map(math.sqrt, new.shape))
    rank = int((noise + ROUNDING * S[0] < S).sum())
    return U[:, :rank] * S[:rank], Vh[:rank]

"""Every weight of a checkpoint is loaded, belongs to a head that the model does not have, or is named in an error."""

import re
from collections.abc import Collection
from typing import Any

from clforget.errors import UserError
from clforget.models.hf.architectures import DUAL_FAMILIES

#: What earlier releases of transformers saved, and no model reads.
LEFTOVERS = re.compile(
    r"(^config|masked_bias|\.(attention|attn)\.bias|causal_mask|inv_freq|position_ids|token_type_ids|num_batches_tracked"
    r"|embeddings\.mask_token|embeddings\._weight)$"
)
#: What the heads of other tasks are called.
HEADS = re.compile(r"head|cls|classif|score|predict|pool|output|proj|vocab|mtp|linear|dense|fc")
#: The mark of a layer that an adapter wraps: PEFT's, and that of `clforget.adapt`.
WRAPPED = re.compile(r"\.(base_layer|layer|original_module)\.(weight|bias)$|\.lora_")
NAMES_SHOWN = 3


def account_for(name: str, hf_model: Any, config: Any, report: dict[str, Any]) -> list[str]:
    """The weights of the model's head that the checkpoint lacked. `report` is that of `from_pretrained`."""
    # Saved from another class, or from a wrapper around this one, a checkpoint has further heads or towers.
    other_class = bool(config.architectures) and type(hf_model).__name__ not in config.architectures
    text_tower = type(hf_model.config) is not type(config)
    reshaped = {key for key, *_ in report["mismatched_keys"]}
    unexpected = [key for key in report["unexpected_keys"] if not LEFTOVERS.search(key)]
    missing = sorted(key for key in {*report["missing_keys"], *reshaped} if not LEFTOVERS.search(key))
    unplaced = [key for key in unexpected if not _of_another_part(hf_model, key, missing, other_class, text_tower)]
    lacking = [key for key in missing if _in_backbone(hf_model, key)]
    if wrapped := [key for key in unexpected if WRAPPED.search(key) and (lacking or key in unplaced)]:
        raise UserError(
            f"{name} holds the weights of an adapter that was not merged: {listed(wrapped)}. Their scale is not "
            "saved with them. Save the adapter alone, or first call PEFT's merge_and_unload or clforget.merge."
        )
    if misfits := reshaped.intersection(lacking):
        raise UserError(f"{name} has weights of other shapes than its config.json gives: {listed(misfits)}. Mend that.")
    if lacking:
        others = f" It has others in their place: {listed(unexpected)}." if unexpected else ""
        raise UserError(
            f"{name} came without {len(lacking)} of the weights that its config.json calls for: {listed(lacking)}."
            f"{others} Save the whole model with save_pretrained."
        )
    if unplaced:
        raise UserError(
            f"{name} has weights for which its config.json has no place: {listed(unplaced)}. Without them it would "
            "be another model. Mend config.json, or save the model without them."
        )
    return missing


def check_head(name: str, hf_model: Any, config: Any, missing: Collection[str]) -> None:
    """A classifier, or a pair of towers, that says that it is one must be whole."""
    claimed = type(hf_model).__name__
    answers = claimed.endswith("Classification") or config.model_type in DUAL_FAMILIES
    if missing and answers and claimed in (config.architectures or []):
        raise UserError(
            f"{name} is a {claimed} that came without these weights, or has them in another shape: {listed(missing)}. "
            "Save it with its whole head (in PEFT, with modules_to_save), or save its base_model alone."
        )


def listed(names: Collection[str]) -> str:
    more = len(names) - NAMES_SHOWN
    return ", ".join(sorted(names)[:NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def _in_backbone(hf_model: Any, key: str) -> bool:
    if hf_model.config.model_type in DUAL_FAMILIES:  # all that an image classifier keeps
        return key.startswith("vision_model.") and not key.startswith("vision_model.head.")
    if hf_model.base_model is hf_model:
        return not key.startswith(("lm_head.", "pooler."))
    return key.startswith(f"{hf_model.base_model_prefix}.") and not key.startswith(
        f"{hf_model.base_model_prefix}.pooler."
    )


def _of_another_part(hf_model: Any, key: str, missing: Collection[str], other_class: bool, text_tower: bool) -> bool:
    """Whether a weight that the model has no place for belongs to a head, or a tower, that it does without."""
    prefix = f"{hf_model.base_model_prefix}."
    inner = key.removeprefix(prefix)
    root = inner.partition(".")[0]
    for full in (inner, prefix + inner):
        if (owner := _innermost(hf_model, full)) not in ("", hf_model.base_model_prefix):
            # Inside a part that the model has. In a head that was loaded, only beside its layers.
            loaded = [name for name, _ in hf_model.get_submodule(owner).named_parameters(owner, recurse=False)]
            return not _in_backbone(hf_model, f"{owner}.") and set(loaded) <= set(missing)
    beside_the_backbone = key == inner or hf_model.base_model is hf_model
    return text_tower or root == "pooler" or (beside_the_backbone and (other_class or bool(HEADS.search(root))))


def _innermost(module: Any, key: str) -> str:
    """The path of the last module on the way to `key`."""
    path = []
    for part in key.split("."):
        if (module := module._modules.get(part)) is None:
            break
        path.append(part)
    return ".".join(path)

"""Merging a PEFT adapter into its base model, to the outputs that PEFT gives without merging."""

import warnings
from typing import Any

import torch
from torch import nn

from clforget.errors import UserError, first_line
from clforget.models.loading.saved_model import Adapter
from clforget.models.loading.trial_pass import outputs_on_text
from clforget.models.loading.weight_check import listed

#: Of the outputs' norm.
TOLERANCE = 1e-3


@torch.no_grad()
def merge_adapter(adapter: Adapter, model: Any) -> Any:
    """`model` is the base model in fp32, and is used up."""
    name = adapter.location.id
    unmergeable = f"{name} is an adapter ({adapter.settings.get('peft_type')}) that cannot be merged into the weights"
    remedy = "Only an adapter that merges, such as LoRA, DoRA or IA3, can be trained further or audited."
    resized = _fit_vocabulary(adapter, model)
    with warnings.catch_warnings(action="ignore"):  # about tied weights, which are seen to below
        tuned = _put_on(adapter, model)
        if not hasattr(tuned.base_model, "merge_and_unload"):
            raise UserError(f"{unmergeable}. {remedy}")
        before = outputs_on_text(model.eval())
        try:
            merged = unloaded(tuned)
        except (RuntimeError, ValueError) as error:
            raise UserError(f"{unmergeable}. {remedy}\n  {first_line(error)}") from None
    if resized and _is_finite(*adapter.weights.values()) and not _is_finite(*merged.parameters()):
        raise UserError(
            f"{name} adds tokens to {adapter.base.id}, and came without their embeddings. "
            "Save it again with save_pretrained(save_embedding_layers=True)."
        )
    if (outputs_on_text(merged) - before).norm() > TOLERANCE * before.norm():
        raise UserError(f"{unmergeable}: that would change its outputs. {remedy}")
    return merged


@torch.no_grad()
def unloaded(tuned: Any) -> Any:
    """PEFT's `merge_and_unload`, for a model that may have tied weights."""
    _untie(tuned)
    with warnings.catch_warnings(action="ignore"):  # about those
        merged = tuned.merge_and_unload()
    head = merged.get_output_embeddings()
    # In T5 the same setting also scales the outputs.
    if head and not merged.config.is_encoder_decoder and not head.weight.equal(merged.get_input_embeddings().weight):
        merged.config.tie_word_embeddings = merged.config.get_text_config().tie_word_embeddings = False
    return merged


def _put_on(adapter: Adapter, model: Any) -> Any:
    from peft import PeftModel  # slow to import

    name, revision = adapter.location
    misfit, options = f"{name} does not fit {adapter.base.id}", {"revision": revision, "torch_device": "cpu"}
    try:
        tuned = PeftModel.from_pretrained(model, name, **options)
        report = tuned.load_adapter(name, "default", **options)  # again, since only this says what was left over
    except (KeyError, RuntimeError, ValueError) as error:
        raise UserError(f"{misfit}. Is that its base?\n  {' '.join(str(error).split()):.400}") from None
    # PEFT saves resized embeddings that were trained whole a second time, under a name that it does not read.
    if unplaced := [key for key in report.unexpected_keys if ".modules_to_save." not in key]:
        raise UserError(f"{misfit}, which has no place for {listed(unplaced)}. Is that its base?")
    if report.missing_keys:
        raise UserError(f"{misfit}: it came without {listed(report.missing_keys)}. Is that its base?")
    return tuned


def _fit_vocabulary(adapter: Adapter, model: Any) -> bool:
    """Resize the embeddings to those that the adapter was trained with. New rows are NaN until it fills them."""
    if model.main_input_name != "input_ids" or not (rows := getattr(model.config.get_text_config(), "vocab_size", 0)):
        return False
    paths = {layer: path for path, layer in model.named_modules()}
    tables = [layer for layer in paths if isinstance(layer, nn.Embedding) and layer.num_embeddings == rows]
    sizes = [
        weight.shape[1] if name.endswith("lora_embedding_A") else len(weight)
        for layer in filter(None, [*tables[:1], model.get_output_embeddings()])
        for name, weight in adapter.weights.items()
        if name.startswith(f"{paths[layer]}.")
        if name.endswith((f"{paths[layer]}.weight", "base_layer.weight", "lora_B.weight", "lora_embedding_A"))
    ]
    tokens = adapter.settings.get("trainable_token_indices") or adapter.settings.get("token_indices") or []
    tokens = [token for own in tokens.values() for token in own] if isinstance(tokens, dict) else tokens
    size = max([*(sizes or [rows]), *(token + 1 for token in tokens)])
    if size == rows:
        return False
    model.resize_token_embeddings(size, mean_resizing=False)
    for layer in filter(None, [model.get_input_embeddings(), model.get_output_embeddings()]):
        layer.weight[rows:] = torch.nan
    return True


def _untie(model: nn.Module) -> None:
    """Or merging an update into one of two tied matrices would change the other too."""
    seen = set()
    for layer in model.modules():
        for name, weight in list(layer.named_parameters(recurse=False)):
            if weight in seen:
                setattr(layer, name, nn.Parameter(weight.clone()))
            seen.add(weight)


def _is_finite(*tensors: torch.Tensor) -> bool:
    return all(tensor.isfinite().all() for tensor in tensors)

"""Loading a model's weights, from a whole checkpoint or from a PEFT adapter and its base model."""

import copy
import re
from typing import Any

import torch
import transformers
from torch import Tensor

from clforget.models.fast.bitsandbytes_import import import_bitsandbytes
from clforget.models.loading.hub_files import from_pretrained, from_weights, generation_config, without_weights
from clforget.models.loading.peft_class import trained_class
from clforget.models.loading.peft_merge import merge_adapter
from clforget.models.loading.saved_model import Adapter, Location, adapter_at
from clforget.models.loading.weight_check import account_for, check_head
from clforget.utils.dry_run import is_dry_run

#: What torch.compile, DistributedDataParallel, FSDP and PEFT put into the names of a model's weights.
WRAPPERS = re.compile(
    r"^(module\.|_orig_mod\.|base_model\.model\.)+|(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)
#: Settings that change what a forward pass returns, or how it is cut up, and nothing that it computes.
PLAIN_OUTPUTS = {
    "return_dict": True,
    "output_attentions": False,
    "output_hidden_states": False,
    "output_router_logits": False,
    "chunk_size_feed_forward": 0,
}
#: The attribute in which a model keeps its configuration as it was saved.
SAVED_SETTINGS = "_clforget_saved_settings"


def load_weights(auto_class: Any, location: Location, config: Any, dtype: torch.dtype) -> tuple[Any, list[str]]:
    """The model, and the weights of its head that were missing."""
    if is_dry_run():
        hf_model, report = without_weights(auto_class, loading_options(config, dtype))
    elif adapter := adapter_at(*location):
        merged, weights = _merged(adapter, config)
        hf_model, report = from_weights(auto_class, weights, **loading_options(merged.config, dtype))
        config = merged.config
    else:
        hf_model, report = _whole(auto_class, location, config, dtype)
    hf_model.name_or_path = hf_model.config.name_or_path = location.id
    if hf_model.can_generate():
        hf_model.generation_config = generation_config(*location) or hf_model.generation_config
    missing = account_for(location.id, hf_model, config, report)
    check_head(location.id, hf_model, config, missing)
    setattr(hf_model, SAVED_SETTINGS, hf_model.config.to_dict())
    _ask_for_plain_outputs(hf_model)
    return hf_model, missing


def _merged(adapter: Adapter, config: Any) -> tuple[Any, dict[str, Tensor]]:
    """The model with the adapter in it, and those of its weights that either of the two had."""
    import_bitsandbytes()  # before PEFT does
    auto_class, base = trained_class(adapter, config), adapter.base
    if base == adapter.location:  # from which transformers would load the adapter too
        model, report = from_weights(auto_class, base.weights(), **loading_options(config, torch.float32))
    else:
        model, report = _whole(auto_class, base, config, torch.float32)
    as_saved = copy.copy(config)
    as_saved.architectures = base.json("config.json").get("architectures")
    brought = {name.replace(".base_layer.", ".") for name in adapter.weights}
    missing = set(account_for(base.id, model, as_saved, report)) - brought
    _ask_for_plain_outputs(model)
    merged = merge_adapter(adapter, model)
    return merged, {name: weight for name, weight in merged.state_dict().items() if name not in missing}


def _whole(auto_class: Any, location: Location, config: Any, dtype: torch.dtype) -> tuple[Any, dict[str, Any]]:
    hf_model, report = from_pretrained(auto_class, *location, **loading_options(config, dtype))
    if not any(map(WRAPPERS.search, report["unexpected_keys"])):
        return hf_model, report
    del hf_model
    # Not by transformers' key_mapping, which save_pretrained would undo in an export.
    weights = {WRAPPERS.sub("", name): weight for name, weight in location.weights().items()}
    return from_weights(auto_class, weights, **loading_options(config, dtype))


def loading_options(config: Any, dtype: torch.dtype) -> dict[str, Any]:
    # transformers would fetch native code from the hub: by default on a GPU, and wherever a configuration names some.
    if config._attn_implementation != "eager":
        config._attn_implementation = None
    config._experts_implementation = None
    if getattr(config, "attention_type", None) == "block_sparse":  # BigBird leaves it for good at its first short text
        config.attention_type = "original_full"
    checked_by_us = {"output_loading_info": True, "ignore_mismatched_sizes": True}
    return {"config": config, "dtype": dtype, "use_kernels": False, **checked_by_us}


def _ask_for_plain_outputs(hf_model: Any) -> None:
    for module in hf_model.modules():
        config = getattr(module, "config", None)
        for owner in [module, config] if isinstance(config, transformers.PreTrainedConfig) else [module]:
            for flag, value in PLAIN_OUTPUTS.items():
                if getattr(owner, flag, value) != value:
                    setattr(owner, flag, value)

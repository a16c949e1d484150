"""A checkpoint of a model under `clforget.adapt`, as a `Trainer` saves one: whole, with the adapter still on it."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor

from clforget.errors import UserError, within
from clforget.integrations.adapters import ARGUMENTS, adapt, merge
from clforget.models.loading.hub_files import from_pretrained, generation_config, loading, without_hub_kernels
from clforget.models.loading.saved_model import Location, adapter_at
from clforget.models.loading.weight_check import WRAPPED, listed
from clforget.models.loading.weights import WRAPPERS, loading_options


@contextmanager
def merged_checkpoint(name: str) -> Iterator[str | None]:
    """A temporary folder with the same model, merged. None if `name` is no such checkpoint."""
    with tempfile.TemporaryDirectory() as folder:
        yield folder if _save_merged(name, folder) else None


def _save_merged(name: str, folder: str) -> bool:
    with loading(name):
        if (model := _adapted(name)) is None:
            return False
        with within(name):
            merge(model).save_pretrained(folder)
    return True


@torch.no_grad()
def _adapted(name: str) -> Any:
    settings = {} if adapter_at(name) else Location(name).json("config.json")
    if not (arguments := settings.get(ARGUMENTS)) or not settings.get("architectures"):
        return None
    weights = {WRAPPERS.sub("", key): weight for key, weight in Location(name).weights().items()}
    hf_class: Any = getattr(transformers, settings["architectures"][0], None)
    if not any(map(WRAPPED.search, weights)) or not hasattr(hf_class, "config_class"):
        return None
    options = loading_options(from_pretrained(transformers.AutoConfig, name), torch.float32)
    with without_hub_kernels():
        model, report = hf_class.from_pretrained(None, state_dict=dict(weights), **options)
    absent = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    loaded = [weight for key, weight in model.state_dict().items() if key not in absent]
    with within(name):
        adapt(model, arguments["strategy"], head=arguments["head"], seed=arguments["seed"])
    if model.can_generate():
        model.generation_config = generation_config(name, None) or model.generation_config
    if misfits := _fill(model, weights, loaded):
        raise UserError(
            f"{name} does not fit the adapter {arguments['strategy']!r} that its config.json names: "
            f"{listed(misfits)}. Save the model after clforget.merge."
        )
    return model.eval()


def _fill(model: Any, weights: Mapping[str, Tensor], loaded: Sequence[Tensor]) -> list[str]:
    """Load what transformers had no place for without the adapter.

    Returns the weights that have no place, and the places that got no weight.
    """
    from transformers.core_model_loading import revert_weight_conversion  # slow to import

    own = model.state_dict()
    places = revert_weight_conversion(model, dict(own)) | own  # some models are saved under their former names
    fitting = {key for key, weight in weights.items() if key in places and places[key].shape == weight.shape}
    for key in fitting:
        places[key].copy_(weights[key])
    filled = {place.data_ptr() for place in [*loaded, *map(places.__getitem__, fitting)]}  # tied weights share one
    empty = [key for key, place in own.items() if place.data_ptr() not in filled]
    return [*(weights.keys() - fitting), *empty]

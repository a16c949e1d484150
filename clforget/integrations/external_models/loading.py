"""A tuned model, as other tools save one: whole, with or without its tokenizer, or as a PEFT adapter."""

import copy
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any

import transformers
from torch import nn

from clforget.errors import UserError
from clforget.integrations.external_models.unmerged_checkpoint import merged_checkpoint
from clforget.models.base import Pretrained
from clforget.models.hf.classifier import load_hf_model
from clforget.models.hf.encoder import TextModel
from clforget.models.loading.hub_files import from_pretrained, loading
from clforget.models.loading.saved_model import READER_FILES, Adapter, Location, adapter_at, based_on, location_for
from clforget.models.loading.weight_check import listed
from clforget.models.text.base import TokenModel, load_tokenizer, outside_base_model
from clforget.runner.model_loading import load_source


def load_tuned(name: str, base: Pretrained, source: dict[str, Any], *, needs_head: bool) -> Pretrained:
    """`source` is that of `base`. `needs_head` says that the head for tokens or prompts will be asked."""
    with tuned_from(name, base, source), merged_checkpoint(name) as merged:
        with loading(name):
            has_tokenizer = location_for("AutoTokenizer", name, None).file(*READER_FILES["AutoTokenizer"])
            tokenizer = load_tokenizer(name, None) if has_tokenizer and base.tokenizer is not None else base.tokenizer
            dtype = "float32" if merged or adapter_at(name) else source["dtype"]  # bf16 would round an update away
        place = {"id": merged or name, "revision": None, "dtype": dtype}
        tuned = load_source(source | place, tokenizer)
        tuned.name = name
        if isinstance(tuned, TokenModel):
            tuned.location = Location(name)  # a merged copy does not last
        if needs_head and isinstance(tuned, TextModel) and base.head_paths and not tuned.head_paths:
            _take_masked_head(tuned, place)
    # Only a model that says it was saved for another task may have dropped the head, and be given the base model's.
    model: Any = tuned.backbone
    same_task = not model.config.architectures or type(model).__name__ in model.config.architectures
    if tuned.missing and not base.missing and same_task:
        raise _not_whole(name, tuned.missing)
    return tuned


def _take_masked_head(tuned: TextModel, place: dict[str, Any]) -> None:
    """Whatever class the checkpoint claims to be. The base model's head must not cover up one that it has."""
    with loading(place["id"]):
        config = from_pretrained(transformers.AutoConfig, place["id"])
        masked, lacking = load_hf_model(transformers.AutoModelForMaskedLM, place["id"], config, None, place["dtype"])
    paths = outside_base_model(masked)
    own = {name for name, _ in masked.named_parameters() if name.partition(".")[0] in paths}
    if not lacking:
        tuned.backbone, tuned.head_paths = masked.eval(), paths
    elif own - set(lacking):
        raise _not_whole(tuned.name, lacking)


def _not_whole(name: str, missing: Collection[str]) -> UserError:
    return UserError(f"{name} came without {listed(missing)}. Save the whole model with save_pretrained.")


@contextmanager
def tuned_from(name: str, base: Pretrained, source: dict[str, Any]) -> Iterator[None]:
    """A block in which `name`, if it is an adapter, goes on `base` unless it was trained on another model."""
    given = Location(source["id"], source["revision"])
    with loading(name):
        adapter = adapter_at(name)
        stands_in = adapter and _stands_in(given, base.fingerprint, adapter)
    with based_on(name, given if stands_in else None):
        yield


def in_shape_of(base: Pretrained, tuned: Pretrained) -> nn.Module | None:
    """The tuned weights under the base's names, with the base's for any head that was dropped. None if they differ."""
    ours: Any = copy.deepcopy(base.backbone)
    theirs: Any = tuned.backbone
    if type(ours) is type(theirs):
        target, state = ours, theirs.state_dict()
    else:
        target, state = ours.base_model, theirs.base_model.state_dict()
    shapes = {name: weight.shape for name, weight in target.state_dict().items()}
    if any(name not in state or state[name].shape != shape for name, shape in shapes.items()):
        return None
    target.load_state_dict({name: state[name] for name in shapes.keys() - set(tuned.missing)}, strict=False)
    return ours


def _stands_in(given: Location, fingerprint: str, adapter: Adapter) -> bool:
    """Whether `given` is the model that the adapter names, or a copy of it."""
    named, recorded = adapter.named_base, adapter.location.json("clforget.json").get("base", {}).get("fingerprint", "")
    if not named.id or recorded.partition("-")[0] == fingerprint.partition("-")[0]:
        return True
    if named == adapter.location or Path(named.id).is_dir():
        return False
    if Path(given.id).is_dir() or Path(named.id).is_absolute() or named.id.startswith("."):
        return PureWindowsPath(named.id).name == Path(given.id).name  # which reads either kind of slash
    return named.id == given.id and named.revision is None

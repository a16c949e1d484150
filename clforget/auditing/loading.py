"""A tuned model, as other tools save one: whole, with or without its tokenizer, or as a PEFT adapter."""

import copy
import json
import logging
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import PeftConfig, PeftModel, load_peft_weights
from torch import nn
from transformers.utils import cached_file

from clforget.errors import UserError, first_line
from clforget.models.families import DUAL_FAMILIES, SEQ2SEQ_FAMILIES
from clforget.models.fetching import from_pretrained, loading
from clforget.models.pretrained import Pretrained
from clforget.models.tokens import load_tokenizer
from clforget.runner.loading import is_causal, load_source

log = logging.getLogger(__name__)

#: The ends of the names of stock classifiers' output layers.
OUTPUT_LAYERS = (
    ".classifier.weight",
    ".classifier.out_proj.weight",
    ".classification_head.out_proj.weight",
    ".classifier.1.weight",
    ".score.weight",
)


def load_tuned(name: str, base: Pretrained, source: dict[str, Any]) -> Pretrained:
    """`source` is that of `base`."""
    tokenizer = base.tokenizer and _own_tokenizer(name, base.tokenizer)
    if _file(name, "adapter_config.json") is None:
        return load_source(source | {"id": name, "revision": None}, tokenizer)
    with tempfile.TemporaryDirectory() as folder:
        with loading(name):
            _merged(name, source).save_pretrained(folder)
        merged = load_source(source | {"id": folder, "revision": None}, tokenizer)
    merged.name = name
    return merged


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


def _own_tokenizer(name: str, otherwise: Any) -> Any:
    if not any(_file(name, file) for file in ("tokenizer.json", "tokenizer_config.json")):
        return otherwise
    with loading(name):
        return load_tokenizer(name, None)


def _file(model: str, name: str) -> Path | None:
    with loading(model):
        found = cached_file(model, name, _raise_exceptions_for_missing_entries=False)
    return Path(found) if found else None


def _merged(adapter: str, source: dict[str, Any]) -> Any:
    settings = PeftConfig.from_pretrained(adapter)
    if (trained_on := settings.base_model_name_or_path) and Path(trained_on).name != Path(source["id"]).name:
        log.warning(
            "%s was trained on %s, and is put on %s. If those differ, give --base", adapter, trained_on, source["id"]
        )
    if settings.is_prompt_learning:
        raise UserError(f"{adapter} learns a prompt, and only an adapter that merges into the weights can be audited.")
    config = from_pretrained(transformers.AutoConfig, source["id"], source["revision"])
    weights = load_peft_weights(adapter, device="cpu")
    outputs = [len(weight) for name, weight in weights.items() if name.endswith(OUTPUT_LAYERS)]
    if outputs:
        config.id2label = dict(enumerate(_labels(adapter, config, outputs[0])))
        config.label2id = {label: output for output, label in config.id2label.items()}
    auto_class = _auto_class(config, source["modality"], list(weights), has_head=bool(outputs))
    model = from_pretrained(
        auto_class,
        source["id"],
        source["revision"],
        config=config,
        dtype=torch.float32,
        ignore_mismatched_sizes=True,
        use_kernels=False,
    )
    # PEFT passes over weights that it finds no place for, and the base would be audited against itself.
    modules = {f"base_model.model.{path}" for path, _ in model.named_modules() if path}
    for name in weights:
        if not any(name.rsplit(".", depth)[0] in modules for depth in (1, 2)) and name.count(".") > 2:
            raise UserError(f"{adapter} changes {name}, and {source['id']} has no such layer. Is that its base?")
    try:
        return PeftModel.from_pretrained(model, adapter, torch_device="cpu").merge_and_unload()
    except RuntimeError as error:
        raise UserError(f"{adapter} does not fit {source['id']}. Is that its base?\n  {first_line(error)}") from None


def _labels(adapter: str, config: Any, count: int) -> list[str]:
    """An adapter has no place for its labels' names, though our exports and some others keep them beside it."""
    if file := _file(adapter, "clforget.json"):
        labels = json.loads(file.read_bytes())["labels"]
    else:
        config = from_pretrained(transformers.AutoConfig, adapter) if _file(adapter, "config.json") else config
        labels = [config.id2label[output] for output in range(config.num_labels)]
    return labels if len(labels) == count else [f"LABEL_{output}" for output in range(count)]


def _auto_class(config: Any, modality: str, weights: list[str], *, has_head: bool) -> Any:
    """The class that the adapter was trained in, as far as its weights' names tell."""
    if config.model_type in DUAL_FAMILIES and not has_head:
        return transformers.AutoModel
    if config.model_type in SEQ2SEQ_FAMILIES and not has_head:
        return transformers.AutoModelForSeq2SeqLM
    prefix = transformers.MODEL_MAPPING[type(config)].base_model_prefix
    if not any(name.startswith(f"base_model.model.{prefix}.") for name in weights) and not has_head:
        return transformers.AutoModel
    if modality == "image":
        return transformers.AutoModelForImageClassification
    if has_head or any(name.endswith("ForSequenceClassification") for name in config.architectures or []):
        return transformers.AutoModelForSequenceClassification
    return transformers.AutoModelForCausalLM if is_causal(config) else transformers.AutoModelForMaskedLM

"""Loading the model that a benchmark is run with."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from clforget.errors import UserError
from clforget.models.base import Pretrained
from clforget.models.hf.architectures import DUAL_FAMILIES, is_causal, is_seq2seq
from clforget.models.hf.causal_lm import CausalModel
from clforget.models.hf.clip import DualEncoder
from clforget.models.hf.encoder import load_encoder
from clforget.models.hf.seq2seq import Seq2SeqModel
from clforget.models.hf.vision import ImageModel
from clforget.models.layers.target_modules import adaptable, is_linear
from clforget.models.loading.hub_files import from_pretrained, loading
from clforget.models.loading.saved_model import Location
from clforget.models.loading.trial_pass import mark_bypassed
from clforget.models.quantized import quantize
from clforget.models.text.base import TokenModel
from clforget.models.text.sentences import use_sentence_pooling
from clforget.models.text.words import use_token_classifier
from clforget.models.torch_module import PlainModel
from clforget.scenario.avalanche.from_benchmark import first_input
from clforget.scenario.avalanche.streams import collator_of
from clforget.tasks.prompt import Prompt
from clforget.tracking.atomic_io import absolute_if_folder
from clforget.utils.hashing import digest
from clforget.utils.rng import CPU, RngStream


def load_model(
    benchmark: Any, model: str | Path | nn.Module | None, head: str | None, device: torch.device = CPU
) -> tuple[Pretrained, dict[str, Any] | None]:
    """`model`, or else the one that the benchmark's scenario names. Unless it is a module, how to load it again."""
    sample = first_input(benchmark)
    reads_text = isinstance(sample, str | tuple | Prompt)
    if isinstance(model, nn.Module):
        if reads_text or hasattr(model, "save_pretrained"):
            raise UserError("give a transformers model by its hub id, or by the folder it was saved to.")
        plain = PlainModel(model, head, sample, collator_of(benchmark))
        with RngStream("reading").active():  # the module and its collate_fn may draw random numbers
            inputs = plain.collate([sample], pack=False, few_shapes=False)
            mark_bypassed(plain.backbone, lambda: plain.run_backbone(plain.backbone, inputs).representation)
        return plain, None
    if head is not None:
        raise UserError("head= names a part of an nn.Module. A transformers model has its standard head.")
    scenario = getattr(benchmark, "description", None)
    if model is not None:
        name, revision, dtype = str(model), None, "float32"
    elif scenario:
        name, revision, dtype = scenario.model_source, scenario.model.revision, scenario.model.dtype
    else:
        raise UserError("an Avalanche benchmark needs model=: an nn.Module, a hub id or a folder.")
    source = {
        "id": absolute_if_folder(name),
        "revision": revision,
        "dtype": dtype,
        "modality": "text" if reads_text else "image",
        "image_size": scenario.model.image_size if scenario else None,
    }
    if scenario and model is None:
        source |= scenario.model.model_dump(include={"quantize", "precision"}, exclude_defaults=True)
    if scenario:
        source |= scenario.model.model_dump(include={"pooling"}, exclude_defaults=True)
        source |= {"labels_tokens": True} if scenario.labels_tokens else {}
    return load_source(source | {"id": name}, device=device), source


def load_source(source: dict[str, Any], tokenizer: Any = None, device: torch.device = CPU) -> Pretrained:
    """`tokenizer` stands in for the model's own. The model stays on the CPU, and `device` only quantizes it faster."""
    model = _load(source, tokenizer)
    model.precision = source.get("precision", "auto")
    if isinstance(model, TokenModel):
        model.location = Location(source["id"], source["revision"])
        if source.get("pooling") == "sentence":
            use_sentence_pooling(model)
        if source.get("labels_tokens"):
            use_token_classifier(model, *model.location)
    if bits := source.get("quantize"):
        quantize(filter(is_linear, adaptable(model.backbone, model.head_paths).values()), bits, device)
        weights, _, settings = model.fingerprint.partition("-")
        model.quantization, model.fingerprint, model.replayable = bits, f"{digest(weights, bits)}-{settings}", False
    return model


def _load(source: dict[str, Any], tokenizer: Any) -> Pretrained:
    place = source["id"], source["revision"], source["dtype"]
    with loading(source["id"]):
        config = from_pretrained(transformers.AutoConfig, source["id"], source["revision"])
    if source["modality"] == "image":
        return DualEncoder.load(*place, tokenizer) if config.model_type in DUAL_FAMILIES else ImageModel.load(*place)
    if is_seq2seq(config):
        return Seq2SeqModel.load(*place, tokenizer)
    return (CausalModel.load if is_causal(config) else load_encoder)(*place, tokenizer)

"""Loading the model that a benchmark is run with."""

from pathlib import Path
from typing import Any

import transformers
from torch import nn

from clforget.errors import UserError
from clforget.models.causal import CausalModel
from clforget.models.dual import DualEncoder
from clforget.models.families import DUAL_FAMILIES, SEQ2SEQ_FAMILIES
from clforget.models.image import ImageModel
from clforget.models.plain import PlainModel
from clforget.models.pretrained import Pretrained
from clforget.models.seq2seq import Seq2SeqModel
from clforget.models.stock import loading
from clforget.models.text import TextModel
from clforget.scenario.experiences import first_input
from clforget.tasks.prompt import Prompt


def load_model(benchmark: Any, model: str | Path | nn.Module | None, head: str | None) -> Pretrained:
    """`model`, or else the one that the benchmark's scenario names."""
    sample = first_input(benchmark)
    reads_text = isinstance(sample, str | tuple | Prompt)
    if isinstance(model, nn.Module):
        if reads_text or hasattr(model, "save_pretrained"):
            raise UserError("give a transformers model by its hub id, or by the folder it was saved to.")
        return PlainModel(model, head, sample)
    if head is not None:
        raise UserError("head= names a part of an nn.Module. A transformers model has its stock head.")
    scenario = getattr(benchmark, "description", None)
    if model is not None:
        source = (str(model), None, "float32")
    elif scenario:
        source = (scenario.model_source, scenario.model.revision, scenario.model.dtype)
    else:
        raise UserError("an Avalanche benchmark needs model=: an nn.Module, a hub id or a folder.")
    with loading(source[0]):
        config = transformers.AutoConfig.from_pretrained(source[0], revision=source[1])
    if not reads_text:
        return DualEncoder.load(*source) if config.model_type in DUAL_FAMILIES else ImageModel.load(*source)
    if config.model_type in SEQ2SEQ_FAMILIES:
        return Seq2SeqModel.load(*source)
    # Encoders are listed among the causal models too, since they can serve as decoders.
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not _is_encoder(config):
        return CausalModel.load(*source)
    return TextModel.load(*source)


def _is_encoder(config: Any) -> bool:
    return getattr(config, "is_encoder_decoder", False) or type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING

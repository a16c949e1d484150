"""Loading the model that a benchmark is run with."""

from pathlib import Path
from typing import Any

from torch import nn

from clforget.errors import UserError
from clforget.models.image import ImageModel
from clforget.models.plain import PlainModel
from clforget.models.pretrained import Pretrained
from clforget.models.text import TextModel
from clforget.scenario.experiences import first_input


def load_model(benchmark: Any, model: str | Path | nn.Module | None, head: str | None) -> Pretrained:
    """`model`, or else the one that the benchmark's scenario names."""
    sample = first_input(benchmark)
    reads_text = isinstance(sample, str | tuple)
    if isinstance(model, nn.Module):
        if reads_text or hasattr(model, "save_pretrained"):
            raise UserError("give a transformers model by its hub id, or by the folder it was saved to.")
        return PlainModel(model, head, sample)
    if head is not None:
        raise UserError("head= names a part of an nn.Module. A transformers model has its stock head.")
    loader = TextModel if reads_text else ImageModel
    if model is not None:
        loaded = loader.load(str(model))
    elif scenario := getattr(benchmark, "description", None):
        loaded = loader.load(scenario.model_source, scenario.model.revision, scenario.model.dtype)
    else:
        raise UserError("an Avalanche benchmark needs model=: an nn.Module, a hub id or a folder.")
    if isinstance(loaded, ImageModel):
        loaded.check_fits(sample)
    return loaded

"""Weights that are not finite, wherever in a model they are."""

import json
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.utils import cached_file

from clforget.models.fetching import loading
from clforget.models.pretrained import Pretrained

#: In the order in which PEFT and transformers prefer them.
WEIGHT_FILES = (
    "adapter_model.safetensors",
    "adapter_model.bin",
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def first_not_finite(model: Pretrained, base: Pretrained, saved_as: str | None = None) -> str | None:
    """The name of such a weight. The files of `saved_as` are read too, since they have parts that we do not load."""
    # A mask or a bound can be infinite by design.
    unbounded = {name.rpartition(".")[2] for name, buffer in base.backbone.named_buffers() if buffer.isinf().any()}
    loaded = [part.state_dict().items() for part in (model.backbone, model.own_head) if part is not None]
    for name, weight in chain(_saved(saved_as) if saved_as else (), *loaded):
        if weight.is_floating_point():
            values = weight.float()
            if values.isnan().any() or (values.isinf().any() and name.rpartition(".")[2] not in unbounded):
                return name
    return None


def file_of(model: str, *names: str) -> Path | None:
    """The first of these that a folder or a hub id has."""
    with loading(model):
        found = (cached_file(model, name, _raise_exceptions_for_missing_entries=False) for name in names)
        return next(map(Path, filter(None, found)), None)


def _saved(model: str) -> Iterator[tuple[str, Tensor]]:
    files = [file_of(model, *WEIGHT_FILES)]
    if files[0] and files[0].suffix == ".json":
        files = [file_of(model, shard) for shard in sorted({*json.loads(files[0].read_bytes())["weight_map"].values()})]
    for file in filter(None, files):
        if file.suffix == ".safetensors":
            with safe_open(file, "pt") as tensors:
                yield from ((name, tensors.get_tensor(name)) for name in tensors.keys())  # noqa: SIM118
        else:
            content = torch.load(file, "cpu", weights_only=True)
            yield from ((name, value) for name, value in content.items() if isinstance(value, Tensor))

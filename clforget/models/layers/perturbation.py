"""Where a model's input becomes real numbers, and so can be perturbed: its word embeddings, or an image's pixels."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from clforget.models.network import Network
from clforget.tasks.task import Batch


@torch.no_grad()
def embeddings(network: Network, batch: Batch) -> Tensor:
    name, table, _ = network.pretrained.model_input(network.backbone, batch.inputs)
    return (batch.inputs[name] if table is None else table(batch.inputs[name])).float()


def example_norms(network: Network, batch: Batch, values: Tensor) -> Tensor:
    """See `Step.example_norms`."""
    owners = network.pretrained.model_input(network.backbone, batch.inputs).owners
    if owners is None:
        return torch.linalg.vector_norm(values, dim=tuple(range(1, values.ndim)), keepdim=True)
    squares = values.new_zeros(len(batch) + 1).index_add(0, owners.flatten(), values.square().sum(-1).flatten())
    return squares.sqrt()[owners, None]


@contextmanager
def perturbed(network: Network, batch: Batch, delta: Tensor | None) -> Iterator[Batch]:
    """A block for one pass over the batch that it yields, with `delta` added to the embeddings."""
    if delta is None:
        yield batch
        return
    name, table, _ = network.pretrained.model_input(network.backbone, batch.inputs)
    if table is None:
        yield replace(batch, inputs={**batch.inputs, name: batch.inputs[name] + delta})
        return

    def add(table: Any, arguments: Any, output: Tensor) -> Tensor:
        hook.remove()  # a decoder may look its own tokens up in the same table
        return output + delta

    with table.register_forward_hook(add) as hook:
        yield batch

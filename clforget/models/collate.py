"""Examples as a batch on the network's device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from clforget.errors import UserError
from clforget.models.text.packing import with_bucketed_targets
from clforget.tasks.task import CHOICE_HEAD, Batch, Example, is_pretrained_head
from clforget.utils import distributed

if TYPE_CHECKING:
    from clforget.models.network import Network


def collate(
    network: Network,
    examples: Sequence[Example],
    *,
    pack: bool = True,
    labelled: bool = True,
    bucketed: bool = False,
    divided: bool = False,
    with_inputs: bool = True,
) -> Batch:
    """Without `labelled`, the batch is for scoring: its labels may be ones that no head has.

    A `bucketed` one has its target tokens filled up to a number that recurs. A `divided` one holds the inputs of
    this process's share of the examples, and all else of them all.
    """
    tasks = list(dict.fromkeys(example.task for example in examples))
    heads = dict(sorted({task.head: task.kind for task in tasks if task.head is not None}.items()))
    places = {task: list(heads).index(task.head) if task.head else 0 for task in tasks}
    head_index = [places[example.task] for example in examples]
    rows = _encoded_targets(network, examples) if labelled else [0] * len(examples)
    targets, shapes = _stacked(rows, head_index, len(heads))
    has_class = [labelled and example.task.kind.class_of(example.target) is not None for example in examples]
    classes = [rows[n] * len(heads) + head_index[n] if has_class[n] else -1 - n for n in range(len(examples))]
    # Where the model's pre-trained head is one of several, a share might have nothing for it to answer.
    divisible = len(heads) == 1 or not any(map(is_pretrained_head, heads))
    own = _own_share(network, examples) if divided and divisible and distributed.world_size() > 1 else None
    read = examples if own is None else [examples[position % len(examples)] for position in own]
    pack = pack and all(task.settings.packing for task in tasks)
    inputs = _inputs(network, read, pack=pack, bucketed=bucketed) if with_inputs else {}
    if own is not None and CHOICE_HEAD in heads:
        missing = max(len(example.input.original.choices) for example in examples) - inputs["offered"].shape[1]
        inputs["offered"] = torch.nn.functional.pad(inputs["offered"], (0, missing))
    weights = [e.task.kind.example_weight(network.pretrained, e) if labelled else None for e in examples]
    sizes = [1.0 if weight is None else weight for weight in weights]
    smoothing = [example.task.settings.label_smoothing for example in examples]
    batch = Batch(
        inputs=inputs,
        targets=targets,
        classes=torch.tensor(classes),
        heads=tuple(heads.items()),
        head_index=torch.tensor(head_index),
        target_shapes=shapes,
        size=sum(sizes),
        weights=torch.tensor(sizes) / sum(sizes) if any(weight is not None for weight in weights) else None,
        smoothing=torch.tensor(smoothing) if any(smoothing) else None,
        places=None if own is None else torch.tensor(own),
        _examples=tuple(examples),
    )
    if network.device.type != "cuda":
        return batch
    return batch.mapped(lambda tensor: tensor.pin_memory().to(network.device, non_blocking=True))


def _inputs(network: Network, examples: Sequence[Example], *, pack: bool, bucketed: bool) -> dict[str, Tensor]:
    inputs = network.pretrained.collate([e.input for e in examples], pack=pack, few_shapes=network.few_shapes)
    return with_bucketed_targets(inputs, len(examples)) if bucketed and "reads" in inputs else inputs


def _own_share(network: Network, examples: Sequence[Example]) -> list[int]:
    """Dealt out by length. A process that gets none reads a stand-in, whose place is past the last."""
    by_length = sorted(range(len(examples)), key=lambda position: -network.pretrained.length(examples[position]))
    return list(distributed.shard(by_length)) or [len(examples)]


def _encoded_targets(network: Network, examples: Sequence[Example]) -> list[Any]:
    labels = {task: network.output_labels(task) for task in {example.task for example in examples}}
    return [example.task.kind.encode_target(example, labels[example.task]) for example in examples]


def _stacked(rows: Sequence[Any], head_index: Sequence[int], heads: int) -> tuple[Tensor, tuple[tuple[int, ...], ...]]:
    """See `Batch.targets` and `Batch.target_shapes`."""
    if all(isinstance(row, int | float) for row in rows):
        return torch.tensor(rows, dtype=torch.float32), ((),) * heads
    tensors = [torch.as_tensor(row, dtype=torch.float32) for row in rows]
    found = sorted({(head, tuple(tensor.shape)) for head, tensor in zip(head_index, tensors, strict=True)})
    if len(found) > heads:
        raise UserError("encode_target must give all the examples of one head the same shape.")
    shapes = tuple(shape for _, shape in found)
    if len(set(shapes)) == 1:
        return torch.stack(tensors), shapes
    return pad_sequence([tensor.flatten() for tensor in tensors], batch_first=True), shapes

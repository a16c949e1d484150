"""Examples as a batch on the network's device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from clforget.errors import UserError
from clforget.models.text.packing import with_bucketed_targets
from clforget.tasks.task import CHOICE_HEAD, LENGTHS, Batch, Example, Task, is_pretrained_head
from clforget.utils import distributed

if TYPE_CHECKING:
    from clforget.kinds.base import TaskKind
    from clforget.models.network import Network


def collate(
    network: Network,
    examples: Sequence[Example],
    *,
    pack: bool = True,
    labelled: bool = True,
    bucketed: bool = False,
    sharded: bool = False,
    shard: Sequence[int] | None = None,
    with_inputs: bool = True,
) -> Batch:
    """Without `labelled`, the batch is for scoring: its labels may be ones that no head has.

    A `bucketed` one has its target tokens filled up to a number that recurs. A `sharded` one holds the inputs of
    this process's shard of the examples, and all else of them all. `shard` gives their positions, if it is settled.
    """
    tasks = list(dict.fromkeys(example.task for example in examples))
    heads, head_of_task = _heads_of(tasks)
    head_index = [head_of_task[example.task] for example in examples]
    labels = {task: network.output_labels(task) for task in tasks if labelled}
    rows = [e.task.kind.encode_target(e, labels[e.task]) if labelled else 0 for e in examples]
    targets, shapes = _stacked(rows, head_index, len(heads))
    names = [name for name, _ in heads]
    classes = [-1 - position for position in range(len(examples))]
    for position, example in enumerate(examples if labelled else ()):
        if (label := example.task.kind.class_of(example.target)) is not None:
            classes[position] = labels[example.task].index(label) * len(names) + names.index(example.task.head or "")
    # Where the model's pre-trained head is one of several, a share might have nothing for it to answer.
    divisible = len(heads) == 1 or not any(map(is_pretrained_head, names))
    if shard is None and sharded and divisible and distributed.world_size() > 1:
        shard = _local_shard(network, examples)
    read = examples if shard is None else [examples[position % len(examples)] for position in shard]
    pack = pack and all(task.settings.packing for task in tasks)
    inputs = _inputs(network, read, pack=pack, bucketed=bucketed) if with_inputs else {}
    if shard is not None and CHOICE_HEAD in names:
        missing = max(len(example.input.original.choices) for example in examples) - inputs["offered"].shape[1]
        inputs["offered"] = torch.nn.functional.pad(inputs["offered"], (0, missing))
    weights = [e.task.kind.example_weight(network.pretrained, e) if labelled else None for e in examples]
    sizes = [1.0 if weight is None else weight for weight in weights]
    smoothing = [example.task.settings.label_smoothing for example in examples]
    batch = Batch(
        inputs=inputs,
        targets=targets,
        classes=torch.tensor(classes),
        heads=tuple(heads),
        head_index=torch.tensor(head_index),
        target_shapes=shapes,
        total_weight=sum(sizes),
        example_weights=torch.tensor(sizes) / sum(sizes) if any(weight is not None for weight in weights) else None,
        smoothing=torch.tensor(smoothing) if any(smoothing) else None,
        shard_indices=None if shard is None else torch.tensor(shard),
        _examples=tuple(examples),
    )
    if network.device.type != "cuda":
        return batch if network.device.type == "cpu" else batch.mapped(lambda tensor: tensor.to(network.device))
    return batch.mapped(lambda tensor: tensor.pin_memory().to(network.device, non_blocking=True))


def _inputs(network: Network, examples: Sequence[Example], *, pack: bool, bucketed: bool) -> dict[str, Tensor]:
    graphs = all(example.task.settings.cuda_graphs for example in examples)
    inputs = network.pretrained.collate(
        [e.input for e in examples], pack=pack, few_shapes=network.few_shapes and graphs
    )
    fills_up = bucketed and graphs and "reads" in inputs and LENGTHS not in inputs
    return with_bucketed_targets(inputs, len(examples)) if fills_up else inputs


def _local_shard(network: Network, examples: Sequence[Example]) -> list[int]:
    """Dealt out by length. A process that gets none reads a stand-in, whose place is past the last."""
    by_length = sorted(range(len(examples)), key=lambda position: -network.pretrained.length(examples[position]))
    return list(distributed.shard(by_length)) or [len(examples)]


def _heads_of(tasks: Sequence[Task]) -> tuple[list[tuple[str, TaskKind]], dict[Task, int]]:
    """A new head is listed once for each setting of the kind's keys, on which its loss may depend."""
    heads: list[tuple[str, TaskKind]] = []
    positions = dict.fromkeys(tasks, 0)
    for task in sorted((task for task in tasks if task.head), key=lambda task: task.head or ""):
        same = (n for n, (name, kind) in enumerate(heads) if name == task.head and _same_loss(task, kind))
        positions[task] = next(same, len(heads))
        heads += [(task.head or "", task.kind)] * (positions[task] == len(heads))
    return heads, positions


def _same_loss(task: Task, kind: TaskKind) -> bool:
    return task.uses_pretrained_head or kind is task.kind or kind == task.kind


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

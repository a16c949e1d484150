"""Examples as a batch on the network's device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from clforget.models.text.packing import with_bucketed_targets
from clforget.tasks.kinds.multiple_choice import CHOICE_HEAD
from clforget.tasks.task import Batch, Example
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
    outputs = {task: network.outputs(task) for task in tasks if labelled and task.kind.has_labels}
    targets: list[float] = []
    classes: list[float] = []
    for position, example in enumerate(examples):
        if example.task in outputs:
            targets.append(outputs[example.task][example.target])
            classes.append(targets[-1] * len(heads) + places[example.task])
        else:
            targets.append(_unlabelled_target(example) if labelled else 0)
            classes.append(-1 - position)
    # Where the model's own head is one of several, a share might have nothing for it to answer.
    divisible = len(heads) == 1 or not any(kind.own_head(name) for name, kind in heads.items())
    own = _own_share(network, examples) if divided and divisible and distributed.world_size() > 1 else None
    read = examples if own is None else [examples[position % len(examples)] for position in own]
    pack = pack and all(task.settings.packing for task in tasks)
    inputs = _inputs(network, read, pack=pack, bucketed=bucketed) if with_inputs else {}
    if own is not None and CHOICE_HEAD in heads:
        missing = max(len(example.input.original.choices) for example in examples) - inputs["offered"].shape[1]
        inputs["offered"] = torch.nn.functional.pad(inputs["offered"], (0, missing))
    sizes = [_size(network, example) for example in examples] if labelled else [1.0] * len(examples)
    smoothing = [e.task.settings.label_smoothing * ("number" not in e.task.kind.forms) for e in examples]
    batch = Batch(
        inputs=inputs,
        targets=torch.tensor(targets, dtype=torch.float32),
        classes=torch.tensor(classes),
        heads=tuple(heads.items()),
        head_index=torch.tensor([places[example.task] for example in examples]),
        size=sum(sizes),
        weights=torch.tensor(sizes) / sum(sizes) if any(task.kind.per_token for task in tasks) else None,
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


def _size(network: Network, example: Example) -> float:
    """Within a task every target token counts the same, and between tasks every example does on average."""
    if not example.task.kind.per_token:
        return 1.0
    return network.pretrained.target_tokens(example) / network.mean_target_tokens(example.task)


def _unlabelled_target(example: Example) -> float:
    if example.task.head == CHOICE_HEAD:
        return example.input.original.choices.index(example.target)
    return 0 if example.task.kind.per_token else example.target

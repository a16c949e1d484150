"""What a backbone's layers receive."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from clforget.models.layers.target_modules import CONVOLUTIONS
from clforget.models.network import Network
from clforget.tasks.task import LENGTHS, Example

SEQUENCES_AT_ONCE, TOKENS_AT_ONCE = 16, 2048


def received(
    network: Network, paths: Collection[str], examples: Sequence[Example]
) -> Iterator[tuple[tuple[str, ...], Tensor]]:
    """Batch by batch, each tensor that went into one of the layers, with the paths of all that read it."""
    model, calls = network.pretrained, []
    for head, sequences in _unpadded_batches(network, examples):
        batch = model.collate(sequences, pack=False, few_shapes=False)
        with ExitStack() as hooks, torch.no_grad(), network.autocast(), network.without_dropout():
            for path in paths:
                layer = network.backbone.get_submodule(path)
                hooks.enter_context(layer.register_forward_pre_hook(lambda _, x, p=path: calls.append((p, x[0]))))
            model.run_backbone(
                network.backbone,
                {k: v if k == LENGTHS else v.to(network.device) for k, v in batch.items()},
                [head] if head else [],
            )
        readers = defaultdict(list)
        for path, x in calls:
            readers[x, _patch_shape(model.backbone.get_submodule(path))].append(path)
        calls.clear()
        yield from ((tuple(group), x) for (x, _), group in readers.items())


def as_rows(layer: Any, x: Tensor) -> Tensor:
    """The vectors that the layer's matrix multiplies, in fp32: tokens, or a convolution's patches."""
    if not isinstance(layer, CONVOLUTIONS):
        return x.reshape(-1, x.shape[-1]).float()
    size = layer.weight[0].numel()
    copier = torch.eye(size, device=x.device).repeat(layer.groups, 1).view(-1, *layer.weight.shape[1:])
    return layer._conv_forward(x.float(), copier, None).movedim(1, -1).reshape(-1, size)


def _patch_shape(layer: Any) -> tuple[Any, ...]:
    """Two convolutions of one tensor see the same vectors only if they cut it alike."""
    names = ("kernel_size", "stride", "padding", "dilation", "groups", "padding_mode")
    return tuple(getattr(layer, name) for name in names) if isinstance(layer, CONVOLUTIONS) else ()


def _unpadded_batches(network: Network, examples: Sequence[Example]) -> Iterator[tuple[str | None, list[Any]]]:
    """Sequences of one shape need no padding. With them goes the head whose class prompts are read, if any."""
    alike = defaultdict(list)
    for example in examples:
        head = example.task.head if example.task.class_prompts else None
        for sequence in network.pretrained.sequences(example.input):
            key = (head, network.pretrained.shape(sequence))
            alike[key].append(sequence)
            if len(alike[key]) == SEQUENCES_AT_ONCE or len(alike[key]) * sum(key[1]) >= TOKENS_AT_ONCE:
                yield head, alike.pop(key)
    yield from ((head, sequences) for (head, _), sequences in alike.items())

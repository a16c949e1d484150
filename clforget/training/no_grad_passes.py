"""Passes over many examples without gradients, in batches of like length. All answer in the examples' order."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from clforget.models.base import Pretrained
from clforget.models.fast.cpu_matmul import fast_matmul
from clforget.models.fast.last_block import is_watched
from clforget.models.network import Network
from clforget.models.output import Output
from clforget.models.quantized import QuantizedWeight
from clforget.tasks.task import Batch, Example, Task
from clforget.training import cuda_graphs
from clforget.utils import distributed

#: Texts longer than this get smaller batches, down to that of training.
SHORT_TEXT = 128
#: A capture costs about two passes, which fewer batches than this do not repay.
FEWEST_REPLAYED = 8
#: A split with more numbers than this in its representations is not kept.
LARGEST_KEPT = 2**26

#: For each model and world size: the weights that were last seen, and the splits' representations under them.
_kept: WeakKeyDictionary[Pretrained, dict[int, tuple[Any, dict[Any, tuple[Any, Tensor]]]]] = WeakKeyDictionary()


def batch_size_for(task: Task) -> int:
    return task.settings.batch_size * task.kind.eval_batch_factor


def in_batches(
    network: Network,
    examples: Sequence[Example],
    size: int,
    work: Callable[[list[Example]], Iterable[Any]],
    least: int,
) -> list[Any]:
    """A batch has `size` short examples. Of longer ones it has as many tokens, but no fewer than `least`."""
    lengths = list(map(network.pretrained.length, examples))
    batches: list[list[int]] = []
    for index in sorted(range(len(examples)), key=lengths.__getitem__):
        if not batches or len(batches[-1]) >= max(least, size * SHORT_TEXT // max(lengths[index], SHORT_TEXT)):
            batches.append([])
        batches[-1].append(index)
    answers: dict[int, Any] = {}
    for indices in distributed.shard(batches[::-1]):  # the longest first, so that the rest fit in its memory
        with fast_matmul(network.device):
            answers.update(zip(indices, work([examples[index] for index in indices]), strict=True))
    answers = distributed.all_gather_dict(answers)
    return [answers[index] for index in range(len(examples))]


def outputs(
    network: Network, examples: Sequence[Example], wanted: Callable[[Output], Tensor], *, heads: bool = True
) -> list[Tensor]:
    """Each example's row of what is `wanted`, on the CPU."""

    def work(batches: Sequence[Batch]) -> cuda_graphs.Outputs:
        return {"rows": wanted(network(batches[0] if heads else replace(batches[0], heads=())))}

    task, size = examples[0].task, batch_size_for(examples[0].task)
    repays = task.settings.cuda_graphs and len(examples) >= FEWEST_REPLAYED * size and not is_watched(network)
    recorder = cuda_graphs.recorder_for(network) if repays and network.replayable else None
    compute = cuda_graphs.Replayer(work, network, recorder) if recorder else work

    def rows(chunk: list[Example]) -> Any:
        batch = network.collate(chunk, labelled=False, bucketed=network.few_shapes)
        # As arrays, since a tensor's row would be pickled with all of its batch.
        return compute([batch])["rows"].to("cpu", copy=True).numpy()

    with torch.no_grad():
        return list(map(torch.as_tensor, in_batches(network, examples, size, rows, task.settings.batch_size)))


@torch.no_grad()
def token_states(network: Network, examples: Sequence[Example], head: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """For each example, what `head` makes of the states of the tokens that have a target, on the CPU."""

    def rows(chunk: list[Example]) -> Any:
        states = network(replace(network.collate(chunk, labelled=False), heads=())).token_states
        parts = head(states).cpu().split([network.pretrained.target_tokens(example) for example in chunk])
        return [part.clone().numpy() for part in parts]

    task = examples[0].task
    return list(
        map(torch.as_tensor, in_batches(network, examples, batch_size_for(task), rows, task.settings.batch_size))
    )


class FeatureCache:
    """Representations under the backbone's present weights. A split's are computed once, while the weights last.

    They are computed for the whole split whatever is asked, so that they do not depend on what was asked before.
    """

    def __init__(self, network: Network) -> None:
        self._network = network
        self._splits: dict[Any, tuple[Any, Tensor]] | None = None
        backbone, pretrained = network.backbone, network.pretrained
        # A strategy's own layers may depend on more than their weights.
        is_plain = list(map(type, backbone.modules())) == list(map(type, pretrained.backbone.modules()))
        if is_plain and not network.in_place and not is_watched(backbone):
            weights = (network.device, _signature(backbone.state_dict().values()))
            # What the main process computes alone, the others lack, and would wait for it to share in.
            kept = _kept.setdefault(pretrained, {})
            if distributed.world_size() not in kept or kept[distributed.world_size()][0] != weights:
                kept[distributed.world_size()] = weights, {}
            self._splits = kept[distributed.world_size()][1]

    def has(self, examples: Sequence[Example]) -> bool:
        """An example that a strategy remembers stands alone, and has no split."""
        most = LARGEST_KEPT // self._network.pretrained.representation_size
        return self._splits is not None and all(e.task.fixed_inputs and 1 < len(e._inputs) <= most for e in examples)

    def of(self, examples: Sequence[Example]) -> Tensor:
        if not self.has(examples):
            return self._computed(examples)
        return torch.stack([self._of_split(example)[example._index] for example in examples])

    def _of_split(self, example: Example) -> Tensor:
        assert self._splits is not None
        inputs, task = example._inputs, example.task
        key = id(inputs), batch_size_for(task), task.settings.packing
        if key not in self._splits:  # the inputs are held too, so that their id is not used again
            self._splits[key] = inputs, self._computed([replace(example, _index=n) for n in range(len(inputs))])
        return self._splits[key][1]

    def _computed(self, examples: Sequence[Example]) -> Tensor:
        with self._network.without_dropout():
            return torch.stack(outputs(self._network, examples, lambda output: output.representation, heads=False))


def _signature(tensors: Iterable[Tensor]) -> list[int]:
    """The sum of each tensor's bits, which any update changes, and which needs no copy from a GPU as a hash would."""
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    bits = [
        tensor.view(integers[tensor.element_size()]) for tensor in tensors if not isinstance(tensor, QuantizedWeight)
    ]
    return torch.stack([_sum(part) for part in bits]).tolist() if bits else []


def _sum(integers: Tensor) -> Tensor:
    """In pieces, since torch would first copy them all to 64 bits."""
    return torch.stack([piece.sum(dtype=torch.int64) for piece in integers.flatten().split(2**22)]).sum()

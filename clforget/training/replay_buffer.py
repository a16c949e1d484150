"""A bounded, balanced buffer of examples, for strategies that replay."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import torch

from clforget.tasks.task import Example

#: The buffer is balanced by head, then by class, then by task.
BALANCED_BY: list[Callable[[Example], Hashable]] = [
    lambda example: example.task.head,
    lambda example: example.task.kind.class_of(example.target),
    lambda example: example.task.name,
]


@dataclass
class ReplayBuffer:
    """It keeps its examples in a strategy's `state`, so that they are checkpointed."""

    state: dict[str, Any]

    def add(self, examples: Sequence[Example], size: int) -> None:
        """Keep `size` of these and the earlier ones together."""
        self.state["buffer"] = in_turns([*self.state.get("buffer", []), *_shuffled(examples)], BALANCED_BY)[:size]

    def sample(self, count: int) -> list[Example]:
        """`count` different examples at random, or all that it has."""
        return _shuffled(self.state.get("buffer", []))[:count]


def _shuffled(examples: Sequence[Example]) -> list[Example]:
    return [examples[index] for index in torch.randperm(len(examples)).tolist()]


def in_turns(examples: list[Example], keys: Sequence[Callable[[Example], Hashable]]) -> list[Example]:
    """One of each group, then a second of each, and so on, so that any first part is balanced."""
    if not keys:
        return examples
    groups = defaultdict(list)
    for example in examples:
        groups[keys[0](example)].append(example)
    turns = zip_longest(*(in_turns(group, keys[1:]) for group in groups.values()))
    return [example for turn in turns for example in turn if example is not None]

"""The bounded buffer of examples that `replay` and `agem` keep."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from itertools import zip_longest

import torch

from clforget import Example, Strategy, Task, hookimpl, option

#: Heads get equal shares; a head's labels share its part equally; and so do the tasks that have one label.
SHARES: list[Callable[[Example], Hashable]] = [
    lambda example: example.task.head,
    lambda example: example.task.kind.class_of(example.target),
    lambda example: example.task.name,
]


class Remembering(Strategy):
    checkpoint_version = 1
    protects = True
    keeps_examples = True

    size: int = option(500, "examples kept, over all tasks", at_least=1)

    @hookimpl
    def after_task(self, task: Task) -> None:
        examples = [*self.state.get("buffer", []), *shuffled(task.train)]
        self.state["buffer"] = in_turns(examples, SHARES)[: self.size]

    def recalled(self, count: int) -> list[Example]:
        return shuffled(self.state.get("buffer", []))[:count]


def shuffled(examples: Sequence[Example]) -> list[Example]:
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

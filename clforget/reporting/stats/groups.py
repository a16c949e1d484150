"""Dealing test rows into the jackknife's groups by what they are, and not by where they are in a file."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby

import numpy as np

from clforget.tasks.task import Task
from clforget.utils.hashing import digest

GROUPS = 50

#: A number for each test row of a task.
RowKeys = np.ndarray


def row_keys(task: Task) -> RowKeys:
    """Equal for one row in two tasks, as under two transforms, and unrelated otherwise."""
    targets = [str(example.target) for example in task.test]
    inputs = [task.test_inputs.get(example.id) for example in task.test]
    if None in inputs:
        # A benchmark does not say where its rows are from. The same targets in the same order show that they are the
        # same rows, as in Permuted MNIST, unless they are only sorted or take turns.
        classes = len(set(targets))
        is_regular = len(list(groupby(targets))) == classes or targets[classes:] == targets[:-classes]
        source = digest(targets, is_regular and task.fingerprints.get("test", task.name))
        inputs = [f"{source} {row}" for row in range(len(targets))]
    keys, copies = np.zeros(len(targets), np.int64), Counter[str | None]()
    for row in sorted(range(len(targets)), key=targets.__getitem__):
        copies[inputs[row]] += 1  # an input that is repeated is drawn anew
        keys[row] = int(digest(inputs[row], copies[inputs[row]])[:15], 16)
    return keys


def effective_rows(weighted: Iterable[tuple[RowKeys, float]]) -> float:
    """Of a weighted mean of scores: as many rows as would each weigh what its heaviest row does."""
    weights = Counter[int]()
    for keys, weight in weighted:
        weights.update(dict.fromkeys(keys.tolist(), weight / len(keys)))
    return round(1 / max(weights.values()), 6)


def rows_of_mean(keys: Sequence[RowKeys]) -> float:
    return effective_rows((own, 1 / len(keys)) for own in keys)

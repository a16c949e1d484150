"""With one head for all classes: the accuracy over all test rows of the classes seen so far."""

from collections.abc import Mapping, Sequence
from statistics import fmean, harmonic_mean
from typing import NamedTuple

import numpy as np

from clforget.evaluation.scoring import Predictions
from clforget.reporting.stats.groups import GROUPS, RowKeys, effective_rows
from clforget.scenario.avalanche.from_benchmark import TaskSequence
from clforget.tasks.task import SHARED_HEAD, Task

OVERALL = "overall_accuracy"
INCREMENTAL = "average_incremental_accuracy"

#: For each task and probe, its test predictions after each number of tasks.
Series = Mapping[Task, Sequence[Predictions | None]]


class Point(NamedTuple):
    #: The accuracy on all rows, and then without each group.
    values: np.ndarray
    rows: float


class OneHead:
    """The tasks that share the head, and the golden probes, which hold the classes that it came with."""

    def __init__(self, sequence: TaskSequence, series: Series, keys: Mapping[Task, RowKeys]) -> None:
        self._order, self._series, self._keys = sequence.tasks, series, keys
        self.tasks = [task for task in sequence.tasks if _is_on_it(task)]
        # A probe that has rows and no predictions has none of the head's labels.
        self.probes = [p for p in sequence.probes if self.tasks and _is_on_it(p) and (series[p][-1] or not p.test)]
        #: After each number of tasks. It is empty if no task has the head.
        self.curve = [self._point(position) for position in range(len(self._order) + 1) if self.tasks]

    def metrics(self) -> dict[str, Point]:
        """There are none unless every task and golden probe was scored."""
        points = [point for task in self.tasks if (point := self.curve[self._order.index(task) + 1])]
        if not points or len(points) < len(self.tasks) or not (last := self.curve[-1]):
            return {}
        values, rows = zip(*points, strict=True)
        return {OVERALL: last, INCREMENTAL: Point(np.mean(values, 0), harmonic_mean(rows))}

    def earlier_classes(self) -> dict[str, list[float]]:
        """For each golden probe: the base model's accuracy and the final one, on its rows of classes that no task has.

        A gain on the tasks' classes would otherwise hide their loss. A probe that has no others counts whole.
        """
        taught, found = {label for task in self.tasks for label in task.labels}, {}
        for probe in self.probes:
            first, *_, last = self._series[probe]
            if first and last:
                targets = dict(enumerate(example.target for example in probe.test))
                rows = [row for row, target in targets.items() if target not in taught] or list(targets)
                found[probe.name] = [fmean(own["label"][row] == targets[row] for row in rows) for own in (first, last)]
        return found

    def _point(self, position: int) -> Point | None:
        learnt = [task for task in self.tasks if task in self._order[:position]]
        if not all(self._series[task][position] for task in learnt) or not all(probe.test for probe in self.probes):
            return None
        unseen = {label for task in self.tasks if not self._series[task][position] for label in task.labels}
        unseen -= {label for task in learnt for label in task.labels}
        # A test set that is listed twice, as a task's and as a probe's, counts once.
        sets = {task.fingerprints.get("test", task.name): task for task in [*self.probes, *learnt]}
        hits, counted = [], []
        for task in sets.values():
            if predictions := self._series[task][position]:
                waiting = unseen - set((self._series[task][0] or {}).get("label", ()))  # the base model knew these
                rows = [row for row, example in enumerate(task.test) if example.target not in waiting]
                hits += [task.test[row].target == predictions["label"][row] for row in rows]
                counted += [self._keys[task][rows]] if rows else []
        if not hits:
            return None
        groups = np.concatenate(counted) % GROUPS
        right, left = sum(hits) - np.bincount(groups, hits, GROUPS), len(hits) - np.bincount(groups, None, GROUPS)
        whole = sum(hits) / len(hits)
        without = np.divide(right, left, out=np.full(GROUPS, whole), where=left > 0)
        return Point(np.array([whole, *without]), effective_rows((own, len(own) / len(hits)) for own in counted))


def _is_on_it(task: Task) -> bool:
    return task.head == SHARED_HEAD and bool(task.classes)

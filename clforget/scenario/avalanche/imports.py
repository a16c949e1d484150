"""Everything that imports Avalanche. That takes seconds, so import this module late."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

with warnings.catch_warnings(action="ignore"):  # it warns about QP solvers, and rewrites the warning filters
    from avalanche.benchmarks import CLScenario, benchmark_from_datasets, class_incremental_benchmark
    from avalanche.benchmarks.scenarios.supervised import with_classes_timeline
    from avalanche.benchmarks.scenarios.task_aware import with_task_labels
    from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute, TaskLabels

__all__ = ["CLScenario", "avalanche_dataset", "class_incremental_groups", "scenario_of"]


class _Pairs:
    def __init__(self, inputs: Sequence[Any], targets: Sequence[Any]) -> None:
        self._inputs, self._targets = inputs, targets

    def __len__(self) -> int:
        return len(self._targets)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        return self._inputs[index], self._targets[index]


def avalanche_dataset(inputs: Sequence[Any], targets: Sequence[Any], task_label: int) -> Any:
    """A data set of (input, target, task label), as Avalanche expects. Targets that are no numbers are class 0."""
    classes = [target if isinstance(target, int | float) else 0 for target in targets]
    attributes = [DataAttribute(classes, "targets"), TaskLabels([task_label] * len(targets))]
    return AvalancheDataset([_Pairs(inputs, targets)], data_attributes=attributes)


def scenario_of(streams: Mapping[str, Sequence[Any]]) -> Any:
    """A `CLScenario` whose experiences know their classes and task labels."""
    return with_task_labels(with_classes_timeline(benchmark_from_datasets(**streams)))


def class_incremental_groups(class_order: Sequence[int], tasks: int) -> list[list[int]]:
    """Each task's classes. Given only a count, Avalanche would drop the classes that do not divide evenly."""
    size, larger = divmod(len(class_order), tasks)
    one_of_each = avalanche_dataset(range(len(class_order)), range(len(class_order)), 0)
    benchmark = class_incremental_benchmark(
        {"train": one_of_each},
        class_order=list(class_order),
        num_classes_per_exp=[size + (task < larger) for task in range(tasks)],
    )
    return [sorted(experience.classes_in_this_experience) for experience in benchmark.train_stream]

"""Finding each task's rows in the streams of one of Avalanche's own benchmarks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils.data import default_collate

from clforget.errors import UserError
from clforget.models.torch_module import Collator
from clforget.utils.code_hashing import behaviour_of
from clforget.utils.rng import RngStream


@dataclass(frozen=True, eq=False)
class Part:
    """Some of an experience's rows, and their positions in it."""

    dataset: Any
    positions: Sequence[int]


def paired(streams: Mapping[str, list[Any]]) -> list[dict[str, Any]]:
    """For each training experience, its splits by name."""
    train, test, valid = (streams.get(name, []) for name in ("train", "test", "valid"))
    if not train or len(test) not in (1, len(train)):
        raise UserError(
            f"the benchmark has {len(train)} training and {len(test)} test experiences. "
            "Retention needs a test experience for each training one, or one for them all."
        )
    splits = {"train": train, "test": _for_each(train, test)}
    if len(valid) in (1, len(train)):
        splits["validation"] = _for_each(train, valid)
    return [dict(zip(splits, experiences, strict=True)) for experiences in zip(*splits.values(), strict=True)]


def _for_each(train: list[Any], scored: list[Any]) -> list[Any]:
    """A task is scored on its own classes. On all, what it forgets would be hidden by what later tasks learn."""
    one_for_all, scored = len(scored) == 1, scored * (len(train) // len(scored))
    if any(map(is_regression, train)):
        return scored
    classes = list(map(classes_of, train))
    trained = set().union(*classes)
    if not one_for_all and sum(map(len, classes)) > len(trained):  # each domain has test rows of its own
        return scored
    parts = []
    for own, taught, experience in zip(classes, train, scored, strict=True):
        targets = list(map(int, targets_of(experience.dataset)))
        others = trained - own
        positions = [p for p, y in enumerate(targets) if y in own] if others & {*targets} else range(len(targets))
        tasks = list(getattr(experience.dataset, "targets_task_labels", ()))
        if len(set(tasks)) > 1:
            label = task_label_of(taught)
            positions = [p for p in positions if tasks[p] == label]
        whole = len(positions) == len(targets)
        parts.append(experience if whole else Part(experience.dataset.subset(list(positions)), positions))
    return parts


def collator_of(benchmark: Any) -> Collator | None:
    """None unless the data sets have a `collate_fn` of their own."""
    datasets = [each.dataset for name in ("train", "test") for each in benchmark.streams.get(name, ())]
    functions = [getattr(dataset, "collate_fn", default_collate) for dataset in datasets]
    if all(function is default_collate for function in functions):
        return None
    if len(set(map(behaviour_of, functions))) > 1:
        raise UserError("the benchmark's data sets differ in their collate_fn, and a batch may mix them. Give all one.")
    with RngStream("reading").active():
        return Collator(functions[0], datasets[0][0])


def is_regression(experience: Any) -> bool:
    return any(float(target) % 1 for target in targets_of(experience.dataset))


def targets_of(dataset: Any) -> Sequence[Any]:
    return dataset.targets if hasattr(dataset, "targets") else [dataset[i][1] for i in range(len(dataset))]


def classes_of(experience: Any) -> set[int]:
    return set(map(int, getattr(experience, "classes_in_this_experience", None) or targets_of(experience.dataset)))


def task_label_of(experience: Any) -> int:
    labels = set(getattr(experience, "task_labels", None) or getattr(experience.dataset, "targets_task_labels", [0]))
    if len(labels) > 1:
        raise UserError(f"an experience mixes the task labels {sorted(labels)}. Give each experience one.")
    return int(labels.pop())

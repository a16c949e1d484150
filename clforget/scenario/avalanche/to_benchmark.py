"""Compiling a prepared scenario into an Avalanche benchmark."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from clforget.data.image_transforms import parse_transform
from clforget.data.images import Images
from clforget.kinds.base import TaskKind
from clforget.models.hf.vision import load_processor
from clforget.scenario.avalanche.imports import avalanche_dataset, scenario_of
from clforget.scenario.prepare import Prepared, TaskData
from clforget.tasks.labels import match_labels
from clforget.tasks.metrics.scores import Metric
from clforget.tasks.prompt import Prompt
from clforget.utils.hashing import digest


@dataclass(frozen=True)
class Description:
    """What an experience's data set cannot say for itself. Our experiences carry one as `description`."""

    name: str
    kind: TaskKind
    metrics: tuple[Metric, ...]
    #: The name of each class number, with the task's own labels first and in their order.
    classes: Mapping[int, str] = field(default_factory=dict)
    #: Where a row's target is not one class: each row's target, and the labels that the task has.
    targets: Sequence[Any] | None = None
    labels: Sequence[str] = ()
    kind_keys: Mapping[str, Any] = field(default_factory=dict)
    #: The scenario's `train`, overridden by the task's.
    train: Mapping[str, Any] = field(default_factory=dict)
    options: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    class_prompts: Mapping[str, str] = field(default_factory=dict)
    ids: Sequence[str] | None = None
    #: In the kinds that have prompts, the prompt with its columns' names in braces.
    prompt: Prompt | None = None
    #: Stands for the inputs, where they are slow to make and so to hash.
    inputs_fingerprint: str | None = None
    training_inputs: Sequence[str] = ()
    test_inputs: Mapping[str, str] = field(default_factory=dict)
    transform: str = ""
    source: str = ""
    white_levels: dict[str, int] = field(default_factory=dict)


def build_benchmarks(prepared: Prepared) -> dict[str, Any]:
    """A `CLScenario` for each order.

    Its streams are `train`, `test` and, where there are any, `validation` and `leaked`. Probes, reference sets
    and pretraining tasks have streams of their own, such as `probe_test`.
    With a shared head every task label is 0 and class numbers run on from task to task. Otherwise a task's
    label is its position, and its classes count from 0.
    """
    scenario, model = prepared.scenario, prepared.scenario.model
    images = scenario.modality == "image"
    processor = load_processor(scenario.model_source, model.revision, model.image_size) if images else None
    inputs = {task.name: _inputs(task, processor) for task in prepared.entries}
    by_name = {task.name: task for task in prepared.tasks}
    shared = scenario.heads == "shared"

    benchmarks = {}
    for order, names in prepared.orders.items():
        streams, descriptions = defaultdict(list), defaultdict(list)
        shared_classes: list[str] = []
        others = [task for task in prepared.tasks if scenario.probe_others and task.name not in names]
        roles = {
            "": [by_name[name] for name in names],
            "probe_": [*others, *prepared.probes],
            "reference_": prepared.references,
            "pretraining_": prepared.pretraining,
        }
        for position, (role, task) in enumerate((role, task) for role, tasks in roles.items() for task in tasks):
            pretrained_head, labels = task.config.uses_pretrained_head, task.labels
            numbers = _class_numbers(task, shared_classes if shared and not role and not pretrained_head else [])
            for split, rows in task.splits.items():
                if role == "probe_" and split == "train" and pretrained_head:
                    continue
                stream = role + split
                targets = [numbers[label] for label in rows.targets] if numbers else rows.targets
                split_inputs, fingerprint = inputs[task.name][split]
                streams[stream].append(avalanche_dataset(split_inputs, targets, 0 if shared else position))
                descriptions[stream].append(
                    Description(
                        task.name,
                        task.config.task_kind,
                        task.metrics,
                        classes={number: label for label, number in numbers.items()},
                        targets=None if numbers else rows.targets,
                        labels=() if numbers else labels,
                        kind_keys=task.config.kind_keys,
                        train={**scenario.train, **task.config.train},
                        options=task.config.options,
                        class_prompts=task.class_prompts,
                        ids=rows.ids,
                        prompt=task.config.task_kind.prompt_template(task.config, rows.table),
                        inputs_fingerprint=fingerprint,
                        training_inputs=task.training_inputs if split == "train" else (),
                        test_inputs=task.test_inputs if split == "test" else {},
                        transform=task.transform,
                        source=task.config.data.description,
                        white_levels=task.white_levels,
                    )
                )
        benchmark = benchmarks[order] = scenario_of(streams)
        for stream, described in descriptions.items():
            for experience, description in zip(benchmark.streams[stream], described, strict=True):
                experience.description = description
        benchmark.description = scenario
    return benchmarks


def _inputs(task: TaskData, processor: Any) -> dict[str, tuple[Sequence[Any], str | None]]:
    if processor is None:
        return {split: (rows.texts(), None) for split, rows in task.splits.items()}
    steps = parse_transform(task.transform)
    rescaled = [level for level in task.white_levels.values() if level != 65535]  # which stored keys take for granted
    return {
        split: (
            Images(rows, steps, processor, task.white_levels),
            digest(rows.image_hashes, steps, processor.to_json_string(), *rescaled),
        )
        for split, rows in task.splits.items()
    }


def _class_numbers(task: TaskData, known: list[str]) -> dict[str, int]:
    """The number of each of the task's classes. New ones are added to `known`."""
    if not any(own for rows in task.splits.values() for own in rows.classes):
        return {}
    scored = sorted({label for rows in task.splits.values() for label in rows.targets} - set(task.labels))
    labels = [*task.labels, *scored]
    matches = match_labels(labels, known)
    for label in labels:
        if label not in matches:
            matches[label] = len(known)
            known.append(label)
    return {label: matches[label] for label in labels}

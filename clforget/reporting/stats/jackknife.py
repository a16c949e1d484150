"""Scores computed again without each group of test examples. How far they move says how much the sample matters."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from clforget.evaluation.scoring import Predictions
from clforget.reporting.stats.groups import GROUPS, RowKeys, row_keys
from clforget.reporting.stats.intervals import Estimate, estimate, of_difference, score_bounds
from clforget.tasks.metrics.retention import summarise
from clforget.tasks.task import Task

#: Scoring more examples than this 50 times over is slow, so each group is scored alone. For a mean, that is the same.
MOST_RESCORED = {"label": 20_000, "probabilities": 2_000, "number": 20_000, "likelihood": 20_000, "text": 400}

#: A value on all test examples, and then without each group.
Replicates = list[float]


def replicated(task: Task, predictions: Predictions, keys: RowKeys | None = None) -> np.ndarray:
    """The task's score, as `Replicates`."""
    metric, count = task.metrics[0], len(task.test)
    targets, answers = [example.target for example in task.test], predictions[metric.form]
    whole = metric(targets, answers, task.labels)

    def on(chosen: np.ndarray) -> float:
        rows = np.flatnonzero(chosen).tolist()
        try:
            return metric([targets[row] for row in rows], [answers[row] for row in rows], task.labels)
        except (ArithmeticError, ValueError):  # undefined on these rows, as with none or with a single class
            return whole

    groups = (row_keys(task) if keys is None else keys) % GROUPS
    sizes = np.bincount(groups, minlength=GROUPS)
    if count <= MOST_RESCORED.get(metric.form, MOST_RESCORED["probabilities"]):
        return np.array([whole, *(on(groups != g) if 0 < size < count else whole for g, size in enumerate(sizes))])
    alone = np.array([on(groups == group) if size else whole for group, size in enumerate(sizes)])
    return np.array([whole, *(whole + (np.average(alone, weights=sizes) - alone) * sizes / (count - sizes))])


def change_of(task: Task, before: Predictions, after: Predictions) -> Estimate | None:
    """The change in the task's score between two given models, so that no seed is in question."""
    metric, keys = task.metrics[0], row_keys(task)
    values = replicated(task, after, keys) - replicated(task, before, keys)
    change = estimate(values[None], len(keys), of_difference(score_bounds(metric.name, metric.scale)))
    return replace(change, seeds=0) if math.isfinite(change.margin) else None


def replicated_metrics(
    tasks: Sequence[Task],
    probes: Sequence[Task],
    predictions: Mapping[Task, Sequence[Predictions | None]],
    scores: Mapping[str, Sequence[float | None]],
    keys: Mapping[Task, RowKeys],
) -> dict[str, Replicates]:
    """Each retention metric that exists, each final score as `score/<name>`, and a probe's `change/<name>`."""
    series: dict[Task, list[list[float | None]]] = {}
    found = {}
    for task in [*tasks, *probes]:
        needed = _positions_read(task, tasks, scores[task.name])
        own = {p: replicated(task, predicted, keys[task]) for p in needed if (predicted := predictions[task][p])}
        series[task] = [[None] * (GROUPS + 1)] * (len(tasks) + 1)
        for position, values in own.items():
            series[task][position] = list(map(task.metrics[0].oriented, values.tolist()))
        if len(tasks) in own:
            found[f"score/{task.name}"] = own[len(tasks)].tolist()
            if task in probes and 0 in own:
                found[f"change/{task.name}"] = (own[len(tasks)] - own[0]).tolist()
    summaries = [
        summarise(*([[values[column] for values in series[task]] for task in group] for group in (tasks, probes)))
        for column in range(GROUPS + 1)
    ]
    for name in summaries[0]:
        if present := [value for summary in summaries if (value := summary[name]) is not None]:
            found[name] = present
    return found


def _positions_read(task: Task, tasks: Sequence[Task], scores: Sequence[float | None]) -> set[int]:
    """The retention metrics read no others, so a long sequence costs no more for each task than a short one."""
    if task not in tasks:
        return {0, len(tasks)}
    own = tasks.index(task) + 1
    since = {p: task.metrics[0].oriented(s) for p, s in enumerate(scores[:-1]) if p >= own and s is not None}
    return {0, own - 1, own, max(since, key=since.__getitem__, default=own), len(tasks)}

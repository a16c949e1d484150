"""Scores computed again without each group of test examples. How far they move says how much the sample matters."""

from collections.abc import Mapping, Sequence

import numpy as np

from clforget.retention.scoring import Predictions
from clforget.retention.summary import summarise
from clforget.tasks.task import Task

GROUPS = 50
#: Scoring more examples than this 50 times over is slow, so each group is scored alone. For a mean, that is the same.
MOST_RESCORED = {"label": 20_000, "number": 20_000, "likelihood": 20_000, "text": 400}

#: A value on all test examples, and then without each group.
Replicates = list[float]


def replicated(task: Task, predictions: Predictions) -> np.ndarray:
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

    # By the count alone, so that all runs, and all tasks on the same rows, leave out the same examples together.
    groups = np.random.default_rng(count).permutation(max(count, GROUPS))[:count] % GROUPS
    if count <= MOST_RESCORED[metric.form]:
        return np.array([whole, *(on(groups != group) if count > 1 else whole for group in range(GROUPS))])
    alone = np.array([on(groups == group) for group in range(GROUPS)])
    return np.array([whole, *(whole + (alone.mean() - alone) / (GROUPS - 1))])


def replicated_metrics(
    tasks: Sequence[Task],
    probes: Sequence[Task],
    predictions: Mapping[Task, Sequence[Predictions | None]],
    scores: Mapping[str, Sequence[float | None]],
) -> dict[str, Replicates]:
    """Each retention metric that exists, and each final score as `score/<name>`."""
    series: dict[Task, list[list[float | None]]] = {}
    found = {}
    for task in [*tasks, *probes]:
        needed = _positions_read(task, tasks, scores[task.name])
        series[task] = [[None] * (GROUPS + 1)] * (len(tasks) + 1)
        for position, answers in enumerate(predictions[task]):
            if answers and position in needed:
                values = replicated(task, answers).tolist()
                series[task][position] = list(map(task.metrics[0].oriented, values))
                if position == len(tasks):
                    found[f"score/{task.name}"] = values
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

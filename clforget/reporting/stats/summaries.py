"""From a finished run's predictions to its summary metrics, and to the evidence for their intervals."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

from clforget.evaluation.scoring import oriented
from clforget.reporting.stats.evidence_file import Evidence
from clforget.reporting.stats.groups import RowKeys, row_keys, rows_of_mean
from clforget.reporting.stats.jackknife import replicated_metrics
from clforget.reporting.stats.regressions import changes
from clforget.reporting.stats.shared_head import INCREMENTAL, OVERALL, OneHead, Series
from clforget.scenario.avalanche.from_benchmark import TaskSequence
from clforget.tasks.metrics.retention import mean_of_all, summarise
from clforget.tasks.metrics.scales import Scale, one_scale
from clforget.tasks.task import Task
from clforget.tracking.results import RunResult

LOST_EXAMPLES = 12


def summarise_run(result: RunResult, sequence: TaskSequence, series: Series) -> None:
    """Fill in `metrics` and `seen_accuracy`, once `scores` and `validation_scores` are whole."""
    tasks, probes = (
        group if one_scale(Scale.of(task, task.test) for task in group) else []
        for group in (sequence.tasks, sequence.probes)
    )
    result.metrics = summarise(
        *([[oriented(task, value) for value in result.scores[task.name]] for task in own] for own in (tasks, probes))
    )
    validated = mean_of_all(oriented(task, result.validation_scores.get(task.name)) for task in tasks)
    if validated is not None:
        result.metrics["validation_average"] = validated
    head = OneHead(sequence, series, {task: row_keys(task) for task in series})
    result.seen_accuracy = [point and float(point.values[0]) for point in head.curve]
    if head.tasks:
        found = {name: float(point.values[0]) for name, point in head.metrics().items()}
        result.metrics |= {name: found.get(name) for name in (OVERALL, INCREMENTAL)}


def evidence_of(result: RunResult, sequence: TaskSequence, series: Series) -> dict[str, Any]:
    keys = {task: row_keys(task) for task in series}
    head = OneHead(sequence, series, keys)
    found = replicated_metrics(sequence.tasks, sequence.probes, series, result.scores, keys)
    replicates = {name: own for name, own in found.items() if "/" in name or result.metrics[name] is not None}
    examples = {name: _rows_behind(name, sequence, result, keys) for name in replicates}
    for name, point in head.metrics().items():
        replicates[name], examples[name] = point.values.tolist(), point.rows
    scales = {task.name: Scale.of(task, task.test) for task in series}
    on_head = [task.name for task in [*head.tasks, *head.probes]]
    lost = list(_changes(sequence, series))
    return asdict(Evidence(replicates, examples, scales, on_head, head.earlier_classes(), lost))


def _rows_behind(metric: str, sequence: TaskSequence, result: RunResult, keys: Mapping[Task, RowKeys]) -> float:
    """Of the test sets that the metric reads, and no others."""
    if "/" in metric:
        return next(len(task.test) for task in keys if task.name == metric.partition("/")[2])
    tasks, scored_before = sequence.tasks, {task for task in keys if result.scores[task.name][0] is not None}
    probes = [probe for probe in sequence.probes if probe in scored_before]
    if metric == "worst_robustness":
        return min(len(probe.test) for probe in probes)
    read = {
        "forgetting": tasks[:-1],
        "backward_transfer": tasks[:-1],
        "forward_transfer": [task for task in tasks[1:] if task in scored_before],
        "robustness": probes,
    }
    return rows_of_mean([keys[task] for task in read.get(metric, tasks)])


def _changes(sequence: TaskSequence, series: Series) -> Iterator[dict[str, Any]]:
    """A task's since it was learnt, and a probe's since it was first scored."""
    for task, answers in series.items():
        since = sequence.tasks.index(task) + 1 if task in sequence.tasks else 0
        scored = [predictions for predictions in answers[since:] if predictions]
        if len(scored) > 1:
            yield changes(task, scored[0], scored[-1], LOST_EXAMPLES)

"""From a finished run's predictions to its summary metrics, and to the evidence for their intervals."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from clforget.evidence.changes import changes
from clforget.evidence.jackknife import replicated_metrics
from clforget.retention.scoring import Predictions, oriented
from clforget.retention.summary import summarise
from clforget.scenario.experiences import TaskSequence
from clforget.tasks.task import Task
from clforget.tracking.results import RunResult

LOST_EXAMPLES = 12

#: For each task and probe, its test predictions after each number of tasks.
Series = Mapping[Task, Sequence[Predictions | None]]


def summarise_run(result: RunResult, sequence: TaskSequence, series: Series) -> None:
    """Fill in `metrics`, once `scores` and `validation_scores` are whole."""
    tasks, probes = (
        [[oriented(task, value) for value in result.scores[task.name]] for task in group]
        for group in (sequence.tasks, sequence.probes)
    )
    result.metrics = summarise(tasks, probes)
    validated = [task for task in sequence.tasks if task.validation]
    # A mean over some of the tasks would pass for the whole, and hide what is forgotten of the others.
    if validated and all(task.validation for task in sequence.tasks if task.test):
        final = [oriented(task, result.validation_scores[task.name]) for task in validated]
        result.metrics["validation_average"] = fmean(value for value in final if value is not None)


def evidence_of(result: RunResult, sequence: TaskSequence, series: Series) -> dict[str, Any]:
    return {
        "examples": min((len(task.test) for task in series if task.test), default=0),
        "replicates": replicated_metrics(sequence.tasks, sequence.probes, series, result.scores),
        "changes": list(_changes(sequence, series)),
    }


def _changes(sequence: TaskSequence, series: Series) -> Iterator[dict[str, Any]]:
    """A task's since it was learnt, and a probe's since it was first scored."""
    for task, answers in series.items():
        since = sequence.tasks.index(task) + 1 if task in sequence.tasks else 0
        scored = [predictions for predictions in answers[since:] if predictions]
        if len(scored) > 1:
            yield changes(task, scored[0], scored[-1], LOST_EXAMPLES)

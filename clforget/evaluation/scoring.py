"""Predictions and scores of one task or probe, at one point in the sequence."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from clforget.evaluation.predictor import Predictor
from clforget.tasks.task import Example, Task
from clforget.training.learner import Learner

#: An answer for each example, in each form that the task's metrics read.
Predictions = Mapping[str, list[Any]]
#: The forms of prediction that cannot stand in for a target.
NOT_ANSWERS = ("likelihood", "probabilities", "ranks")


def predict(
    learner: Learner, task: Task, examples: Sequence[Example], *, probe: bool, shown: bool = True
) -> Predictions | None:
    """None if no trained head can answer, or there is nothing to ask. Without `shown`, no text is only for show."""
    if not examples:
        return None
    forms = [form for form in task.forms if shown or task.kind.has_targets or form != "text"]
    predictions = {form: _predictions(Predictor(learner, task, examples, probe), form) for form in forms}
    return {form: answers for form, answers in predictions.items() if answers is not None} or None


def score(task: Task, examples: Sequence[Example], predictions: Predictions | None) -> dict[str, float | None]:
    if predictions is None:
        return {metric.name: None for metric in task.metrics}
    targets = [example.target for example in examples]
    return {metric.name: metric(targets, predictions[metric.form], task.labels) for metric in task.metrics}


def validation_score(learner: Learner, task: Task) -> float:
    """Of a task that has begun, with higher meaning better."""
    only_first = replace(task, metrics=task.metrics[:1])
    (value,) = score(only_first, task.validation, predict(learner, only_first, task.validation, probe=False)).values()
    assert value is not None
    return task.metrics[0].oriented(value)


def agreement(task: Task, before: Predictions | None, now: Predictions | None) -> float | None:
    """The task's first metric of answers, with those of the base model in place of the targets."""
    metric = next((metric for metric in task.metrics if metric.form not in NOT_ANSWERS), None)
    if metric is None or not task.kind.has_targets or before is None or now is None:
        return None
    targets = [(answer,) if metric.form == "text" else answer for answer in before[metric.form]]
    return metric(targets, now[metric.form], task.labels)


def oriented(task: Task, value: float | None) -> float | None:
    """A value of the task's score, turned round if lower is better."""
    return None if value is None else task.metrics[0].oriented(value)


def _predictions(predictor: Predictor, form: str) -> list[Any] | None:
    kind = predictor.task.kind
    return (
        kind.predict_with_fresh_head(predictor) if predictor.task.head is None else kind.predict_split(predictor, form)
    )

"""Predictions and scores of one task or probe, at one point in the sequence."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from clforget.errors import UserError
from clforget.retention import ridge
from clforget.tasks.labels import match_labels
from clforget.tasks.metrics import METRICS
from clforget.tasks.task import Example, Task
from clforget.training.learner import Learner


def predict(learner: Learner, task: Task, examples: Sequence[Example], *, probe: bool) -> list[Any] | None:
    """The answers to `examples`, or None if no trained head can give them."""
    if task.head is None:
        return _fit_and_predict(learner, task, examples)
    head = learner.network.head(task.head)
    if head is None:
        return None
    outputs = match_labels(task.labels, head.labels)
    # A task waits until the head has all its labels. A golden set is scored as soon as the head has any.
    if task.labels and len(outputs) < (1 if probe else len(task.labels)):
        return None
    spellings = {output: label for label, output in outputs.items()}
    _, logits = learner.outputs(task, examples)
    assert logits is not None
    return task.kind.predict(_finite(logits), [spellings.get(i, label) for i, label in enumerate(head.labels)])


def score(task: Task, examples: Sequence[Example], predictions: Sequence[Any] | None) -> dict[str, float | None]:
    if predictions is None:
        return dict.fromkeys(task.metrics)
    targets = [example.target for example in examples]
    return {name: METRICS[name].compute(targets, predictions, task.labels) for name in task.metrics}


def oriented(task: Task, value: float | None) -> float | None:
    """A value of the task's score, turned round if lower is better."""
    return value if value is None or METRICS[task.metrics[0]].higher_is_better else -value


def _fit_and_predict(learner: Learner, probe: Task, examples: Sequence[Example]) -> list[Any]:
    features = _finite(learner.outputs(probe, [*probe.train, *examples])[0]).double().numpy()
    fit = ridge.predict_labels if probe.kind.has_labels else ridge.predict_numbers
    count = len(probe.train)
    return fit(features[:count], [example.target for example in probe.train], features[count:])


def _finite(outputs: Tensor) -> Tensor:
    if not outputs.isfinite().all():
        raise UserError("training diverged: the model's outputs are not finite. Lower the learning rate.")
    return outputs

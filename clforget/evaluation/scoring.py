"""Predictions and scores of one task or probe, at one point in the sequence."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from clforget.errors import Diverged
from clforget.evaluation import inference, linear_probe
from clforget.models.head import VALUE
from clforget.tasks.kinds.base import Form
from clforget.tasks.task import Example, Task
from clforget.training.learner import Learner
from clforget.utils import distributed

#: An answer for each example, in each form that the task's metrics read.
Predictions = Mapping[Form, list[Any]]

#: A perplexity of 5e21. Guessing among a million tokens costs 14.
MOST_NATS_A_TOKEN = 50
#: Before generating, the likelihoods of about this many references show whether the model has blown up.
REFERENCES_TRIED = 16
NOT_FINITE = "training diverged: the model's outputs are not finite. Lower the learning rate."


def predict(learner: Learner, task: Task, examples: Sequence[Example], *, probe: bool) -> Predictions | None:
    """None if no trained head can answer, or there is nothing to ask."""
    if not examples:
        return None
    predictions = {form: _answers(learner, task, examples, form, probe=probe) for form in task.forms}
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
    metric = next((metric for metric in task.metrics if metric.form not in ("likelihood", "probabilities")), None)
    if metric is None or before is None or now is None:
        return None
    targets = [(answer,) if metric.form == "text" else answer for answer in before[metric.form]]
    return metric(targets, now[metric.form], task.labels)


def oriented(task: Task, value: float | None) -> float | None:
    """A value of the task's score, turned round if lower is better."""
    return None if value is None else task.metrics[0].oriented(value)


def _answers(learner: Learner, task: Task, examples: Sequence[Example], form: Form, *, probe: bool) -> list[Any] | None:
    if form == "text":
        return _texts(learner, task, examples)
    if form == "likelihood":
        return _likelihoods(learner, task, examples)
    if task.head is None:
        return _fit_and_predict(learner, task, examples)
    if task.kind.prompted:
        best = _finite(inference.logits(learner, task, examples)).argmax(1).tolist()
        return [example.input.original.choices[index] for example, index in zip(examples, best, strict=True)]
    labels = task.labels if task.class_prompts else _labels_of_head(learner, task, probe=probe)
    if labels is None:
        return None
    logits = _finite(inference.logits(learner, task, examples))
    if form == "probabilities":
        return [dict(zip(labels, row, strict=True)) for row in logits[:, : len(labels)].double().softmax(1).tolist()]
    return task.kind.predict(logits, labels)


def _texts(learner: Learner, task: Task, examples: Sequence[Example]) -> list[str]:
    """Decoding makes text of any numbers at all, so the numbers are looked at too."""
    _likelihoods(learner, task, examples[:: max(1, len(examples) // REFERENCES_TRIED)])
    finite = torch.ones((), dtype=torch.bool, device=learner.network.device)

    def watch(_module: Any, _inputs: Any, output: Any) -> None:
        finite.logical_and_(output.logits[:, -1].amax(-1).isfinite().all())  # a model may rule tokens out with -inf

    with learner.network.backbone.register_forward_hook(watch):
        texts = inference.texts(learner, task, examples)
    if not all(distributed.all_gather_dict({distributed.rank(): bool(finite)}).values()):
        raise Diverged(NOT_FINITE)
    return texts


def _likelihoods(learner: Learner, task: Task, examples: Sequence[Example]) -> list[dict[str, float]]:
    totals = _finite(inference.log_likelihoods(learner, task, examples)).tolist()
    counts = list(map(learner.network.pretrained.target_tokens, examples))
    if -sum(totals) > MOST_NATS_A_TOKEN * sum(counts):
        raise Diverged("training diverged: the model predicts tokens far worse than guessing. Lower the learning rate.")
    return [{"nll": -total, "tokens": count} for total, count in zip(totals, counts, strict=True)]


def _labels_of_head(learner: Learner, task: Task, *, probe: bool) -> list[str] | None:
    """The head's labels, as the task spells them, if it is ready to answer."""
    head = learner.network.head(task.head)
    if head is None or task.kind.has_labels == (head.labels == [VALUE]):
        return None
    outputs = head.outputs(task.labels)
    # A task waits until the head has all its labels. A golden set is scored as soon as the head has any.
    if task.labels and len(outputs) < (1 if probe else len(task.labels)):
        return None
    spellings = {output: label for label, output in outputs.items()}
    return [spellings.get(output, label) for output, label in enumerate(head.labels)]


def _fit_and_predict(learner: Learner, probe: Task, examples: Sequence[Example]) -> list[Any]:
    features = _finite(inference.representations(learner, probe, [*probe.train, *examples])).double().numpy()
    fit = linear_probe.predict_labels if probe.kind.has_labels else linear_probe.predict_numbers
    count = len(probe.train)
    return fit(features[:count], [example.target for example in probe.train], features[count:])


def _finite(outputs: Tensor) -> Tensor:
    if not outputs.isfinite().all():
        raise Diverged(NOT_FINITE)
    return outputs

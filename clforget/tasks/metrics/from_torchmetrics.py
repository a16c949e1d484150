"""A torchmetrics metric as a task's score."""

import inspect
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torchmetrics
from torchmetrics import classification, regression, text
from torchmetrics.classification.base import _ClassificationTaskWrapper

from clforget.errors import UserError, first_line, unknown, within
from clforget.tasks.metrics.scores import TORCHMETRICS_PREFIX, UNIT_SCALE, Metric
from clforget.utils.call_syntax import parse_calls

CLASSES = {name: getattr(module, name) for module in (classification, regression, text) for name in module.__all__}
NEED_PROBABILITIES = (
    *(classification.BinaryPrecisionRecallCurve, classification.MulticlassPrecisionRecallCurve),
    *(classification.BinaryCalibrationError, classification.MulticlassCalibrationError),
    *(classification.BinaryHingeLoss, classification.MulticlassHingeLoss),
)
#: Where torchmetrics says nothing, or the wrong thing.
HIGHER_IS_BETTER: dict[type, bool] = {regression.TweedieDevianceScore: False, text.WordInfoPreserved: True}


def named(written: str) -> Metric:
    """From text such as `torchmetrics.AUROC(average='weighted')`, which is then its name."""
    with within(written[:200]):
        (name, options), *more = parse_calls(written.removeprefix(TORCHMETRICS_PREFIX))
        found = next((own for own in CLASSES if own.lower() == name), None)
        if more or found is None:
            raise unknown("torchmetrics metric", name, CLASSES)
        return _as_metric(written, _Scorer(repr([found, sorted(options.items())]), CLASSES[found], options))


def given(metric: torchmetrics.Metric) -> Metric:
    name = TORCHMETRICS_PREFIX + type(metric).__name__
    public = {key: value for key, value in vars(metric).items() if not key.startswith("_") and key != "training"}
    plain = str | int | float | list | tuple | None
    settings = {key: value for key, value in public.items() if isinstance(value, plain) and key not in metric._defaults}
    with within(name):
        return _as_metric(name, _Scorer(repr([name, sorted(settings.items())]), metric, {}))


@dataclass
class _Scorer:
    #: All that the score depends on. Checkpoints of early stopping go by it.
    cache_key: str
    #: A class, or a metric to clone.
    template: Any = field(compare=False)
    options: Mapping[str, Any] = field(compare=False)
    form: str = "label"

    def __call__(self, targets: Sequence[Any], predictions: Sequence[Any], labels: Sequence[str]) -> float:
        try:
            with warnings.catch_warnings(action="ignore"):  # of absent classes and of its buffers' size
                value = self._compute(targets, predictions, labels)
        except Exception as error:  # its metrics fail in many ways on inputs that they were not made for
            raise UserError(f"torchmetrics cannot compute it: {first_line(error)}") from error
        if not isinstance(value, torch.Tensor) or value.numel() != 1:
            raise UserError("it gives several values, and a score is one number.")
        return float(value)

    def build(self, classes: int, *, two_labels: bool = False) -> Any:
        if isinstance(self.template, torchmetrics.Metric):
            metric = self.template.clone().cpu()
            metric.reset()
        else:
            filled: dict[str, Any] = {}
            if issubclass(self.template, _ClassificationTaskWrapper):
                # A binary metric would ignore the first two options, and a multiclass one the last.
                binary = (two_labels and not self.options.keys() & {"average", "top_k"}) or "threshold" in self.options
                filled = {"task": "binary" if binary else "multiclass", "num_classes": classes}
            elif self.template.__name__.startswith("Multiclass"):
                filled = {"num_classes": classes}
            metric = self.template(**{**filled, **self.options})
        metric._to_sync = metric.sync_on_compute = False  # every process has all the predictions
        return metric

    def _compute(self, targets: Sequence[Any], predictions: Sequence[Any], labels: Sequence[str]) -> Any:
        if self.form in ("label", "probabilities"):
            return self._classification(targets, predictions, labels)
        metric = self.build(0)
        if self.form == "number":
            metric.update(*(torch.tensor(values, dtype=torch.float64) for values in (predictions, targets)))
        else:
            takes_several = str(inspect.signature(metric.update).parameters["target"]).count("Sequence[") > 1
            metric.update(list(predictions), [list(own) if takes_several else own[0] for own in targets])
        return metric.compute()

    def _classification(self, targets: Sequence[str], predictions: Sequence[Any], labels: Sequence[str]) -> Any:
        offered = predictions if self.form == "label" else predictions[0]
        classes = list(dict.fromkeys([*labels, *sorted({*targets, *offered})]))
        metric = self.build(len(classes), two_labels=len(labels) == 2)
        number, is_binary = {label: index for index, label in enumerate(classes)}, not hasattr(metric, "num_classes")
        expected, found = (2, len({*labels, *targets})) if is_binary else (metric.num_classes, len(classes))
        if expected < found or (expected > found and self.form == "probabilities"):
            raise ValueError(f"it was made for {expected} classes, and there are {found}.")
        right = torch.tensor([number[label] for label in targets])
        if self.form == "label":
            answers = torch.tensor([number[label] for label in predictions])
            answers = answers.where(answers < 2, 1 - right) if is_binary else answers  # another task's label is wrong
        else:
            answers = torch.tensor([[row.get(label, 0.0) for label in classes] for row in predictions])
            answers = answers[:, 1] if is_binary else answers
        # torchmetrics would count a 0 for a class that has no test rows, such as another task's on a shared head.
        is_macro = getattr(metric, "average", None) == "macro"
        if is_macro:
            metric.average = "none"
        metric.update(answers, right)
        return (
            metric.compute()[[number[label] for label in sorted(set(targets))]].mean() if is_macro else metric.compute()
        )


def _as_metric(name: str, scorer: _Scorer) -> Metric:
    """It is tried on a few rows, so that a mistake is reported before anything trains."""
    try:
        sample = scorer.build(max(3, 1 + scorer.options.get("top_k", 0)))
    except (ValueError, TypeError, ImportError) as error:
        raise UserError(f"torchmetrics cannot make it: {first_line(error)}") from error
    scorer.form = _form_of(sample)
    labels = [str(number) for number in range(getattr(sample, "num_classes", 2))]
    rows: dict[str, tuple[Sequence[Any], Sequence[Any]]] = {
        "label": (labels, labels),
        "probabilities": (labels, [dict.fromkeys(labels, 1 / len(labels))] * len(labels)),
        "number": ([1.0, 2.0, 4.0], [1.0, 3.0, 4.0]),
        "text": ([("a b",)], ["a b"]),
    }
    scorer(*rows[scorer.form], labels)
    if (higher_is_better := HIGHER_IS_BETTER.get(type(sample), sample.higher_is_better)) is None:
        raise UserError("it does not say whether higher is better. Wrap it in a clforget.Metric.")
    lower_is_better = not higher_is_better
    scale = UNIT_SCALE if sample.plot_upper_bound == 1 and not lower_is_better else name
    return Metric(name, scorer, form=scorer.form, lower_is_better=lower_is_better, scale=scale, needs_labels=True)


def _form_of(metric: torchmetrics.Metric) -> str:
    packages = {base.__module__.split(".")[1] for base in type(metric).__mro__ if base.__module__.count(".") > 1}
    if "classification" in packages:
        ranks = (getattr(metric, "top_k", 1) or 1) > 1 or getattr(metric, "threshold", 0.5) != 0.5
        return "probabilities" if ranks or isinstance(metric, NEED_PROBABILITIES) else "label"
    if "regression" in packages:
        return "number"
    if "text" in packages and "target" in inspect.signature(metric.update).parameters:
        return "text"
    raise UserError("it is no classification, regression or text metric. Wrap it in a clforget.Metric.")

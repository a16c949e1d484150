"""What an audit found."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from clforget.evaluation.predictor import Predictor
from clforget.evaluation.scoring import Predictions, score
from clforget.kinds import TextEmbedding
from clforget.kinds.several_labels import SeveralLabels
from clforget.reporting.stats.intervals import Estimate
from clforget.reporting.stats.jackknife import change_of
from clforget.reporting.stats.regressions import gains_of
from clforget.tasks.metrics.scores import KL, UNIT_SCALE
from clforget.tasks.task import Task

#: So that 0.9 − 0.88 is not past a limit of 0.02.
ROUNDING = 1e-9


@dataclass(frozen=True)
class Finding:
    """One probe or task. A score is None where that model has no head for it."""

    name: str
    role: str
    metric: str
    base: float | None
    tuned: float | None
    #: Whether `drop` and `limit` are shares of the base's score, as they are but for `kl` and where 1 is perfect.
    relative: bool
    limit: float | None
    drop: float | None = None
    #: Tuned less base, with its interval over the test examples.
    change: Estimate | None = None
    #: Each class's `label`, `examples`, and share answered rightly by `base` and `tuned`. The largest drop is first.
    classes: list[dict[str, Any]] = field(default_factory=list)
    #: The ids of the examples that got worse, and better.
    worse: list[str] = field(default_factory=list, repr=False)
    better: list[str] = field(default_factory=list, repr=False)
    #: The share of the test examples whose text lost tokens, in either model.
    cut: float = 0.0
    #: How many test rows were left out, because they are training rows too.
    leaked: int = 0

    @property
    def breached(self) -> bool:
        """Without a drop to hold against it, as when the head that answered it was lost, any limit is breached."""
        return self.limit is not None and (self.drop is None or self.drop > self.limit + ROUNDING)


@dataclass(frozen=True)
class Audit:
    """What `clforget.audit` returns: the content of `audit.json`, and the folder that it is in."""

    scenario: str
    base: str
    tuned: str
    findings: list[Finding]
    diagnostics: dict[str, float]
    layers: dict[str, dict[str, float]] = field(repr=False)
    folder: Path
    #: Weights and outputs that are not finite. These fail an audit, whatever its limits.
    faults: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return not self.faults and not any(finding.breached for finding in self.findings)

    @property
    def outcome(self) -> str:
        if self.faults:
            return f"Failed: {'; '.join(self.faults)}"
        if not self.passed:
            return f"Failed: past the limit on {', '.join(f.name for f in self.findings if f.breached)}"
        free = [finding.name for finding in self.findings if finding.limit is None]
        if len(free) == len(self.findings):
            return "No limit was set"
        return "Passed: within every limit" + f". No limit applies to {', '.join(free)}" * bool(free)


def find(task: Task, role: str, before: Predictions | None, after: Predictions | None, limit: float | None) -> Finding:
    metric = task.metrics[0]
    base, tuned = (score(task, task.test, answers)[metric.name] for answers in (before, after))
    finding = Finding(task.name, role, metric.name, base, tuned, metric.scale not in (UNIT_SCALE, KL), limit)
    if before is None or after is None or base is None or tuned is None:
        return finding
    drop = abs(base - tuned) * (1 if metric.oriented(tuned) < metric.oriented(base) else -1) + 0.0
    gains = list(zip(task.test, gains_of(task, before, after), strict=True))
    return replace(
        finding,
        drop=drop / max(abs(base), ROUNDING) if finding.relative else drop,
        change=change_of(task, before, after),
        classes=_by_class(task, before, after) if task.classes else [],
        worse=[example.id for example, gain in gains if gain < 0],
        better=[example.id for example, gain in gains if gain > 0],
    )


def find_on_classes(
    task: Task, labels: Collection[str], role: str, before: Predictions, after: Predictions, limit: float
) -> Finding:
    """On the rows of the base model's `labels` alone, where what was learnt of new classes cannot hide a drop."""
    name, kind = f"{task.name} (the base model's classes)", task.kind
    if isinstance(kind, SeveralLabels):
        classes = set(kind.classes_among(list(labels)))
        test = [replace(example, target=kind.keep_classes(example.target, classes)) for example in task.test]
        old, new = (
            {form: [[*kind.keep_classes(a, classes)] for a in own[form]] for form in own} for own in (before, after)
        )
        return find(replace(task, name=name, test=test), role, old, new, limit)
    rows = [row for row, example in enumerate(task.test) if set(task.kind.labels_in(example.target)).issubset(labels)]
    part = replace(task, name=name, test=[task.test[row] for row in rows])
    old, new = ({form: [own[form][row] for row in rows] for form in own} for own in (before, after))
    return find(part, role, old, new, limit)


def find_on_old_index(
    base: Predictor, tuned: Predictor, role: str, before: Predictions, limit: float | None
) -> Finding:
    """With the tuned model's queries on the documents as the base model embedded them."""
    task, kind = base.task, base.task.kind
    assert isinstance(kind, TextEmbedding)
    fits = len({own.on(own.examples[:1]).embeddings().shape for own in (base, tuned)}) == 1
    after = {"ranks": kind.ranks(tuned, base)} if fits else None
    part = replace(task, name=f"{task.name} (new queries, old index)")
    return find(part, role, before, after, limit if kind.keeps_index else None)


def find_per_base_token(task: Task, role: str, before: Predictions, after: Predictions, limit: float) -> list[Finding]:
    """A tokenizer that splits the same text into more tokens lowers the loss for each, and so can hide a drop."""
    if task.metrics[0].form != "likelihood":
        return []
    pairs = list(zip(before["likelihood"], after["likelihood"], strict=True))
    if all(new["tokens"] <= old["tokens"] for old, new in pairs):
        return []
    counted = [new | {"tokens": min(old["tokens"], new["tokens"])} for old, new in pairs]
    part = replace(task, name=f"{task.name} (in the base model's tokens)")
    return [find(part, role, before, {**after, "likelihood": counted}, limit)]


def _by_class(task: Task, before: Predictions, after: Predictions) -> list[dict[str, Any]]:
    hits = defaultdict(list)
    for example, old, new in zip(task.test, before["label"], after["label"], strict=True):
        hits[example.target].append((old == example.target, new == example.target))
    rows: list[dict[str, Any]] = [
        {"label": label, "examples": len(own), "base": fmean(b for b, _ in own), "tuned": fmean(t for _, t in own)}
        for label, own in hits.items()
    ]
    return sorted(rows, key=lambda row: (row["tuned"] - row["base"], row["label"]))

"""The gate that a repair must pass."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from clforget.commands.audit.findings import find
from clforget.commands.audit.limits import limits_for
from clforget.commands.repair.outcome import Candidate
from clforget.errors import Diverged, UserError
from clforget.evaluation.scoring import Predictions
from clforget.integrations.external_models.evaluator import Evaluator
from clforget.tasks.metrics.scores import KL, NOTABLE_DRIFT
from clforget.tasks.task import Task

#: For a probe that has no limit, and measures no drift.
MAX_DROP = 0.02


class Gate:
    """On one split, it holds a task to the tuned model's score, and a probe to the base model's."""

    def __init__(self, base: Evaluator, tuned: Evaluator, limits: Mapping[str, float], split: str) -> None:
        self._limits, self._split = limits, split
        self._answers = {
            task.name: evaluator.answers(_on(split, task), shown=False)
            for evaluator, tasks in ((tuned, tuned.tasks), (base, base.probes))
            for task in tasks
        }

    def judge(self, model: Evaluator, family: str, setting: str = "") -> Candidate:
        findings = []
        for role, tasks in (("task", model.tasks), ("probe", model.probes)):
            for task in (_on(self._split, whole) for whole in tasks):
                before = self._answers[task.name]
                after = before if (role, family) == ("task", "as tuned") else _answers(model, task)
                findings.append(find(task, role, before, after, self._limits[task.name]))
        return Candidate(family, setting, findings)


def _answers(model: Evaluator, task: Task) -> Predictions | None:
    with suppress(Diverged):  # a repair that ruins the model has no score, and so fails
        return model.answers(task, shown=False)
    return None


def _on(split: str, task: Task) -> Task:
    """Without validation rows, half of the test rows stand in for them. Equal inputs stay together."""
    if task.validation:
        return replace(task, test=getattr(task, split))
    inputs = sorted({task.test_inputs[example.id] for example in task.test})
    if len(inputs) < 2:
        raise UserError(f"{task.name} needs validation rows, or at least two test rows that are no training rows.")
    half = set(inputs[split == "test" :: 2])
    return replace(task, test=[example for example in task.test if task.test_inputs[example.id] in half])


def limits_of(
    base: Evaluator, tuned: Evaluator, own: Mapping[str, float | None], max_drop: float | None, max_task_drop: float
) -> dict[str, float]:
    for task in tuned.tasks:
        if not tuned.can_score(task):
            raise UserError(f"{task.name}: {tuned.model.name} has no head for it, or it has no test rows of its own.")
    wanted: dict[str, float | None] = dict.fromkeys(own)
    for probe in base.probes:
        default = NOTABLE_DRIFT if probe.metrics[0].name == KL else MAX_DROP
        wanted[probe.name] = next(limit for limit in (own[probe.name], max_drop, default) if limit is not None)
    return {task.name: max_task_drop for task in tuned.tasks} | limits_for(base, tuned, wanted, None)

"""The limit on each task and probe. One that lets anything pass, or cannot be checked, is refused."""

import math
from collections.abc import Mapping

from clforget.errors import UserError
from clforget.integrations.external_models.evaluator import Evaluator
from clforget.integrations.external_models.label_mapping import how_to_map
from clforget.scenario.schema import Scenario
from clforget.tasks.metrics.scores import INVERSE_SCALE
from clforget.tasks.task import Task

ELSEWHERE = "Or, to leave it unchecked, give max_drop only to the other tasks and probes."


def check_range(scenario: Scenario, max_drop: float | None) -> None:
    if max_drop is not None and not 0 <= max_drop < math.inf:
        raise UserError(f"--max-drop is a share such as 0.02, not {max_drop}.")
    for task in scenario.entries:
        key, limit = ("--max-drop", max_drop) if task.max_drop is None else ("max_drop", task.max_drop)
        metric = task.task_metrics[0]
        # An error or a perplexity can more than double. A score cannot lose more than all of itself.
        if limit is not None and limit >= 1 and not (metric.lower_is_better or metric.scale == INVERSE_SCALE):
            raise UserError(
                f"{task.name}: {key} {limit:g} would let any drop of {metric.name} pass. "
                f"It is a share, so for {limit:g}% write {limit / 100:g}."
            )


def limits_for(
    base: Evaluator, tuned: Evaluator, own_limits: Mapping[str, float | None], max_drop: float | None
) -> dict[str, float]:
    """`max_drop` holds for all that has no limit of its own, but for a task that is new to the base model."""
    limits = {}
    for task in base.scored:
        own = own_limits[task.name]
        limit = max_drop if own is None else own
        if limit is None or (own is None and _is_new(task, base, tuned)):
            continue
        if not base.can_score(task):
            raise UserError(
                f"{task.name}: its limit cannot be checked, since {_obstacle(task, base, tuned)} {ELSEWHERE}"
            )
        limits[task.name] = limit
    if max_drop is not None and not limits:
        raise UserError("the base model has no score on anything that has a limit, so nothing could fail. Add a probe.")
    return limits


def _is_new(task: Task, base: Evaluator, tuned: Evaluator) -> bool:
    """Whether the base model surely could not do it, and so had nothing to forget.

    A head that answers no task at all may be this one's, with its labels under other names.
    """
    if not task.test or base.can_score(task):
        return False
    if base.model.pretrained_head is None:
        return bool(tuned.heads_tasks)
    return bool(base.heads_tasks) and task.name in tuned.heads_tasks


def _obstacle(task: Task, base: Evaluator, tuned: Evaluator) -> str:
    if not task.test:
        return "all of its test rows are training rows too. Give it others."
    for evaluator in (base, tuned):
        if (head := evaluator.model.pretrained_head) and task.labels and task.name not in evaluator.heads_tasks:
            return how_to_map(evaluator.model.name, task.labels, head.labels)
    return f"{base.model.name} has no head for it. Make it a probe, which gets one."

"""A checkpoint's key hashes all that led to it.

Resuming, adding a strategy and appending a task are then one thing: finding a key that is already there.
"""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from clforget.hookspecs import PROJECT
from clforget.kinds.base import TaskKind
from clforget.migrations import FORMAT_1_METRICS, FORMAT_1_SETTINGS
from clforget.tasks.config import Decoding, TrainSettings
from clforget.tasks.metrics.scores import METRICS, MULTI_LABEL_F1_MACRO, Metric
from clforget.tasks.task import Task
from clforget.utils.code_hashing import call_of, source_of
from clforget.utils.hashing import digest

#: Part of every key. Raise it when a change to the framework alters what training computes.
COMPUTATION = 3
#: Part of the names of stored predictions. Raise it when scoring alone changes, and checkpoints are scored anew.
SCORING = 2


def boundary_keys(
    model: str, platform: str, spec: str, seed: int, tasks: Sequence[Task], inherited: Sequence[str] = ()
) -> list[str]:
    """The key after each number of tasks. The first is the base model's, which all runs share.

    `inherited` are the keys of the first tasks, where a run resumes from a chosen checkpoint.
    """
    keys = [digest(COMPUTATION, model, platform), *inherited]
    for task in tasks[len(inherited) :]:
        keys.append(digest(keys[-1], spec, seed, training_key(task)))
    return keys


def training_key(task: Task) -> str:
    stops = task.settings.patience and task.validation
    stops_by = [scoring_key(task, "validation"), metric_keys(task)[0]] if stops else []
    learns = [task.head, task.labels, task.fingerprints["train"], _without_new_defaults(task.settings)]
    return digest(task.name, _kind(task), *learns, *stops_by)


def scoring_key(task: Task, split: str) -> str:
    fitted_on = task.fingerprints["train"] if task.head is None else None
    asked = (task.forms, _without_new_defaults(task.decoding))
    return digest(task.name, _kind(task), task.head, task.labels, task.fingerprints.get(split), fitted_on, asked)


def decoding_key(task: Task) -> str:
    return f"Decoding({', '.join(f'{key}={value!r}' for key, value in _without_new_defaults(task.decoding).items())})"


def metric_keys(task: Task) -> list[tuple[str, str, bool]]:
    """An edited metric gives other scores."""
    return [(metric.name, _code_of(metric), metric.lower_is_better) for metric in task.metrics]


def _without_new_defaults(settings: TrainSettings | Decoding) -> dict[str, Any]:
    """A setting that format 1 did not have counts only where it is changed, so adding one leaves all keys valid."""
    defaults = asdict(type(settings)())
    return {key: value for key, value in asdict(settings).items() if key in FORMAT_1_SETTINGS or value != defaults[key]}


def _code_of(metric: Metric) -> str:
    if metric is METRICS.get(metric.name) or metric is MULTI_LABEL_F1_MACRO:
        return FORMAT_1_METRICS
    return digest(getattr(metric.compute, "cache_key", None) or call_of(metric.compute), metric.scale)


def _kind(task: Task) -> Any:
    """A plugin's kind goes by its settings and its code as well."""
    own = [
        cls for cls in type(task.kind).__mro__ if issubclass(cls, TaskKind) and cls.__module__.split(".")[0] != PROJECT
    ]
    return [repr(task.kind), *map(source_of, own)] if own else task.kind.cache_key

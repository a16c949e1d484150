"""A scenario's probes and tasks, put to models that are not trained here."""

import logging
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from clforget.auditing.loading import in_shape_of, load_tuned
from clforget.errors import within
from clforget.models.pretrained import Pretrained
from clforget.registry import Plugin, Registry
from clforget.request import prepare_data, with_model
from clforget.retention.scoring import Predictions, predict
from clforget.runner.loading import load_model
from clforget.scenario.benchmark import build_benchmarks
from clforget.scenario.config import AuditScenario
from clforget.scenario.experiences import BenchmarkReader
from clforget.scenario.file import load_scenario
from clforget.tasks.labels import match_labels
from clforget.tasks.task import Task
from clforget.training.learner import Learner

log = logging.getLogger(__name__)

#: The keys that are about training.
UNUSED: dict[str, Any] = {
    "orders": {},
    "independent": False,
    "probe_others": False,
    "pretraining": [],
    "references": [],
}


class Examination:
    """The scenario's data and its base model, read once."""

    def __init__(
        self,
        scenario: str | Path | Mapping[str, Any],
        base: str | Path | None,
        overrides: Mapping[str, Any] | None,
        data_root: str | Path | None,
        plugins: Iterable[Plugin],
        *,
        probes_only: bool = False,
    ) -> None:
        overrides = {**(overrides or {}), **UNUSED, "heads": "per-task"} | ({"tasks": []} if probes_only else {})
        overrides = overrides if base is None else with_model(overrides, base)
        self.config = load_scenario(scenario, overrides, Registry(plugins), AuditScenario)
        prepared = prepare_data(self.config, data_root)
        self.limits = {entry.name: entry.config.max_drop for entry in prepared.entries}
        (self._benchmark,) = build_benchmarks(prepared).values()
        self._needs_own_head = any(entry.config.uses_own_head for entry in prepared.entries)
        self.base, source = load_model(self._benchmark, None, None)
        assert source is not None
        self._source = source

    def load_tuned(self, name: str | Path) -> Pretrained:
        tuned = load_tuned(str(name), self.base, self._source)
        lost_its_head = self.base.head_paths and (tuned.missing or not tuned.head_paths)
        if lost_its_head and self._needs_own_head and (backbone := in_shape_of(self.base, tuned)):
            log.warning("%s has dropped the head that reads tokens or prompts, so it is given the base's", name)
            tuned.backbone, tuned.head_paths, tuned.missing = backbone, self.base.head_paths, self.base.missing
        return tuned

    def subject(self, model: Pretrained, device: torch.device) -> "Subject":
        sequence = BenchmarkReader(self._benchmark, model, {}, shared_head=True).read({})
        return Subject(Learner(model, [], 0, device), sequence.tasks, sequence.probes)


class Subject:
    """One model, with the questions in its own tokens."""

    def __init__(self, learner: Learner, tasks: list[Task], probes: list[Task]) -> None:
        self.learner, self.probes = learner, probes
        self.scored = [*tasks, *probes]

    def answers(self, task: Task) -> Predictions | None:
        """None if the model has no head with the task's labels."""
        model, head = self.learner.network.pretrained, self.learner.network.head(task.head)
        if head and model.own_head and task.labels:
            head.labels = _named_for(task, model.own_head.labels, model.name)
        with within(f"{model.name}: {task.name}"):
            return predict(self.learner, task, task.test, probe=True)


def _named_for(task: Task, outputs: list[str], model: str) -> list[str]:
    """Where the head or the data has only numbers for its labels, they are matched by position."""
    if len(outputs) < 2 or match_labels(task.labels, outputs):
        return outputs
    unnamed, as_many = all(re.fullmatch(r"LABEL_\d+", name) for name in outputs), len(outputs) == len(task.labels)
    if (unnamed or as_many) and all(label.isdecimal() and int(label) < len(outputs) for label in task.labels):
        named = [next((label for label in task.labels if int(label) == n), name) for n, name in enumerate(outputs)]
    elif unnamed and as_many:
        named = list(task.labels)
    else:
        return outputs
    pairs = ", ".join(f"{output} is {label}" for output, label in list(zip(outputs, named, strict=True))[:4])
    log.warning("%s: the labels of %s are matched by position (%s)", task.name, model, pairs)
    return named

"""A scenario's probes and tasks, put to models that are not trained here."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from clforget.errors import UserError, within
from clforget.evaluation.scoring import Predictions, predict
from clforget.integrations.external_models.in_training import view_for_probes
from clforget.integrations.external_models.label_mapping import are_unnamed, how_to_map, outputs_for
from clforget.integrations.external_models.loading import in_shape_of, load_tuned, tuned_from
from clforget.kinds.prompts import Prompts
from clforget.models.base import Pretrained
from clforget.models.loading.hub_files import loading
from clforget.models.loading.saved_model import READER_FILES, location_for
from clforget.plugin_system.registry import Plugin, Registry
from clforget.runner.model_loading import load_model
from clforget.runner.request import prepare_data, with_model
from clforget.scenario.avalanche.from_benchmark import BenchmarkReader
from clforget.scenario.avalanche.to_benchmark import build_benchmarks
from clforget.scenario.default_probe import DRIFT
from clforget.scenario.loader import ScenarioSource, load_scenario
from clforget.scenario.schema import AuditScenario, ModelConfig, Scenario
from clforget.tasks.labels import match_labels
from clforget.tasks.task import EMBEDDING_HEAD, SHARED_HEAD, VALUE, Task
from clforget.tracking.atomic_io import absolute_if_folder
from clforget.training.learner import Learner

log = logging.getLogger(__name__)

#: The keys that are about training.
UNUSED: dict[str, Any] = {
    "orders": {},
    "independent": False,
    "probe_others": False,
    "pretraining": [],
    "references": [],
    "heads": "per-task",
    "model.head": "keep",
    "model.quantize": None,
}


def audited_scenario(
    scenario: ScenarioSource | None,
    base: str | Path | None,
    overrides: Mapping[str, Any] | None,
    plugins: Iterable[Plugin],
    schema: type[Scenario] = AuditScenario,
) -> Scenario:
    """Without a scenario, it has the drift probe alone."""
    if scenario is None and base is None:
        raise UserError("without a scenario, name the model that was tuned, with --base.")
    overrides = overrides if base is None else with_model(overrides, base)
    keys = {"name": DRIFT["name"], "probes": [DRIFT]} if scenario is None else scenario
    return load_scenario(keys, {**(overrides or {}), **UNUSED}, Registry(plugins), schema)


class Evaluation:
    """The scenario's data and its base model, read once."""

    def __init__(self, config: Scenario, data_root: str | Path | None) -> None:
        self.config = config
        self._prepared = prepared = prepare_data(config, data_root)
        self.limits = {entry.name: entry.config.max_drop for entry in prepared.entries}
        (self._benchmark,) = build_benchmarks(prepared).values()
        self.base, source = load_model(self._benchmark, None, None)
        self.base.is_confidential = config.examples == "none"
        assert source is not None
        self._source = source

    def base_evaluator(self, device: torch.device) -> "Evaluator":
        return self._evaluator(self.base, self._benchmark, device)

    def tuned_evaluator(self, name: str, device: torch.device) -> "Evaluator":
        """It reads through its own tokenizer or image processor, and through the base's if it has none."""
        needs_it = self._asks_pretrained_head()
        tuned = load_tuned(name, self.base, self._source, needs_head=needs_it)
        lost_its_head = self.base.head_paths and (tuned.missing or not tuned.head_paths)
        if lost_its_head and needs_it and (backbone := in_shape_of(self.base, tuned)):
            log.warning("%s has dropped the head that reads tokens or prompts, so it is given the base's", name)
            tuned.backbone, tuned.head_paths, tuned.missing = backbone, self.base.head_paths, self.base.missing
        tuned.tuned_from = self.base
        return self._compared(tuned, name, device)

    def live_evaluator(self, model: Any, reader: Any, device: torch.device) -> "Evaluator":
        """For a model in memory, and its tokenizer or image processor if it has one. No weight is copied."""
        view = view_for_probes(model, reader, self.base, self._source, needs_head=self._asks_pretrained_head())
        with TemporaryDirectory() as folder:
            if view.kind == "image" and hasattr(reader, "save_pretrained"):  # its settings, which are read from a file
                reader.save_pretrained(folder)
                view.original.config.save_pretrained(folder)
            return self._compared(view, folder, device)

    def _asks_pretrained_head(self) -> bool:
        configs = [entry.config for entry in self._prepared.entries]
        return any(config.uses_pretrained_head and config.head_name != EMBEDDING_HEAD for config in configs)

    def _compared(self, tuned: Pretrained, name: str, device: torch.device) -> "Evaluator":
        if any(isinstance(entry.config.task_kind, Prompts) for entry in self._prepared.entries):
            _check_same_tokens(self.base, tuned)
        benchmark = self._with_processor_of(name) if self.config.modality == "image" else self._benchmark
        return self._evaluator(tuned, benchmark, device)

    def processor_of(self, name: str) -> ModelConfig:
        """The model whose image processor the tuned model `name` reads through."""
        with tuned_from(name, self.base, self._source), loading(name):
            location = location_for("AutoImageProcessor", name, None)
            if not location.file(*READER_FILES["AutoImageProcessor"]):
                return self.config.model.model_copy(update={"id": absolute_if_folder(self.config.model_source)})
        return self.config.model.model_copy(
            update={"id": absolute_if_folder(location.id), "revision": location.revision}
        )

    def _with_processor_of(self, name: str) -> Any:
        scenario = self.config.model_copy(update={"model": self.processor_of(name)})
        (benchmark,) = build_benchmarks(replace(self._prepared, scenario=scenario)).values()
        return benchmark

    def _evaluator(self, model: Pretrained, benchmark: Any, device: torch.device) -> "Evaluator":
        sequence = BenchmarkReader(benchmark, model, {}, shared_head=True).task_sequence()
        asked = [task for task in sequence.scored if task.head == SHARED_HEAD]
        answered = {task.name: found for task in asked if (found := self._outputs(model, task))}
        outputs = _labels_of(model)
        if self.base.pretrained_head and are_unnamed(outputs) and not answered:
            for task in asked:
                if len(task.labels) == len(outputs) > 1:
                    raise UserError(f"{task.name}: {how_to_map(model.name, task.labels, outputs)}")
        return Evaluator(Learner(model, [], 0, device), sequence.tasks, sequence.probes, answered)

    def _outputs(self, model: Pretrained, task: Task) -> dict[str, int]:
        """The output of the model's head for each of the task's labels that it has."""
        outputs = _labels_of(model)
        if not task.labels or outputs in ([], [VALUE]):
            return {VALUE: 0} if outputs == [VALUE] and not task.labels else {}
        in_base = {} if model is self.base else self._outputs(self.base, task)
        base_names = {label: _labels_of(self.base)[output] for label, output in in_base.items()}
        data = next(entry for entry in self._prepared.entries if entry.name == task.name)
        return outputs_for(task.labels, outputs, data, {} if are_unnamed(outputs) else base_names)


class Evaluator:
    """One model, with the questions in its own tokens."""

    def __init__(
        self, learner: Learner, tasks: list[Task], probes: list[Task], heads_tasks: dict[str, dict[str, int]]
    ) -> None:
        self.learner, self.tasks, self.probes = learner, tasks, probes
        self.model = learner.network.pretrained
        self.scored = [*tasks, *probes]
        #: The tasks that its classifier or regressor answers, with the output for each label.
        self.heads_tasks = heads_tasks

    def match_through(self, tuned: "Evaluator") -> None:
        """A head that grew from this one tells new classes from renamed ones, where a task has old and new."""
        labels, grown = _labels_of(self.model), _labels_of(tuned.model)
        outputs = {theirs: labels.index(label) for label, theirs in match_labels(labels, grown).items()}
        if len(outputs) == len(labels) and not are_unnamed(labels):
            for name, answered in tuned.heads_tasks.items():
                if known := {label: outputs[theirs] for label, theirs in answered.items() if theirs in outputs}:
                    self.heads_tasks.setdefault(name, known)

    def can_score(self, task: Task) -> bool:
        return bool(task.test) and (task.head != SHARED_HEAD or task.name in self.heads_tasks)

    def answers(self, task: Task, *, shown: bool = True) -> Predictions | None:
        """Without `shown`, none are made that only a page would show."""
        if not self.can_score(task):
            return None
        if task.name in self.heads_tasks and (head := self.learner.network.head(task.head)):
            names = {output: label for label, output in self.heads_tasks[task.name].items()}
            head.labels = [names.get(output, name) for output, name in enumerate(_labels_of(self.model))]
        with within(f"{self.model.name}: {task.name}"):
            return predict(self.learner, task, task.test, probe=True, shown=shown)


def _check_same_tokens(base: Pretrained, tuned: Pretrained) -> None:
    if base.kind != tuned.kind or not base.tokenizer.get_vocab().items() <= tuned.tokenizer.get_vocab().items():
        raise UserError(
            f"{tuned.name} does not read the tokens of {base.name}, so its drift cannot be measured. "
            "Give a scenario with other probes, or with probes: []."
        )


def _labels_of(model: Pretrained) -> list[str]:
    return model.pretrained_head.labels if model.pretrained_head else []

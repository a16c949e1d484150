"""One run: a strategy and a seed, through one order of tasks."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from platform import python_version
from typing import Any

import torch

from clforget import __version__
from clforget.errors import UserError, within
from clforget.evaluation.scoring import Predictions, predict, score, validation_score
from clforget.migrations import LATEST_DEFAULTS
from clforget.models.base import Pretrained
from clforget.models.network import precision
from clforget.plugin_system.strategy_spec import StrategySpec
from clforget.reporting.progress import Reporter
from clforget.reporting.stats.summaries import summarise_run
from clforget.runner.artifacts import asking_of, has_texts, keep_records
from clforget.runner.check_settings import KEEPS_EXAMPLES
from clforget.runner.check_strategy import protected
from clforget.runner.diagnostics import Diagnosis
from clforget.runner.exportable import export_obstacle, plugin_outputs
from clforget.scenario.avalanche.from_benchmark import TaskSequence
from clforget.tasks.task import Task
from clforget.tracking.checkpoints.store import (
    SCORING,
    Checkpoint,
    MidTaskCheckpoint,
    boundary_keys,
    metric_keys,
    resume,
    scoring_key,
    training_key,
)
from clforget.tracking.checkpoints.task_metadata import outline
from clforget.tracking.folder import keep_training_inputs
from clforget.tracking.mlflow.outbox import Outbox, RunLog
from clforget.tracking.results import RunResult
from clforget.training.learner import Learner, TaskRecord
from clforget.training.stored_examples import has_examples
from clforget.utils import distributed
from clforget.utils.hashing import digest
from clforget.utils.peak_memory import MemoryMeter

LIBRARIES = ("torch", "transformers", "peft", "avalanche-lib", "datasets", "mlflow")
COSTS = ("trainable_parameters", "state_bytes", "peak_bytes", "examples_seen", "train_seconds", "eval_seconds")


@dataclass(frozen=True)
class RunContext:
    """What all of a command's runs share."""

    model: Pretrained
    #: Of the model before any pretraining.
    loaded_fingerprint: str
    device: torch.device
    out: Path
    outbox: Outbox
    reporter: Reporter
    checkpoint_minutes: float
    diagnosis: Diagnosis | None = None
    #: The key of the checkpoint at which pretraining ended.
    pretraining: str | None = None
    #: Whether the head that the model came with, or has from pretraining, is dropped.
    new_head: bool = False
    #: The overrides that say which validation rows were held out for tuning.
    held_out: Mapping[str, int] = field(default_factory=dict)
    #: The version of the defaults in force, and the name of the copy of the base model's small files.
    defaults: int = LATEST_DEFAULTS
    base_files: str | None = None
    #: Where each strategy and each kind came from.
    origins: Mapping[str, str] = field(default_factory=dict)
    kind_origins: Mapping[str, str] = field(default_factory=dict)
    #: Where examples' texts may be written.
    examples: str = "folder"

    @property
    def platform(self) -> str:
        """What all keys depend on besides the model. Some defaults are in no setting, so their version counts."""
        return f"{self.device.type} {precision(self.model, self.device)}" + f" {self.defaults}" * (self.defaults > 1)

    def untouched(self) -> Checkpoint:
        """The base model's, which all runs share."""
        return Checkpoint(self.out, boundary_keys(self.model.fingerprint, self.platform, "", 0, [])[0])


class SequenceRun:
    """Trains and scores only what the checkpoints lack, and builds no model if they lack nothing."""

    def __init__(
        self,
        setting: RunContext,
        sequence: TaskSequence,
        order_name: str,
        spec: StrategySpec,
        seed: int,
        inherited: Sequence[str] = (),
    ) -> None:
        """`inherited` are the keys of the first tasks' checkpoints, where it goes on from another run."""
        self._setting, self._spec = setting, spec
        self._sequence, self._tasks, self._probes = sequence, sequence.tasks, sequence.probes
        self._references = [task for task in sequence.references if task.name in spec.references()]
        self._learner: Learner | None = None
        self._predictions: dict[Task, list[Predictions | None]] = {task: [] for task in sequence.scored}
        self._leaked: dict[Task, list[Predictions | None]] = {task: [] for task in sequence.scored if task.leaked}
        self.result = RunResult(
            strategy=spec.text,
            tuned_from=spec.tuned_from,
            seed=seed,
            order=[task.name for task in self._tasks],
            order_name=order_name,
            options={
                **spec.options(),
                **_train_options(self._tasks, [Checkpoint(setting.out, k) for k in inherited]),
            },
            device=setting.device.type,
            precision=precision(setting.model, setting.device),
            protected=protected(spec, sequence),
            origins={part.name: setting.origins.get(part.name, "Python") for part, _ in spec.parts},
        )
        method = digest(spec.fingerprint(), list(map(training_key, self._references)))
        self._keys = boundary_keys(setting.model.fingerprint, setting.platform, method, seed, self._tasks, inherited)
        self.result.checkpoints = self._keys[1:]
        self._inherited = len(inherited)
        #: Where its own checkpoints go. The untouched model's, which all runs share, is always in `out`.
        self.folder = setting.out
        scored = [(task.fingerprints, task.name, metric_keys(task), task.decoding) for task in sequence.scored]
        # Texts are decoded and scored otherwise than in format 1, and MLflow cannot take a score back.
        rescored = [SCORING, setting.base_files] * any("text" in task.forms for task in sequence.scored)
        self.result.key = digest(self._keys[-1], spec.text, order_name, scored, *rescored)

    def execute(self, name: str) -> RunResult:
        """`name` is what the run is called in MLflow and in progress lines."""
        result = self.result
        done = next((n for n in range(len(self._tasks)) if not self._is_done(n + 1)), len(self._tasks))
        with self._setting.outbox.run(result.key, name, self._parameters(), done) as log:
            self._score_all(0, log)
            self._learner = None
            updates = 0
            for position, task in enumerate(self._tasks, 1):
                title = f"{name}, {position}/{len(self._tasks)} {task.name}"
                record = self._train(position, title, known_done=position <= done)
                log.losses(record.losses, updates)
                log.validation(task.name, list(map(task.metrics[0].oriented, record.validation)))  # as measured
                updates += len(record.losses)
                self._score_all(position, log)
                latest = {name: series[-1] for name, series in result.scores.items()}
                self._setting.reporter.scored(title, latest, found_done=task.name not in result.trained_tasks)
            self._summarise()
            log.series("seen_accuracy", result.seen_accuracy)
            log.layers(result.layers)
            log.summary({**result.metrics, **{cost: getattr(result, cost) for cost in COSTS}})
        return result

    def with_records(self) -> RunResult:
        """After `execute`: write the predictions and the evidence."""
        out, texts = self._setting.out, self._setting.examples != "none"
        distributed.run_on_main(
            lambda: keep_records(self.result, self._sequence, self._predictions, self._leaked, out, texts=texts)
        )
        return self.result

    def _is_done(self, position: int) -> bool:
        with self.checkpoint(position).locked():
            return position <= self._inherited or self.checkpoint(position).is_usable()

    def _train(self, position: int, title: str, *, known_done: bool) -> TaskRecord:
        result, task, checkpoint = self.result, self._tasks[position - 1], self.checkpoint(position)
        distributed.run_on_main(partial(keep_training_inputs, self._setting.out, task))
        with checkpoint.locked():
            if known_done or checkpoint.is_usable():
                record = checkpoint.record()
            else:
                learner = self._learner_after(position - 1)
                held, meter = learner.held_bytes(), MemoryMeter(self._setting.device)
                interim = MidTaskCheckpoint(checkpoint, self._setting.checkpoint_minutes)
                with within(task.name), self._setting.reporter.training(title) as progress, meter:
                    record = learner.learn(task, progress, partial(validation_score, learner), interim)
                record.peak_bytes = held + meter.growth
                about = self._about(learner, reshaped=record.reshaped)
                if self._setting.examples == "none" and any(has_examples(s.state) for s in learner.hooks.strategies):
                    raise UserError(KEEPS_EXAMPLES)
                checkpoint.save(record, learner.changed_weights(), learner.strategy_states(), about)
                result.trained_tasks.append(task.name)
        result.trainable_parameters = max(result.trainable_parameters, record.trainable_parameters)
        result.peak_bytes = max(result.peak_bytes, record.peak_bytes)
        result.state_bytes = record.state_bytes
        for part, rates in record.learning_rates.items():
            result.learning_rates[part] = sorted({*result.learning_rates.get(part, ()), *rates})
        result.examples_seen += record.examples_seen
        result.train_seconds += record.seconds
        return record

    def _about(self, learner: Learner, *, reshaped: bool) -> dict[str, Any]:
        """All that it takes to rebuild the model at this checkpoint, besides the base model."""
        task, position = learner.run.tasks[-1], len(learner.run.tasks)
        task.kind.example_weight(self._setting.model, task.train[0])  # the outline keeps what that is relative to
        shaping = [
            part.name
            for part in learner.hooks.strategies
            if hasattr(part, "adapt_model")
            or hasattr(part, "eval_weights")
            or (reshaped and hasattr(part, "before_task") and not part.references)
        ]
        return {
            "model": self._setting.model.name,
            "model_fingerprint": self._setting.loaded_fingerprint,
            "pretraining": self._setting.pretraining,
            "new_head": self._setting.new_head,
            "strategy": self._spec.text,
            "options": self._spec.options(),
            "shaping": shaping,
            "origins": self.result.origins,
            "keeps_examples": learner.keeps_examples(),
            "export_obstacle": export_obstacle(learner),
            "outputs": plugin_outputs(learner, shaping),
            "defaults": self._setting.defaults,
            "base_files": self._setting.base_files,
            "seed": self.result.seed,
            "task": outline(task),
            "asking": asking_of(self._setting.model, task),
            "transform": task.transform,
            "held_out": bool(self._setting.held_out),
            "position": position,
            "previous": self._keys[position - 1],
        }

    def _score_all(self, position: int, log: RunLog) -> None:
        for task in self._sequence.scored:
            predictions = self._predict(position, task, "test")
            scores = score(task, task.test, predictions)
            log.scores(task.name, scores, position)
            self.result.scores.setdefault(task.name, []).append(scores[task.metrics[0].name])
            for metric, value in scores.items():
                self.result.scores_by_metric.setdefault(task.name, {}).setdefault(metric, []).append(value)
            self._predictions[task].append(predictions)
            if task.leaked:
                self._leaked[task].append(self._predict(position, task, "leaked"))
        if self._setting.diagnosis:
            self._diagnose(self._setting.diagnosis, position, log)
        log.flush()

    def _diagnose(self, diagnosis: Diagnosis, position: int, log: RunLog) -> None:
        learner = partial(self._learner_after, position, with_strategies=position > 0)
        checkpoint = self.checkpoint(position)
        with checkpoint.locked():
            measure = partial(diagnosis.measure, self.checkpoint(0), checkpoint, learner, self._predictions)
            values, self.result.layers = distributed.run_on_main(measure)
        log.diagnostics(values, position)
        for name, value in values.items():
            self.result.diagnostics.setdefault(name, [None] * len(self._keys))[position] = value

    def _predict(self, position: int, task: Task, split: str) -> Predictions | None:
        decoded_by = [self._setting.base_files] * ("text" in task.forms)  # they say where a reply ends
        checkpoint, key = self.checkpoint(position), digest(SCORING, scoring_key(task, split), *decoded_by)
        with checkpoint.locked():
            if (scored := checkpoint.scored(key)) is None:
                learner = self._learner_after(position, with_strategies=position > 0)
                started = time.perf_counter()
                predictions = predict(learner, task, getattr(task, split), probe=task in self._probes)
                scored = {"name": task.name, "predictions": predictions, "seconds": time.perf_counter() - started}
                if self._setting.examples != "none" or not has_texts(task):
                    checkpoint.save_scored(key, scored)
        self.result.eval_seconds += scored["seconds"]
        return scored["predictions"]

    def _summarise(self) -> None:
        result = self.result
        validated = [task for task in self._tasks if task.validation]
        for task in validated:
            predictions = self._predict(len(self._tasks), task, "validation")
            result.validation_scores[task.name] = score(task, task.validation, predictions)[task.metrics[0].name]
        summarise_run(result, self._sequence, self._predictions)
        links = [self.checkpoint(position).about() for position in range(1, len(self._keys))]
        result.keeps_examples, result.export_obstacle = links[-1]["keeps_examples"], links[-1]["export_obstacle"]
        shaping = [result.origins.get(name, "") for link in links for name in link["shaping"]]
        kinds = [self._setting.kind_origins.get(task.kind.name, "") for task in self._tasks]
        result.export_plugins = sorted({origin for origin in shaping + kinds if origin.endswith(".py")})

    def _learner_after(self, position: int, *, with_strategies: bool = True) -> Learner:
        if self._learner is None:
            # The untouched model's scores serve every strategy, so no strategy has a hand in them.
            strategies = self._spec.instantiate() if with_strategies else []
            self._learner = Learner(
                self._setting.model, strategies, self.result.seed, self._setting.device, self._references
            )
        learner = self._learner
        if len(learner.run.tasks) < position:
            resume(learner, self._tasks[:position], [self.checkpoint(done) for done in range(1, position + 1)])
        return learner

    def checkpoint(self, position: int) -> Checkpoint:
        return Checkpoint(self.folder if position else self._setting.out, self._keys[position])

    def _parameters(self) -> dict[str, Any]:
        result, model = self.result, self._setting.model
        return {
            **result.options,
            "strategy": result.strategy,
            "origin": {name: Path(origin).name for name, origin in result.origins.items()},
            "seed": result.seed,
            "order": " → ".join(result.order),
            "model": model.name,
            "model_fingerprint": model.fingerprint,
            "device": result.device,
            "precision": result.precision,
            "version": _versions(),
        }


@cache
def _versions() -> dict[str, str]:
    return {"clforget": __version__, "python": python_version()} | {name: version(name) for name in LIBRARIES}


def _train_options(tasks: list[Task], inherited: Sequence[Checkpoint]) -> dict[str, Any]:
    """The first task's settings, and under `tasks` the ways in which later ones differ, as they were learnt."""
    learnt = [link.about()["task"]["settings"] for link in inherited]
    first, *_ = settings = learnt + [asdict(task.settings) for task in tasks[len(learnt) :]]
    differences = {
        task.name: {key: value for key, value in own.items() if value != first[key]}
        for task, own in zip(tasks, settings, strict=True)
    }
    return {"train": {**first, "tasks": {name: own for name, own in differences.items() if own}}}

"""One run: a strategy and a seed, through one order of tasks."""

from __future__ import annotations

import gc
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from platform import python_version
from typing import TYPE_CHECKING, Any

from clforget import __version__
from clforget.errors import UserError, within
from clforget.evaluation.scoring import Predictions, predict, score, validation_score
from clforget.models.network import precision
from clforget.models.shared_weights import bytes_of
from clforget.plugin_system.strategy_spec import StrategySpec
from clforget.reporting.stats.summaries import summarise_run
from clforget.runner.artifacts import asking_of, has_texts, keep_records
from clforget.runner.check_settings import KEEPS_EXAMPLES
from clforget.runner.check_strategy import protected
from clforget.runner.diagnostics import Diagnosis
from clforget.runner.exportable import export_obstacle, plugin_outputs
from clforget.scenario.avalanche.from_benchmark import TaskSequence
from clforget.tasks.config import TrainSettings
from clforget.tasks.task import SHARED_HEAD, Task
from clforget.tracking.checkpoints.keys import (
    SCORING,
    boundary_keys,
    decoding_key,
    metric_keys,
    scoring_key,
    training_key,
)
from clforget.tracking.checkpoints.schema import CheckpointInfo
from clforget.tracking.checkpoints.store import Checkpoint, Cleaned, MidTaskCheckpoint, resume
from clforget.tracking.checkpoints.task_metadata import outline, stored_record
from clforget.tracking.folder import keep_training_inputs
from clforget.tracking.mlflow.outbox import RunLog
from clforget.tracking.results import RunResult
from clforget.training.learner import Learner, TaskRecord
from clforget.training.stored_examples import has_examples
from clforget.utils import distributed
from clforget.utils.hashing import digest
from clforget.utils.peak_memory import MemoryMeter

if TYPE_CHECKING:
    from clforget.runner.study import Study

LIBRARIES = ("torch", "transformers", "peft", "avalanche-lib", "datasets", "mlflow")
#: In bytes.
LARGE_MODEL = 2**27
COSTS = ("trainable_parameters", "state_bytes", "peak_bytes", "examples_seen", "train_seconds", "eval_seconds")


class SequenceRun:
    """Trains and scores only what the checkpoints lack, and builds no model if they lack nothing."""

    def __init__(
        self,
        study: Study,
        sequence: TaskSequence,
        order_name: str,
        spec: StrategySpec,
        seed: int,
        inherited: Sequence[str] = (),
        diagnosis: Diagnosis | None = None,
    ) -> None:
        """`inherited` are the keys of the first tasks' checkpoints, where it resumes from another run."""
        self._study, self._spec, self._diagnosis = study, spec, diagnosis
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
                **_train_options(self._tasks, [Checkpoint(study.out, k) for k in inherited]),
            },
            device=study.device.type,
            precision=precision(study.model, study.device),
            protected=protected(spec, sequence),
            is_upper_bound=any(part.rereads_tasks for part, _ in spec.parts),
            origins={part.name: study.registry.strategies.origins.get(part.name, "Python") for part, _ in spec.parts},
        )
        method = digest(spec.fingerprint(study.defaults), list(map(training_key, self._references)))
        self._keys = boundary_keys(study.model.fingerprint, study.platform, method, seed, self._tasks, inherited)
        self.result.checkpoints = self._keys[1:]
        self._inherited = len(inherited)
        #: Where its own checkpoints go. The base model's, which all runs share, is always in `out`.
        self.folder = study.out
        scored = [(task.fingerprints, task.name, metric_keys(task), decoding_key(task)) for task in sequence.scored]
        # Texts are decoded and scored otherwise than in format 1, and MLflow cannot take a score back.
        rescored = [SCORING, study.base_files] * any(map(_is_decoded, sequence.scored))
        self.result.key = digest(self._keys[-1], spec.text, order_name, scored, *rescored)

    def execute(self, name: str) -> RunResult:
        """`name` is what the run is called in MLflow and in progress lines."""
        result = self.result
        done = next((n for n in range(len(self._tasks)) if not self._is_done(n + 1)), len(self._tasks))
        with self._study.outbox.run(result.key, name, self._parameters(), done) as log:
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
                scales = {own.name: own.metrics[0].scale for own in self._sequence.scored}
                self._study.reporter.scored(
                    title, result.scores, scales, found_done=task.name not in result.trained_tasks
                )
            self._summarise()
            log.series("seen_accuracy", result.seen_accuracy)
            log.layers(result.layers)
            log.summary({**result.metrics, **{cost: getattr(result, cost) for cost in COSTS}})
        return result

    def with_records(self) -> RunResult:
        """After `execute`: write the predictions and the evidence."""
        out, texts = self._study.out, self._study.examples != "none"
        distributed.run_on_main(
            lambda: keep_records(self.result, self._sequence, self._predictions, self._leaked, out, texts=texts)
        )
        return self.result

    def _is_done(self, position: int) -> bool:
        with self.checkpoint(position).locked():
            return position <= self._inherited or self.checkpoint(position).is_usable()

    def _train(self, position: int, title: str, *, known_done: bool) -> TaskRecord:
        result, task, checkpoint = self.result, self._tasks[position - 1], self.checkpoint(position)
        distributed.run_on_main(partial(keep_training_inputs, self._study.out, task))
        with checkpoint.locked():
            if known_done or checkpoint.is_usable():
                record = checkpoint.record()
            else:
                learner = self._learner_after(position - 1)
                held, meter = learner.held_bytes(), MemoryMeter(self._study.device)
                interim = MidTaskCheckpoint(checkpoint, self._study.checkpoint_minutes)
                with within(task.name), self._study.reporter.training(title) as progress, meter:
                    record = learner.learn(task, progress, partial(validation_score, learner), interim)
                record.peak_bytes = held + meter.growth
                about = self._about(learner, record)
                if self._study.examples == "none" and any(has_examples(s.state) for s in learner.strategies):
                    raise UserError(KEEPS_EXAMPLES)
                checkpoint.save(learner.changed_weights(), learner.state_dict(), about)
                result.trained_tasks.append(task.name)
        result.trainable_parameters = max(result.trainable_parameters, record.trainable_parameters)
        result.peak_bytes = max(result.peak_bytes, record.peak_bytes)
        result.state_bytes = record.state_bytes
        for part, rates in record.learning_rates.items():
            result.learning_rates[part] = sorted({*result.learning_rates.get(part, ()), *rates})
        result.examples_seen += record.examples_seen
        result.train_seconds += record.seconds
        return record

    def _about(self, learner: Learner, record: TaskRecord) -> CheckpointInfo:
        task, position = learner.run.tasks[-1], len(learner.run.tasks)
        task.kind.example_weight(self._study.model, task.train[0])  # the outline keeps what that is relative to
        shaping = [
            part.name
            for part in learner.strategies
            if hasattr(part, "adapt_model")
            or hasattr(part, "eval_weights")
            or (record.reshaped and hasattr(part, "before_task") and not part.references)
        ]
        return {
            "model": self._study.model.name,
            "model_fingerprint": self._study.loaded_fingerprint,
            "pretraining": self._study.pretraining,
            "new_head": self._study.new_head,
            "strategy": self._spec.text,
            "options": self._spec.options(),
            "shaping": shaping,
            "origins": self.result.origins,
            "keeps_examples": learner.keeps_examples(),
            "export_obstacle": export_obstacle(learner),
            "outputs": plugin_outputs(learner, shaping),
            "defaults": self._study.defaults,
            "base_files": self._study.base_files,
            "seed": self.result.seed,
            "task": outline(task),
            "asking": asking_of(self._study.model, task),
            "transform": task.transform,
            "held_out": bool(self._study.held_out),
            "position": position,
            "previous": self._keys[position - 1],
            "record": stored_record(record),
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
        if self._diagnosis:
            with suppress(Cleaned):
                self._diagnose(self._diagnosis, position, log)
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
        heads = {learnt.head for learnt in self._tasks[:position]} | {None, SHARED_HEAD}
        if task in self._tasks and task.has_task_id and not task.uses_pretrained_head and task.head not in heads:
            return None  # its head is yet to be made
        decoded_by = [self._study.base_files] * _is_decoded(task)
        checkpoint, key = self.checkpoint(position), digest(SCORING, scoring_key(task, split), *decoded_by)
        with checkpoint.locked():
            if (scored := checkpoint.scored(key)) is None:
                if checkpoint.is_cleaned and position < len(self._tasks) and task not in self._tasks[:position]:
                    return None  # a task or probe that was added since
                learner = self._learner_after(position, with_strategies=position > 0)
                started = time.perf_counter()
                predictions = predict(learner, task, getattr(task, split), probe=task in self._probes)
                scored = {"name": task.name, "predictions": predictions, "seconds": time.perf_counter() - started}
                if self._study.examples != "none" or not has_texts(task):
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
        kinds = [self._study.registry.kinds.origins.get(task.kind.name, "") for task in self._tasks]
        result.export_plugins = sorted({origin for origin in shaping + kinds if origin.endswith(".py")})

    def _learner_after(self, position: int, *, with_strategies: bool = True) -> Learner:
        self.checkpoint(position).check_has_weights()
        if self._learner is None:
            if bytes_of(self._study.model.backbone.parameters()) > LARGE_MODEL:
                gc.collect()  # reference cycles may still hold the last run's weights
            # The base model's scores serve every strategy, so no strategy has a hand in them.
            strategies = self._spec.instantiate() if with_strategies else []
            self._learner = Learner(
                self._study.model, strategies, self.result.seed, self._study.device, self._references
            )
        learner = self._learner
        if len(learner.run.tasks) < position:
            resume(learner, self._tasks[:position], [self.checkpoint(done) for done in range(1, position + 1)])
        return learner

    def checkpoint(self, position: int) -> Checkpoint:
        return Checkpoint(self.folder if position else self._study.out, self._keys[position])

    def _parameters(self) -> dict[str, Any]:
        result, model = self.result, self._study.model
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


def _is_decoded(task: Task) -> bool:
    """Whether its scores go by the base model's small files, which say where a reply ends, and not by tokens alone."""
    return "text" in task.forms or not task.kind.has_targets


@cache
def _versions() -> dict[str, str]:
    return {"clforget": __version__, "python": python_version()} | {name: version(name) for name in LIBRARIES}


def _train_options(tasks: list[Task], inherited: Sequence[Checkpoint]) -> dict[str, Any]:
    """The first task's settings, and under `tasks` the ways in which later ones differ, as they were learnt."""
    learnt = [asdict(TrainSettings()) | link.about()["task"]["settings"] for link in inherited]  # with later keys
    first, *_ = settings = learnt + [asdict(task.settings) for task in tasks[len(learnt) :]]
    differences = {
        task.name: {key: value for key, value in own.items() if value != first[key]}
        for task, own in zip(tasks, settings, strict=True)
    }
    return {"train": {**first, "tasks": {name: own for name, own in differences.items() if own}}}

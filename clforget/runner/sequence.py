"""One run: a strategy and a seed, through one order of tasks."""

import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import partial
from itertools import takewhile
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from clforget.code_hashing import source_of
from clforget.errors import within
from clforget.hashing import digest
from clforget.models.network import precision
from clforget.models.pretrained import Pretrained
from clforget.recipe import Recipe
from clforget.reporting.progress import Reporter
from clforget.retention.scoring import Predictions, oriented, predict, score
from clforget.retention.summary import summarise
from clforget.runner.diagnosis import Diagnosis, spread
from clforget.scenario.experiences import TaskSequence
from clforget.tasks.task import SHARED_HEAD, Task
from clforget.tracking.checkpoints import Checkpoint, boundary_keys, resume, scoring_key, training_key
from clforget.tracking.files import safe_name
from clforget.tracking.mlflow_log import RunLog, Tracker
from clforget.tracking.results import RunResult, write_predictions
from clforget.training.learner import Learner, TaskRecord

COSTS = ("trainable_parameters", "state_bytes", "examples_seen", "train_seconds", "eval_seconds")
SAMPLES = 8


@dataclass(frozen=True)
class Setting:
    """What all of a command's runs share."""

    model: Pretrained
    device: torch.device
    out: Path
    tracker: Tracker
    reporter: Reporter
    diagnosis: Diagnosis | None = None


class SequenceRun:
    """Trains and scores only what the checkpoints lack, and builds no model if they lack nothing."""

    def __init__(self, setting: Setting, sequence: TaskSequence, order_name: str, recipe: Recipe, seed: int) -> None:
        self._setting, self._recipe = setting, recipe
        self._sequence, self._tasks, self._probes = sequence, sequence.tasks, sequence.probes
        self._references = [task for task in sequence.references if task.name in recipe.references()]
        self._learner: Learner | None = None
        self._predictions: dict[Task, list[Predictions | None]] = {task: [] for task in sequence.scored}
        self.result = RunResult(
            strategy=recipe.text,
            seed=seed,
            order=[task.name for task in self._tasks],
            order_name=order_name,
            options={**recipe.options(), **_train_options(self._tasks)},
            device=setting.device.type,
            precision=precision(setting.model, setting.device),
        )
        platform = f"{self.result.device} {self.result.precision}"
        method = digest(recipe.fingerprint(), list(map(training_key, self._references)))
        self._keys = boundary_keys(setting.model.fingerprint, platform, method, seed, self._tasks)
        self.result.checkpoints = self._keys[1:]
        self.untouched = self._checkpoint(0)

    def execute(self, name: str) -> RunResult:
        """`name` is what the run is called in MLflow and in progress lines."""
        result = self.result
        scored = [(task.fingerprints, task.name, _metric_keys(task), task.decoding) for task in self._sequence.scored]
        key = digest(self._keys[-1], result.strategy, result.order_name, scored)
        done = len(list(takewhile(Checkpoint.exists, map(self._checkpoint, range(1, len(self._keys))))))
        with within(name), self._setting.tracker.run(key, name, self._parameters(), done) as log:
            result.mlflow_run_id = log.run_id
            self._score_all(0, log)
            self._learner = None
            updates = 0
            for position, task in enumerate(self._tasks, 1):
                title = f"{name}, {position}/{len(self._tasks)} {task.name}"
                record = self._train(position, title)
                log.losses(record.losses, updates)
                updates += len(record.losses)
                self._score_all(position, log)
                latest = {name: series[-1] for name, series in result.scores.items()}
                self._setting.reporter.scored(title, latest, found_done=task.name not in result.trained_tasks)
            self._summarise()
            log.layers(result.layers)
            log.summary({**result.metrics, **{cost: getattr(result, cost) for cost in COSTS}})
            result.predictions = f"predictions/{safe_name(result.strategy)}-{result.seed}-{key[:8]}.jsonl"
            write_predictions(self._setting.out / result.predictions, self._prediction_rows())
        return result

    def final_model(self) -> Pretrained:
        """What the last task left, as a model to start from."""
        network = self._learner_after(len(self._tasks)).network.cpu()
        return self._setting.model.trained_further(network.backbone, network.head(SHARED_HEAD), self._keys[-1])

    def _train(self, position: int, title: str) -> TaskRecord:
        result, task, checkpoint = self.result, self._tasks[position - 1], self._checkpoint(position)
        if checkpoint.exists():
            record = checkpoint.record()
        else:
            learner = self._learner_after(position - 1)
            with within(task.name), self._setting.reporter.training(title) as progress:
                record = learner.learn(task, progress)
            about = {
                "model": self._setting.model.name,
                "strategy": self._recipe.options(),
                "seed": result.seed,
                "tasks": [{"name": done.name, "kind": done.kind.name, "head": done.head} for done in learner.run.tasks],
                "heads": {name: head.labels for name, head in learner.network.heads.items()},
                "previous": self._keys[position - 1],
            }
            checkpoint.save(record, learner.changed_weights(), learner.strategy_states(), about)
            result.trained_tasks.append(task.name)
        result.trainable_parameters = max(result.trainable_parameters, record.trainable_parameters)
        result.state_bytes = record.state_bytes
        result.examples_seen += record.examples_seen
        result.train_seconds += record.seconds
        return record

    def _score_all(self, position: int, log: RunLog) -> None:
        for task in self._sequence.scored:
            predictions = self._predict(position, task, "test")
            scores = score(task, task.test, predictions)
            log.scores(task.name, scores, position)
            self.result.scores.setdefault(task.name, []).append(scores[task.metrics[0].name])
            for metric, value in scores.items():
                self.result.scores_by_metric.setdefault(task.name, {}).setdefault(metric, []).append(value)
            self._predictions[task].append(predictions)
        if self._setting.diagnosis:
            self._diagnose(self._setting.diagnosis, position, log)

    def _diagnose(self, diagnosis: Diagnosis, position: int, log: RunLog) -> None:
        learner = partial(self._learner_after, position, with_strategies=position > 0)
        checkpoint = self._checkpoint(position)
        values, self.result.layers = diagnosis.measure(self.untouched, checkpoint, learner, self._predictions)
        log.diagnostics(values, position)
        for name, value in values.items():
            self.result.diagnostics.setdefault(name, [None] * len(self._keys))[position] = value

    def _predict(self, position: int, task: Task, split: str) -> Predictions | None:
        checkpoint, key = self._checkpoint(position), scoring_key(task, split)
        scored = checkpoint.scored(key)
        if scored is None:
            learner = self._learner_after(position, with_strategies=position > 0)
            started = time.perf_counter()
            predictions = predict(learner, task, getattr(task, split), probe=task in self._probes)
            scored = {"name": task.name, "predictions": predictions, "seconds": time.perf_counter() - started}
            checkpoint.save_scored(key, scored)
        self.result.eval_seconds += scored["seconds"]
        return scored["predictions"]

    def _summarise(self) -> None:
        result = self.result
        tasks, probes = (
            [[oriented(task, value) for value in result.scores[task.name]] for task in group]
            for group in (self._tasks, self._probes)
        )
        result.metrics = summarise(tasks, probes)
        result.samples = {task.name: self._samples(task) for task in self._sequence.scored if "text" in task.forms}
        validated = [task for task in self._tasks if task.validation]
        for task in validated:
            predictions = self._predict(len(self._tasks), task, "validation")
            result.validation_scores[task.name] = score(task, task.validation, predictions)[task.metrics[0].name]
        if validated:
            final = [oriented(task, result.validation_scores[task.name]) for task in validated]
            result.metrics["validation_average"] = fmean(value for value in final if value is not None)

    def _samples(self, task: Task) -> list[dict[str, Any]]:
        written = [predictions["text"] for predictions in self._predictions[task] if predictions]
        return [
            {
                "id": example.id,
                "prompt": str(example.input.original),
                "references": list(example.target),
                "outputs": [texts[task.test.index(example)] for texts in written],
            }
            for example in spread(task.test, SAMPLES)
        ]

    def _learner_after(self, position: int, *, with_strategies: bool = True) -> Learner:
        if self._learner is None:
            # The untouched model's scores serve every strategy, so no strategy has a hand in them.
            strategies = self._recipe.instantiate() if with_strategies else []
            self._learner = Learner(
                self._setting.model, strategies, self.result.seed, self._setting.device, self._references
            )
        learner = self._learner
        if len(learner.run.tasks) < position:
            resume(learner, self._tasks[:position], [self._checkpoint(done) for done in range(1, position + 1)])
        return learner

    def _checkpoint(self, position: int) -> Checkpoint:
        return Checkpoint(self._setting.out, self._keys[position])

    def _parameters(self) -> dict[str, Any]:
        result, model = self.result, self._setting.model
        return {
            **result.options,
            "strategy": result.strategy,
            "seed": result.seed,
            "order": " → ".join(result.order),
            "model": model.name,
            "model_fingerprint": model.fingerprint,
            "device": result.device,
            "precision": result.precision,
        }

    def _prediction_rows(self) -> Iterator[dict[str, Any]]:
        for task, series in self._predictions.items():
            for position, predictions in enumerate(series):
                for index, example in enumerate(task.test if predictions else ()):
                    row = {"name": task.name, "after": position, "id": example.id, "target": example.target}
                    for form, answers in (predictions or {}).items():
                        row |= answers[index] if form == "likelihood" else {"prediction": answers[index]}
                    yield row


def _metric_keys(task: Task) -> list[tuple[str, str, bool]]:
    """An edited metric gives other scores, which need another MLflow run."""
    return [(metric.name, source_of(metric.compute), metric.lower_is_better) for metric in task.metrics]


def _train_options(tasks: list[Task]) -> dict[str, Any]:
    """The first task's settings, and under `tasks` the ways in which later ones differ."""
    first = asdict(tasks[0].settings)
    differences = {
        task.name: {key: value for key, value in asdict(task.settings).items() if value != first[key]} for task in tasks
    }
    return {"train": {**first, "tasks": {name: own for name, own in differences.items() if own}}}

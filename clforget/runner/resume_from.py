"""`run --from`: resuming from chosen checkpoints, whose tasks the scenario need no longer have."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from clforget.errors import UserError, unknown
from clforget.plugin_system.registry import Registry
from clforget.scenario.avalanche.from_benchmark import TaskSequence
from clforget.tasks.labels import match_labels
from clforget.tasks.task import SHARED_HEAD, Task
from clforget.tracking.checkpoints.schema import TaskInfo
from clforget.tracking.checkpoints.serialization import MANIFEST
from clforget.tracking.checkpoints.store import Checkpoint
from clforget.tracking.checkpoints.task_metadata import from_outline
from clforget.tracking.results import Results, RunResult
from clforget.utils.call_syntax import parse_calls

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    """A checkpoint to resume from, and the run that made it."""

    checkpoint: Checkpoint
    strategy: str
    seed: int
    order: str | None = None
    tuned_from: str | None = None
    #: That run's `scores_by_metric`.
    scores: Mapping[str, Mapping[str, Sequence[float | None]]] = field(default_factory=dict, compare=False)

    @classmethod
    def at_end_of(cls, run: RunResult, out: Path) -> "Start":
        checkpoint = Checkpoint(out, run.checkpoints[-1])
        return cls(checkpoint, run.strategy, run.seed, run.order_name, run.tuned_from, run.scores_by_metric)

    def is_called(self, strategy: str) -> bool:
        return parse_calls(strategy) in map(parse_calls, filter(None, [self.strategy, self.tuned_from]))

    @cached_property
    def outlines(self) -> list[TaskInfo]:
        return [link.about()["task"] for link in self.checkpoint.chain()]


def find_starts(path: Path, strategies: Sequence[str], seeds: Sequence[int], after: str | None) -> list[Start]:
    """`path` is a checkpoint's folder or a command's, all of whose runs resume unless some are named."""
    if (path / MANIFEST).exists():
        checkpoint = Checkpoint(path.resolve().parents[1], path.resolve().name)
        starts = [Start(checkpoint, checkpoint.about()["strategy"], checkpoint.about()["seed"])]
    else:
        results = Results.load(path)
        starts = [Start.at_end_of(run, results.folder) for run in results.runs]
    for strategy in strategies:
        if not any(start.is_called(strategy) for start in starts):
            error = unknown("strategy", strategy, dict.fromkeys(start.strategy for start in starts))
            raise UserError(f"{error} A run resumes with the strategy that it began with.")
    if strategies:
        starts = [start for start in starts if any(map(start.is_called, strategies))]
    if absent := set(seeds) - {start.seed for start in starts}:
        raise unknown("seed", min(absent), dict.fromkeys(str(start.seed) for start in starts))
    chosen = [start for start in starts if not seeds or start.seed in seeds]
    return [replace(start, checkpoint=start.checkpoint.after(after)) for start in chosen]


def failed_before(path: Path, chosen: Sequence[Start] | None) -> list[dict[str, Any]]:
    """The runs there that cannot resume, of the `chosen` strategies or of all. The others alone would look too good."""
    failed = [] if (path / MANIFEST).exists() else Results.load(path).failed
    return [own for own in failed if chosen is None or any(start.is_called(own["strategy"]) for start in chosen)]


def continued(sequence: TaskSequence, start: Start, known: Registry, *, numbered_heads: bool) -> TaskSequence:
    """The checkpoint's tasks, and then those of `sequence` that it has not learnt."""
    described, outlines = {task.name: task for task in sequence.tasks}, start.outlines
    if any(task.has_task_id != outlines[0]["has_task_id"] for task in sequence.tasks):
        heads = "per-task" if outlines[0]["has_task_id"] else "shared"
        raise UserError(f"the checkpoint was trained with heads: {heads}. Give the scenario the same.")
    learnt = [from_outline(outline, known.kinds, known.metrics) for outline in outlines]
    tasks = [_as_learnt(described.pop(task.name), task) if task.name in described else task for task in learnt]
    for task in described.values():
        if numbered_heads and task.has_task_id and not task.uses_pretrained_head:
            task.head = str(len(tasks))
        tasks.append(task)
    if len(sharing := {task.kind.name for task in tasks if task.head == SHARED_HEAD}) > 1:
        raise UserError(f"{' and '.join(sorted(sharing))} cannot share a head. Give the checkpoint's kind.")
    if clash := {probe.name for probe in sequence.probes} & {task.name for task in learnt}:
        raise UserError(f"the checkpoint has a task called {min(clash)}. List it under tasks, or rename the probe.")
    return replace(sequence, tasks=tasks)


def restore_scores(result: RunResult, sequence: TaskSequence, start: Start) -> None:
    """A task whose test rows are gone keeps the scores that it had, for show. A final score is always measured."""
    known = min(len(start.outlines) + 1, len(sequence.tasks))
    for task in (task for task in sequence.tasks if not task.test):
        by_metric = result.scores_by_metric[task.name]
        for metric in by_metric.keys() & start.scores.get(task.name, {}):
            by_metric[metric][:known] = start.scores[task.name][metric][:known]
        result.scores[task.name] = list(by_metric[task.metrics[0].name])


def _as_learnt(task: Task, learnt: Task) -> Task:
    """The scenario's `task`, for its test rows, with the head and the labels that the checkpoint has for it."""
    if task.kind.name != learnt.kind.name:
        raise UserError(f"{task.name} was learnt as {learnt.kind.name}. Keep its kind, or give it another name.")
    task.head = learnt.head
    if task.fingerprints.get("train") == learnt.fingerprints["train"]:
        return task
    if task.train:
        log.warning("%s has other training rows than it was learnt from. To learn them, give it a new name", task.name)
    task.training_inputs = ()
    for split in ("test", "validation", "leaked"):  # held out of other rows than then, they may have been trained on
        if any(example.id.startswith("train:") for example in getattr(task, split)):
            setattr(task, split, [])
            del task.fingerprints[split]
    task.train, task.fingerprints["train"] = learnt.train, learnt.fingerprints["train"]
    task.mean_target_tokens = learnt.mean_target_tokens
    task.labels = task.labels if task.uses_pretrained_head else learnt.labels
    if task.classes and not task.uses_pretrained_head:
        targets = list({example.target for example in [*task.test, *task.validation]})
        spelt = {label: learnt.labels[index] for label, index in match_labels(targets, learnt.labels).items()}
        for examples in (task.test, task.validation):
            examples[:] = [replace(example, target=spelt.get(example.target, example.target)) for example in examples]
    return task

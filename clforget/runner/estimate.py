"""The memory and disk that a strategy will take, from a dry run of its first tasks on a model without weights."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from clforget.errors import cause_of
from clforget.models.base import Pretrained
from clforget.models.loading.hub_files import silenced
from clforget.models.network import precision
from clforget.models.quantized import QuantizedWeight
from clforget.plugin_system.strategy_spec import StrategySpec
from clforget.runner.model_loading import load_model
from clforget.runner.restoring import with_new_head
from clforget.scenario.avalanche.from_benchmark import BenchmarkReader
from clforget.scenario.avalanche.to_benchmark import build_benchmarks
from clforget.scenario.prepare import Prepared, TaskData
from clforget.tasks.task import Task
from clforget.training.learner import Learner
from clforget.utils.device import pick_device
from clforget.utils.dry_run import DryRun, tensors_in
from clforget.utils.logs import errors_only
from clforget.utils.rng import CPU

#: Later tasks are taken to add what the last of these did.
TASKS_TRIED = 3
ROWS_READ = 512


def estimates(prepared: Prepared, specs: Sequence[StrategySpec]) -> dict[str, dict[str, Any]]:
    """By strategy, the bytes of `memory` and of `disk`, or else the `cause` why there is no estimate."""
    found: dict[str, dict[str, Any]] = {spec.text: {"memory": None, "disk": None, "cause": None} for spec in specs}
    samples: dict[str, Any] = {group: list(map(_sample, getattr(prepared, group))) for group in ("tasks", "references")}
    device, dry = pick_device("auto"), DryRun()
    with _noting_failure(*found.values()), _quietly():
        benchmark = next(iter(build_benchmarks(replace(prepared, probes=[], pretraining=[], **samples)).values()))
        with dry:
            model, _ = load_model(benchmark, None, None)
        model = with_new_head(model) if prepared.scenario.model.head == "new" else model
        model.precision = precision(model, device)
        reader = BenchmarkReader(benchmark, model, {}, shared_head=False)
        for spec in specs:
            with _noting_failure(found[spec.text]):
                found[spec.text] |= _estimate(model, reader, spec.with_defaults(reader.options), dry)
    return found


def _estimate(model: Pretrained, reader: BenchmarkReader, spec: StrategySpec, dry: DryRun) -> dict[str, int]:
    sequence, peaks, sizes = reader.task_sequence(spec.train), [], []
    tasks = [_two_updates(model, task) for task in sequence.tasks[:TASKS_TRIED]]
    references = [_two_updates(model, task) for task in sequence.references]
    gc.collect()
    with dry:
        learner = Learner(model, spec.instantiate(), 0, CPU, references)
        stored = {dry.content(weight) for weight in learner.network.backbone.buffers()}
        stored |= {
            dry.content(weight) for weight in model.backbone.parameters() if not isinstance(weight, QuantizedWeight)
        }
        for task in tasks:
            dry.peak = dry.live
            learner.learn(task)
            peaks.append(dry.peak)
            weights = [
                weight
                for weight in learner.network.distinct_state().values()
                if not isinstance(weight, QuantizedWeight)
            ]
            state = tensors_in(learner.state_dict())
            new = {dry.content(tensor): tensor.nbytes for tensor in [*weights, *state]}
            sizes.append(sum(size for content, size in new.items() if content not in stored))
            stored |= new.keys()
            del weights, state
    later = len(sequence.tasks) - len(tasks)
    growth = min(max(peaks[-1] - max(peaks[:-1]), 0), sizes[-1]) if later else 0
    return {"memory": max(peaks) + later * growth, "disk": sum(sizes) + later * sizes[-1]}


def _sample(task: TaskData) -> TaskData:
    return replace(task, splits={name: rows.sample(ROWS_READ, every_label=True) for name, rows in task.splits.items()})


def _two_updates(model: Pretrained, task: Task) -> Task:
    """The optimiser's state is there from the second on. Both are on the largest batch of a shuffled epoch."""
    size = task.settings.batch_size
    order = torch.randperm(len(task.train), generator=torch.Generator().manual_seed(0)).tolist()
    batches = [[task.train[index] for index in order[start : start + size]] for start in range(0, len(order), size)]
    task.train = max(batches, key=lambda batch: sum(map(model.length, batch))) * min(task.settings.accumulate, 2)
    task.settings = replace(task.settings, updates=2, patience=None)
    return task


@contextmanager
def _noting_failure(*estimates: dict[str, Any]) -> Iterator[None]:
    """A plugin may need real values, and the model may not be at hand. The rest of the check still holds."""
    try:
        yield
    except Exception as error:
        for estimate in estimates:
            estimate["cause"] = cause_of(error)


@contextmanager
def _quietly() -> Iterator[None]:
    """What a model without weights gives rise to is no news of the real one."""
    with errors_only("clforget"), silenced(), torch.random.fork_rng(devices=[]):
        yield

"""The diagnostics that a scenario switches on: measured at each task boundary, and plotted at the end."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from clforget.evaluation import inference
from clforget.evaluation.diagnostics import geometry
from clforget.evaluation.diagnostics.layer_inspector import LayerInspector, LayerValues
from clforget.evaluation.scoring import Predictions, agreement
from clforget.reporting.plots.diagnostics import plot_geometry, plot_layers, plot_tsne
from clforget.scenario.avalanche.from_benchmark import TaskSequence
from clforget.tasks.task import Example, Task
from clforget.tracking.atomic_io import safe_name
from clforget.tracking.checkpoints.keys import SCORING, scoring_key
from clforget.tracking.checkpoints.store import Checkpoint
from clforget.tracking.ownership import writing_ours
from clforget.tracking.results import RunResult
from clforget.training.learner import Learner
from clforget.utils.hashing import digest

EXAMPLES_FOR_DAMAGE = 64
EXAMPLES_FOR_GEOMETRY = 300
FOLDER = "diagnostics"


def spread(examples: Sequence[Example], count: int) -> list[Example]:
    """At most `count`, evenly from first to last, since files are often sorted by label."""
    return [examples[index] for index in np.linspace(0, len(examples) - 1, min(count, len(examples)), dtype=int)]


class Diagnosis:
    """Like scores, its measures are kept with the checkpoints, so they can be switched on after training."""

    def __init__(self, inspector: LayerInspector, wanted: Collection[str], sequence: TaskSequence) -> None:
        """`sequence` is one order, free of any strategy's `train(…)`, so that all are measured on the same inputs."""
        self.wanted = wanted
        self._inspector = inspector
        self._sequence = sequence
        self._tested = [task for task in sequence.scored if task.test and task.kind.has_targets]

    def measure(
        self,
        untouched: Checkpoint,
        checkpoint: Checkpoint,
        learner: Callable[[], Learner],
        predictions: dict[Task, list[Predictions | None]],
    ) -> tuple[dict[str, float | None], LayerValues]:
        """The summary values at one boundary, and those of each layer."""
        values: dict[str, float | None] = {}
        layers = {}
        if "layers" in self.wanted and checkpoint.folder != untouched.folder:
            layers = self._layers(checkpoint, learner)
            values |= totals(layers)
        for task, series in predictions.items() if "agreement" in self.wanted else ():
            values[f"agreement/{task.name}"] = agreement(task, series[0], series[-1])
        for task in self._tested:
            if {"geometry", "tsne"} & set(self.wanted) and not checkpoint.has_features(_key(task)):
                checkpoint.save_features(_key(task), inference.representations(learner(), task, shown(task)))
            if "geometry" in self.wanted:
                values |= geometry_of(task, untouched.features(_key(task)), checkpoint.features(_key(task)))
        return {name: value for name, value in values.items() if value is not None}, layers

    def plot(
        self, untouched: Checkpoint, runs: Sequence[RunResult], out: Path, prefix: str, strategies: Sequence[str]
    ) -> Iterator[Path]:
        """`runs` are one order's, one for each strategy. `strategies` are those of all runs."""

        def drawn(plot: Callable[..., Path], *parts: str) -> Path:
            name = f"{FOLDER}/{'-'.join(map(safe_name, filter(None, [prefix, *parts])))}.png"
            with writing_ours(out, [name, f"{name.removesuffix('png')}pdf"]):
                return plot(out / name, strategies=strategies)

        by_quantity: dict[str, dict[str, Any]] = defaultdict(dict)
        for run in runs:
            for quantity, by_layer in run.layers.items():
                by_quantity[quantity][run.strategy] = by_layer
        after = f"after {' → '.join(runs[0].order)}"
        if by_quantity:
            layers = list(self._inspector.layers)
            yield drawn(partial(plot_layers, by_quantity, f"Layers {after}", layer_order=layers), "layers")
        for name, plot in (("geometry", plot_geometry), ("tsne", plot_tsne)):
            for task in self._tested if name in self.wanted else ():
                ends = {run.strategy: Checkpoint(out, run.checkpoints[-1]).features(_key(task)) for run in runs}
                title = f"{task.name}, {after}"
                yield drawn(partial(plot, untouched.features(_key(task)), ends, _labels(task), title), name, task.name)

    def _layers(self, checkpoint: Checkpoint, learner: Callable[[], Learner]) -> LayerValues:
        evaluators = [probe for probe in self._sequence.probes if probe.kind.has_targets] or self._sequence.tasks
        key = digest("layers", SCORING, [scoring_key(task, "test") for task in evaluators])
        if (kept := checkpoint.scored(key)) is None:
            trained = learner()
            inputs = {task.name: spread(task.test, EXAMPLES_FOR_DAMAGE) for task in evaluators}
            with trained.scoring(trained.run.tasks[-1]) as network:
                layers = self._inspector.measure(network, inputs) | trained.diagnose()
            checkpoint.save_scored(key, kept := {"layers": layers})
        return kept["layers"]


def totals(layers: LayerValues) -> dict[str, float | None]:
    """Our own quantities add up over the layers. Of a strategy's, the largest is taken."""
    added = ("intruders", "damage", "intruder_damage", "intruder_bound")
    return {
        name: sum(by_layer.values()) if name.split("/")[0] in added else max(by_layer.values(), default=None)
        for name, by_layer in layers.items()
    }


def geometry_of(task: Task, before: np.ndarray, now: np.ndarray) -> dict[str, float | None]:
    """From the representations of the examples that are `shown`."""
    labels = _labels(task)
    return {
        f"alignment/{task.name}": geometry.alignment(now, labels) if labels else None,
        f"uniformity/{task.name}": geometry.uniformity(now),
        f"drift/{task.name}": float(geometry.drift_distances(before, now).mean()),
    }


def _key(task: Task) -> str:
    return digest(task.kind.name, task.fingerprints["test"])


def shown(task: Task) -> list[Example]:
    return spread(task.test, EXAMPLES_FOR_GEOMETRY)


def _labels(task: Task) -> list[str] | None:
    return [example.target for example in shown(task)] if task.classes else None

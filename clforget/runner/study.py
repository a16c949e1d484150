"""All the runs of one command."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

from clforget.errors import within
from clforget.hashing import digest
from clforget.models.pretrained import Pretrained
from clforget.recipe import Recipe
from clforget.reporting.plot import plot_retention
from clforget.reporting.samples import write_samples
from clforget.retention.damage import LayerInspector
from clforget.runner.diagnosis import Diagnosis
from clforget.runner.sequence import SequenceRun, Setting
from clforget.scenario.experiences import BenchmarkReader, TaskSequence
from clforget.seeding import CPU
from clforget.tasks.labels import match_labels
from clforget.tasks.task import SHARED_HEAD, Task
from clforget.tracking.results import FILE, Results, RunResult
from clforget.training.learner import Learner

log = logging.getLogger(__name__)

PLOT = "retention.png"
SAMPLES = "samples.html"
PRETRAINING = "pretraining"


def run_study(
    name: str,
    setting: Setting,
    orders: Mapping[str, BenchmarkReader],
    recipes: Sequence[Recipe],
    seeds: Sequence[int],
    diagnostics: Sequence[str],
) -> Results:
    """`results.json` is rewritten as each run ends, so an interrupted command leaves those that finished."""
    first = next(iter(orders.values()))
    sequence = first.read({})
    for recipe in recipes:
        _try_out(setting.model, recipe, orders.values())
    if pretraining := first.pretraining():
        setting = replace(setting, model=_pretrained(setting, pretraining))
    inspector = LayerInspector(setting.model)
    _warn_of_an_unused_head(setting.model, sequence)
    results = Results(name, setting.model.name, [], [], {}, {}, [], setting.out)
    try:
        for order, reader in orders.items():
            if diagnostics:
                setting = replace(setting, diagnosis=Diagnosis(inspector, diagnostics, reader.read({})))
            for recipe, seed in product(recipes, seeds):
                sequence = reader.read(recipe.train)
                results.tasks += [task.name for task in sequence.tasks if task.name not in results.tasks]
                results.probes += [probe.name for probe in sequence.probes if probe.name not in results.probes]
                results.score_metrics |= {task.name: task.metrics[0].name for task in sequence.scored}
                results.scales |= {metric.name: metric.scale for task in sequence.scored for metric in task.metrics}
                details = [order] * (len(orders) > 1) + [f"seed {seed}"] * (list(seeds) != [0])
                run = SequenceRun(setting, sequence, order, recipe.with_defaults(reader.options), seed)
                results.runs.append(run.execute(", ".join([recipe.text, *details])))
                results.save()
            if setting.diagnosis:
                runs = [result for result in results.runs if result.order_name == order]
                plotted, prefix = [result for result in runs if result.seed == seeds[0]], order * (len(orders) > 1)
                _attach(setting, runs, setting.diagnosis.plot(run.untouched, plotted, setting.out, prefix))
    finally:
        if results.runs:
            files = [plot_retention(results, setting.out / PLOT), setting.out / FILE]
            if any(run.samples for run in results.runs):
                files.append(write_samples(results, setting.out / SAMPLES))
            _attach(setting, results.runs, files)
    return results


def _pretrained(setting: Setting, tasks: list[Task]) -> Pretrained:
    """The model after plain training on `tasks`, with a new head."""
    model = setting.model
    headless = model.trained_further(model.backbone, None, digest(model.fingerprint, "new head"))
    plain = Recipe(PRETRAINING, [], {})
    run = SequenceRun(replace(setting, model=headless), TaskSequence(tasks), PRETRAINING, plain, 0)
    run.execute(PRETRAINING)
    return run.final_model()


def _attach(setting: Setting, runs: Sequence[RunResult], files: Iterable[Path]) -> None:
    for file, run in product(files, runs):
        setting.tracker.attach(run.mlflow_run_id, file)


def _try_out(model: Pretrained, recipe: Recipe, orders: Iterable[BenchmarkReader]) -> None:
    """So that a misspelt target, or a task that a strategy cannot learn, is reported before anything trains."""
    strategies = recipe.instantiate()
    if any(strategy.selects_weights or hasattr(strategy, "check_task") for strategy in strategies):
        with within(f"strategy {recipe.text!r}"):
            sequences = [reader.read(recipe.train) for reader in orders]
            learner = Learner(model, strategies, 0, CPU, sequences[0].references)
            for task in (task for sequence in sequences for task in sequence.tasks):
                with within(task.name):
                    learner.check(task)


def _warn_of_an_unused_head(model: Pretrained, sequence: TaskSequence) -> None:
    sharing = [task for task in sequence.scored if task.head == SHARED_HEAD]
    labels = [label for task in sharing for label in task.labels]
    if model.own_head and labels and not any(match_labels(task.labels, model.own_head.labels) for task in sharing):
        log.warning(
            "the model's own head has the labels %s, and the data has none of them (%s). The head keeps its own "
            "and gains the data's; if they mean the same, rename them in id2label in the model's config.json",
            ", ".join(model.own_head.labels[:5]),
            ", ".join(labels[:5]),
        )

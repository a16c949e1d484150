"""All the runs of one command."""

import logging
from collections.abc import Mapping, Sequence
from itertools import product

from clforget.errors import within
from clforget.models.pretrained import Pretrained
from clforget.recipe import Recipe
from clforget.reporting.plot import plot_retention
from clforget.runner.sequence import SequenceRun, Setting
from clforget.scenario.experiences import BenchmarkReader, TaskSequence
from clforget.seeding import CPU
from clforget.tasks.labels import match_labels
from clforget.tasks.task import SHARED_HEAD
from clforget.tracking.results import FILE, Results
from clforget.training.learner import Learner

log = logging.getLogger(__name__)

PLOT = "retention.png"


def run_study(
    name: str,
    setting: Setting,
    orders: Mapping[str, BenchmarkReader],
    recipes: Sequence[Recipe],
    seeds: Sequence[int],
) -> Results:
    """`results.json` is rewritten as each run ends, so an interrupted command leaves those that finished."""
    _warn_of_an_unused_head(setting.model, next(iter(orders.values())).read({}))
    for recipe in recipes[1:]:
        _try_adapters(setting.model, recipe)
    results = Results(name, setting.model.name, [], [], {}, [], setting.out)
    try:
        for (order, reader), recipe, seed in product(orders.items(), recipes, seeds):
            sequence = reader.read(recipe.train)
            results.tasks += [task.name for task in sequence.tasks if task.name not in results.tasks]
            results.probes = [probe.name for probe in sequence.probes]
            results.score_metrics |= {task.name: task.metrics[0] for task in [*sequence.tasks, *sequence.probes]}
            details = [order] * (len(orders) > 1) + [f"seed {seed}"] * (list(seeds) != [0])
            run = SequenceRun(setting, sequence, order, recipe, seed)
            results.runs.append(run.execute(", ".join([recipe.text, *details])))
            results.save()
    finally:
        if results.runs:
            plot_retention(results, setting.out / PLOT)
            for result in results.runs:
                for file in (PLOT, FILE):
                    setting.tracker.attach(result.mlflow_run_id, setting.out / file)
    return results


def _try_adapters(model: Pretrained, recipe: Recipe) -> None:
    """So that a misspelt target is reported now, and not after the strategies before it have trained."""
    if adapters := [strategy for strategy in recipe.instantiate() if strategy.selects_weights]:
        with within(recipe.text):
            Learner(model, adapters, 0, CPU)


def _warn_of_an_unused_head(model: Pretrained, sequence: TaskSequence) -> None:
    sharing = [task for task in [*sequence.tasks, *sequence.probes] if task.head == SHARED_HEAD]
    labels = [label for task in sharing for label in task.labels]
    if model.own_head and labels and not any(match_labels(task.labels, model.own_head.labels) for task in sharing):
        log.warning(
            "the model's own head has the labels %s, and the data has none of them (%s). The head keeps its own "
            "and gains the data's; if they mean the same, rename them in id2label in the model's config.json",
            ", ".join(model.own_head.labels[:5]),
            ", ".join(labels[:5]),
        )

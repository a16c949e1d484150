"""All the runs of one command."""

from collections.abc import Mapping, Sequence
from itertools import product

from clforget.recipe import Recipe
from clforget.reporting.plot import plot_retention
from clforget.runner.sequence import SequenceRun, Setting
from clforget.scenario.experiences import BenchmarkReader
from clforget.tracking.results import FILE, Results

PLOT = "retention.png"


def run_study(
    name: str,
    setting: Setting,
    orders: Mapping[str, BenchmarkReader],
    recipes: Sequence[Recipe],
    seeds: Sequence[int],
) -> Results:
    """`results.json` is rewritten as each run ends, so an interrupted command leaves those that finished."""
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

"""The bundled `quickstart` over three seeds: its table, and the README's picture and figures."""

from functools import partial
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

from record import SEEDS, Record, spread, table

import clforget
from clforget.reporting.plots.retention import plot_retention
from clforget.tracking.results import RunResult

OF_RESULTS = ("scenario", "model", "tasks", "probes", "score_metrics", "scales")
OF_RUN = ("strategy", "seed", "order", "order_name", "device", "precision", "scores", "metrics", "trainable_parameters")
COLUMNS = {"average": "Average", "learning": "Learning", "forgetting": "Forgetting", "robustness": "Probe's change"}


def measure(seed: int) -> dict[str, Any]:
    with TemporaryDirectory() as out:
        results = clforget.run("quickstart", seeds=[seed], out=out, quiet=True)
    runs = [{name: getattr(run, name) for name in OF_RUN} for run in results.runs]
    return {name: getattr(results, name) for name in OF_RESULTS} | {"runs": runs}


def results_of(record: Record) -> clforget.Results:
    seeds = [record(f"seed {seed}", partial(measure, seed)) for seed in SEEDS]
    runs = [RunResult(**run, options={}) for seed in seeds for run in seed["runs"]]
    return clforget.Results(**seeds[0] | {"runs": runs}, folder=Path())


def tables(record: Record) -> dict[str, str]:
    results, rows, forgetting = results_of(record), [], {}
    for strategy in dict.fromkeys(run.strategy for run in results.runs):
        runs = results.select(strategy)
        values = {name: [run.metrics[name] or 0.0 for run in runs] for name in COLUMNS}
        rows.append([f"`{strategy}`", *map(spread, values.values()), f"{runs[0].trainable_parameters:,}"])
        forgetting[strategy] = f"{100 * fmean(values['forgetting']):.0f}"
    headline = (
        "Over three seeds of the demo, plain fine-tuning forgets {naive} points of accuracy. "
        "LoRA forgets {lora}, VeFA {vefa} and CoAi {coai}."
    )
    return {
        "demo": f"{table(['Accuracy, %', *COLUMNS.values(), 'Weights trained'], rows)}\n\n{record.provenance()}",
        "demo-headline": headline.format(**forgetting),
    }


def draw(record: Record, docs: Path) -> None:
    plot_retention(results_of(record), docs / "demo.png")

"""The bundled `quickstart` over three seeds: its table, and the README's picture and figures."""

from functools import partial
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

from record import SEEDS, Record, spread, table
from recorded_runs import by_strategy, kept, metric, restored

import clforget
from clforget.reporting.plots.retention import plot_retention

COLUMNS = {"average": "Average", "learning": "Learning", "forgetting": "Forgetting", "robustness": "Probe's change"}


def measure(seed: int) -> dict[str, Any]:
    with TemporaryDirectory() as out:
        return kept(clforget.run("quickstart", seeds=[seed], out=out, quiet=True))


def results_of(record: Record) -> clforget.Results:
    seeds = [record(f"seed {seed}", partial(measure, seed)) for seed in SEEDS]
    return restored(seeds[0] | {"runs": [run for seed in seeds for run in seed["runs"]]})


def tables(record: Record) -> dict[str, str]:
    rows, forgetting = [], {}
    for strategy, runs in by_strategy(results_of(record)).items():
        values = {name: metric(runs, name) for name in COLUMNS}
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

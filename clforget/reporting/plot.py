"""The retention plot: each task's and probe's score as the sequence goes on."""

import math
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from clforget.reporting.tables import by_order_and_strategy
from clforget.tasks.metrics import UNIT_SCALE
from clforget.tracking.files import replacing
from clforget.tracking.results import Results, RunResult

MOST_COLUMNS = 4
MOST_NAMED_TICKS = 10
MARKERS = "osD^vPX"


def plot_retention(results: Results, path: Path) -> Path:
    panels = [
        (order, name, strategies)
        for order, strategies in by_order_and_strategy(results).items()
        for name in next(iter(strategies.values()))[0].scores
    ]
    rows = math.ceil(len(panels) / MOST_COLUMNS)
    columns = math.ceil(len(panels) / rows)
    several_orders = len({order for order, _, _ in panels}) > 1
    # Names are the user's: a $ in one is not mathematics, and a script that the font lacks is no fault.
    with (
        rc_context({"text.parse_math": False}),
        warnings.catch_warnings(action="ignore", category=UserWarning),
    ):
        figure = Figure(figsize=(max(3.6 * columns, 6), 3.2 * rows + 0.9), layout="constrained")
        for index, (order, name, strategies) in enumerate(panels, 1):
            axes = figure.add_subplot(rows, columns, index)
            role = " (probe)" if name not in next(iter(strategies.values()))[0].order else ""
            axes.set_title(f"{order}: {name}{role}" if several_orders else name + role, fontsize=11)
            _draw(axes, name, strategies, results)
        handles, labels = figure.axes[0].get_legend_handles_labels()
        across = max(1, int(figure.get_figwidth() * 11 / (max(map(len, labels)) + 8)))
        figure.legend(handles, labels, loc="outside lower center", ncols=across, frameon=False)
        figure.suptitle(f"{results.scenario}: scores after each task (shaded where the task is trained)")
        with replacing(path) as temporary:
            figure.savefig(temporary, dpi=110)
    return path


def _draw(axes: Axes, name: str, strategies: Mapping[str, Sequence[RunResult]], results: Results) -> None:
    percent = results.scales[results.score_metrics[name]] == UNIT_SCALE
    order = next(iter(strategies.values()))[0].order
    steps = np.arange(len(order) + 1)
    for index, (strategy, seeds) in enumerate(strategies.items()):
        scores = np.array([run.scores[name] for run in seeds], dtype=float) * (100 if percent else 1)
        colour = colormaps["tab10"](index % 10)
        axes.plot(steps, scores.mean(0), marker=MARKERS[index % len(MARKERS)], ms=4, color=colour, label=strategy)
        if len(seeds) > 1:
            axes.fill_between(steps, scores.min(0), scores.max(0), color=colour, alpha=0.15, linewidth=0)
    if name in order:
        axes.axvspan(order.index(name) + 0.75, order.index(name) + 1.25, color="0.92", zorder=0)
    if len(order) <= MOST_NAMED_TICKS:
        axes.set_xticks(steps, ["as it came", *order], rotation=30, ha="right", fontsize=8)
    axes.set_xlim(-0.3, len(order) + 0.3)
    axes.set_ylabel(results.score_metrics[name] + (" (%)" if percent else ""))
    axes.grid(axis="y", alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)

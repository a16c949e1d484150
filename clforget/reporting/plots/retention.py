"""The retention plot: each task's and probe's score as the sequence goes on."""

import math
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from clforget.reporting.captions import failed_share
from clforget.reporting.colours import colours_of
from clforget.reporting.plots.axes import (
    SEEN,
    ScoreAxes,
    every_run,
    mark_steps,
    scored_names,
    series_of,
    side_by_side,
    with_one_order,
)
from clforget.reporting.plots.saving import save
from clforget.reporting.terminal import by_order_and_strategy
from clforget.tracking.results import Results, RunResult

MOST_COLUMNS = 4
PANEL = 2.4
MARKERS = "osD^vPX"


def plot_retention(results: Results, path: Path) -> Path:
    panels = [
        (order, name, strategies)
        for order, mixed in by_order_and_strategy(results).items()
        if (strategies := with_one_order(mixed))
        for name in scored_names(every_run(strategies))
    ]
    rows = math.ceil(len(panels) / MOST_COLUMNS)
    columns = math.ceil(len(panels) / rows)
    several_orders = len({order for order, _, _ in panels}) > 1
    score_axes = ScoreAxes(results)
    # Names are the user's: a $ in one is not mathematics, and a script that the font lacks is no fault.
    with (
        rc_context({"text.parse_math": False}),
        warnings.catch_warnings(action="ignore", category=UserWarning),
    ):
        names = list(dict.fromkeys(run.strategy for run in results.runs))
        failed = {failure["strategy"] for failure in results.failed}
        labels = [name + f" ({failed_share(results, name)} runs failed)" * (name in failed) for name in names]
        width = max(3.6 * columns, 6)
        across = max(1, int(width * 11 / (max(map(len, labels)) + 8)))
        # Margins in inches. A constrained layout would draw everything three times to find them.
        ticks = 0.3 + 0.035 * max(len(task) for task in [*results.tasks, "base model"]) * (len(results.tasks) <= 10)
        below = ticks + 0.15 + 0.22 * math.ceil(len(names) / across)
        height = 0.7 + rows * PANEL + (rows - 1) * (ticks + 0.35) + below
        figure = Figure(figsize=(width, height))
        edges = {"left": 0.85 / width, "right": 1 - 0.15 / width, "top": 1 - 0.7 / height, "bottom": below / height}
        figure.subplots_adjust(**edges, wspace=0.3, hspace=(ticks + 0.35) / PANEL)
        for index, (order, name, strategies) in enumerate(panels, 1):
            axes = figure.add_subplot(rows, columns, index)
            is_probe = name not in next(iter(strategies.values()))[0].order
            heading = SEEN if name is None else name + " (probe)" * is_probe
            axes.set_title(f"{order}: {heading}" if several_orders else heading, fontsize=11, y=1)
            _draw(axes, name, strategies, names, score_axes)
        lines = {line.get_label(): line for axes in figure.axes for line in axes.lines}
        drawn = {label: lines[name] for name, label in zip(names, labels, strict=True) if name in lines}
        figure.legend(drawn.values(), drawn, loc="lower center", ncols=across, frameon=False)
        title = f"{results.scenario}: scores after each task (shaded where the task is trained)"
        figure.suptitle(title, y=1 - 0.1 / height, fontsize=min(12, 125 * width / len(title)))
        save(figure, path)
    return path


def _draw(
    axes: Axes, name: str | None, strategies: Mapping[str, Sequence[RunResult]], names: list[str], score_axes: ScoreAxes
) -> None:
    order = next(iter(strategies.values()))[0].order
    steps = np.arange(len(order) + 1)
    for strategy, seeds in strategies.items():
        index = names.index(strategy)
        scores = series_of(seeds, name) * score_axes.factor(name)
        style: Any = {"color": colours_of(names)[strategy], "transform": side_by_side(axes, index, len(names))}
        axes.plot(steps, scores.mean(0), marker=MARKERS[index % len(MARKERS)], ms=4, label=strategy, **style)
        if len(seeds) > 1:
            axes.fill_between(steps, scores.min(0), scores.max(0), alpha=0.15, linewidth=0, **style)
    mark_steps(axes, name, every_run(strategies), order, fontsize=8)
    axes.set(ylim=score_axes.limits(name), ylabel=score_axes.label(name))
    axes.grid(axis="y", alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)

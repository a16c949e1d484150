"""The report's charts, as SVG to put inside the page. What is drawn for strategy `n` has the class `series-n`."""

import io
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from markupsafe import Markup
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from clforget.tracking.results import RunResult

SEEN = "all classes seen so far"
NO_SCORE = "not scored"
MOST_NAMED_TICKS = 10
LONGEST_TICK = 14
#: With more strategies than this, the seeds' ranges would hide the lines.
MOST_SHADED = 6


def colour(number: int) -> str:
    """For the strategy of that rank, from 1: ten strong colours, and then their pale ones."""
    turn, place = divmod((number - 1) % 20, 10)
    return to_hex(colormaps["tab20"](2 * place + turn))


def series_of(runs: Sequence[RunResult], name: str | None) -> np.ndarray:
    """A row for each run, with the task's or probe's scores, or without a name the accuracy on the classes seen."""
    rows = [run.seen_accuracy if name is None else run.scores.get(name) for run in runs]
    return np.array([row or [None] * (len(run.order) + 1) for row, run in zip(rows, runs, strict=True)], dtype=float)


def retention_curve(
    name: str | None, strategies: Mapping[int, Sequence[RunResult]], factor: float, label: str
) -> Markup:
    """`strategies` has the runs of one order, by their strategy's number."""
    order = next(iter(strategies.values()))[0].order
    steps = np.arange(len(order) + 1)

    def draw(axes: Axes) -> None:
        for number, runs in reversed(list(strategies.items())):
            scores = series_of(runs, name) * factor
            style: Any = {"color": colour(number), "gid": f"series-{number}"}
            axes.plot(steps, scores.mean(0), marker="o", ms=3.5, ls="-" if number <= 20 else "--", **style)
            if len(runs) > 1 and len(strategies) <= MOST_SHADED:
                axes.fill_between(steps, scores.min(0), scores.max(0), alpha=0.15, linewidth=0, **style)
        if all(np.isnan(series_of(runs, name)).all() for runs in strategies.values()):
            axes.text(0.5, 0.5, NO_SCORE, transform=axes.transAxes, ha="center")
            axes.set_yticks([])
        if name is not None and name in order:
            axes.axvspan(order.index(name) + 0.75, order.index(name) + 1.25, color="0.93", zorder=0)
        if len(order) <= MOST_NAMED_TICKS:
            ticks = [task if len(task) <= LONGEST_TICK else task[: LONGEST_TICK - 1] + "…" for task in order]
            axes.set_xticks(steps, ["base model", *ticks], rotation=25, ha="right")
        axes.set(xlim=(-0.3, len(order) + 0.3), ylabel=label)

    return _svg(3.6, 2.7, draw)


def trade_off(points: Mapping[int, tuple[float, float]], front: Sequence[int], labels: tuple[str, str]) -> Markup:
    def draw(axes: Axes) -> None:
        axes.plot(*np.transpose([points[number] for number in front]), "--", color="0.45", linewidth=1, gid="front")
        for number, point in reversed(list(points.items())):
            edge, series = "black" if number in front else "white", f"series-{number}"
            axes.plot(*point, "o", ms=13, color=colour(number), mec=edge, mew=1.2, gid=series)
            ink = "white" if (number - 1) % 20 < 10 else "black"
            axes.text(*point, str(number), ha="center", va="center_baseline", size=7.5, color=ink, gid=series)
        axes.set(xlabel=labels[0], ylabel=labels[1])
        axes.margins(0.1)
        axes.invert_yaxis()

    return _svg(5.2, 3.9, draw)


def _svg(width: float, height: float, draw: Callable[[Axes], None]) -> Markup:
    # Names are the user's: a $ in one is not mathematics, and the browser has the scripts that our font lacks.
    style = {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "clforget", "font.size": 9}
    with rc_context(style), warnings.catch_warnings(action="ignore", category=UserWarning):  # type: ignore[arg-type]
        figure = Figure(figsize=(width, height), layout="constrained")
        draw(axes := figure.add_subplot())
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(
            text := io.StringIO(), format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
        )
    drawing = "<svg" + text.getvalue().partition("<svg")[2]
    return Markup(re.sub(r'<g id="(series-\d+|front)"', r'<g class="\1"', drawing))  # matplotlib escapes all text

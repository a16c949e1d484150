"""The report's charts, as SVG to put inside the page. What is drawn for strategy `n` has the class `series-n`."""

import io
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from markupsafe import Markup
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from clforget.reporting.colours import ink_on
from clforget.reporting.plots.axes import (
    LEAST_SPAN,
    ScoreAxes,
    every_run,
    mark_steps,
    series_of,
    side_by_side,
    widened,
)
from clforget.tracking.results import RunResult

LONGEST_TICK = 14
#: With more strategies than this, the seeds' ranges would hide the lines.
MOST_SHADED = 6
#: Of the trade-off's axes, the share that one marker covers.
MARKER_SHARE = 0.045

Points = Mapping[int, tuple[float, float]]


def retention_curve(
    name: str | None, strategies: Mapping[int, Sequence[RunResult]], colours: Mapping[int, str], scores: ScoreAxes
) -> Markup:
    """`strategies` has the runs of one order, by their strategy's number."""
    order = next(iter(strategies.values()))[0].order
    steps = np.arange(len(order) + 1)

    def draw(axes: Axes) -> None:
        for number, runs in reversed(list(strategies.items())):
            values = series_of(runs, name) * scores.factor(name)
            style: Any = {"color": colours[number], "gid": f"series-{number}"}
            style["transform"] = side_by_side(axes, number - 1, len(colours))
            axes.plot(steps, values.mean(0), marker="o", ms=3.5, ls="-" if number <= 20 else "--", **style)
            if len(runs) > 1 and len(strategies) <= MOST_SHADED:
                axes.fill_between(steps, values.min(0), values.max(0), alpha=0.15, linewidth=0, **style)
        ticks = [task if len(task) <= LONGEST_TICK else task[: LONGEST_TICK - 1] + "…" for task in order]
        mark_steps(axes, name, every_run(strategies), ticks)
        axes.set(ylim=scores.limits(name), ylabel=scores.label(name))

    return _svg(3.6, 2.7, draw)


def trade_off(
    points: Points,
    front: Sequence[int],
    labels: tuple[str, str],
    colours: Mapping[int, str],
    *,
    in_percent: bool,
) -> Markup:
    bounds = (LEAST_SPAN, 100) if in_percent else (1e-3, np.inf)
    across, down = (widened(values, *bounds) for values in zip(*points.values(), strict=True))
    shown = spread_out(points, (MARKER_SHARE * np.ptp(across), MARKER_SHARE * np.ptp(down)), across)

    def draw(axes: Axes) -> None:
        axes.plot(*np.transpose([points[number] for number in front]), "--", color="0.45", linewidth=1, gid="front")
        for number, point in reversed(list(shown.items())):
            edge, series = "black" if number in front else "white", f"series-{number}"
            if point != points[number]:
                axes.plot(
                    *np.transpose([points[number], point]), ".-", color=colours[number], lw=0.8, gid=series, zorder=1
                )
            axes.plot(*point, "o", ms=13, color=colours[number], mec=edge, mew=1.2, gid=series)
            ink = ink_on(colours[number])
            axes.text(*point, str(number), ha="center", va="center_baseline", size=7.5, color=ink, gid=series)
        axes.set(xlabel=labels[0], ylabel=labels[1], xlim=across, ylim=down[::-1])

    return _svg(5.2, 3.9, draw)


def spread_out(points: Points, size: tuple[float, float], limits: tuple[float, float]) -> Points:
    """Where each marker goes. One that would cover another moves sideways, to the nearest free place."""
    placed: dict[int, tuple[float, float]] = {}
    for number, (x, y) in points.items():
        neighbours = [own[0] for own in placed.values() if abs(own[1] - y) < size[1]]
        places = sorted(
            (x + step * size[0] for step in range(-len(points), len(points) + 1)), key=lambda at: abs(at - x)
        )
        free = (at for at in places if all(abs(at - other) > 0.9 * size[0] for other in neighbours))
        placed[number] = next((at for at in free if limits[0] < at < limits[1]), x), y
    return placed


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

"""The plots that say why a model forgot: which layers changed, and how the representations moved."""

import math
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from clforget.evaluation.diagnostics import geometry
from clforget.reporting.colours import colours_of
from clforget.reporting.plots.retention import MARKERS
from clforget.reporting.plots.saving import save

BASE_MODEL = "base model"
GREY = "0.45"
MOST_COLUMNS = 4
MOST_TICKS = 40
LONGEST_TICK = 30
MOST_COLOURED_LABELS = 10
#: Of the kernel on the circle, in radians. It is the same in every panel, so that they can be compared.
BANDWIDTH = 0.1
GAPS = {"hspace": 0.1, "wspace": 0.06}
STYLE: Any = {"axes.spines.top": False, "axes.spines.right": False, "axes.titlesize": 10, "font.size": 9}


def plot_layers(
    values: Mapping[str, Mapping[str, Mapping[str, float]]],
    title: str,
    path: Path,
    layer_order: Sequence[str],
    strategies: Sequence[str] = (),
) -> Path:
    """`values[quantity][run][layer]`: a panel for each quantity, and in it a series for each run.

    Here and below, `strategies` are all that have run, whose order gives the colours.
    """
    runs = list(dict.fromkeys(run for panel in values.values() for run in panel))
    measured = dict.fromkeys(layer for panel in values.values() for series in panel.values() for layer in series)
    layers = [layer for layer in dict.fromkeys([*layer_order, *measured]) if layer in measured]
    shapes = zip(colours_of([*strategies, *runs]).items(), cycle(MARKERS))
    styles: dict[str, Any] = {run: {"color": colour, "marker": shape} for (run, colour), shape in shapes}
    step = math.ceil(len(layers) / MOST_TICKS) or 1
    with _figure(10, 2.1 * len(values) + 2.2, title, path) as figure:
        for index, (quantity, panel) in enumerate(values.items()):
            axes = figure.add_subplot(len(values), 1, index + 1, xlim=(-0.7, len(layers) - 0.3))
            for run, series in panel.items():
                points = np.reshape([(x, series[layer]) for x, layer in enumerate(layers) if layer in series], (-1, 2))
                axes.plot(*points.T, color=styles[run]["color"], linewidth=0.8, alpha=0.4)
                axes.plot(*points.T, linestyle="", ms=4.5 if len(layers) <= 60 else 2.5, **styles[run])
            _scale(axes, [value for series in panel.values() for value in series.values() if math.isfinite(value)])
            axes.set_xticks(range(0, len(layers), step), _short_names(layers)[::step], fontsize=8)
            axes.tick_params("x", labelbottom=index == len(values) - 1, labelrotation=90)
            axes.set_title(quantity, loc="left")
            axes.grid(alpha=0.2)
        _legend(figure, [(run, styles[run]) for run in runs])
    return path


def plot_geometry(
    before: np.ndarray,
    after: Mapping[str, np.ndarray],
    labels: Sequence[str] | None,
    title: str,
    path: Path,
    strategies: Sequence[str] = (),
) -> Path:
    """A column for each model. The row of same-label distances is left out if no two examples share a label."""
    colours = colours_of([*strategies, *after])
    models = [(BASE_MODEL, before, GREY), *((run, after[run], colours[run]) for run in after)]
    pairs = [] if labels is None else [geometry.same_label_distances(features, labels) for _, features, _ in models]
    drifts = [geometry.drift_distances(before, features) for _, features, _ in models]
    heights = [2.2, 0.9, 1.2, 1.2] if any(map(len, pairs)) else [2.2, 0.9, 1.2]
    with _figure(max(2.5 * len(models), 6), 1.45 * sum(heights) + 0.8, title, path) as figure:
        grid = figure.subplots(len(heights), len(models), height_ratios=heights, squeeze=False, gridspec_kw=GAPS)
        for index, ((name, features, colour), column) in enumerate(zip(models, grid.T, strict=True)):
            _draw_circle(column[0], column[1], features, colour)
            column[0].set_title(textwrap.fill(name, 24), fontweight="bold")
            column[1].set_title(_stated("uniformity", geometry.uniformity(features)))
            if labels is not None and len(pairs[index]):
                _draw_histogram(column[2], pairs, index, colour, "distance within a label")
                column[2].set_title(_stated("alignment", geometry.alignment(features, labels)))
            _draw_histogram(column[-1], drifts, index, colour, "distance from the base model")
            column[-1].set_title(_stated("mean drift", drifts[index].mean()))
    return path


def plot_tsne(
    before: np.ndarray,
    after: Mapping[str, np.ndarray],
    labels: Sequence[str] | None,
    title: str,
    path: Path,
    strategies: Sequence[str] = (),
) -> Path:
    """A panel for each run. Points take their label's colour, if the labels are few enough to tell apart."""
    names, numbers = np.unique([] if labels is None else labels, return_inverse=True)
    by_label = [f"C{number}" for number in numbers] if 1 < len(names) <= MOST_COLOURED_LABELS else None
    colours = colours_of([*strategies, *after])
    rows = math.ceil(len(after) / MOST_COLUMNS)
    columns = math.ceil(len(after) / rows)
    size = float(np.clip(4000 / len(before), 12, 40))
    with _figure(max(3.8 * columns, 6), (3.8 if columns > 1 else 5) * rows + 0.9, title, path) as figure:
        for index, (run, features) in enumerate(after.items()):
            axes = figure.add_subplot(rows, columns, index + 1, xticks=[], yticks=[])
            start, end = geometry.tsne([before, features])
            axes.scatter(start[:, 0], start[:, 1], 2 * size, facecolors="none", edgecolors=by_label or GREY, lw=0.5)
            axes.scatter(end[:, 0], end[:, 1], 0.8 * size, color=by_label or colours[run], lw=0, alpha=0.9)
            drift = _stated("mean drift", geometry.drift_distances(before, features).mean())
            axes.set_title(f"{textwrap.fill(run, 40)}\n{drift}")
            axes.spines[:].set(visible=True, color="0.8")
        keys = [(BASE_MODEL, {"color": GREY, "mfc": "none"}), ("after the run", {"color": GREY, "ms": 4})]
        keys += [(str(name), {"color": f"C{i}", "marker": "s"}) for i, name in enumerate(names) if by_label]
        _legend(figure, keys)
    return path


@contextmanager
def _figure(width: float, height: float, title: str, path: Path) -> Iterator[Figure]:
    # Names are the user's: a $ in one is not mathematics, and a script that the font lacks is no fault.
    with rc_context(STYLE | {"text.parse_math": False}), warnings.catch_warnings(action="ignore", category=UserWarning):
        figure = Figure(figsize=(width, height), layout="constrained")
        figure.suptitle(textwrap.fill(title, int(width * 10)), fontsize=12)
        yield figure
        save(figure, path)
        save(figure, path.with_suffix(".pdf"))


def _legend(figure: Figure, keys: Sequence[tuple[str, Any]]) -> None:
    handles = [Line2D([], [], linestyle="", **{"marker": "o", **style}) for _, style in keys]
    names = [textwrap.fill(name, 50) for name, _ in keys]
    across = max(1, int(figure.get_figwidth() * 13 / (min(max(map(len, names), default=0), 50) + 8)))
    figure.legend(handles, names, loc="outside lower center", ncols=across, frameon=False)


def _stated(name: str, value: float | None) -> str:
    return name if value is None else f"{name} {value:z.3f}".replace("-", "−")


def _short_names(paths: Sequence[str]) -> list[str]:
    """Without the parts that every path has, since those tell no layer from another."""
    parts = [path.split(".") for path in paths]
    shared = {part for path in parts for part in path if not part.isdigit()}.intersection(*parts)
    names = [".".join(part for part in path if part not in shared) or ".".join(path) for path in parts]
    half = LONGEST_TICK // 2
    return [name if len(name) <= LONGEST_TICK else f"{name[: half - 1]}…{name[-half:]}" for name in names]


def _scale(axes: Axes, values: Sequence[float]) -> None:
    positive = [value for value in values if value > 0]
    if not positive or max(positive) < 100 * min(positive):
        axes.update_datalim([(0, 0), (0, 0 if positive else 1)])
        axes.yaxis.set_major_locator(
            MaxNLocator(5, steps=[1, 2, 5, 10], integer=all(value % 1 == 0 for value in values))
        )
    elif len(positive) == len(values):
        axes.set_yscale("log")
    else:  # a plain log axis would hide the zeros
        lowest, highest = math.floor(math.log10(min(positive))), math.floor(math.log10(max(positive)))
        stride = math.ceil((highest - lowest) / 4)
        axes.set_yscale("symlog", linthresh=10.0**lowest, linscale=stride)
        axes.set_yticks([0, *10.0 ** np.arange(lowest, highest + 1, stride)])
    axes.autoscale(axis="y")
    axes.minorticks_off()
    axes.yaxis.set_major_formatter("{x:g}")  # the default writes powers as mathematics, which is switched off


def _draw_circle(plane: Axes, line: Axes, features: np.ndarray, colour: str) -> None:
    """Kernel density estimates in the plane and over the angle, as in Wang and Isola's figures."""
    points = geometry.on_circle(features)
    across, down = np.exp(-0.5 * ((np.linspace(-1.35, 1.35, 150)[:, None] - points.T[:, None]) / BANDWIDTH) ** 2)
    shades = LinearSegmentedColormap.from_list("density", ["white", colour])
    plane.imshow(down @ across.T, cmap=shades, vmin=0, origin="lower", extent=(-1.35, 1.35, -1.35, 1.35))
    angles = np.linspace(-np.pi, np.pi, 361)
    circle = np.column_stack([np.cos(angles), np.sin(angles)])
    plane.plot(*circle.T, color="0.6", linewidth=0.6)
    plane.set_axis_off()
    # A von Mises kernel, which wraps round at ±π.
    density = np.exp((circle @ points.T - 1) / BANDWIDTH**2).mean(1)
    line.fill_between(angles, density, color=colour, alpha=0.6, linewidth=0)
    line.set(xlim=(-np.pi, np.pi), ylim=(0, None), yticks=[], xlabel="angle")
    line.set_xticks([-np.pi, 0, np.pi], ["−π", "0", "π"])
    line.spines["left"].set_visible(False)


def _draw_histogram(axes: Axes, row: Sequence[np.ndarray], index: int, colour: str, label: str) -> None:
    """One of a row's histograms, which all have the same bins."""
    edges = np.linspace(0, 1.05 * max(0.01, *(distances.max() for distances in row)), 41)
    axes.stairs(np.histogram(row[index], edges)[0], edges, fill=True, color=colour, alpha=0.6)
    axes.axvline(row[index].mean(), color="0.2", linestyle="--", linewidth=0.8)
    axes.set(xlim=(0, edges[-1]), yticks=[], xlabel=label)
    axes.locator_params("x", nbins=4)
    axes.spines["left"].set_visible(False)

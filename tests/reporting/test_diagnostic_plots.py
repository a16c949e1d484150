import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

from clforget.evaluation.diagnostics import geometry
from clforget.reporting.plots.diagnostics import plot_geometry, plot_layers, plot_tsne

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
AWKWARD = r"_$\nonsense{$ 模型"


@pytest.fixture
def draw(monkeypatch, tmp_path):
    """Make a plot, check that it left one picture and its PDF, and give back its figure."""
    figures, save = [], Figure.savefig

    def keep(figure, path, **_):
        figures.append(figure)
        save(figure, path, dpi=30)

    def call(plot, *arguments, **options):
        path = plot(*arguments, AWKWARD, tmp_path / "plots" / "plot.png", **options)
        assert sorted(path.parent.iterdir()) == [path.with_suffix(".pdf"), path]
        with Image.open(path) as picture:
            assert np.ptp(picture) > 0
        return figures[-1]

    monkeypatch.setattr(Figure, "savefig", keep)
    return call


def features(count, seed=0):
    return np.random.default_rng(seed).normal(size=(count, 6))


def texts(artists):
    return [artist.get_text() for artist in artists]


def test_layers_follow_the_model_and_a_run_keeps_its_colour(draw):
    first, unused, last = (f"encoder.layer.{name}" for name in ["2.self.query", "2.self.key", "10.self.value"])
    values = {"intruders": {"lora": {last: 3, first: 1}, AWKWARD: {last: 0}}, "k_max": {AWKWARD: {last: 0.5}}}
    figure = draw(plot_layers, values, layer_order=[first, unused, last])
    intruders, k_max = figure.axes
    assert intruders.lines[0].get_xydata().tolist() == [[0, 1], [1, 3]]
    assert intruders.lines[-1].get_xydata().tolist() == [[1, 0]]
    assert intruders.lines[0].get_color() != intruders.lines[-1].get_color() == k_max.lines[0].get_color()
    assert texts(k_max.get_xticklabels()) == ["2.query", "10.value"]
    assert texts(figure.legends[0].texts) == ["lora", AWKWARD]


@pytest.mark.parametrize(
    ("series", "scale"),
    [([0, 0], "linear"), ([2, 30, np.nan], "linear"), ([1e-6, 0.1], "log"), ([0, 1e-6, 0.1], "symlog")],
)
def test_the_axis_suits_the_values_and_hides_none(draw, series, scale):
    (axes,) = draw(plot_layers, {"damage": {"run": dict(zip("abc", series, strict=False))}}, layer_order="abc").axes
    bottom, top = axes.get_ylim()
    assert axes.get_yscale() == scale
    assert bottom < np.nanmin(series) <= np.nanmax(series) < top
    assert not any("$" in text for text in texts(axes.get_yticklabels()))


def test_many_layers_get_few_and_short_ticks(draw):
    layers = [f"model.{index}.{'long' * 20}{index}" for index in range(200)]
    values = {"damage": {f"run {run}": dict.fromkeys(layers[run:], run) for run in range(10)}}
    ticks = texts(draw(plot_layers, values, layer_order=layers).axes[0].get_xticklabels())
    assert 10 < len(set(ticks)) == len(ticks) <= 40
    assert max(map(len, ticks)) <= 30


def test_geometry_states_each_models_values(draw):
    before, labels = features(154), [str(index % 77) for index in range(154)]
    figure = draw(plot_geometry, before, {AWKWARD: -before, "collapsed": np.ones_like(before)}, labels)
    came, flipped, collapsed = np.reshape([axes.get_title() for axes in figure.axes], (4, 3)).T.tolist()
    spread = [f"uniformity −{-geometry.uniformity(before):.3f}", f"alignment {geometry.alignment(before, labels):.3f}"]
    assert came == ["base model", *spread, "mean drift 0.000"]
    assert flipped == [AWKWARD, *spread, "mean drift 2.000"]
    assert collapsed[:3] == ["collapsed", "uniformity 0.000", "alignment 0.000"]
    assert [axes.patches[0].get_data().values.sum() for axes in figure.axes[6:]] == [77] * 3 + [154] * 3


@pytest.mark.parametrize(("count", "labels"), [(1, None), (3, ["a", "b", "c"])])
def test_geometry_has_no_alignment_row_without_a_same_label_pair(draw, count, labels):
    figure = draw(plot_geometry, features(count), {"frozen": features(count)}, labels)
    assert [axes.get_title().split()[0] for axes in figure.axes[1::2]] == ["frozen", "uniformity", "mean"]


@pytest.mark.parametrize(("count", "named"), [(2, ["label 0", "label 1"]), (77, [])])
def test_tsne_draws_the_joint_embedding_and_names_only_few_labels(draw, count, named):
    before, after = features(count), np.ones((count, 6))
    figure = draw(plot_tsne, before, {AWKWARD: after}, [f"label {index}" for index in range(count)])
    drawn = [points.get_offsets() for points in figure.axes[0].collections]
    assert np.array_equal(drawn, geometry.tsne([before, after]))
    assert texts(figure.legends[0].texts) == ["base model", "after the run", *named]


def test_tsne_has_a_panel_for_each_run(draw):
    after = {f"run {index}": features(1, index) for index in range(10)}
    figure = draw(plot_tsne, features(1), after, None)
    assert [axes.get_title().splitlines()[0] for axes in figure.axes] == list(after)

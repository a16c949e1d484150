"""What people take away: the table for a paper, the plots, and the run to ship."""

import re
import shutil
import subprocess
from pathlib import Path
from statistics import stdev

import pytest
from studies import results_of, run_of, shown, task

import clforget
from clforget import UserError
from clforget.reporting.captions import caption
from clforget.reporting.colours import PALETTE
from clforget.reporting.plots.axes import ScoreAxes, widened
from clforget.reporting.plots.charts import spread_out
from clforget.reporting.plots.retention import plot_retention
from clforget.reporting.recommendation import decide
from clforget.reporting.seeds import run_to_ship, worst_task

LONG = "lora(rank=16, alpha=16, targets='all')+nullspace_of_my_own(statistics_rank=None)"
#: Of 100 rows: the first task's right answers at the end, for each seed.
KEPT = {"naive": (40, 44, 36), LONG: (80, 90, 70), "ewc": (75, 76, 77), "joint": (95, 96, 97)}


@pytest.fixture
def results():
    tasks, probes = [task(name, ["x", "y"] * 50) for name in "ab"], [task("general_knowledge_probe", ["x", "y"] * 50)]
    runs = []
    for strategy, kept in KEPT.items():
        for seed, right in enumerate(kept):
            runs.append(
                run := run_of(strategy, tasks, probes, [[None, 98, right], [None, None, 92], [90, 89, 88]], seed)
            )
            run.is_upper_bound, run.metrics["validation_average"] = strategy == "joint", [0.7, 0.6, 0.8][seed]
    return results_of(tasks, probes, runs)


def table_of(results, **options):
    clforget.report(results, **options)
    return (results.folder / "table.tex").read_text()


def test_the_best_is_bold_and_the_bound_stands_apart(results):
    latex = table_of(results, title="Two tasks", names={LONG: "Ours & co"}, columns=["a", "forgetting"], std=True)
    _, rivals, bound = latex.partition(r"\bottomrule")[0].split(r"\midrule")
    assert r"\caption{Two tasks. " in latex and "standard deviation over 3 seeds" in latex
    spread = rf"{{\scriptstyle\,\pm\,{stdev(KEPT[LONG]):.1f}}}"
    assert (
        rivals.strip().splitlines()[0] == rf"Ours \& co & {{\boldmath$80.0{spread}$}} & {{\boldmath$18.0{spread}$}} \\"
    )
    assert rivals.count("boldmath") == 2
    assert "joint} (upper bound) & $96.0" in bound and "boldmath" not in bound


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.parametrize(
    "columns",
    [
        "",
        "difference,general_knowledge_probe,memory",
        "average,learning,forgetting,robustness,a,difference,seconds,weights",
    ],
)
def test_the_table_fits_a_two_column_page(results, columns):
    table_of(results, columns=list(filter(None, columns.split(","))))
    # The page of the ACL's template, whose columns are the narrowest in common use.
    page = r"\documentclass[11pt,twocolumn]{article}\usepackage{booktabs,tabularx}\textwidth16cm\columnsep0.6cm"
    Path("paper.tex").write_text(page + r"\begin{document}Text.\input{out/table}\end{document}")
    done = subprocess.run(["pdflatex", "-interaction=nonstopmode", "paper"], capture_output=True, text=True)
    assert done.returncode == 0 and "Overfull" not in done.stdout, done.stdout


def test_mistakes_in_the_options_are_named_and_write_nothing(results, cli):
    with pytest.raises(UserError, match="unknown column 'averge'. Did you mean 'average'"):
        clforget.report(results, columns=["averge"])
    results.save()
    assert "write STRATEGY=NAME" in cli("report", "out", "--name", "ewc(strength=1)").err
    assert not Path("out/table.tex").exists()
    assert cli("report", "out", "--name", f"{LONG}=A=B", "--columns", "average, b", "--std").status == 0
    assert "A=B & " in Path("out/table.tex").read_text()
    results.runs = [run for run in results.runs if run.seed == 0]
    with pytest.raises(UserError, match="at least two seeds"):
        clforget.report(results, std=True)


def test_validation_rows_pick_the_seed_and_the_page_shows_each_runs_worst_task(results):
    comparison = clforget.compare(results)
    shipped = run_to_ship(results, comparison.standings[LONG])
    assert shipped.seed == 2  # which is the worst on the test rows
    assert worst_task(comparison, shipped) == ("a", 0.98, 0.7)
    assert worst_task(comparison, comparison.standings["joint"].runs[0]) == ("b", 0.92, 0.92)
    section = shown(results).page.partition('id="seeds"')[2].partition("</section>")[0]
    assert section.count("<tr") == 1 + len(results.runs)
    assert "2 80.0 81.0 a 98.0 70.0" in " ".join(re.sub("<[^>]*>", " ", section).split())
    shipped.metrics["validation_average"] = None
    assert run_to_ship(results, comparison.standings[LONG]).seed == 0


@pytest.mark.plots
def test_a_strategy_keeps_its_colour_and_the_plot_comes_as_a_pdf(results):
    page = shown(results).page
    for strategy, colour in zip(KEPT, PALETTE, strict=False):  # though the page ranks them in another order
        assert re.search(rf"background: {colour};[^>]*>\d</span> {re.escape(strategy)}", page)
    pdf = (results.folder / "retention.pdf").read_bytes()
    assert pdf.startswith(b"%PDF") and b"Type3" not in pdf


def test_panels_in_percent_share_a_range_and_noise_does_not_fill_one(results):
    axes = ScoreAxes(results)
    low, high = axes.limits("general_knowledge_probe")
    assert axes.limits("a") == (low, high) and 30 < low < 36 and 98 < high < 104
    tasks, probes = [task("a", ["x", "y"] * 50)], [task("error", [1.0, 2.0], "mse")]
    axes = ScoreAxes(results_of(tasks, probes, {"naive": [[90, 91], [2.0, 2.1]]}))
    assert axes.limits("a")[1] - axes.limits("a")[0] >= 10
    assert axes.limits("error")[0] <= 0


def test_no_table_has_an_empty_column():
    tasks = [task("a", ["x", "y"] * 5), task("b", [1.0, 2.0], "mse")]
    seen = shown(results_of(tasks, [], {"naive": [[None, 9, 8], [None, None, 1.0]]}))
    assert "–" not in seen.terminal and "base model" not in seen.terminal
    assert "<th>average</th>" not in seen.page and "<th>base model</th>" not in seen.page
    assert r"Strategy & a & b \\" in seen.latex


def test_of_two_equal_strategies_the_one_that_keeps_no_examples_is_taken():
    tasks = [task("a", ["x", "y"] * 50)]
    runs = [run_of(strategy, tasks, [], [[None, 90]], 0) for strategy in ("replay", "analytic")]
    runs[0].keeps_examples = True
    results = results_of(tasks, [], runs)
    assert decide(results, clforget.compare(results)).strategy == "analytic"


def test_an_axis_in_per_cent_is_not_widened_past_100():
    low, high = widened([99.0, 100.0], 10, 100)
    assert (low, high) == pytest.approx((89.4, 100.6))


def test_a_plot_has_no_empty_panel_and_no_empty_step(monkeypatch):
    tasks = [task(name, ["x", "y"] * 50) for name in "ab"]
    results = results_of(tasks, [], [run_of("naive", tasks, [], [[None, None, None], [None, None, 92]], 0)])
    drawn = []
    monkeypatch.setattr("clforget.reporting.plots.retention.save", lambda figure, _: drawn.extend(figure.axes))
    plot_retention(results, Path("plot.png"))
    assert [(axes.get_title(), [tick.get_text() for tick in axes.get_xticklabels()]) for axes in drawn] == [
        ("b", ["a", "b"])
    ]


def test_a_small_difference_in_a_matrix_is_a_small_difference_in_shade(results):
    page = clforget.report(results).read_text()
    shades = {score: float(shade) for shade, score in re.findall(r'/ ([\d.]+)\)">([\d.]+)<', page)}
    assert shades["90.0"] - shades["88.0"] < 0.02 and shades["98.0"] - shades["40.0"] > 0.35


def test_markers_do_not_cover_each_other():
    placed = spread_out({1: (100, 0), 2: (100, 0), 3: (99.9, 0.1), 4: (100, 50)}, (1, 1), (90, 100.6))
    assert placed == {1: (100, 0), 2: (99, 0), 3: (pytest.approx(97.9), 0.1), 4: (100, 50)}


@pytest.mark.parametrize(("right", "stops"), [(100, True), (70, False)])
def test_the_caption_says_that_an_interval_stops_at_100(right, stops):
    tasks = [task("a", ["x", "y"] * 50)]
    results = results_of(tasks, [], [run_of("naive", tasks, [], [[None, right]], 0)])
    assert ("stops where its scale ends" in caption(results, clforget.compare(results))) == stops

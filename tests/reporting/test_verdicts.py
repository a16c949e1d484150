"""The report names a winner only on whole evidence, and every table says what its numbers leave out."""

import csv
import html
import json
import math
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import tiny
from studies import printed, results_of, run_of, shown, task, winner

import clforget
from clforget import UserError
from clforget.reporting.plots.retention import plot_retention
from clforget.reporting.recommendation import decide
from clforget.reporting.terminal import check_table, results_tables
from clforget.tracking.atomic_io import read_checked, write_checked

FIRST, SECOND = task("first", ["a", "b"] * 50), task("second", ["c", "d"] * 50)
GOOD, POOR = [[None, 90, 90], [None, None, 90]], [[None, 90, 30], [None, None, 90]]


def failure(strategy, seed, order="default"):
    return {"strategy": strategy, "seed": seed, "order_name": order, "cause": "diverged on 'a secret row'"}


def test_resuming_without_the_old_files_names_no_winner(scenario):
    scenario |= {"heads": "shared", "probes": []}
    old, new = ({"tasks": [own]} for own in scenario["tasks"])
    clforget.run(scenario | old, strategies=["naive", "frozen"], out="january")
    results = clforget.run(scenario | new, start="january", out="february")
    assert {value for run in results.runs for value in run.metrics.values()} == {None}
    seen = shown(results)
    assert "<h2>No winner" in seen.page and "clforget export" not in seen.page
    assert all("no final score for first" in text for text in seen.all)
    assert seen.rows["naive"]["average"] == ""
    assert float(seen.rows["naive"]["score/second"]) == results.runs[0].scores["second"][-1]


def test_a_task_whose_every_test_row_leaked_leaves_no_winner():
    data = {"first": {"test": 0, "leaked": 7, "cut": {}, "head": "0", "labels": []}}
    results = results_of([task("first", []), SECOND], [], {"naive": [[None] * 3, GOOD[1]]}, data=data)
    assert winner(results) is None
    assert all("every test row is also a training row" in text and "7 of first" in text for text in shown(results).all)


def test_strategies_must_have_had_the_same_seeds_and_orders():
    tasks = [FIRST, SECOND]
    runs = [run_of(name, tasks, [], own, seed) for name, own in [("good", GOOD), ("poor", POOR)] for seed in range(3)]
    assert winner(results_of(tasks, [], runs)) == "good"
    fewer = results_of(tasks, [], runs[2:])
    assert winner(fewer) is None
    assert all("Run good again" in text and "--seeds 0,1,2" in text for text in shown(fewer).all)
    assert winner(results_of(tasks, [], [runs[0], run_of("poor", tasks[::-1], [], POOR, order="back")])) is None
    assert winner(results_of(tasks, [], [runs[0], run_of("poor", tasks[::-1], [], POOR)])) is None
    assert winner(results_of(tasks, [], runs[:3], planned_runs=6)) is None


def test_independent_tasks_have_no_mean_until_all_are_done():
    runs = [run_of(name, [own], [], [[None, 90]], order=own.name) for own in (FIRST, SECOND) for name in "xy"]
    whole, stopped = (results_of([FIRST, SECOND], [], runs[:count], planned_runs=4) for count in (4, 3))
    assert clforget.compare(whole).standings["x"].estimates["average"].mean == pytest.approx(0.9)
    assert "average" not in clforget.compare(stopped).standings["x"].estimates


def test_failed_runs_are_shown_everywhere_and_count_against_their_strategy():
    tasks = [FIRST, SECOND]
    runs = [run_of("lucky", tasks, [], GOOD, seed) for seed in range(2)]
    runs += [run_of("steady", tasks, [], POOR, seed) for seed in range(6)]
    failed = [failure("lucky", seed) for seed in range(2, 6)] + [failure("hopeless", seed) for seed in range(6)]
    results = results_of(tasks, [], runs, failed=failed, planned_runs=18)
    seen = shown(results)
    assert "<h2>Take steady" in seen.page
    assert all("lucky failed in 4 of 6" in text and "hopeless failed in 6 of 6" in text for text in seen.all)
    assert [seen.rows[name]["failed_runs"] for name in ("steady", "lucky", "hopeless")] == ["0", "4", "6"]
    assert "secret" not in re.sub('<span class="cause">.*?</span>', "", "".join(seen.all)) and "secret" in seen.page
    assert winner(replace(results, runs=runs[:2], planned_runs=12)) is None


def test_a_failure_in_one_order_does_not_hide_that_order_for_the_others():
    tasks = [FIRST, SECOND]
    values = {("x", "easy"): GOOD, ("x", "hard"): POOR, ("y", "easy"): GOOD}
    runs = [run_of(name, tasks, [], own, order=order) for (name, order), own in values.items()]
    standings = clforget.compare(results_of(tasks, [], runs, failed=[failure("y", 0, "hard")])).standings
    assert standings["x"].estimates["average"].mean == pytest.approx((0.9 + 0.6) / 2)
    assert "average" not in standings["y"].estimates


def test_one_head_is_scored_over_all_rows_of_the_classes_seen():
    tasks = [task("large", ["a", "b"] * 150, head="shared"), task("small", ["c", "d"] * 50, head="shared")]
    results = results_of(tasks, [], {"naive": [[None, 270, 195], [None, None, 100]]})
    (run,) = results.runs
    assert run.seen_accuracy == pytest.approx([None, 0.9, 0.7375])
    by_hand = {"average": 0.825, "overall_accuracy": 0.7375, "average_incremental_accuracy": (0.9 + 0.7375) / 2}
    seen = shown(results, columns=["average", "overall", "incremental"])
    for name, value in by_hand.items():
        assert run.metrics[name] == float(seen.rows["naive"][name]) == pytest.approx(value)
        assert all(f"{100 * value:.1f}" in text for text in seen.all[:3])
    margin = float(seen.rows["naive"]["overall_accuracy high"]) - 0.7375
    assert margin == pytest.approx(1.96 * (0.7375 * 0.2625 / 400) ** 0.5, rel=0.25)
    assert "All classes seen so far" in seen.page
    assert "overall_accuracy" not in run_of("naive", [FIRST, SECOND], [], GOOD).metrics


def test_a_real_runs_curve_is_that_of_its_predictions(scenario, monkeypatch):
    tiny.write_csv(Path(scenario["tasks"][1]["data"]["test"]), tiny.text_rows(30, "cde", 77))
    results = clforget.run(scenario | {"heads": "shared"})
    (run,) = results.runs
    rows = [json.loads(line) for line in (results.folder / run.predictions).read_text().splitlines()]
    for after in (1, 2):
        hits = [r["target"] == r["prediction"] for r in rows if r["after"] == after and r["name"] in run.order[:after]]
        assert run.seen_accuracy[after] == sum(hits) / len(hits)
    drawn = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda f, path, **_: (drawn.extend(f.axes), path.touch()))
    plot_retention(results, Path("plot.png"))
    assert list(drawn[0].lines[0].get_ydata()[1:]) == pytest.approx([100 * own for own in run.seen_accuracy[1:]])


def test_the_classes_that_the_head_came_with_count_and_must_be_kept():
    new, golden = task("new", ["c", "d"] * 200, head="shared"), task("golden", ["a", "b"] * 10, head="shared")
    values = {"naive": [[None, 400], [20, 0]], "replay": [[None, 360], [20, 18]]}
    results = results_of([new], [golden], values)
    assert [run.seen_accuracy for run in results.runs] == [[1, 400 / 420], [1, 378 / 420]]
    assert winner(results) == "replay"
    assert winner(replace(results, runs=results.runs[:1])) is None
    assert winner(results_of([new], [golden], {"x": [[None, 361], [20, 16]], "y": [[None, 360], [20, 20]]})) == "y"


def test_a_gain_on_new_classes_does_not_hide_the_loss_of_the_old():
    new, golden = task("new", ["c"] * 20, head="shared"), task("golden", ["c"] * 10 + ["a"] * 10, head="shared")
    for answers, expected in [(["c"] * 20, None), (["c"] * 10 + ["a"] * 10, "naive")]:
        values = [[None, 20], [{"label": ["a"] * 20}, {"label": answers}]]
        assert winner(results_of([new], [golden], {"naive": values})) == expected


def test_a_golden_probes_rows_wait_for_a_class_that_a_later_task_brings():
    tasks = [task("early", ["b"] * 10, head="shared"), task("late", ["c"] * 10, head="shared")]
    golden = task("golden", ["a"] * 10 + ["c"] * 10, head="shared")
    run = run_of("naive", tasks, [golden], [[None, 10, 10], [None, None, 10], [10, 10, 15]])
    assert run.seen_accuracy == [1, 1, 35 / 40]


@pytest.mark.parametrize("metric", ["mae", "perplexity"])
def test_no_mean_mixes_scales(metric):
    tasks = [FIRST, task("other", [0.0, 1000.0] * 50, metric)]
    values = {"accurate": [[None, 90, 90], [None, None, 6]], "close": [[None, 90, 50], [None, None, 5]]}
    results = results_of(tasks, [], values)
    assert {value for run in results.runs for value in run.metrics.values()} == {None}
    assert winner(results) is None
    assert all("different scales" in text for text in shown(results).all)
    assert winner(results_of(tasks, [], values | {"both": [[None, 90, 91], [None, None, 4]]})) == "both"
    probed = run_of("naive", [SECOND], tasks, [[None, 80], [90, 80], [1, 2]])
    assert (probed.metrics["average"], probed.metrics["robustness"]) == (0.8, None)
    alone = [run_of("naive", [own], [], [[None, 5]], order=own.name) for own in tasks]
    assert "average" not in clforget.compare(results_of(tasks, [], alone)).standings["naive"].estimates


def test_errors_are_averaged_only_in_like_units():
    stars, marks, prices = (task(str(top), [1.0, top] * 5, "mae") for top in (5.0, 6.0, 9e5))
    assert run_of("x", [stars, marks], [], [[None, 1, 1], [None, None, 2]]).metrics["average"] == -1.5
    assert run_of("x", [stars, prices], [], [[None, 1, 1], [None, None, 2]]).metrics["average"] is None


def test_a_stored_average_across_scales_picks_no_winner():
    shutil.copytree(Path(__file__).parents[1] / "stored/format-1/out", "out")
    results = clforget.Results.load("out")
    assert "average" in clforget.compare(results).standings["replay(size=4)"].estimates
    results.score_metrics["second"], results.scales["mae"] = "mae", "mae"
    for run, ends in zip(results.runs, [(0.9, 600.0), (0.2, 599.0)], strict=True):
        kept = read_checked(results.folder / run.evidence, 1)
        kept["replicates"] |= {f"score/{name}": [end] * 51 for name, end in zip(run.order, ends, strict=True)}
        write_checked(results.folder / run.evidence, 1, kept)
    assert not any("average" in own.estimates for own in clforget.compare(results).standings.values())
    assert winner(results) is None


@pytest.mark.parametrize(("answer", "can_win"), [("taught", False), ("other", True)])
def test_a_stored_run_that_ruined_a_golden_probe_cannot_win(answer, can_win):
    shutil.copytree(Path(__file__).parents[1] / "stored/format-1/out", "out")
    results = clforget.Results.load("out")
    (best,) = results.select(winner(results))
    file, best.scores["golden"] = results.folder / best.predictions, [1.0, 0.0, 0.0]
    results.score_metrics["golden"] = "accuracy"
    # Only a probe on the tasks' own head can answer with one of their labels.
    rows = [(0, "old"), (len(best.order), {"taught": "a", "other": "older"}[answer])]
    lines = [{"name": "golden", "after": after, "target": "old", "prediction": label} for after, label in rows]
    file.write_text(file.read_text() + "".join(json.dumps(line) + "\n" for line in lines))
    for run in results.runs:
        run.scores.setdefault("golden", [1.0] * 3)
    assert winner(results) and (winner(results) == best.strategy) == can_win


def test_a_golden_probe_with_only_some_of_the_earlier_labels_names_no_winner():
    new, golden = task("new", ["d"] * 10, head="shared"), task("golden", ["a", "b"] * 5, head="shared")
    for came_with, expected in [("ab", "naive"), ("abd", "naive"), ("abc", None)]:
        about = {"test": 10, "leaked": 0, "cut": {}, "head": "shared", "head_came_with": list(came_with)}
        data = {own.name: about | {"labels": list(own.labels)} for own in (new, golden)}
        results = results_of([new], [golden], {"naive": [[None, 10], [10, 10]]}, data=data)
        assert winner(results) == expected
    assert all("labels that the head came with (c)" in text for text in shown(results).all)


def test_a_small_probe_does_not_widen_the_tasks_intervals():
    values = {"good": GOOD, "poor": POOR}
    alone = clforget.compare(results_of([FIRST, SECOND], [], values)).standings["poor"]
    probed = {name: [*own, [2, 2, 2]] for name, own in values.items()}
    beside = clforget.compare(results_of([FIRST, SECOND], [task("probe", ["p", "q"])], probed)).standings["poor"]
    assert beside.differences["average"] == alone.differences["average"]
    assert beside.estimates["score/probe"].low == pytest.approx(0.025**0.5)


def test_a_winner_that_ruined_a_probe_or_a_task_is_said_to_have():
    text = task("text", [0.0] * 20, "perplexity")
    results = results_of([FIRST], [text], {"naive": [[None, 90], [math.log(30), math.log(300)]]})
    decision = decide(results, clforget.compare(results))
    assert "forgot much of text" in decision.confidence
    assert "text's perplexity by +270.000" in " ".join(decision.reasons)
    for values, is_said in [(POOR, True), (GOOD, False)]:
        results = results_of([FIRST, SECOND], [], {"naive": values})
        assert ("forgot much of first" in decide(results, clforget.compare(results)).confidence) == is_said


def test_with_one_task_nothing_is_protected_or_measured():
    results = results_of([FIRST], [], {"ewc": [[None, 90]]})
    results.runs[0].protected = False
    assert all("Nothing was protected by ewc" in t and "Forgetting was not measured" in t for t in shown(results).all)
    probed = printed(results_tables(results_of([FIRST], [SECOND], {"ewc": [[None, 90], [90, 90]]})))
    assert "protected" not in probed and "measured" not in probed


def test_the_printed_export_command_works(scenario, cli):
    results = clforget.run(scenario | {"probes": []}, strategies=["ranpac", "replay(size=4)"], out="my results")
    for run in results.runs:
        run.metrics["validation_average"] = float(run.strategy == "ranpac")
    page = shown(results).page
    assert "<h2>Take ranpac" in page and "It cannot be exported" in page and "keeps no training examples" in page
    assert "replay(size=4), which keeps training examples" in page
    command = shlex.split(re.search("<code>clforget (export .*?)</code>", page)[1])
    assert cli(*command).status == 0
    assert command[-1] + "-2" in shown(results).page
    shutil.rmtree(results.folder / "checkpoints")
    assert "clforget export" not in shown(results).page


def test_a_plugin_from_python_is_exported_from_python(scenario):
    class Still(clforget.Strategy):
        name = "still"

        @clforget.hookimpl
        def adapt_model(self, run):
            run.backbone.requires_grad_(False)

    page = shown(clforget.run(scenario, strategies="still", plugins=[Still])).page
    call = html.unescape(re.search(r"<code>(clforget\.export.*?)</code>", page)[1])
    assert (eval(call, {"clforget": clforget, "plugins": [Still]}) / "config.json").exists()


def test_a_real_run_reports_what_was_in_effect(scenario):
    scenario |= {"tasks": scenario["tasks"][:1], "probes": [], "examples": "none"}
    seen = shown(clforget.run(scenario, strategies="ewc+train(lr=0.0625, max_length=4)"))
    assert [part for part in ("backbone: 0.0625", "100% of test", "only counted") if part not in seen.page] == []
    assert "Nothing was protected by ewc" in seen.terminal and "Forgetting was not measured" in seen.terminal


def test_the_page_shows_the_settings_and_the_data():
    data = {
        name: {"test": 100, "leaked": 0, "cut": {"train": 0.125, "test": 0.0}, "head": "shared", "labels": labels}
        for name, labels in [("first", ["good", "bad"]), ("second", ["good", "awful"])]
    }
    results = results_of([FIRST, SECOND], [], {"ewc": GOOD}, data=data)
    (run,) = results.runs
    run.learning_rates, run.origins = {"backbone": [3e-5, 0.1]}, {"ewc": "mine.py"}
    run.options = {"ewc": {"strength": 7.0}, "train": {"epochs": 2, "tasks": {"second": {"epochs": 9}}}}
    text = " ".join(re.sub("<[^>]+>", " ", shown(results).page).split())
    for part in (
        "backbone: 3e-05 to 0.1, by task or layer",
        "ewc (from mine.py) strength=7.0",
        "second: the same, but epochs=9",
    ):
        assert part in text
    assert "12.5% of train" in text and "3 classes" in text and "first, second good first bad second awful" in text


@pytest.mark.parametrize(("seeded", "words"), [(False, "not the base model's weights"), (True, "starting weights")])
def test_captions_say_what_the_seed_varied(seeded, words):
    runs = [run_of("naive", [FIRST, SECOND], [], GOOD, seed) for seed in (0, 1)]
    assert words in printed(results_tables(results_of([FIRST, SECOND], [], runs, seeded_model=seeded)))


@pytest.mark.parametrize("name", ["report.html", "table.tex", "table.csv"])
def test_a_users_file_is_never_replaced(name):
    results = results_of([FIRST, SECOND], [], {"naive": GOOD})
    Path("out", name).write_text("text,label\n")
    with pytest.raises(UserError, match=name):
        clforget.report(results)
    assert Path("out", name).read_text() == "text,label\n"
    assert len([*Path("out").glob("table.*"), *Path("out").glob("*.html")]) == 1


def test_names_stay_text_in_a_terminal_and_a_spreadsheet():
    names = ["a;=2+2;b", 'c,"+1|@d\t-3\n=4 =5 \x1b[2J']
    results = results_of(
        [task(names[0], ["x", "y"]), task(names[1], [1.0, 2.0], "mae")], [], {"naive": [[1, 1, 1]] * 2}
    )
    seen = shown(results)
    assert "\x1b" not in seen.terminal + seen.latex + seen.all[3] and r"\x1b[2J" in seen.terminal
    for separator in ",;\t| ":
        cells = [cell for row in csv.reader(seen.all[3].splitlines(), delimiter=separator) for cell in row]
        assert not [cell for cell in cells if re.match(r'[ "]*[=+@-]', cell)]


def test_check_shows_the_heads_classes_as_text(scenario):
    for split in scenario["tasks"][1]["data"].values():
        tiny.write_csv(Path(split), tiny.text_rows(12, ["b", "\x1b[31mred"], len(split)))
    text = printed([check_table(clforget.check(scenario | {"heads": "shared"}))])
    assert r"3 classes: in first: a in first, second: b in second: \x1b[31mred" in text and "\x1b" not in text


def test_examples_are_only_in_their_own_section():
    page = shown(results_of([FIRST, SECOND], [], {"naive": POOR})).page
    assert "text of first" in page
    assert "text of" not in re.sub('<section id="examples">.*?</section>', "", page, flags=re.DOTALL)

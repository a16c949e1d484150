import csv
import json
import os
import shutil
from dataclasses import replace
from statistics import fmean

import mlflow
import pytest
import tiny
from playwright.sync_api import sync_playwright

import clforget
from clforget.reporting.captions import caveats
from clforget.reporting.recommendation import decide, pareto_front
from clforget.reporting.stats.comparison import compare

TASK = "<img src=x onerror=alert(1)> & 50%_$x$"
TEXT = "<script>alert(2)</script> "
STRATEGIES = ["naive+train(lr=0.03)", "frozen"]


@pytest.fixture(scope="module")
def results(tmp_path_factory, bert_folder, store):
    folder = tmp_path_factory.mktemp("study")

    def task(name, labels):
        rows = {split: tiny.text_rows(size, labels, size) for split, size in {"train": 72, "test": 60}.items()}
        files = {
            split: tiny.write_csv(
                folder / f"{labels[0][-1]}-{split}.csv", [(TEXT + text, label) for text, label in own]
            )
            for split, own in rows.items()
        }
        return {"name": name, "data": files, "limit": {"validation": 12}}

    scenario = {
        "name": "<b>desk</b>",
        "model": bert_folder,
        "heads": "shared",
        "train": {"epochs": 2, "batch_size": 10, "head_lr": 0.05},
        "tasks": [task(TASK, ["<i>a", "b"]), task("second", ["c", "d"])],
        "probes": [task("probe", ["p", "q", "r"])],
        "orders": {"forth": [TASK, "second"], "back": ["second", TASK]},
        "diagnostics": ["agreement", "layers"],
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", store)
        patch.chdir(folder)
        return clforget.run(scenario, strategies=STRATEGIES, seeds=[0, 1], out=folder / "out")


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium: apt-get install chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--host-resolver-rules=MAP * ~NOTFOUND"])


def opened(browser, file, width):
    page, events = browser.new_page(viewport={"width": width, "height": 900}), []
    page.on("dialog", lambda dialog: (events.append(dialog.message), dialog.dismiss()))
    page.on("console", lambda message: events.append(message.text))
    page.on("request", lambda request: request.url.startswith(("file:", "data:")) or events.append(request.url))
    page.goto(file.resolve().as_uri())
    page.evaluate("document.querySelectorAll('details').forEach(part => part.open = true)")
    return page, events


def test_means_and_differences_are_those_of_the_runs(results):
    standings = compare(results.folder, baseline="frozen").standings
    for metric in ("average", "learning", "forgetting", "backward_transfer", "robustness"):
        naive, frozen = (fmean(run.metrics[metric] for run in results.select(text)) for text in STRATEGIES)
        assert standings["frozen"].estimates[metric].mean == pytest.approx(frozen)
        assert standings[STRATEGIES[0]].differences[metric].mean == pytest.approx(naive - frozen)
    assert standings["frozen"].estimates["average"].seeds == 2 and not standings["frozen"].differences


def test_an_order_that_only_some_strategies_finished_is_left_out(results):
    stopped = replace(results, runs=results.runs[:-1])
    assert compare(stopped).orders == ["forth"]
    assert decide(stopped, compare(stopped)).strategy is None
    assert "Only 7 of 8 runs finished" in caveats(stopped, compare(stopped))[0]


def test_a_strategy_is_not_distinguishable_from_itself(results):
    twins = [replace(run, strategy=text) for text in ("naive", "frozen") for run in results.select("frozen")]
    twins = replace(results, runs=twins)
    assert decide(twins, compare(twins)).confidence.startswith("Not sure: it is not distinguishable from frozen.")


@pytest.mark.parametrize("favoured", STRATEGIES)
def test_validation_rows_make_the_choice(results, favoured):
    runs = [replace(run, metrics={"validation_average": float(run.strategy == favoured)}) for run in results.runs]
    changed = replace(results, runs=runs)
    assert decide(changed, compare(changed)).strategy == favoured


def test_the_pareto_front():
    points = {1: (70, 0), 2: (90, 20), 3: (80, 25), 4: (80, 5), 5: (70, 1)}
    assert pareto_front(points) == [1, 4, 2]


def test_lost_examples_are_those_of_the_predictions(results):
    run = results.runs[0]
    rows = [json.loads(line) for line in (results.folder / run.predictions).read_text().splitlines()]
    right = [
        {r["id"] for r in rows if (r["name"], r["after"], r["prediction"]) == (TASK, n, r["target"])} for n in (1, 2)
    ]
    changed = json.loads((results.folder / run.evidence).read_text())["changes"][0]
    assert changed["worse"] == len(right[0] - right[1]) > 0
    assert {example["id"] for example in changed["examples"]} <= right[0] - right[1]


def test_the_tables_and_the_page_are_written_and_logged(results, cli):
    assert cli("report", results.folder, "--baseline", " Frozen()", "--columns", "difference").status == 0
    with (results.folder / "table.csv").open() as file:
        rows = {row["strategy"]: row for row in csv.DictReader(file)}
    gap = compare(results, baseline="frozen").standings[STRATEGIES[0]].differences["average"]
    assert float(rows[STRATEGIES[0]]["average difference low"]) == gap.low
    assert rows[STRATEGIES[0]]["average verdict"] == gap.verdict
    latex = (results.folder / "table.tex").read_text()
    assert r"\textless{}b\textgreater{}desk" in latex and r"95\% interval" in latex
    assert rf"{100 * gap.mean:+z.1f}{{\scriptstyle\,\pm\,{100 * gap.margin:.1f}}}" in latex
    logged = mlflow.MlflowClient().list_artifacts(results.runs[-1].mlflow_run_id)
    assert {"report.html", "table.csv", "table.tex"} <= {file.path for file in logged}


def test_slips_are_named(results, cli):
    assert "Did you mean 'frozen'" in cli("report", results.folder, "--baseline", "frozn").err
    assert "has no results.json" in cli("report", "nowhere").err


@pytest.mark.parametrize("count", [2, 20])
def test_in_a_browser(results, browser, count, tmp_path):
    more = [
        replace(run, strategy=f"lora(rank={n}, targets=['query', 'value'])+ewc(strength=10000.0)", mlflow_run_id="gone")
        for n in range(count - 2)
        for run in results.select("frozen")
    ]
    copy = shutil.copytree(results.folder, tmp_path / "out")
    file = clforget.report(replace(results, runs=results.runs + more, folder=copy))
    for width in (1280, 375):
        page, events = opened(browser, file, width)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.locator("#table > div tbody tr").count() == count
        assert page.locator("#curves svg").count() == 8 and page.locator("#trade-off .front").count() == 1
        assert (
            page.locator("#diagnostics img").evaluate_all("all => all.map(image => image.naturalWidth > 0)")
            == [True] * 2
        )
        assert page.locator("h1").inner_text() == "<b>desk</b>"
        assert page.locator("#curves figcaption").all_inner_texts()[:2] == ["All classes seen so far", TASK]
        assert TEXT in page.locator("#examples").inner_text()
        assert page.locator("script, b, i, img[src=x]").count() == 0 and events == []
    page.locator("#curves .key-2").hover()
    lines = [page.locator(f"#curves .series-{number}").first for number in (1, 2)]
    assert [line.evaluate("line => getComputedStyle(line).opacity") for line in lines] == ["0.1", "1"]

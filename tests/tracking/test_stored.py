"""What a release stored opens in every later one. The folders in `tests/stored` are never written again."""

import json
import shutil
from pathlib import Path

import pytest
import transformers
from safetensors.torch import load_file

import clforget

STORED = sorted(Path(__file__).parents[1].glob("stored/format-*"))


@pytest.fixture(params=STORED, ids=lambda folder: folder.name)
def results(request):
    shutil.copytree(request.param, ".", dirs_exist_ok=True)
    return clforget.Results.load("out")


def test_the_first_format_is_among_them():
    assert STORED[0].name == "format-1"


def test_it_is_read_whole_and_reported_on(results):
    kept = json.loads(Path("out/results.json").read_text())
    for run, written in zip(results.runs, kept["runs"], strict=True):
        assert written.items() <= vars(run).items()
        average = clforget.compare(results).standings[run.strategy].estimates["average"]
        assert average.mean == pytest.approx(written["metrics"]["average"])
    assert "replay(size=4)" in clforget.report("out").read_text()


def test_its_exports_give_the_answers_that_it_stored(results):
    texts = [line.split(",")[0] for line in Path("first-test.csv").read_text().splitlines()[1:]]
    for number, run in enumerate(results.runs):
        folder = clforget.export("out", strategy=run.strategy, task="first", to=f"export-{number}")
        rows = map(json.loads, (results.folder / run.predictions).read_text().splitlines())
        stored = [row["prediction"] for row in rows if (row["name"], row["after"]) == ("first", 2)]
        assert len(set(stored)) > 1
        assert [
            answer["label"] for answer in transformers.pipeline("text-classification", str(folder))(texts)
        ] == stored


def test_it_goes_on_with_its_strategies_state(results):
    for file in ("first-train.csv", "second-train.csv"):
        Path(file).unlink()
    later = clforget.run("later.yaml", start="out", out="later")
    for run, before in zip(later.runs, results.runs, strict=True):
        assert (run.trained_tasks, run.scores["first"][:3]) == (["third"], before.scores["first"])
        assert load_file(later.folder / "checkpoints" / run.checkpoints[-1] / "state.safetensors")
    assert later.runs[1].examples_seen - results.runs[1].examples_seen == 2 * (8 + 4)  # with the kept examples

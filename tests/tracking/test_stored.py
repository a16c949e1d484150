"""What a release stored opens in every later one. The folders in `tests/stored` are never written again."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import clforget
from clforget.runner.single_run import SequenceRun
from clforget.tracking.ownership import check_ours
from clforget.training.optimizer import Optimizer

STORED = Path(__file__).parents[1] / "stored"
STUDIES = ["format-1", "v1-chat", "v1-images", "v1-nullspace"]


def opened(name):
    shutil.copytree(STORED / name, ".", dirs_exist_ok=True)
    return clforget.Results.load("out") if Path("out/results.json").exists() else None


@pytest.fixture
def results():
    return opened("format-1")


@pytest.mark.parametrize("name", STUDIES)
def test_it_is_read_whole_and_reported_on(name):
    results = opened(name)
    kept = json.loads(Path("out/results.json").read_text())
    for run, written in zip(results.runs, kept["runs"], strict=True):
        assert written.items() <= vars(run).items()
        average = clforget.compare(results).standings[run.strategy].estimates["average"]
        assert average.mean == pytest.approx(written["metrics"]["average"])
    assert results.runs[-1].strategy in clforget.report("out").read_text()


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


@pytest.mark.parametrize("name", STUDIES[1:])  # the first has the keys of a build before the release
def test_the_same_command_trains_nothing_again(name):
    before = opened(name)
    again = clforget.run("scenario.yaml", out="out")
    for run, stored in zip(again.runs, before.runs, strict=True):
        assert (run.trained_tasks, run.checkpoints) == ([], stored.checkpoints)
        assert run.options["train"]["max_length"] == 128
        if name != "v1-nullspace":  # some of whose test rows are training rows, and no longer count
            assert run.scores == stored.scores
    assert not list(Path("out").glob("results-*.json"))


@pytest.mark.parametrize("name", STUDIES[1:])
def test_it_goes_on_with_the_defaults_that_it_recorded(name):
    before = opened(name)
    later = clforget.run("later.yaml", start="out", out="later")
    appended = clforget.run("later.yaml", strategies=before.runs[0].strategy, out="out")
    for run, stored in zip(later.runs, before.runs, strict=True):
        assert (run.trained_tasks, run.checkpoints[:2]) == (["third"], stored.checkpoints)
        assert run.scores["first"][-1] is not None
        for part, options in stored.options.items():
            assert options.items() <= run.options[part].items()
    assert (appended.runs[0].trained_tasks, appended.runs[0].checkpoints) == (["third"], later.runs[0].checkpoints)
    assert clforget.export("later", strategy=before.runs[0].strategy, to="model-after").exists()


def test_a_new_folder_and_an_overwritten_one_get_todays_defaults():
    opened("v1-chat")
    for place in ({"out": "new"}, {"out": "out", "overwrite": True}):
        (run,) = clforget.run("scenario.yaml", strategies="vefa+train(epochs=1)", **place).runs
        assert run.options["train"]["max_length"] is None


def test_it_resumes_inside_a_task(monkeypatch):
    opened("v1-interrupted")
    updates, step = [], Optimizer.step
    monkeypatch.setattr(Optimizer, "step", lambda self: updates.append(step(self)))
    (run,) = clforget.run("scenario.yaml", out="out").runs
    assert (run.trained_tasks, len(updates)) == (["second"], 9 - 4)
    weights = load_file(f"out/checkpoints/{run.checkpoints[-1]}/weights.safetensors")
    torch.testing.assert_close(weights, load_file("unbroken.safetensors"), atol=1e-3, rtol=1e-3)


def test_every_strategy_finds_its_checkpoints(monkeypatch):
    opened("v1-interrupted")
    stored, keys = json.loads(Path("keys.json").read_text()), {}

    def note_the_keys(study, plans, *rest):
        for plan in plans:
            run = SequenceRun(study, study.sequence(plan), plan.order, plan.spec, plan.seed)
            keys[plan.spec.text] = run.result.checkpoints[-1]

    monkeypatch.setattr("clforget.runner.run_all.run_all", note_the_keys)
    clforget.run("scenario.yaml", strategies=list(stored), out="out")
    assert keys == stored


def test_a_stored_export_is_made_again_with_the_same_weights():
    again = clforget.export(opened("v1-images"), strategy="vefa", task="first", to="again")
    torch.testing.assert_close(load_file(again / "model.safetensors"), load_file("export/model.safetensors"))


def test_a_refused_command_leaves_a_folder_its_defaults():
    opened("v1-chat")
    with pytest.raises(clforget.UserError, match="momentum"):
        clforget.run("scenario.yaml", strategies="naive+train(momentum=0.9)", out="out", overwrite=True)
    assert not any(run.trained_tasks for run in clforget.run("scenario.yaml", out="out").runs)


def test_its_plots_are_replaced_after_its_results_have_been(results):
    plots = ["retention.png", "diagnostics/layers.png"]
    Path("out/diagnostics").mkdir(exist_ok=True)
    for plot in plots:
        Path("out", plot).write_text("drawn")
    results.save()
    check_ours(results.folder, plots)

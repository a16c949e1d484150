"""A setting is applied or refused, and the results say what was in effect."""

import json
from functools import partial
from pathlib import Path

import pytest
import tiny
import torch
from mlflow import MlflowClient
from outcomes import final_weights, series, written
from sklearn.metrics import accuracy_score, balanced_accuracy_score, fbeta_score
from torch import nn

import clforget
from clforget import Metric, UserError


@pytest.fixture
def writing(scenario, tmp_path):
    """One task of generation, whose texts all have a word that must not get out."""
    data = {
        split: tiny.write_csv(tmp_path / f"{split}.csv", [(f"{n} confidential", f"confidential {n % 2}") for n in rows])
        for split, rows in {"train": range(8), "test": range(10, 14)}.items()
    }
    task = {"name": "reply", "kind": "text-generation", "data": data}
    return {"model": tiny.save_generative_model(tmp_path / "gpt2"), "tasks": [task], "train": {"epochs": 1}}


@pytest.mark.parametrize(
    ("strategy", "remedy"),
    [
        ("lora+train(lr=0.5)", r"Write lora\(lr=0.5\)"),
        ("vefa+ewc+train(weight_decay=0.1)", r"Write vefa\(weight_decay=0.1\)"),
        ("frozen+train(lr=0.5)", r"Write train\(head_lr=0.5\)"),
        ("naive+train(momentum=0.9)", "momentum is for sgd"),
        ("naive+train(epochs=3, updates=2)", "updates takes the place of epochs"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(scenario, strategy, remedy):
    with pytest.raises(UserError, match=remedy):
        clforget.run(scenario, strategies=strategy, out="out")
    assert not Path("out/checkpoints").exists()


def test_the_results_have_the_rates_in_effect_and_what_is_kept(scenario):
    lora, naive, joint = clforget.run(scenario, strategies=["lora(lr=0.02)", "naive+train(lr=1e-4)", "joint"]).runs
    assert lora.learning_rates == {"adapter": [0.02], "head": [2e-3]}
    assert naive.learning_rates == {"backbone": [1e-4], "head": [2e-3]}
    (replay,) = clforget.run(scenario, strategies="replay(size=48)").runs  # all the rows
    assert joint.state_bytes == replay.state_bytes > 0
    assert [run.keeps_examples for run in (naive, joint, replay)] == [False, True, True]


def test_a_function_makes_the_model_under_each_seed():
    def make():
        return nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 6))

    arguments = {"strategies": "naive", "train": {"epochs": 1, "lr": 1e-2}}
    benchmark, before = tiny.blobs(), torch.get_rng_state()
    results = clforget.run(benchmark, model=make, seeds=[0, 1], **arguments)
    assert results.seeded_model and torch.equal(torch.get_rng_state(), before)
    for seed, weights in enumerate(final_weights(results)):
        torch.manual_seed(seed)
        alone = clforget.run(benchmark, model=make(), seeds=[seed], out="one", **arguments)
        torch.testing.assert_close(final_weights(alone)[0], weights)
        assert not alone.seeded_model
    loaded = make()
    assert not clforget.run(benchmark, model=lambda: loaded, **arguments).seeded_model


def test_lr_covers_all_of_a_plain_module():
    def weights(**train):
        results = clforget.run(
            tiny.blobs(), model=tiny.mlp(), head="2", strategies="naive", train={"epochs": 1, **train}
        )
        return results.runs[0].learning_rates, tiny.joined(final_weights(results)[0])

    (rates, plain), (_, same), (own, other) = (
        weights(optimizer="sgd", lr=0.1, **o) for o in ({}, {"head_lr": 0.1}, {"head_lr": 1e-3})
    )
    assert (rates, own["head"]) == ({"backbone": [0.1], "head": [0.1]}, [1e-3])
    assert torch.equal(plain, same) and not torch.equal(plain, other)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (accuracy_score, balanced_accuracy_score),
        (partial(fbeta_score, beta=1, average="macro"), partial(fbeta_score, beta=9, average="macro")),
    ],
)
def test_a_metric_that_calls_another_function_is_computed_anew(scenario, before, after):
    scenario |= {"tasks": [scenario["tasks"][0] | {"metrics": ["m"], "limit": {"validation": 6}}], "probes": []}
    tiny.write_csv(Path(scenario["tasks"][0]["data"]["test"]), tiny.text_rows(12, ["a", "b", "a", "a"], 77))
    for compute in (before, after):
        results = clforget.run(scenario, strategies="frozen", plugins=[Metric("m", compute)], train={"patience": 1})
        (run,) = results.runs
        rows = [json.loads(line) for line in (results.folder / run.predictions).read_text().splitlines()]
        right = compute(*([row[key] for row in rows] for key in ("target", "prediction")))
        assert clforget.compare(results).standings["frozen"].estimates["average"].mean == pytest.approx(right)
        assert run.trained_tasks == ["first"]


def test_validation_errors_are_logged_as_measured(scenario, tmp_path):
    data = {"train": tiny.write_csv(tmp_path / "numbers.csv", tiny.text_rows(40, [1.0, 3.0]))}
    task = {"name": "size", "kind": "text-regression", "data": data, "metrics": "mse", "limit": {"validation": 6}}
    (run,) = clforget.run(scenario | {"tasks": [task]}, strategies="frozen", train={"patience": 1}).runs
    logged = [value for _, value in series(MlflowClient(), run, "validation/size")]
    assert min(logged) == pytest.approx(run.validation_scores["size"]) and min(logged) > 0


def test_generation_that_blows_up_in_its_last_update_diverges(writing):
    with pytest.raises(clforget.RunsFailed, match="diverged"):
        clforget.run(writing, strategies="naive+train(lr=30, updates=1, warmup=0)")


def test_one_setting_keeps_texts_out_of_the_results_folder(writing):
    def files_with_text(folder):
        return [file for file in Path(folder).rglob("*") if file.is_file() and b"confidential" in file.read_bytes()]

    (usual,) = clforget.run(writing, out="usual").runs
    (run,) = clforget.run(writing | {"examples": "none"}, out="none").runs
    clforget.report("none")
    assert files_with_text("usual") and not files_with_text("none")
    assert run.scores == usual.scores
    with pytest.raises(UserError, match="stores training examples"):
        clforget.run(writing | {"examples": "none"}, strategies="replay", out="none")


@pytest.mark.parametrize("pretrained", [False, True])
def test_a_new_head_takes_the_place_of_the_one_that_the_model_came_with(scenario, tmp_path, pretrained):
    scenario["pretraining"] = [scenario["probes"].pop()] * pretrained
    model = {"id": tiny.save_text_model(tmp_path / "classifier", labels=["old", "older"]), "head": "new"}
    results = clforget.run(scenario | {"model": model, "heads": "shared"}, strategies="frozen")
    config = json.loads((clforget.export(results, to="model") / "config.json").read_text())
    assert list(config["id2label"].values()) == ["a", "b", "c", "d", "e"]


def test_names_stay_text_in_the_terminal(scenario, cli):
    assert "clforget run 'a; echo hi.yaml'" in cli("new", "scenario", "a; echo hi").out
    scenario["tasks"][0]["name"] = "red\x1b[31m"
    for done in (
        cli("run", written(scenario), "-s", "frozen"),
        cli("run", written(scenario), "--set", "tasks.0.input=no"),
    ):
        assert "red\\x1b[31m" in done.err and "\x1b" not in done.out + done.err


def test_rows_that_do_not_count_are_answered_in_their_places(scenario):
    rows = tiny.text_rows(12, ["a", "b"], 99)
    rows[9] = tiny.text_rows(24, ["a", "b"], 25)[1]  # a training row
    tiny.write_csv(Path(scenario["tasks"][0]["data"]["test"]), rows)
    results = clforget.run(scenario, strategies="frozen")
    answers = map(json.loads, (results.folder / results.runs[0].predictions).read_text().splitlines())
    marks = [(row["id"], "leaked" in row) for row in answers if (row["name"], row["after"]) == ("first", 1)]
    assert marks == [(f"test:{line}", line == 11) for line in range(2, 14)]


def test_the_message_of_a_failure_keeps_no_text_in_the_folder_either(writing):
    class Quoting(clforget.Strategy):
        name = "quoting"

        @clforget.hookimpl
        def before_task(self, task):
            raise ValueError(task.train[0].target)

    with pytest.raises(clforget.RunsFailed, match="confidential"):
        clforget.run(writing | {"examples": "none"}, strategies=["naive", "quoting"], plugins=[Quoting], out="out")
    assert "before_task" in Path("out/failures/quoting.txt").read_text()
    assert not [file for file in Path("out").rglob("*") if file.is_file() and b"confidential" in file.read_bytes()]


def test_a_users_samples_page_stops_the_command_before_it_trains(writing):
    Path("samples.html").write_text("mine")
    with pytest.raises(UserError, match=r"samples\.html is not clforget's"):
        clforget.run(writing, out=".")
    assert not Path("checkpoints").exists()


def test_replies_are_written_anew_once_the_model_ends_them_elsewhere(writing):
    def replies():
        return [sample["outputs"][-1] for sample in clforget.run(writing, strategies="naive").runs[0].samples["reply"]]

    assert all(replies())
    settings = json.loads((file := Path(writing["model"], "generation_config.json")).read_text())
    every_token = range(json.loads(file.with_name("config.json").read_text())["vocab_size"])
    file.write_text(json.dumps(settings | {"eos_token_id": [settings["eos_token_id"], *every_token]}))
    assert not any(replies())

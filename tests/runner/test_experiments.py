"""Whole runs with generative and zero-shot models, independent tasks, pretraining and diagnostics."""

import json
from pathlib import Path

import pytest
import tiny
import torch
from mlflow import MlflowClient
from safetensors.torch import load_file

import clforget

DIGITS = {"data": {"builtin": "digits"}, "limit": {"train": 40, "test": 20}}


@pytest.fixture
def writing(tmp_path):
    def data(name, labels):
        rows = {"train": tiny.text_rows(32, labels, 1), "test": tiny.text_rows(8, labels, 2)}
        return {split: tiny.write_csv(tmp_path / f"{name}-{split}.csv", rows[split]) for split in rows}

    general = {"kind": "language-modeling", "data": data("general", "abcdef")}
    return {
        "name": tmp_path.name,
        "model": tiny.save_generative_model(tmp_path / "gpt2"),
        "train": {"epochs": 1, "batch_size": 8, "lr": 1e-2},
        "tasks": [
            {"name": "write", "kind": "text-generation", "data": data("write", ["yes", "<b>"])},
            {"name": "sort", "data": data("sort", "xyz")},
        ],
        "probes": [
            {"name": "text", **general},
            {"name": "quiz", "kind": "multiple-choice", "data": data("quiz", "xy")},
        ],
        "references": [{"name": "general", **general}],
    }


def test_a_generative_model_learns_to_write_labels_and_its_samples_show_it(writing, cli):
    writing["tasks"][0] |= {"metrics": ["exact_match", "ROUGE-L", "perplexity"], "train": {"epochs": 25}}
    Path("writing.yaml").write_text(json.dumps(writing))
    done = cli("run", "writing.yaml", "--out", "out")
    (run,) = clforget.Results.load("out").runs
    assert run.scores["write"][:2] == [0, 1]
    assert run.scores["sort"][:2] == [None, None]
    assert None not in run.scores["text"] + run.scores["quiz"]

    after = run.scores["text"][-1]
    assert run.metrics["robustness"] is None  # a perplexity and an accuracy have no mean
    assert f"{after:.3f}" in done.out
    assert [sample["outputs"][1] for sample in run.samples["write"]] == ["yes", "<b>"] * 4
    page = Path("out/samples.html").read_text()
    assert "&lt;b&gt;" in page
    assert "<b>" not in page
    assert "samples.html" not in [file.path for file in MlflowClient().list_artifacts(run.mlflow_run_id)]
    first = json.loads(Path("out", run.predictions).read_text().splitlines()[0])
    assert {"prediction", "nll", "tokens"} <= first.keys()


def test_a_reference_is_part_of_the_checkpoints_of_those_that_read_it(writing):
    strategies = ["naive", "ewc(protect='general')"]
    naive, protected = clforget.run(writing, strategies=strategies, out="out").runs
    moved = [abs(run.scores["text"][1] - run.scores["text"][0]) for run in (naive, protected)]
    assert moved[1] < moved[0] / 2
    again = clforget.run(writing, strategies=strategies, out="out", overrides={"references.0.limit.train": 9})
    assert [run.trained_tasks for run in again.runs] == [[], ["write", "sort"]]
    with pytest.raises(clforget.UserError, match="Did you mean 'general'"):
        clforget.run({**writing, "model": "never loaded"}, strategies=["ewc(protect='generl')"])


def test_other_decoding_is_scored_anew_without_training(writing):
    (greedy,) = clforget.run(writing, out="out").runs
    (short,) = clforget.run(writing, out="out", overrides={"tasks.write.generate.max_new_tokens": 1}).runs
    assert short.trained_tasks == []
    assert len(short.samples["write"][0]["outputs"][0]) < len(greedy.samples["write"][0]["outputs"][0])


def test_a_masked_probe_can_be_added_to_a_finished_classifier(scenario, tmp_path):
    scenario["model"] = tiny.save_masked_model(tmp_path / "masked")
    clforget.run(scenario, strategies=["naive"])
    scenario["probes"][0]["kind"] = "language-modeling"
    frozen, naive = clforget.run(scenario, strategies=["frozen", "naive"]).runs
    assert naive.trained_tasks == []
    assert len(set(frozen.scores["probe"])) == 1
    assert len(set(naive.scores["probe"])) == 3


def test_independent_tasks_start_afresh_and_probe_one_another(tmp_path, cli):
    scenario = {
        "model": tiny.save_dual_encoder(tmp_path / "clip"),
        "independent": True,
        "probe_others": True,
        "train": {"updates": 7},
        "defaults": {"kind": "zero-shot-classification", **DIGITS},
        "tasks": [{"name": "plain"}, {"name": "turned", "transform": "rotate", "options": {"vefa": {"lr": 0.5}}}],
    }
    Path("each.yaml").write_text(json.dumps(scenario))
    assert "each task alone" in cli("run", "each.yaml", "-s", "vefa", "--out", "out").out
    plain, turned = clforget.Results.load("out").runs
    assert (plain.learning_rates["adapter"], turned.learning_rates["adapter"]) == ([1e-2], [0.5])
    assert plain.examples_seen == 40 + 40 + 16
    assert turned.metrics["robustness"] == turned.scores["plain"][1] - plain.scores["plain"][0]

    alone = {**scenario, "independent": False, "tasks": [{"name": "turned", "transform": "rotate"}]}
    assert clforget.run(alone, strategies="vefa(lr=0.5)", out="alone").runs[0].checkpoints == turned.checkpoints


def test_strategies_start_from_what_pretraining_left(tmp_path):
    scenario = {
        "model": tiny.save_image_model(tmp_path / "resnet", "resnet", labels=["cat", "dog"]),
        "heads": "shared",
        "defaults": {"kind": "image-classification", **DIGITS},
        "pretraining": [{"name": "all", "limit": {"train": 300}, "train": {"epochs": 4, "lr": 2e-2, "head_lr": 2e-2}}],
        "tasks": [{"name": "low", "where": {"label": [0, 1]}, "train": {"head_lr": 0}}],
        "probes": [{"name": "high", "head": "model", "where": {"label": [6, 7]}}],
    }
    (run,) = clforget.run(scenario, strategies=["frozen"], out="out").runs
    assert run.scores["high"][0] == run.scores["high"][1] > 0.3
    about = json.loads((clforget.export("out", to="model") / "clforget.json").read_text())
    assert about["labels"] == list("0123456789")
    (again,) = clforget.run(scenario, strategies=["frozen"], out="out").runs
    assert (again.trained_tasks, again.scores) == ([], run.scores)


def test_diagnostics_can_be_switched_on_after_training(scenario, bert):
    strategies = ["frozen+train(max_length=8)", "vefa"]
    clforget.run(scenario, strategies=strategies, out="out")
    frozen, vefa = clforget.run({**scenario, "diagnostics": "all"}, strategies=strategies, out="out").runs
    assert vefa.trained_tasks == []
    assert (frozen.diagnostics["agreement/probe"], frozen.diagnostics["drift/probe"]) == ([1, 1, 1], [0, 0, 0])
    assert frozen.layers == {}
    assert vefa.diagnostics["drift/probe"][2] > 0

    path = "encoder.layer.1.attention.self.value"
    k = load_file(Path("out/checkpoints", vefa.checkpoints[-1], "weights.safetensors"))[f"backbone.{path}.k"]
    layer, inputs = bert.backbone.get_submodule(path), []
    with layer.register_forward_pre_hook(lambda _, x: inputs.append(x[0][0])):
        for encoded in tiny.encode(bert, [text for text, _ in tiny.text_rows(12, "pqrs", 15)], 128):
            bert.backbone(torch.tensor(encoded.sequences[0].ids)[None])
    x, delta = torch.cat(inputs), layer.weight * k
    assert vefa.layers["k_max"][path] == k.abs().max()
    assert vefa.layers["damage/probe"][path] == pytest.approx(
        (delta @ (x.T @ x / len(x)) @ delta.T).trace().item(), 1e-3
    )

    history = MlflowClient().get_metric_history(vefa.mlflow_run_id, "diagnostics/damage/probe")
    assert [None, *(point.value for point in history)] == vefa.diagnostics["damage/probe"]
    plots = {"layers.png", "geometry-probe.png", "tsne-first.png"}
    assert plots <= {file.name for file in Path("out/diagnostics").iterdir()}
    assert plots <= {file.path for file in MlflowClient().list_artifacts(vefa.mlflow_run_id)}

import json
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
import transformers
from sklearn.linear_model import RidgeClassifier

import clforget
from clforget.tasks import linear_probe


def predictions(results, run):
    return [json.loads(line) for line in (results.folder / run.predictions).read_text().splitlines()]


@pytest.mark.plots
def test_the_results_file_keeps_its_contract(scenario):
    scenario["tasks"][1]["metrics"] = ["f1", "accuracy"]
    returned = clforget.run(scenario, strategies=["vefa", "ewc(strength=5)"], seeds=[0, 1], out="out")
    assert clforget.Results.load("out") == returned
    results = json.loads(Path("out/results.json").read_text())
    assert (results["format"], results["tasks"], results["probes"]) == (2, ["first", "second"], ["probe"])
    assert [(run["strategy"], run["seed"]) for run in results["runs"]] == [
        (strategy, seed) for strategy in ("vefa", "ewc(strength=5)") for seed in (0, 1)
    ]
    vefa, ewc = results["runs"][::2]
    scored = {name: [score is not None for score in series] for name, series in vefa["scores"].items()}
    assert scored == {"first": [False, True, True], "second": [False, False, True], "probe": [True, True, True]}
    assert vefa["order"] == vefa["trained_tasks"] == ["first", "second"]
    assert vefa["scores"]["second"] == vefa["scores_by_metric"]["second"]["f1"]
    assert vefa["metrics"]["average"] == pytest.approx((vefa["scores"]["first"][2] + vefa["scores"]["second"][2]) / 2)
    assert vefa["metrics"]["forward_transfer"] is None
    assert (vefa["trainable_parameters"], vefa["state_bytes"], vefa["examples_seen"]) == (2 * (5 * 16 + 32), 0, 96)
    assert ewc["state_bytes"] == 2 * 4 * ewc["trainable_parameters"]
    assert (ewc["options"]["ewc"]["strength"], ewc["options"]["train"]["lr"], ewc["device"]) == (5, 3e-3, "cpu")
    assert min(ewc["train_seconds"], ewc["eval_seconds"]) > 0
    assert Path("out/retention.png").read_bytes().startswith(b"\x89PNG")


def test_the_kept_predictions_give_the_scores(scenario):
    results = clforget.run(scenario)
    rows = [row for row in predictions(results, results.runs[0]) if (row["name"], row["after"]) == ("first", 2)]
    assert [row["id"] for row in rows] == [f"test:{line}" for line in range(2, 14)]
    assert np.mean([row["target"] == row["prediction"] for row in rows]) == results.runs[0].scores["first"][2]


def test_one_seed_gives_the_same_scores_twice_and_another_does_not(scenario):
    scenario["tasks"][0]["kind"] = "text-regression"  # its score moves with any change of a weight
    for seed, split in enumerate(scenario["tasks"][0]["data"].values()):
        tiny.write_csv(Path(split), tiny.text_rows(24, [0.0, 1.5, 4.0], seed))
    once, again = (clforget.run(scenario, strategies=["coai", "lora+ewc"], seeds=[0, 1], out=out) for out in "ab")
    assert again.runs[0].trained_tasks == ["first", "second"]
    assert [run.scores for run in once.runs] == [run.scores for run in again.runs]
    assert once.runs[0].scores["first"] != once.runs[1].scores["first"]


def test_tasks_are_learnt_and_scores_on_two_scales_have_no_average(scenario):
    scenario["tasks"][1] |= {"kind": "text-regression", "metrics": ["mse", "pearson"]}
    for seed, split in enumerate(scenario["tasks"][1]["data"].values()):
        tiny.write_csv(Path(split), tiny.text_rows(24, [0.0, 2.0], seed))
    (run,) = clforget.run(scenario, train={"epochs": 12}).runs
    assert run.scores["first"][1] > 0.9
    assert run.scores_by_metric["second"]["pearson"][2] > 0.9
    assert run.metrics["learning"] is None


def test_a_strategys_train_overrides_the_tasks_which_overrides_the_scenarios(scenario):
    scenario["tasks"][1]["train"] = {"epochs": 3}
    plain, overridden = clforget.run(scenario, strategies=["frozen", "frozen+train(epochs=1)"]).runs
    assert (plain.examples_seen, overridden.examples_seen) == (24 * (2 + 3), 24 * 2)
    assert plain.options["train"]["tasks"] == {"second": {"epochs": 3}}


def test_each_order_is_a_run(scenario):
    scenario["orders"] = {"forward": ["first", "second"], "backward": ["second", "first"]}
    _, backward = clforget.run(scenario).runs
    assert (backward.order_name, backward.order) == ("backward", ["second", "first"])
    assert backward.scores["first"][1] is None
    assert backward.metrics["backward_transfer"] == backward.scores["second"][2] - backward.scores["second"][1]


def test_validation_rows_are_scored_at_the_end_and_never_trained_on(scenario):
    scenario["defaults"] = {"limit": {"validation": 8}}
    (run,) = clforget.run(scenario).runs
    assert run.examples_seen == 2 * 2 * 16
    assert run.metrics["validation_average"] == np.mean([run.validation_scores[name] for name in run.order])


def test_a_shared_head_answers_among_the_labels_seen_so_far(scenario):
    results = clforget.run({**scenario, "heads": "shared"}, train={"epochs": 8})
    (run,) = results.runs
    answers = {
        n: {r["prediction"] for r in predictions(results, run) if (r["name"], r["after"]) == ("first", n)}
        for n in (1, 2)
    }
    assert answers[1] == {"a", "b"}
    assert answers[2] & {"c", "d", "e"}
    assert run.scores["second"][:2] == [None, None]


def test_a_shared_head_starts_from_the_models_own(scenario, tmp_path):
    folder = tiny.save_text_model(tmp_path / "tuned", labels=("B", "A"))
    golden = {"name": "golden", "head": "model", "data": {"test": scenario["tasks"][0]["data"]["test"]}}
    results = clforget.run({**scenario, "model": folder, "heads": "shared", "probes": [golden]})
    (run,) = results.runs

    classifier = transformers.pipeline("text-classification", folder)
    expected = [answer["label"].lower() for answer in classifier([text for text, _ in tiny.text_rows(12, "ab", 13)])]
    untouched = [row["prediction"] for row in predictions(results, run) if (row["name"], row["after"]) == ("first", 0)]
    assert untouched == expected
    assert run.scores["golden"] == run.scores["first"]


def test_a_probe_is_a_ridge_head_on_the_first_token(scenario, bert_folder, monkeypatch):
    monkeypatch.setattr(linear_probe, "PENALTIES", [3.0])
    results = clforget.run(scenario, strategies="frozen")
    (run,) = results.runs

    train, test = (tiny.text_rows(size, "pqrs", 3 + size) for size in (24, 12))
    texts = [text for text, _ in train + test]
    inputs = transformers.AutoTokenizer.from_pretrained(bert_folder)(texts, padding=True, return_tensors="pt")
    with torch.no_grad():
        features = transformers.AutoModel.from_pretrained(bert_folder)(**inputs).last_hidden_state[:, 0].numpy()
    features = (features - features[:24].mean(0)) / features[:24].std(0)
    expected = RidgeClassifier(3.0).fit(features[:24], [label for _, label in train]).predict(features[24:])
    assert [row["prediction"] for row in predictions(results, run) if row["name"] == "probe"] == [*expected] * 3
    assert run.metrics["robustness"] == 0


def test_a_misspelt_target_is_reported_before_anything_trains(scenario):
    with pytest.raises(clforget.UserError, match="Did you mean 'query'"):
        clforget.run(scenario, strategies=["naive", "lora(targets=['qeury'])"], out="out")
    assert not Path("out/checkpoints").exists()

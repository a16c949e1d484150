"""torchmetrics' metrics as scores, against scikit-learn, and our retention metrics as one of theirs."""

import json
import random

import mlflow
import numpy as np
import pytest
import torch
import torchmetrics
from sklearn import metrics

import clforget
from clforget import UserError
from clforget.tasks.metrics.from_torchmetrics import CLASSES, given, named

AUROC, CALIBRATION = "torchmetrics.AUROC", "torchmetrics.CalibrationError(n_bins=1)"


def drawn(labels, offered):
    generator = np.random.default_rng(0)
    targets = generator.choice(list(labels), 60).tolist()
    return targets, [
        dict(zip(offered, row, strict=True)) for row in generator.dirichlet([1] * len(offered), 60).tolist()
    ]


def one_against_the_rest(targets, rows):
    labels = set(targets)
    return np.mean([metrics.roc_auc_score([t == own for t in targets], [row[own] for row in rows]) for own in labels])


@pytest.mark.parametrize(("labels", "offered"), [("ba", "ab"), ("abc", "cab"), ("cde", "abcde")])
def test_classification_on_a_head_of_its_own_and_on_a_shared_one(labels, offered):
    targets, rows = drawn(labels, offered)
    answers, labels = [max(row, key=row.get) for row in rows], list(labels)
    assert named(AUROC)(targets, rows, labels) == pytest.approx(one_against_the_rest(targets, rows))
    assert named("torchmetrics.Accuracy")(targets, answers, labels) == pytest.approx(
        metrics.accuracy_score(targets, answers)
    )
    assert named("torchmetrics.F1Score(average='macro')")(targets, answers, labels) == pytest.approx(
        metrics.f1_score(targets, answers, labels=labels, average="macro")
    )


def test_the_second_label_is_the_positive_one():
    targets, answers = ["no", "no", "yes"], ["yes", "no", "yes"]
    assert named("torchmetrics.Precision")(targets, answers, ["no", "yes"]) == 0.5
    assert named("torchmetrics.Precision")(targets, answers, ["yes", "no"]) == 1


def test_a_binary_metric_stays_binary_on_a_shared_head():
    for last in "ac":
        assert named("torchmetrics.F1Score")(list("aaab"), [*"aaa", last], ["a", "b"]) == 0
    targets, rows = drawn("cd", "abcd")
    expected = metrics.roc_auc_score([target == "d" for target in targets], [row["d"] for row in rows])
    assert named(AUROC)(targets, rows, ["c", "d"]) == pytest.approx(expected)


def test_a_threshold_applies_to_the_positive_labels_probability():
    rows = [{"a": 1 - p, "b": p} for p in (0.1, 0.4)]
    assert named("torchmetrics.Accuracy(threshold=0.3)")(["a", "b"], rows, ["a", "b"]) == 1


def test_every_metric_that_is_accepted_prefers_right_answers():
    rows = {
        "label": (list("abcabc"), list("abcabc"), list("abacab")),
        "number": ([1.0, 2.0, 4.0, 7.0], [1.0, 2.0, 4.0, 7.0], [3.0, 6.0, 2.0, 4.0]),
        "text": ([("a b c d e",)], ["a b c d e"], ["a x y e z"]),
    }
    checked = 0
    for name in CLASSES.keys() - {"BERTScore", "InfoLM", "ROUGEScore"}:  # which download something
        try:
            metric = named(f"torchmetrics.{name}")
            targets, right, wrong = rows[metric.form]
            scores = [metric.oriented(metric(targets, answers, list("abc"))) for answers in (right, wrong)]
        except (UserError, KeyError):
            continue
        assert scores[0] > scores[1], name
        checked += 1
    assert checked > 30


def test_an_entry_of_another_kind_takes_no_default_metric_that_does_not_fit(scenario):
    scenario["defaults"] = {"metrics": [AUROC]}
    scenario["probes"][0]["kind"] = "language-modeling"
    found = clforget.check(scenario)
    assert [found[group][0]["metrics"] for group in ("tasks", "probes")] == [[AUROC], ["perplexity"]]


def test_top_k_reads_probabilities():
    targets, rows = drawn("abcd", "abcd")
    expected = metrics.top_k_accuracy_score(targets, [list(row.values()) for row in rows], k=2)
    assert named("torchmetrics.Accuracy(top_k=2)")(targets, rows, list("abcd")) == pytest.approx(expected)


def test_regression_and_text():
    targets, answers = [1.0, 2.0, 5.0], [1.5, 2.0, 4.0]
    assert named("torchmetrics.R2Score")(targets, answers, []) == pytest.approx(metrics.r2_score(targets, answers))
    error = named("torchmetrics.WordErrorRate")
    assert (error([("a b c d",)], ["a x c d"], []), error.lower_is_better) == (0.25, True)
    assert named("torchmetrics.BLEUScore(n_gram=1)")([("x y", "a b")], ["a b"], []) == 1


def test_an_object_is_left_as_it_is_and_keeps_its_settings():
    own = torchmetrics.Recall("multiclass", num_classes=3, average="macro")
    assert given(own)(list("aabc"), list("abbb"), list("abc")) == 0.5
    assert (own.update_count, own.average) == (0, "macro")
    assert given(own) != given(torchmetrics.Recall("multiclass", num_classes=3))
    assert len({repr(given(torchmetrics.text.BLEUScore(2, weights=own))) for own in ([1, 0], [0, 1])}) == 2
    with pytest.raises(UserError, match="made for 3 classes, and there are 4"):
        given(own)(list("abcd"), list("abcd"), list("abcd"))


@pytest.mark.parametrize(
    ("group", "metric", "message"),
    [
        ("tasks", "torchmetrics.AUROK", "Did you mean 'AUROC'"),
        ("tasks", "torchmetrics.ConfusionMatrix", "several values"),
        ("tasks", "torchmetrics.AUROC(averge='macro')", "cannot make it"),
        ("tasks", "torchmetrics.R2Score", "cannot score text-classification"),
        ("tasks", torchmetrics.MeanMetric(), "no classification, regression or text metric"),
        ("probes", AUROC, "fresh head gives none"),
    ],
)
def test_what_cannot_be_a_score_is_refused_before_training(scenario, group, metric, message):
    scenario[group][0]["metrics"] = [metric]
    with pytest.raises(UserError, match=message):
        clforget.check(scenario)


@pytest.mark.parametrize("heads", ["per-task", "shared"])
def test_a_run_is_scored_logged_reported_and_exported_by_probabilities(scenario, heads):
    scenario |= {"heads": heads, "defaults": {"metrics": [AUROC, CALIBRATION]}}
    scenario["probes"][0]["metrics"] = [torchmetrics.Accuracy("multiclass", num_classes=4), "accuracy"]
    results = clforget.run(scenario, strategies="naive")
    (run,) = results.runs
    lines = map(json.loads, (results.folder / run.predictions).read_text().splitlines())
    last = [row for row in lines if (row["name"], row["after"]) == ("second", 2)]
    targets, rows = [row["target"] for row in last], [row["probabilities"] for row in last]
    assert [row["prediction"] for row in last] == [max(row, key=row.get) for row in rows]
    assert run.scores["second"][-1] == pytest.approx(one_against_the_rest(targets, rows))
    gap = np.mean([max(row["probabilities"].values()) - (row["prediction"] == row["target"]) for row in last])
    assert run.scores_by_metric["second"][CALIBRATION][-1] == pytest.approx(abs(gap), abs=1e-6)
    assert run.scores["probe"] == pytest.approx(run.scores_by_metric["probe"]["accuracy"])
    assert sum("Calibration" in key for key in mlflow.get_run(run.mlflow_run_id).data.metrics) == 2
    assert "naive" in clforget.report(results.folder).read_text()
    assert clforget.export(results, task="second" if heads == "per-task" else None, to="model").exists()


def test_retention_by_hand_with_weights_and_half_way():
    retention = clforget.Retention(["a", "b", "c"], ["probe"])
    retention.update({"probe": 0.5}, after=0)
    retention.update({"a": 1.0, "probe": 0.5}, after=1, weight=3)
    retention.update({"a": torch.tensor(0.6)}, after=1)
    assert retention.compute() == pytest.approx(
        {"average": 0.9, "learning": 0.9, "robustness": 0, "worst_robustness": 0}
    )
    retention.update({"a": 0.7, "b": 0.8, "probe": 0.25}, after=2)
    found = retention.compute()
    assert [found[name].item() for name in ("average", "forgetting", "robustness")] == pytest.approx([0.75, 0.2, -0.25])
    with pytest.raises(UserError, match="unknown task or probe 'd'"):
        retention.update({"d": 1}, after=3)


def test_retention_from_several_processes_is_that_of_one():
    generator = random.Random(0)
    whole, *parts = (clforget.Retention(["a", "b"]) for _ in range(3))
    for part in parts:
        for after in (1, 2):
            scores, weight = {"a": generator.random(), "b": generator.random()}, generator.randint(1, 9)
            for metric in (whole, part):
                metric.update(scores, after, weight)
    parts[0].merge_state(parts[1])
    torch.testing.assert_close(parts[0].compute(), whole.compute())

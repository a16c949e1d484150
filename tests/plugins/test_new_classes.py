"""The strategies for new classes on one head."""

from pathlib import Path

import exports
import numpy as np
import pytest
import tiny
import torch
import transformers
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge
from torch.nn import functional

import clforget
from clforget.evaluation import inference
from clforget.models.torch_module import PlainModel
from clforget.scenario.avalanche.from_benchmark import BenchmarkReader
from clforget_plugins._discriminant import Statistics, drift

scored_logits = exports.scored_logits


def points(count=90, classes=3, size=5, seed=0):
    generator, targets = torch.Generator().manual_seed(seed), torch.arange(count) % classes
    means, mixing, noise = (
        torch.randn(n, size, generator=generator, dtype=torch.float64) for n in (classes, size, count)
    )
    return 3 + means[targets] + noise @ mixing, targets


def months(model, *labels, count=12, **settings):
    return [
        tiny.task_for(model, str(n), labels=own, head="shared", count=count, seed=n, **settings)
        for n, own in enumerate(labels)
    ]


def month(name, labels, rows=24, **keys):
    """The ten labels a to j each have words of their own."""
    data = {}
    for split in ("train", "test"):
        own = [row for row in tiny.text_rows(10 * rows, "abcdefghij", name + split) if row[1] in labels]
        data[split] = tiny.write_csv(Path(f"{name}-{split}.csv").resolve(), own)
    return {"name": name, "data": data, **keys}


def test_without_a_prior_the_head_is_scikit_learns_discriminant():
    features, targets = points()
    weight, bias = Statistics.of(features, targets, 3).last_layer(1e-12, bias=True)
    expected = LinearDiscriminantAnalysis(solver="svd").fit(features, targets).predict_proba(features)
    logits = (features @ weight.T + bias) * 90 / 87  # its covariance is over the rows, and ours over their freedom
    np.testing.assert_allclose(logits.softmax(1), expected, atol=1e-8)


@pytest.mark.parametrize("seed", range(5))
def test_statistics_that_are_merged_and_moved_are_those_of_all_the_moved_rows(seed):
    features, targets = points(40, 4, seed=seed)
    first = (torch.rand(40, generator=torch.Generator().manual_seed(seed)) < 0.6) & (targets < 3) | (targets == 0)
    matrix, shift = points(5, seed=seed + 9)[0], features[0]
    merged = Statistics.of(features[~first], targets[~first], 4).merged(
        Statistics.of(features[first], targets[first], 3)
    )
    torch.testing.assert_close(merged.moved(matrix, shift), Statistics.of(features @ matrix + shift, targets, 4))


def test_the_drift_is_scikit_learns_ridge_on_the_change():
    before, after, others = (points(30, seed=seed)[0] for seed in range(3))
    matrix, shift = drift(before, after, 0.5)
    ridge = Ridge(0.5 * 30 * float(before.var(0, correction=0).mean())).fit(before, after - before)
    np.testing.assert_allclose(others @ matrix + shift, others.numpy() + ridge.predict(others))


def test_a_class_with_five_rows_is_not_crowded_out_by_its_like_with_many():
    generator = torch.Generator().manual_seed(0)
    targets, ours, nearest = torch.tensor([0] * 5 + [1] * 500), [], []
    for _ in range(20):
        features, asked = (torch.randn(n, 100, generator=generator, dtype=torch.float64) for n in (505, 200))
        statistics = Statistics.of(features, targets, 2)
        weight, bias = statistics.last_layer(3.0, bias=True)
        ours += ((asked @ weight.T + bias).argmax(1) == 0).tolist()
        nearest += (torch.cdist(asked, statistics.means).argmin(1) == 0).tolist()
    assert np.mean(nearest) < 0.05 and 0.3 < np.mean(ours) < 0.7


def test_without_training_the_head_is_that_of_all_rows_at_once(steady_bert):
    learner, tasks = tiny.learner_for(steady_bert, "analytic(lr=0)"), months(steady_bert, "xy", "zx", "u")
    for task in tasks:
        learner.learn(task)
    head, rows = learner.run.head(tasks[0]), [row for task in tasks for row in task.train]
    features = head.body(inference.representations(learner, tasks[0], rows)).double()
    expected = Statistics.of(features, torch.tensor([head.labels.index(row.target) for row in rows]), 4)
    state = learner.state_dict()["analytic"]["shared"]
    torch.testing.assert_close(
        Statistics(state["counts"], state["means"], state["scatter"]), expected, atol=1e-6, rtol=1e-4
    )
    assert not learner.keeps_examples()


@pytest.mark.parametrize("shared", [True, False])
def test_the_statistics_follow_a_linear_backbone_exactly(shared):
    torch.manual_seed(0)
    model = PlainModel(torch.nn.Sequential(torch.nn.Linear(6, 6), torch.nn.Linear(6, 6)), "1", torch.zeros(6))
    tasks = BenchmarkReader(tiny.blobs(task_labels=not shared), model, {}, shared_head=shared).task_sequence().tasks
    learner, means = tiny.learner_for(model, "analytic(lr=3e-2, ridge=1e-9)"), []
    for task in tasks:
        learner.learn(task)
        means.append(learner.state_dict()["analytic"][tasks[0].head]["means"][learner.run.outputs(tasks[0])])
    features, labels = inference.representations(learner, tasks[0], tasks[0].train).double(), tasks[0].labels
    expected = torch.stack([features[[row.target == label for row in tasks[0].train]].mean(0) for label in labels])
    torch.testing.assert_close(means[-1], expected, atol=1e-3, rtol=0)
    assert (means[0] - expected).abs().max() > 0.1


@pytest.mark.parametrize("family", ["bert", "distilbert", "gpt2"])
@pytest.mark.parametrize("strategy", ["analytic", "ncm", "ranpac(features=None)"])
def test_a_solved_head_is_exported_as_a_standard_classifier(family, strategy):
    scenario = {
        "model": exports.text_model(family),
        "heads": "shared",
        "tasks": [month("a", "ab", 6), month("b", "cd", 6)],
    }
    if family == "gpt2" and "ranpac" in strategy:
        with pytest.raises(clforget.RunsFailed, match="has no hidden layer"):
            clforget.run(scenario, strategies=[strategy])
        return
    results = clforget.run(scenario, strategies=[strategy])
    classifier = transformers.pipeline("text-classification", str(clforget.export(results, to="export")))
    texts = [text for text, label in tiny.text_rows(60, "abcdefghij", "atest") if label in "ab"]
    assert [answer["label"] for answer in classifier(texts)] == exports.predictions(results, "a")
    assert results.runs[0].metrics["overall_accuracy"] > 0.25


def test_its_probabilities_are_about_as_high_as_its_accuracy(bert_folder, scored_logits):
    scenario = {"model": bert_folder, "heads": "shared", "tasks": [month("a", "abcde", 40), month("b", "fghij", 40)]}
    accuracy = clforget.run(scenario, strategies=["analytic"]).runs[0].metrics["overall_accuracy"]
    confidence = torch.cat(list(scored_logits.values())).softmax(1).amax(1).mean()
    assert 0.3 < accuracy < 0.9 and abs(confidence - accuracy) < 0.1


def test_one_row_a_class_is_enough_to_run(steady_bert):
    learner = tiny.learner_for(steady_bert, "analytic(lr=0)")
    for task in (tasks := months(steady_bert, "xy", "z", count=2)):
        task.train = task.train[: len(task.labels)]
        learner.learn(task)
    assert inference.logits(learner, tasks[0], tasks[0].train[1:]).argmax(1).tolist() == [1]


@pytest.mark.parametrize("strategy", ["analytic", "ncm"])
def test_a_deployed_classifier_gains_classes_from_a_few_rows_of_its_own(bert_folder, strategy):
    scenario = {"model": bert_folder, "heads": "shared", "train": {"epochs": 6, "lr": 1e-2}}
    deployed = clforget.export(clforget.run(scenario | {"tasks": [month("old", "abc")]}), to="deployed")
    scenario |= {
        "model": str(deployed),
        "tasks": [month("new", "de")],
        "probes": [month("golden", "abc", head="model")],
    }
    protecting = [f"{strategy}(protect='few')"]
    run = clforget.run(scenario | {"references": [month("few", "abc", 5)]}, strategies=protecting, out="b").runs[0]
    assert run.scores["golden"][-1] > 0.6 and run.scores["new"][-1] > 0.2
    later = scenario | {"references": [month("few", "abc", 5)], "tasks": [month("later", "fg")]}
    Path("few-train.csv").unlink()
    assert clforget.run(later, start="b", out="d").runs[0].scores["golden"][-1] > 0.5
    assert (clforget.export("d", to="export") / "model.safetensors").exists()
    with pytest.raises(clforget.UserError, match="'c' has none"):
        clforget.run(scenario | {"references": [month("few", "ab", 5)]}, strategies=protecting, out="c")


def test_ncm_answers_by_the_cosine_with_each_mean(steady_bert):
    learner, tasks = tiny.learner_for(steady_bert, "ncm"), months(steady_bert, "xy", "zx")
    for task in tasks:
        learner.learn(task)
    rows = [row for task in tasks for row in task.train]
    features = inference.representations(learner, tasks[0], rows)
    means = torch.stack([features[[row.target == label for row in rows]].mean(0) for label in "xyz"])
    cosines, logits = (
        functional.cosine_similarity(features[:, None], means, dim=2),
        inference.logits(learner, tasks[0], rows),
    )
    torch.testing.assert_close(functional.normalize(logits), functional.normalize(cosines), atol=2e-3, rtol=0)


def step_on(learner, task, rows):
    examples, brought = learner.examples(rows)
    network = learner.network
    batch = network.collate(examples)
    batch.brought.update({name: network.collate(own) for name, own in brought.items()})
    return learner.make_step(network(batch), 1.0, terms := {}), terms, brought


def test_er_ace_has_avalanches_loss(steady_bert):
    from avalanche.training.regularization import ACECriterion

    learner, (old, new) = tiny.learner_for(steady_bert, "er_ace"), months(steady_bert, "xy", "zu")
    learner.learn(old)
    learner.begin_task(new)
    _, terms, brought = step_on(learner, new, new.train[:4])
    now, replayed = (learner.network(learner.network.collate(rows)) for rows in (new.train[:4], brought["er_ace"]))
    expected = ACECriterion()(now.logits, now.targets.long(), replayed.logits, replayed.targets.long())
    torch.testing.assert_close(terms["task"] + terms["er_ace"], 2 * expected)  # which takes the mean of the two


def test_derpp_rehearses_the_logits_that_an_example_had_as_it_trained(steady_bert):
    learner, (old, new) = tiny.learner_for(steady_bert, "derpp(per_batch=3)"), months(steady_bert, "xy", "zu")
    learner.begin_task(old)
    stored = step_on(learner, old, old.train[:3])[0].logits.detach()
    learner.end_task()
    learner.begin_task(new)
    for weight in learner.run.trainable().values():
        weight.data += 0.1 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    now = learner.network(learner.network.collate(old.train[:3]))
    expected = 0.3 * functional.mse_loss(now.logits[:, :2], stored) + 0.5 * functional.cross_entropy(
        now.logits, now.targets.long()
    )
    torch.testing.assert_close(step_on(learner, new, new.train[:2])[1]["derpp"], expected)


def test_derpps_reservoir_keeps_every_example_equally_often(steady_bert):
    learner, (task,) = (
        tiny.learner_for(steady_bert, "derpp(size=100, per_batch=1)"),
        months(steady_bert, "xy", count=400, batch_size=100),
    )
    learner.learn(task)
    kept = [int(row.id.partition(":")[2]) for row in learner.strategies[0].state["examples"]]
    assert len(set(kept)) == 100 and learner.strategies[0].state["seen"] == 400
    learner.learn(months(steady_bert, "xy", "zu", count=400, batch_size=100)[1])
    assert 35 < sum(row.task.name == "0" for row in learner.strategies[0].state["examples"]) < 65

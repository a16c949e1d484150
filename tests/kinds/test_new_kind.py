"""The docs' kind with several tags an example, which changes nothing in the core, through all that a kind meets."""

import json
import re
import runpy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
import transformers
from exports import from_card
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.preprocessing import MultiLabelBinarizer, scale

import clforget
from clforget import UserError
from clforget.plugin_system.registry import Registry
from clforget.tasks.linear_probe import fitted_logits
from clforget.testing import train

PAGE = (Path(__file__).parents[2] / "docs" / "plugins.md").read_text()
SOURCE = re.search(r"^```python\n(# tags\.py\n.*?)^```", PAGE, re.DOTALL | re.MULTILINE)[1]
TRAIN = {"epochs": 12, "batch_size": 8, "lr": 3e-3, "head_lr": 1e-2}


@pytest.fixture(autouse=True)
def plugin():
    Path("tags.py").write_text(SOURCE)
    return runpy.run_path("tags.py")


def tagged(name, words, **keys):
    """A text has a tag for each of `words` that it holds, and some have none."""
    generator, data = np.random.default_rng(len(words)), {}
    for split, count in {"train": 64, "test": 24}.items():
        rows = []
        for _ in range(count):
            present = [word for word in words if generator.random() < 0.5]
            text = " ".join([*present, *generator.choice(tiny.WORDS[10:], 3)])
            rows.append((text, keys.get("separator", "|").join(f"Has-{word}" for word in reversed(present))))
        data[split] = tiny.write_csv(Path(f"{name}-{split}.csv"), rows)
    return {"name": name, "kind": "tags", "data": data, **keys}


def predictions(results, name):
    run = results.runs[-1]
    rows = map(json.loads, (results.folder / run.predictions).read_text().splitlines())
    return [row for row in rows if (row["name"], row["after"]) == (name, len(run.order))]


def test_it_is_short():
    assert len(SOURCE.splitlines()) < 100


@pytest.mark.parametrize("heads", ["per-task", "shared"])
def test_it_learns_is_scored_and_is_exported(bert_folder, heads):
    tasks = [tagged("first", ["w1", "w2"]), tagged("second", ["w3", "w4", "w5"], separator=";", threshold=0.3)]
    scenario = {"model": bert_folder, "heads": heads, "train": TRAIN, "tasks": tasks, "diagnostics": True}
    results = clforget.run(scenario, strategies="replay", plugins=["tags.py"])
    scores, rows = results.runs[0].scores, predictions(results, "second")
    assert min(scores["first"][-1], scores["second"][-1]) > 0.6
    assert {len(row["target"]) for row in rows} >= {0, 1, 2}
    binarizer = MultiLabelBinarizer().fit([row["target"] + row["prediction"] for row in rows])
    right, given = (binarizer.transform([row[key] for row in rows]) for key in ("target", "prediction"))
    assert scores["second"][-1] == pytest.approx(f1_score(right, given, average="micro"))
    assert clforget.run(scenario, strategies="replay", plugins=["tags.py"]).runs[0].trained_tasks == []
    assert "second" in clforget.report(results).read_text()

    folder = clforget.export(results, to="tagger", plugins=["tags.py"])
    texts = [line.split(",")[0] for line in Path("second-test.csv").read_text().splitlines()[1:]]
    piped = transformers.pipeline("text-classification", str(folder), top_k=None)(texts)
    stored = [row["prediction"] for row in rows]
    assert [sorted(tag["label"] for tag in tags if tag["score"] >= 0.3) for tags in piped] == stored
    assert list(map(from_card(folder)["answer"], texts)) == stored


def test_it_shares_batches_with_another_kind_and_serves_as_a_probe_and_a_reference(bert_folder):
    plain = {"name": "plain", "data": {"train": tiny.write_csv(Path("plain.csv"), tiny.text_rows(24, "ab"))}}
    scenario = {
        "model": bert_folder,
        "train": {"epochs": 1},
        "tasks": [tagged("first", ["w1", "w2"]), plain],
        "probes": [tagged("probe", ["w1", "w2", "w3"])],
        "references": [tagged("general", ["w1", "w2", "w3", "w4"])],
    }
    (run,) = clforget.run(scenario, strategies="replay(protect='general')+lwf", plugins=["tags.py"]).runs
    assert run.scores["probe"][0] > 0.5
    assert run.scores["plain"][-1] is not None


def test_a_mixed_batch_gives_each_example_the_loss_that_it_has_alone(bert, plugin):
    tags = clforget.Task("tags", plugin["Tags"]("tags", "text"), "tags", ("a", "b", "c"))
    tags.train = tags.examples(tiny.encode(bert, ["w1 w2", "w3", "w4"], 8), [("a", "c"), (), ("b",)], "xyz")
    learner, others = tiny.learner_for(bert), [tiny.task_for(bert), tiny.task_for(bert, "b", labels=(0.5, 2.0))]
    for task in [tags, *others]:
        learner.add_task(task)
    network, examples = learner.network, [others[0].train[1], *tags.train, others[1].train[0]]
    alone = torch.cat([network(network.collate([example])).losses for example in examples])
    torch.testing.assert_close(network(network.collate(examples)).losses, alone)
    logits = network(network.collate(tags.train[:1])).logits[0]
    torch.testing.assert_close(alone[1], -(logits * torch.tensor([1, -1, 1])).sigmoid().log().sum())


@pytest.mark.parametrize("heads", ["per-task", "shared"])
def test_every_strategy_runs_on_it_or_refuses_it(plugin, heads):
    refused = set()
    for name, strategy in Registry().strategies.items():
        try:
            assert train(strategy(), kind=plugin["Tags"]("tags", "text"), heads=heads).losses
        except UserError:
            refused.add(name)
    assert refused == {
        *("analytic", "asft", "eaft", "er_ace", "extendner", "ncm", "ranpac", "rehearse", "scl", "zscl"),
        *({"isolated", "nullspace"} if heads == "shared" else ()),
    }


def test_a_probes_head_is_logistic_regression(plugin):
    generator = np.random.default_rng(0)
    x, queries = scale(generator.normal(size=(60, 4))), generator.normal(size=(5, 4))
    y = x[:, :2] + generator.normal(size=(60, 2)) > 0
    expected = [LogisticRegression(tol=1e-8).fit(x, column).decision_function(queries) for column in y.T]
    found = fitted_logits(plugin["Tags"]("tags", "text").losses, *map(torch.tensor, (x, y * 1.0, queries)), 2)
    np.testing.assert_allclose(found, np.transpose(expected), atol=1e-3)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"threshold": 2}, "threshold should be less than or equal to 1"),
        ({"treshold": 0.5}, "Did you mean 'threshold'"),
        ({"kind": "text-classification", "separator": ";"}, "separator is for kind: .* or tags"),
        ({"metrics": "accuracy"}, "accuracy cannot score tags.*These can: tag_f1"),
        ({"cut": {"classes": 2}}, "tags has no classes"),
        ({"train": {"learning_rate": 1}}, "transformers' name for 'lr'"),
    ],
)
def test_its_keys_are_checked(keys, message):
    with pytest.raises(UserError, match=message):
        clforget.check({"model": "any", "tasks": [tagged("first", ["w1"]) | keys]}, plugins=["tags.py"])


def test_a_card_that_answers_otherwise_than_predict_is_refused(bert_folder):
    Path("tags.py").write_text(SOURCE.replace("score >= {self.threshold}", "score < {self.threshold}"))
    results = clforget.run({"model": bert_folder, "tasks": [tagged("first", ["w1", "w2"])]}, plugins=["tags.py"])
    with pytest.raises(UserError, match="answer_code gives"):
        clforget.export(results, to="tagger", plugins=["tags.py"])


def test_an_option_without_the_dataclass_is_refused():
    Path("tags.py").write_text(SOURCE.replace("@dataclass(frozen=True)", ""))
    with pytest.raises(UserError, match="its option separator would be ignored"):
        clforget.check({"model": "any", "tasks": [tagged("first", ["w1"])]}, plugins=["tags.py"])


def test_a_subclass_of_classification_can_read_its_own_targets():
    class FirstTag(clforget.Classification):
        def parse_target(self, cell):
            return cell.partition("|")[0] or "none"

    task = tagged("first", ["w1", "w2"]) | {"kind": "first-tag"}
    found = clforget.check({"model": "any", "tasks": [task]}, plugins=[FirstTag("first-tag", "text")])
    assert set(found["tasks"][0]["labels"]) == {"Has-w1", "Has-w2", "none"}


def test_tasks_on_one_head_keep_their_own_keys_in_a_mixed_batch(bert):
    @dataclass(frozen=True)
    class Weighted(clforget.Classification):
        weight: float = 1.0

        def encode_target(self, example, labels):
            return [label == example.target for label in labels]

        def losses(self, logits, targets):
            return -self.weight * (logits.log_softmax(1) * targets).sum(1)

    learner, examples = tiny.learner_for(bert), []
    for name, weight in {"a": 1, "b": 100}.items():
        task = tiny.task_for(bert, name, head="shared")
        task.kind = Weighted("weighted", "text", weight)
        learner.add_task(task)
        examples.append(task.train[0])
    output = learner.network(learner.network.collate(examples))
    torch.testing.assert_close(output.losses[1], 100 * output.losses[0])
    assert output.batch.classes[0] == output.batch.classes[1]

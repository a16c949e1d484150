"""Going on from a model's trained head, and keeping what one head has learnt."""

from pathlib import Path

import pytest
import tiny
import torch
import transformers

import clforget
from clforget import UserError
from clforget.evaluation import inference
from clforget.tasks.labels import check_matches, match_outputs

OLD, NEW = ["a", "b", "c"], ["d", "e", "f"]
UNNAMED = ["LABEL_0", "LABEL_1", "LABEL_2"]


def rows(labels, count, seed):
    """The words of a to f are their own in every file."""
    return [row for row in tiny.text_rows(6 * count, OLD + NEW, seed) if row[1] in labels]


def entry(name, labels, seed, splits=("train", "test"), spelling=None, **keys):
    data = {}
    for number, split in enumerate(splits):
        own = [(text, (spelling or {}).get(label, label)) for text, label in rows(labels, 12, 10 * seed + number)]
        data[split] = tiny.write_csv(Path(f"{name}-{split}.csv").resolve(), own)
    return {"name": name, "data": data, **keys}


@pytest.fixture(scope="module")
def classifiers(tmp_path_factory):
    """Trained by plain transformers on the old labels, and saved with their names and without."""
    named = tiny.save_text_model(tmp_path_factory.mktemp("named"), labels=OLD, **tiny.NO_DROPOUT)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(named)
    tokenizer, (texts, labels) = transformers.AutoTokenizer.from_pretrained(named), zip(*rows(OLD, 40, 0), strict=True)
    batch, optimizer = tokenizer(texts, padding=True, return_tensors="pt"), torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(40):
        model(**batch, labels=torch.tensor([*map(OLD.index, labels)])).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(named)
    model.config.id2label, model.config.label2id = dict(enumerate(UNNAMED)), None
    model.save_pretrained(unnamed := tmp_path_factory.mktemp("unnamed"))
    tokenizer.save_pretrained(unnamed)
    return {"named": named, "unnamed": str(unnamed)}


def resumed(model, tasks, **keys):
    train = {"epochs": 8, "batch_size": 12, "lr": 3e-3, "head_lr": 2e-2}
    return {"model": model, "heads": "shared", "train": train, "tasks": tasks, **keys}


def accuracy(folder, test):
    answers = transformers.pipeline("text-classification", str(folder))([text for text, _ in test])
    return sum(answer["label"] == label for answer, (_, label) in zip(answers, test, strict=True)) / len(test)


@pytest.mark.parametrize(
    ("labels", "outputs", "expected"),
    [
        (["2", "0"], UNNAMED, {"2": 2, "0": 0}),
        (["1.0", "3"], UNNAMED, {"1.0": 1}),
        (["LABEL_1"], ["1", "2"], {"LABEL_1": 0}),
        (["0", "1"], ["1", "2"], {"1": 0}),
        (["0", "1"], ["neg", "pos"], {"0": 0, "1": 1}),
        (["0", "neg"], ["neg", "pos"], {"neg": 0}),
        (["001", "ok"], UNNAMED, {}),
    ],
)
def test_a_label_goes_by_its_name_and_only_a_number_by_position(labels, outputs, expected):
    assert match_outputs(labels, outputs) == expected


@pytest.mark.parametrize(
    ("label_sets", "outputs", "doubt"),
    [
        ([["fraud", "ok", "x"]], UNNAMED, "does not say what its outputs mean"),
        ([["-1", "0", "1"]], UNNAMED, "does not say what its outputs mean"),
        ([["1", "2", "3"]], UNNAMED, "may count from 1"),
        ([["0", "1"]], OLD, "not those from 0 to 2"),
        ([["1", "2", "3"]], OLD, "not those from 0 to 2"),
        ([["0", "1", "2", "3"]], OLD, "not those from 0 to 2"),
        ([["0", "1"], ["2"], ["3", "4"]], OLD, None),
        ([["0", "1", "2"], ["spam", "ham"]], UNNAMED, None),
        ([["1", "2"], ["0", "3"]], UNNAMED, None),
    ],
)
def test_labels_that_would_have_to_be_guessed_are_refused(label_sets, outputs, doubt):
    if doubt is None:
        check_matches(label_sets, outputs)
    else:
        with pytest.raises(UserError, match=f"{doubt}.*key labels"):
            check_matches(label_sets, outputs)


def test_a_head_that_grew_in_the_run_takes_no_number_as_a_position(bert):
    learner = tiny.learner_for(bert)
    for labels in (("neg", "pos"), ("0", "1")):
        learner.add_task(tiny.task_for(bert, labels=labels, head="shared"))
    assert learner.network.head("shared").labels == ["neg", "pos", "0", "1"]


@pytest.mark.parametrize("head", ["unnamed", "named"])
def test_numbers_go_on_from_the_heads_outputs(classifiers, head):
    task = entry("numbered", OLD, 1, spelling={"a": 0, "b": 1, "c": 2})
    results = clforget.run(resumed(classifiers[head], [task]), quiet=True)
    as_it_came = accuracy(classifiers["named"], rows(OLD, 12, 11))
    assert results.runs[0].scores["numbered"][0] == pytest.approx(as_it_came)
    assert as_it_came > 0.9
    assert transformers.AutoConfig.from_pretrained(clforget.export(results, to="it")).num_labels == 3


def test_words_against_unnamed_outputs_are_refused(classifiers):
    with pytest.raises(UserError, match=r"labels: \{a: LABEL_0.*head: new"):
        clforget.run(resumed(classifiers["unnamed"], [entry("words", OLD, 1)]), quiet=True)


@pytest.mark.parametrize(
    ("strategy", "has_probe", "message"),
    [
        ("ewc", False, "ewc has nothing to protect them from, and nothing would show.*protect=.*--from.*head: new"),
        ("lora+mas", True, "mas has nothing to protect them from. "),
        ("ewc(protect='old')", False, r"\(a, b, c\): nothing would show.*head: model"),
        ("naive", False, r"\(a, b, c\): nothing would show"),
    ],
)
def test_new_labels_are_refused_if_the_old_ones_would_be_lost_unseen(classifiers, strategy, has_probe, message):
    probes, references = [entry("golden", OLD, 2, ["test"], head="model")], [entry("old", OLD, 3, ["train"])]
    scenario = resumed(classifiers["named"], [entry("new", NEW, 1)], probes=probes * has_probe, references=references)
    with pytest.raises(UserError, match=message):
        clforget.run(scenario, strategies=[strategy], quiet=True)


def test_a_reference_keeps_the_old_labels_of_the_exported_head(classifiers):
    probes, references = [entry("golden", OLD, 2, ["test"], head="model")], [entry("old", [*OLD, "f"], 3, ["train"])]
    scenario = resumed(classifiers["named"], [entry("new", NEW[:2], 1)], probes=probes, references=references)
    keeping = ["replay(protect='old', per_batch=12)", "nullspace(protect='old', rank=4)"]
    results = clforget.run(scenario, strategies=["naive", *keeping], quiet=True)
    assert results.runs[0].scores["golden"][-1] < 0.4
    for number, run in enumerate(results.runs[1:]):
        exported = clforget.export(results, strategy=run.strategy, to=str(number))
        assert run.scores["golden"][-1] == pytest.approx(accuracy(exported, rows(OLD, 12, 20)))
        assert run.scores["golden"][-1] > 0.85
        assert run.scores["new"][-1] > 0.6


@pytest.mark.parametrize("strategy", ["ewc(protect='old', strength=1e6)", "lwf(protect='old', strength=10)"])
def test_a_penalty_holds_the_head_that_knows_the_references_labels(classifiers, strategy):
    model, moved = tiny.load_encoder(classifiers["named"]), []
    reference = tiny.task_for(model, "old", labels=OLD, count=24)
    task = tiny.task_for(model, labels=("b", "c", "a"), head="shared", epochs=3, head_lr=2e-2)
    for reference.has_task_id in (False, True):  # with task ids, a reference has a head of its own
        learner = tiny.learner_for(model, f"frozen+{strategy}", references=[reference])
        before = inference.logits(learner, task, task.test).softmax(1)
        learner.learn(task)
        moved.append((inference.logits(learner, task, task.test).softmax(1) - before).abs().mean())
    assert moved[0] < moved[1] / 3


def test_nullspace_keeps_a_shared_heads_classes_without_examples():
    settings = {"model": tiny.mlp(), "head": "2", "train": {"epochs": 8, "head_lr": 2e-2}, "quiet": True}
    strategies = ["nullspace(rank=2)", "nullspace(rank=2, shared_head=False)"]
    kept, control = clforget.run(tiny.blobs(), strategies=strategies, **settings).runs
    assert min(scores[-1] for scores in kept.scores.values()) > 0.95
    assert control.metrics["forgetting"] > 0.3
    with pytest.raises(UserError, match="last layer with head="):
        clforget.run(tiny.blobs(), strategies=strategies[:1], model=tiny.mlp(), out="bare", quiet=True)


def test_nullspace_keeps_a_shared_regression(classifiers):
    model, errors = tiny.load_encoder(classifiers["named"]), []
    model.pretrained_head = None
    first = tiny.task_for(model, "first", labels=(-1.0, 1.0), head="shared", count=24, epochs=6, head_lr=2e-2)
    second = tiny.task_for(model, "second", labels=(0.0, 0.0, 3.0), head="shared", count=36, epochs=6, head_lr=2e-2)
    second.train = second.train[2::3]
    for strategy in ("nullspace(rank=2)", "nullspace(rank=2, shared_head=False)"):
        learner = tiny.learner_for(model, strategy)
        learner.learn(first)
        learner.learn(second)
        errors.append(learner.network(learner.network.collate(first.train)).loss.item())
    assert errors[0] < min(0.2, errors[1] / 3)

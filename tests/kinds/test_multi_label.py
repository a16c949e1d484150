"""Several labels a text: reading them, their loss and score, and the exported classifier."""

import json
import random
from pathlib import Path

import exports
import pytest
import tiny
import torch
import transformers
from sklearn.metrics import f1_score
from sklearn.preprocessing import MultiLabelBinarizer
from torch.distributions import Bernoulli, kl_divergence
from torch.nn import functional

import clforget
from clforget.kinds import KINDS
from clforget.scenario.loader import load_scenario
from clforget.scenario.prepare import prepare

KIND = KINDS["multi-label-classification"]
TAGS = {"w0": "red", "w1": "green", "w2": "blue", "w3": "grey"}


def rows(count, seed, tags=None):
    generator = random.Random(seed)
    texts = [generator.sample(tiny.WORDS[:8], k=4) + ["w20"] * seed.endswith("test") for _ in range(count)]
    return [
        (" ".join(words), "|".join(TAGS[w] for w in words if TAGS.get(w) in (tags or TAGS.values()))) for words in texts
    ]


def entry(name, tags=None, count=24, **keys):
    data = {
        s: tiny.write_csv(Path(f"{name}-{s}.csv").resolve(), rows(count, name + s, tags)) for s in ("train", "test")
    }
    return {"name": name, "kind": KIND.name, "data": data, **keys}


def read(cells, **keys):
    Path("rows.jsonl").write_text("\n".join(json.dumps({"text": f"w{n}", "label": c}) for n, c in enumerate(cells)))
    task = {"kind": KIND.name, "data": {"train": "rows.jsonl", "test": "rows.jsonl"}, **keys}
    return prepare(load_scenario({"model": "none", "tasks": [task]}), None).tasks[0].splits["train"].targets


@pytest.mark.parametrize(
    ("cells", "keys"),
    [
        ([["b", "a"], [], ["a"]], {}),
        (["a|b", "", "a"], {}),
        (["b, a,", None, "A"], {}),
        (["a; b; a", " ", "a"], {}),
        (['["a", "b"]', "[]", "['a']"], {}),
        (["['a' 'b']", "[ ]", "a"], {}),
        (["[a, b]", "[]", "[a]"], {}),
        (["('a', 'b')", "set()", "('a',)"], {}),
        (["{a,b}", "{}", "[np.str_('a')]"], {}),
        ([[True, True], None, [True, False]], {"labels": {0: "a", 1: "b"}}),
        (["1.0,1.0", "", "1.0,0.0"], {"labels": {0: "a", 1: "b"}}),
        (["a / b", "", "a"], {"separator": "/"}),
        (["0,1", "", 0], {"labels": {0: "a", 1: "b"}}),
        ([[1, 1, 0], [0, 0, 0], [1, 0, 0]], {"labels": {0: "a", 1: "b"}}),
    ],
)
def test_every_way_of_writing_tags_gives_the_same_rows(cells, keys):
    assert read(cells, **keys) == [("a", "b"), (), ("a",)]


def test_a_column_without_any_tag_is_refused():
    with pytest.raises(clforget.UserError, match="no row has a label in label"):
        read(["", []])


def test_the_formulas_are_those_of_independent_coins():
    logits, reference = torch.randn(2, 5, 3, generator=torch.Generator().manual_seed(0))
    targets = torch.tensor([[1.0, -1, 0]] * 5)
    expected = functional.binary_cross_entropy(logits[:, ::2].sigmoid(), targets[:, ::2], reduction="none").sum(1)
    torch.testing.assert_close(KIND.losses(logits, targets), expected)
    expected = kl_divergence(Bernoulli(logits=reference), Bernoulli(logits=logits)).sum(1)
    torch.testing.assert_close(KIND.divergence(logits, reference), expected)
    (slopes,) = torch.autograd.grad(KIND.fisher_terms(logits.requires_grad_()).sum(), logits)
    torch.testing.assert_close(slopes.square(), Bernoulli(logits=logits).variance)


def test_new_tags_on_one_head_are_scored_as_scikit_learn_does_and_exported(bert_folder):
    task = entry(
        "all", count=96, cut={"classes": [["red", "green"], ["blue", "grey"]]}, metrics=["f1_micro", "f1_macro"]
    )
    scenario = {
        "model": bert_folder,
        "heads": "shared",
        "train": {"epochs": 6, "lr": 5e-3, "head_lr": 3e-2, "batch_size": 8},
    }
    results = clforget.run(scenario | {"tasks": [task], "probes": [entry("fresh")]}, strategies=["lwf"])
    classifier = transformers.pipeline("text-classification", str(clforget.export(results, to="export")), top_k=None)
    for name, tags in (("all-1", ["green", "red"]), ("all-2", ["blue", "grey"])):
        texts, cells = zip(*rows(96, "alltest", tags), strict=True)
        given = [
            sorted(a["label"] for a in own if a["score"] > 0.5 and a["label"] in tags)
            for own in classifier(list(texts))
        ]
        assert given == exports.predictions(results, name)
        binarize = MultiLabelBinarizer(classes=tags).fit_transform
        right = binarize([filter(None, cell.split("|")) for cell in cells])
        for average in ("micro", "macro"):
            score = results.runs[0].scores_by_metric[name][f"f1_{average}"][-1]
            assert score == pytest.approx(f1_score(right, binarize(given), average=average)) and score > 0.3
    earlier = clforget.export(results, to="earlier", after="all-1")
    found = clforget.audit({"model": str(earlier), "tasks": [entry("new")]}, tuned="export", max_drop=0.9)
    assert [finding.name for finding in found.findings] == ["new", "new (the base model's classes)"]


def test_the_tags_of_another_task_get_no_gradient(bert_folder):
    scenario = {"model": bert_folder, "heads": "shared", "train": {"head_weight_decay": 0}}
    results = clforget.run(scenario | {"tasks": [entry("a", ["red"]), entry("b", ["blue"])]}, strategies=["frozen"])
    first, last = (clforget.export(results, to=name, after=name) for name in "ab")
    first, last = (transformers.AutoModelForSequenceClassification.from_pretrained(one) for one in (first, last))
    torch.testing.assert_close(last.classifier.weight[:1], first.classifier.weight)

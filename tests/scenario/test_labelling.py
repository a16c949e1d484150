"""What labels are called, which are refused, and how they are sampled."""

from collections import Counter
from pathlib import Path

import datasets
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st

import clforget
from clforget import UserError
from clforget.data.sampling import proportional_sample, stratified_ranking
from clforget.scenario.loader import load_scenario
from clforget.scenario.prepare import prepare


def entry(name, train=None, test=None, **keys):
    """A split is its rows' labels. No two rows have the same text."""
    splits = {split: labels for split, labels in {"train": train, "test": test}.items() if labels}
    data = {
        split: tiny.write_csv(Path(f"{name}-{split}.csv"), [(f"{name} {split} {n}", y) for n, y in enumerate(labels)])
        for split, labels in splits.items()
    }
    return {"name": name, "data": data, **keys}


def prepared(*tasks, **keys):
    return prepare(load_scenario({"model": "m", "tasks": list(tasks), **keys}), None)


def test_renamed_labels_share_the_heads_classes(tmp_path):
    stars = {"1 Star": "negative", "2 stars": "negative", "5 stars": "positive", "3 stars": "neutral"}
    tasks = [
        entry("films", ["negative", "positive"], ["positive", "negative"]),
        entry("shops", ["1 star", "2 stars", "3 stars", "5 stars"], ["2 stars", "5 stars"], labels=stars),
    ]
    model = tiny.save_text_model(tmp_path / "model", labels=["POSITIVE", "sarcastic"])
    report = clforget.check({"model": model, "heads": "shared", "tasks": tasks})
    assert report["tasks"][1]["labels"] == {"negative": 2, "neutral": 1, "positive": 1}
    assert report["shared_classes"] == [
        {"label": "POSITIVE", "base": True, "tasks": ["films", "shops"]},
        {"label": "sarcastic", "base": True, "tasks": []},
        {"label": "negative", "base": False, "tasks": ["films", "shops"]},
        {"label": "neutral", "base": False, "tasks": ["shops"]},
    ]


def test_a_data_sets_declared_labels_are_renamed_before_where():
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["z", "a", "A", "b"]))
    datasets.Dataset.from_dict({"text": list("pqrs"), "label": [0, 1, 2, 3]}, features).to_parquet("rows.parquet")
    task = {"data": dict.fromkeys(["train", "test"], "rows.parquet"), "labels": {"A": "z", "b": "c"}}
    (task,) = prepared(task | {"where": {"label": ["z", "a"]}}).tasks
    assert (task.labels, task.splits["train"].targets) == (["z", "a"], ["z", "a", "z"])


def test_a_label_to_rename_must_be_in_the_data():
    with pytest.raises(UserError, match="a: labels: unknown label 'negativ'. Did you mean 'negative'"):
        prepared(entry("a", ["negative", "positive"] * 3, labels={"negativ": "bad"}))


def test_whole_numbers_are_one_label_however_they_are_written_and_codes_are_text():
    tasks = [entry("a", ["0", "1", "7"], ["1.0", "0.0"]), entry("b", ["0.0", "1.0", "007"], ["1", "007"])]
    scenario = {"model": "m", "heads": "shared", "tasks": tasks}
    shared = {each["label"]: each["tasks"] for each in clforget.check(scenario)["shared_classes"]}
    assert shared == {"0": ["a", "b"], "1": ["a", "b"], "7": ["a"], "007": ["b"]}
    assert [list(each.dataset.targets) for each in clforget.benchmark(scenario).test_stream] == [[1, 0], [1, 3]]


@pytest.mark.parametrize(
    ("train", "test", "keys", "message"),
    [
        (["<=50K", ">50K"], ["<=50K.", ">50K."], {}, "'<=50K.' and '<=50K' would be two classes"),
        (["lost_card", "fee"], ["fee"] * 200 + ["lost card"], {}, "'lost card' and 'lost_card' would be two"),
        ("01", ["-1"] * 3, {}, "withheld"),
        (["-1", "1"], ["-1"] * 3, {}, "withheld"),
        ("015", ["-1.0"] * 3, {"kind": "text-regression"}, "withheld"),
        (["yes", "no"], "???", {"kind": "text-generation"}, "withheld"),
        ("01", [*"01" * 100, "-1"], {}, "1 of 201 rows have a label that no training row has"),
        (["neg", "pos"], "01", {}, "a label that no training row has"),
        (["cat", "dog"], ["cat"] * 20 + ["dogs"] * 3, {}, "3 of 23 rows .* Did you mean 'dog'"),
        ("abcd", "abcde", {"cut": {"classes": 2}}, "unknown label 'e'"),
        ("abcd", "abcde", {"cut": {"classes": [["a", "b"], ["c", "e"]]}}, "unknown label 'e'"),
        (["a", "b", "a|b"], "ab", {}, r"several tags, as in 'a\|b'"),
        (["['a', 'b']", "['b']"] * 3, None, {}, "several tags"),
        (["a", "b", "a, b"], "ab", {}, "several tags"),
        (["3,10", "10,12"] * 3, None, {}, "several tags"),
        ("ab", "ab", {"input": ["text", "Label"]}, "input holds the target"),
        ("ab", "ab", {"kind": "text-generation", "prompt": "{text} is {label}"}, "prompt holds the target"),
        (["1", "1e20", "2"], "12", {"kind": "text-regression"}, r"a-train.csv: row 3: label is 1e\+20"),
    ],
)
def test_labels_with_which_no_score_is_right_are_refused(train, test, keys, message):
    with pytest.raises(UserError, match=message):
        prepared(entry("a", train, test, **keys))


@pytest.mark.parametrize(
    ("train", "test", "keys"),
    [
        (["<=50K", ">50K"], ["<=50K.", ">50K."], {"labels": {"<=50K.": "<=50K", ">50K.": ">50K"}}),
        ("ab", "abababcd", {}),
        ("ab", "abccc", {"where": {"label": ["a", "b"]}}),
        ("abc", "abccceee", {"cut": {"classes": [["a", "b"], ["c"]]}}),
        (["-1", "1", "C", "C#", "1.5", "15"], ["-1", "1", "C#", "1.5"], {}),
        (["partridge", "grouse, partridge"], ["partridge"] * 2, {}),
        (["pc|mouse", "pc|screen", "tv|screen"], ["tv|screen", "pc|mouse"], {}),
        (["a", "b", "a|b"], "ab", {"labels": {"a|b": "a|b"}}),
    ],
)
def test_rare_labels_and_those_that_the_task_accounts_for_are_taken(train, test, keys):
    assert all(len(task.splits["test"]) > 1 for task in prepared(entry("a", train, test, **keys)).tasks)


def test_a_prompt_may_not_hold_the_target_that_a_known_layout_implies():
    rows = tiny.write_csv(Path("alpaca.csv"), [("Add 1 and 1", "2"), ("Add 1 and 2", "3")], ("instruction", "output"))
    with pytest.raises(UserError, match="prompt holds the target, output"):
        prepared({"kind": "text-generation", "data": {"train": rows}, "prompt": "{instruction}\n{output}"})


def test_a_shared_head_may_have_a_test_label_from_another_task_or_the_base_model(tmp_path):
    tasks = [entry("a", "ab", "cccxxx"), entry("b", "cd", "cd")]
    model = {"id": tiny.save_text_model(tmp_path / "model", labels=["x", "y"])}
    assert len(prepared(*tasks, heads="shared", model=model).tasks[0].splits["test"]) == 6
    for keys, label in (({"model": model}, "c"), ({"heads": "shared", "model": model | {"head": "new"}}, "x")):
        with pytest.raises(UserError, match=f"unknown label '{label}'"):
            prepared(*tasks, **keys)


def test_a_shared_heads_labels_are_punctuated_alike_in_tasks_and_golden_sets():
    first = entry("a", ["low", "high"], ["low", "high"])
    for keys in (
        {"tasks": [first, entry("b", ["low.", "high."], ["low.", "high."])]},
        {"probes": [entry("c", test=["low", "high."], head="model")]},
    ):
        with pytest.raises(UserError, match="[bc]: the labels 'high.' and 'high' would be two classes"):
            prepared(first, heads="shared", **keys)


def test_a_limited_test_set_holds_rare_labels_in_proportion_and_training_holds_them_all():
    labels = ["common"] * 460 + ["usual"] * 460 + [f"rare{number // 2}" for number in range(80)]
    (task,) = prepared(entry("a", labels, labels, limit={"train": 100, "test": 100})).tasks
    assert Counter(label[:4] for label in task.splits["test"].targets) == {"comm": 46, "usua": 46, "rare": 8}
    assert len(task.labels) == 42


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 9), min_size=1, max_size=80), st.integers(1, 90))
def test_a_sample_is_the_rankings_front_unless_a_label_is_too_rare_for_it(strata, count):
    sample, sizes = proportional_sample(strata, count), Counter(strata)
    assert len(set(sample)) == min(count, len(strata))
    if all(count * size >= len(strata) for size in sizes.values()):
        assert sample == stratified_ranking(strata)[:count]
    else:
        taken = Counter(strata[position] for position in sample)
        assert all(abs(taken[label] - count * size / len(strata)) < 1 for label, size in sizes.items())

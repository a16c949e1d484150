"""No training row counts as a test row."""

import json
import random
from pathlib import Path

import pytest
import tiny
from PIL import Image

import clforget
from clforget import UserError
from clforget.data.sampling import stratified_ranking
from clforget.scenario.avalanche.from_benchmark import BenchmarkReader
from clforget.scenario.avalanche.to_benchmark import build_benchmarks
from clforget.scenario.loader import load_scenario
from clforget.scenario.prepare import prepare
from clforget.scenario.schema import AuditScenario


def entry(name, header=("text", "label"), keys=None, **splits):
    """A split is its rows, or the numbers of rows such as `w3,odd`."""
    data = {}
    for split, rows in splits.items():
        cells = [row if isinstance(row, tuple) else (f"w{row}", ["even", "odd"][row % 2]) for row in rows]
        data[split] = tiny.write_csv(Path(f"{name}-{split}.csv"), cells, header)
    return {"name": name, "data": data, **(keys or {})}


def prepared(*tasks, options=None, **keys):
    return prepare(load_scenario({"model": "m", "tasks": list(tasks), **keys}), None, **options or {})


def texts(data, split="test"):
    return {task.name: " ".join(map(str, task.splits[split].texts())) for task in data.entries if split in task.splits}


def test_what_any_task_reference_or_pretraining_trains_on_is_not_a_test_row():
    data = prepared(
        entry("january", train=[0, 1], test=[0, 2, 4, 6, 8, 9]),
        entry("february", train=[2, 3], test=[1, 10]),
        references=[entry("general", train=[4, 5])],
        pretraining=[entry("before", train=[6, 7], test=[0, 7])],
        probes=[entry("fresh", train=[8, 11], test=[3, 5, 9, 11])],
    )
    # A probe's training rows fit its own head alone, and pretraining is scored before any task is trained.
    assert texts(data) == {"before": "w0", "january": "w8 w9", "february": "w10", "fresh": "w9"}
    assert texts(data, "leaked") == {"before": "w7", "january": "w0 w2 w4 w6", "february": "w1", "fresh": "w3 w5 w11"}


@pytest.mark.parametrize(
    ("keys", "clean"),
    [
        ({}, "w6"),
        ({"independent": True}, "w2 w4 w6"),
        ({"independent": True, "probe_others": True}, "w6"),
        ({"orders": {"one": ["a", "b"]}}, "w4 w6"),
        ({"orders": {"one": ["a", "b"], "other": ["c", "b"]}}, "w4 w6"),
    ],
)
def test_a_row_leaks_only_from_the_tasks_that_are_trained_in_its_runs(keys, clean):
    tasks = [entry("a", train=[0, 1], test=[0, 2, 4, 6]), entry("b", train=[2, 3], test=[7])]
    assert texts(prepared(*tasks, entry("c", train=[4, 5], test=[7]), **keys))["a"] == clean


def test_a_row_that_a_limit_leaves_out_of_training_does_not_leak():
    data = prepared(entry("a", keys={"limit": {"train": 4}}, train=range(10), test=range(10)))
    assert texts(data, "leaked") == texts(data, "train")
    assert len(data.tasks[0].splits["test"]) == 6


def test_a_checkpoints_training_rows_leak_when_their_file_is_gone():
    (earlier,) = prepared(entry("old", train=[0, 1], test=[9])).tasks
    later = prepared(entry("new", train=[2, 3], test=[1, 4]), options={"trained_on": earlier.training_inputs})
    assert texts(later) == {"new": "w4"}


def test_an_audit_leaves_out_the_training_rows_that_its_scenario_names():
    tasks = [entry("old", test=[0, 2, 3]), entry("new", train=[0, 1], test=[1, 4])]
    data = prepare(load_scenario({"model": "m", "tasks": tasks}, schema=AuditScenario), None)
    assert (texts(data), texts(data, "train")) == ({"old": "w2 w3", "new": "w4"}, {})


def test_validation_rows_are_neither_training_nor_test_rows():
    tasks = [entry("a", train=[0, 1], validation=[1, 2, 4, 5], test=[4]), entry("b", train=[2, 3], test=[7])]
    assert texts(prepared(*tasks), "validation") == {"a": "w5"}
    assert texts(prepared(*tasks, options={"split_by_row": True}), "validation") == {"a": "w1 w2 w4 w5"}
    with pytest.raises(UserError, match="a: every validation row is also a training or a test row"):
        prepared(entry("a", train=[0, 1], validation=[2], test=[2]), train={"patience": 1})


def test_another_case_or_spacing_is_the_same_row_unless_it_changes_the_label():
    train = [("go home", "calm"), ("STOP IT", "loud")]
    test = [("GO HOME", "loud"), ("Go  home", "calm"), ("STOP IT", "calm")]
    assert texts(prepared(entry("a", train=train, test=test))) == {"a": "GO HOME"}


def test_another_prompt_or_other_choices_make_another_input():
    def asked(name, prompt, **splits):
        return entry(name, keys={"kind": "text-generation", "prompt": prompt}, **splits)

    data = prepared(
        asked("a", "Shorten {text}", train=[0], test=[1]), asked("b", "Explain {text}", train=[1], test=[0])
    )
    assert texts(data, "leaked") == {}
    keys, header = {"kind": "multiple-choice", "choices": ["x", "y"]}, ("text", "x", "y", "label")
    test = [("Larger?", "ox", "bee", "ox"), ("Larger?", "ox", "ant", "ox")]
    (task,) = prepared(entry("c", header, keys, train=[("Larger?", "ant", "ox", "ox")], test=test)).tasks
    assert [prompt.choices for prompt in task.splits["test"].texts()] == [("ox", "bee")]


def test_an_earlier_exchange_of_a_training_conversation_leaks():
    data = {}
    for split, conversations in {"train": ["hi hello bye bye"], "test": ["hi hello", "hi hello why because"]}.items():
        roles = ["user", "assistant"] * 2
        rows = [
            [{"role": r, "content": c} for r, c in zip(roles, said.split(), strict=False)] for said in conversations
        ]
        data[split] = Path(f"{split}.jsonl")
        data[split].write_text("\n".join(json.dumps({"messages": row}) for row in rows))
    (task,) = prepared({"kind": "text-generation", "data": data}).tasks
    assert (task.splits["leaked"].targets, task.splits["test"].targets) == ([("hello",)], [("because",)])


def test_a_copy_of_an_image_leaks_under_the_same_transform_only():
    for name, shade in {"train/a/1": 1, "train/b/2": 2, "test/a/copy": 1, "test/b/3": 3}.items():
        Path(name).parent.mkdir(parents=True)
        Image.new("L", (4, 4), shade).save(f"{name}.png")
    probes = [
        {"name": text, "head": "model", "data": {"test": "test"}, "transform": text} for text in ("none", "invert")
    ]
    task = {"name": "a", "data": {"train": "train", "test": "test"}}
    data = prepared(task, probes=probes, heads="shared", defaults={"kind": "image-classification"})
    assert [task.splits["test"].targets for task in data.entries] == [["b"], ["b"], ["a", "b"]]
    assert data.probes[0].test_inputs.items() < data.probes[1].test_inputs.items()


@pytest.mark.parametrize("kind", ["text-classification", "text-generation"])
def test_repeated_rows_fall_on_one_side_of_every_split(kind):
    rows = random.Random(0).sample([*range(50)] * 4, 200)
    (task,) = prepared(entry("a", keys={"kind": kind, "limit": {"validation": 20}}, train=rows)).tasks
    assert {split: len(rows) for split, rows in task.splits.items()} == {"train": 140, "test": 40, "validation": 20}
    assert sum(len(set(rows.texts())) for rows in task.splits.values()) == 50


@pytest.mark.parametrize(("rows", "options"), [(range(50), {}), ([*range(25)] * 2, {"split_by_row": True})])
def test_otherwise_the_last_fifth_of_the_ranking_is_held_out(rows, options):
    (task,) = prepared(entry("a", train=rows), options=options).tasks
    held_out = [row.index_in_table for split in task.splits.keys() - {"train"} for row in task.splits[split].rows]
    assert sorted(held_out) == sorted(stratified_ranking([row % 2 for row in rows])[40:])


def test_one_input_cannot_be_split():
    with pytest.raises(UserError, match="all rows have the same input"):
        prepared(entry("a", train=[0] * 5))


def test_a_task_holds_its_leaked_rows_apart(bert):
    def read(test):
        data = prepared(entry("a", train=[0, 1], test=test))
        (benchmark,) = build_benchmarks(data).values()
        (task,) = BenchmarkReader(benchmark, bert, {}, shared_head=False).task_sequence().tasks
        assert task.training_inputs == data.tasks[0].training_inputs
        return task

    leaking, clean = read([0, 2, 3]), read([2, 3])
    assert [[example.id for example in rows] for rows in (leaking.leaked, leaking.test)] == [
        ["test:2"],
        ["test:3", "test:4"],
    ]
    assert list(leaking.originals) == ["w2", "w3"]
    assert leaking.fingerprints.pop("leaked")
    assert leaking.fingerprints == clean.fingerprints


def test_a_run_scores_the_clean_rows_and_has_no_score_without_any(scenario):
    scenario |= {"heads": "shared", "probes": []}
    second = entry("second", train=range(20), test=range(8))
    (alone,) = clforget.run(scenario | {"tasks": [entry("first", train=[30, 31], test=[32, 33, 35]), second]}).runs
    scenario["tasks"] = [entry("first", train=[30, 31], test=[*range(20), 32, 33, 35]), second]
    assert [(task["test"], task["leaked"]) for task in clforget.check(scenario)["tasks"]] == [(23, 20), (8, 8)]
    (run,) = clforget.run(scenario, out="leaking").runs
    assert run.scores == {"first": alone.scores["first"], "second": [None] * 3}
    assert run.scores["first"][-1] is not None


def test_tasks_that_read_one_file_for_different_targets_hold_out_the_same_rows():
    rows = [(f"w{row}", f"q{row % 2}", f"p{row % 7 % 3}") for row in range(100)]
    first = entry("queue", ("text", "label", "priority"), {"limit": {"validation": 10}}, train=rows)
    data = prepared(first, first | {"name": "priority", "target": "priority"})
    assert [[len(rows) for rows in task.splits.values()] for task in data.tasks] == [[70, 20, 10]] * 2
    for split in ("test", "validation"):
        assert texts(data, split)["priority"] == texts(data, split)["queue"] == texts(prepared(first), split)["queue"]


@pytest.mark.parametrize(
    ("column", "cells", "keys"),
    [
        ("gold", ["0.0", "1.0"], {"input": ["text", "gold"]}),
        ("label_text", ["even", "odd"], {"input": ["text", "label_text"]}),
        ("gold", ["0", "1"], {"kind": "text-generation", "prompt": "{text} {gold}"}),
    ],
)
def test_a_copy_of_the_target_in_the_input_is_refused(column, cells, keys):
    rows, header = [(f"w{row}", row % 2, cells[row % 2]) for row in range(10)], ("text", "label", column)
    with pytest.raises(UserError, match=f"holds {column}, which repeats the target"):
        prepared(entry("t", header, keys, train=rows))
    assert prepared(entry("t", header, keys, train=[*rows, ("a wrong guess", 0, cells[1])])).tasks

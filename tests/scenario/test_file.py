from pathlib import Path

import pytest
import tiny

import clforget
from clforget import UserError
from clforget.scenario.loader import load_scenario

GOOD = """\
model: no/such-model
train: {epochs: 2, lr: 5e-5}
tasks:
  - name: tickets
    kind: text-classification
    data: {train: rows.csv}
    input: text
    target: label
    metrics: [f1]
orders: {only: [tickets]}
strategies: ["lora(rank=4)+ewc"]
"""


def write(text):
    tiny.write_csv(Path("rows.csv"), tiny.text_rows(20, "ab"))
    Path("s.yaml").write_text(text)
    return "s.yaml"


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("tasks:", "taks:"),
        ("epochs:", "epoch:"),
        ("input:", "inptu:"),
        ("{train", "{trian"),
        ("text-classification", "text-clasification"),
        ("label", "lable"),
        ("f1", "f2"),
        ("lora", "lroa"),
        ("rank", "rnk"),
        ("[tickets]", "[ticket]"),
        ("rows.csv", "row.csv"),
    ],
)
def test_a_misspelling_gets_the_nearest_name_before_any_model_loads(right, wrong):
    with pytest.raises(UserError, match=f"(?s)^s.yaml: .*Did you mean '{right.strip('{[]:')}'"):
        clforget.run(write(GOOD.replace(right, wrong)))


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("epochs: 2", "epochs: 0", "train: epochs should be greater than or equal to 1"),
        ("lr: 5e-5", "lr: fast", "lr should be a valid number"),
        ("lr: 5e-5", "lr: inf", "finite"),
        ("model: no/such-model\n", "", "model: this key is required"),
        ("input: text", "input: [a, b, c]", "one column, or two"),
        ("input: text", "input: text\n    input: text", "line 8: 'input' is there twice"),
        ("input: text", "input: [text", "line 8 is not valid YAML"),
        ("input: text", "transform: invert", "transforms are for images"),
        ("input: text", "cut: {classes: 3}", "2 classes cannot make 3 tasks"),
        ("input: text", "cut: {classes: 2, column: x}", "exactly one of"),
        ("input: text", "limit: 5", r"tasks\[0\].limit: expected keys and values"),
        ("[f1]", "[pearson]", "pearson cannot score text-classification"),
        ("{train: rows.csv}", "{test: rows.csv}", "data needs train"),
        ("orders:", "probes: [{name: tickets, data: {train: rows.csv}}]\norders:", "2 tasks or probes are called"),
        ("orders:", "probes: [{head: model, data: {test: rows.csv}}]\norders:", "needs heads: shared"),
        ('"lora(rank=4)+ewc"', "lora(rank=4, alpha=2)", "in quotes inside a YAML"),
        (GOOD, "", "a scenario is a mapping"),
        (GOOD, "a: &a [*a]", "nested 20 deep"),
    ],
)
def test_a_mistake_is_named(right, wrong, message):
    with pytest.raises(UserError, match=message):
        clforget.check(write(GOOD.replace(right, wrong)))


def test_yaml_leaves_labels_as_they_were_typed():
    scenario = load_scenario(write(GOOD.replace("input: text", "where: {label: [no, 007, 1.10, on]}")))
    assert scenario.tasks[0].where == {"label": ["no", "007", "1.10", "on"]}
    assert scenario.train == {"epochs": 2, "lr": 5e-5}


def test_overrides_reach_tasks_by_name_or_position():
    overrides = {"tasks.tickets.limit.train": "5", "tasks.0.train.lr": 1, "model.revision": "v2"}
    scenario = load_scenario(write(GOOD), overrides)
    assert (scenario.tasks[0].limit.train, scenario.tasks[0].train) == (5, {"lr": 1})
    assert (scenario.model.id, scenario.model.revision) == ("no/such-model", "v2")


def test_defaults_merge_but_one_data_sets_splits_stay_with_it():
    scenario = load_scenario(
        {
            "model": "m",
            "defaults": {"data": {"hub": "glue", "test": "validation"}, "limit": {"train": 9, "test": 3}},
            "tasks": [{"data": {"config": "sst2"}, "limit": {"test": 4}}, {"data": {"hub": "news"}}],
        }
    )
    first, second = scenario.tasks
    assert (first.data.hub, first.data.config, first.data.test) == ("glue", "sst2", "validation")
    assert (first.limit.train, first.limit.test) == (9, 4)
    assert (second.name, second.data.hub, second.data.test) == ("task-2", "news", None)

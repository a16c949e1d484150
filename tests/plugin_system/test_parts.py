"""Metrics, kinds and sources from plugins, through whole runs."""

import json
import runpy
from pathlib import Path

import datasets
import pandas as pd
import pytest
import tiny
from mlflow import MlflowClient

import clforget
from clforget import Metric, Source, UserError

PARTS = """
import json
from clforget import Metric, Regression, Source, hookimpl, option

def worst(targets, predictions):
    return 1 * max(abs(target - prediction) for target, prediction in zip(targets, predictions))

class Absolute(Regression):
    default_metric = "worst"

    def losses(self, logits, targets):
        return (logits[:, 0] - targets).abs()

class Stored(Source):
    name = "stored"
    file: str = option("rows.json", "beside the scenario")

    def read(self, folder):
        return json.loads((folder / self.file).read_text())

WORST, ABSOLUTE = Metric("worst", worst, form="number", lower_is_better=True), Absolute("text-absolute", "text")

@hookimpl
def register_metrics(register):
    register(WORST)

@hookimpl
def register_kinds(register):
    register(ABSOLUTE)

@hookimpl
def register_sources(register):
    register(Stored)
"""


@pytest.fixture
def own(bert_folder):
    Path("parts.py").write_text(PARTS)
    splits = {"train": tiny.text_rows(8, [100.0]), "test": tiny.text_rows(4, [99.0, 101.0], 1)}
    rows = {split: [{"text": text, "label": label} for text, label in rows] for split, rows in splits.items()}
    Path("far.json").write_text(json.dumps(rows))
    task = {"name": "far", "kind": "text-absolute", "data": {"source": "stored", "options": {"file": "far.json"}}}
    return {"model": bert_folder, "tasks": [task]}


@pytest.mark.parametrize("arrival", ["file", "objects"])
def test_a_run_reads_trains_and_scores_with_a_plugins_parts(own, arrival, store):
    parts = runpy.run_path("parts.py")
    plugins = ["parts.py"] if arrival == "file" else [parts[name] for name in ("WORST", "ABSOLUTE", "Stored")]
    results = clforget.run(own, plugins=plugins, strategies="ewc")
    (run,) = results.runs
    rows = [json.loads(line) for line in (results.folder / run.predictions).read_text().splitlines()]
    worst = max(abs(row["target"] - row["prediction"]) for row in rows)
    assert (run.scores["far"][-1], run.metrics["average"]) == (worst, -worst)
    # Untrained outputs are near 0 and the targets are 100: a squared error would be near 10,000.
    assert 90 < MlflowClient(store).get_run(run.mlflow_run_id).data.metrics["loss/task"] < 110


def test_the_table_is_printed_for_a_plugins_metric(own, cli):
    Path("s.yaml").write_text(json.dumps(own))
    done = cli("run", "s.yaml", "--plugin", "parts.py")
    (run,) = clforget.Results.load("runs/s").runs
    assert f"{run.scores['far'][-1]:.1f}" in done.out
    assert "text-absolute" in cli("check", "s.yaml").err


def test_an_edited_metric_is_never_answered_from_an_earlier_run(own, store):
    (before,) = clforget.run(own, plugins=["parts.py"]).runs
    Path("parts.py").write_text(PARTS.replace("1 * max", "2 * max"))
    (after,) = clforget.run(own, plugins=["parts.py"]).runs
    logged = MlflowClient(store).get_run(after.mlflow_run_id).data.metrics
    assert logged["score/far"] == after.scores["far"][-1] == 2 * before.scores["far"][-1]


def test_an_edited_kind_trains_again(own):
    clforget.run(own, plugins=["parts.py"])
    Path("parts.py").write_text(PARTS.replace(".abs()", ".square()"))
    assert clforget.run(own, plugins=["parts.py"]).runs[0].trained_tasks == ["far"]


def check_source(splits, **data):
    source = type("Given", (Source,), {"name": "given", "read": lambda self, folder: splits})
    return clforget.check({"model": "m", "tasks": [{"data": {"source": "given", **data}}]}, plugins=[source])


@pytest.mark.parametrize("form", [dict, pd.DataFrame, datasets.Dataset.from_dict, lambda c: pd.DataFrame(c)[::-1]])
def test_a_source_may_give_columns_a_frame_or_a_data_set(form):
    columns = {"text": ["NA", "b", "c", "d"], "label": ["007", "x", "x", None]}
    (task,) = check_source({"train": form(columns), "dev": form({"text": ["e"], "label": ["x"]})}, test="dev")["tasks"]
    assert (task["labels"], task["test"]) == ({"007": 1, "x": 2}, 1)


@pytest.mark.parametrize(
    ("splits", "data", "message"),
    [
        ([{"text": "a"}], {}, "must return the splits by name"),
        ({"train": ["a", "b"]}, {}, "given, split train"),
        ({"train": {"text": ["a"], "label": []}}, {}, "given, split train"),
        ({"train": [{"text": "a", "label": "x"}]}, {"test": "tset"}, "tset"),
        ({}, {"options": {"colour": 1}}, "colour"),
        ({}, {"source": "gievn"}, "Did you mean 'given'"),
    ],
)
def test_a_sources_mistake_is_named(splits, data, message):
    with pytest.raises(UserError, match=message):
        check_source(splits, **data)


def test_a_score_that_is_no_number_is_refused(scenario):
    metric = Metric("broken", lambda targets, predictions: float("nan"))
    with pytest.raises(UserError, match="the metric broken gave nan"):
        clforget.run(scenario, overrides={"tasks.first.metrics": ["broken"]}, plugins=[metric])

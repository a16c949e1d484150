"""What reaches MLflow and what does not, on stores that are strict, moved or oddly placed."""

import json
import os
import shutil
import time
from pathlib import Path

import mlflow.telemetry.track
import mlflow.telemetry.utils
import psutil
import pytest
import tiny
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.protos.databricks_pb2 import INVALID_PARAMETER_VALUE, PERMISSION_DENIED
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore
from outcomes import assert_logged, runs_in, series

import clforget
from clforget import Results, RunsFailed, Strategy, UserError, hookimpl
from clforget.tracking.mlflow.client import MlflowStore
from clforget.tracking.mlflow.outbox import Outbox
from clforget.tracking.mlflow.uploader import MlflowUploader

UNDELIVERED = Path(__file__).parents[1] / "stored/v1-undelivered/out"
SECRET = "confidential"


def artifacts(client, run_id):
    folder = Path(client.download_artifacts(run_id, ""))
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def waiting(out="out"):
    return sorted(Path(out).glob("mlflow/outbox-*/[0-9]*.json"))


def refuse(monkeypatch, method, code, when):
    """Have the store refuse some calls, as a server would."""
    original = getattr(SqlAlchemyStore, method)

    def strict(store, *arguments, **named):
        if when(*arguments, *named.values()):
            raise MlflowException("refused", code)
        return original(store, *arguments, **named)

    monkeypatch.setattr(SqlAlchemyStore, method, strict)


class Quoting(Strategy):
    name = "quoting"

    @hookimpl
    def before_task(self, task):
        raise ValueError(f"cannot learn {task.train[0].input.original}")


@pytest.mark.parametrize("examples", ["folder", "mlflow"])
def test_examples_leave_the_folder_only_if_the_user_asks(store, tmp_path, examples):
    data = {
        split: tiny.write_csv(Path(f"{split}.csv"), [(f"{SECRET} {split} {n}", "yes") for n in range(4)])
        for split in ("train", "test")
    }
    tasks = [{"name": "t", "kind": "text-generation", "data": data, "input": "text", "target": "label"}]
    scenario = {"name": tmp_path.name, "model": tiny.save_generative_model(Path("model")), "tasks": tasks}
    with pytest.raises(RunsFailed, match=SECRET):
        clforget.run(scenario | {"examples": examples}, strategies=["naive", "quoting"], plugins=[Quoting], out="out")
    clforget.report("out")
    client, (run,) = MlflowClient(store), Results.load("out").runs
    sent = artifacts(client, run.mlflow_run_id)
    assert json.loads(sent["results.json"])["runs"][0]["scores"] == run.scores and b'id="table"' in sent["report.html"]
    asked = examples == "mlflow"
    assert (any(SECRET.encode() in file for file in sent.values()), "samples.html" in sent) == (asked, asked)
    assert (b'id="examples"' in sent["report.html"]) == asked
    (failed,) = [other for other in runs_in(client, tmp_path.name) if other.info.status == "FAILED"]
    assert failed.data.tags["clforget.cause"].startswith("ValueError") and SECRET not in str(failed.data)


def test_messages_of_format_1_come_first_and_whole_but_for_the_examples(store, monkeypatch):
    shutil.copytree(UNDELIVERED, "out")
    next(Path("out/mlflow").glob("outbox-*")).rename(MlflowStore(Path("out")).outbox)
    (run,) = Results.load("out").runs
    with monkeypatch.context() as patch:
        patch.setattr(time, "time_ns", lambda: 10**18)  # long before those were written
        Outbox(MlflowStore(Path("out")).outbox, "undelivered").post(
            "log", key=run.key, points=[["late", 1, 0]], timestamp=0
        )
    with MlflowUploader(Path("out")) as uploader:
        pass
    client, run.mlflow_run_id = MlflowClient(store), uploader.store.run_id(run.key)
    assert_logged(client, run)
    assert (series(client, run, "late"), waiting()) == ([(0, 1)], [])
    sent, kept = artifacts(client, run.mlflow_run_id), json.loads(Path("out/results.json").read_text())
    assert kept["runs"][0]["samples"] and sent.keys() == {"results.json", "retention.png"}
    kept["runs"][0]["samples"] = {}
    assert json.loads(sent["results.json"]) == kept


def test_the_order_of_messages_does_not_rest_on_the_clock(monkeypatch):
    monkeypatch.setattr(time, "time_ns", lambda: 1_800_000_000 * 10**9)
    for number in range(12):
        Outbox(Path("out/mlflow/outbox-any"), "any").post("log", number=number)
    assert [json.loads(file.read_text())["arguments"]["number"] for file in waiting()] == list(range(12))


def test_we_send_no_telemetry_and_leave_the_callers_alone(scenario, store, monkeypatch):
    events = []
    monkeypatch.setattr(mlflow.telemetry.track, "_add_telemetry_record", lambda call, *_: events.append(call.__name__))
    monkeypatch.setattr(mlflow.telemetry.track, "_is_telemetry_disabled_for_event", lambda event: False)
    monkeypatch.setattr(mlflow.telemetry.utils, "_IS_IN_CI_ENV_OR_TESTING", False)
    monkeypatch.delenv("MLFLOW_DISABLE_TELEMETRY")
    monkeypatch.delenv("DO_NOT_TRACK", raising=False)
    clforget.run(scenario)
    assert (events, "MLFLOW_DISABLE_TELEMETRY" in os.environ) == ([], False)
    MlflowClient(store).create_run("0")
    assert events == ["create_run"]


def test_an_account_needs_no_experiment_but_its_own(scenario, store, monkeypatch):
    refuse(monkeypatch, "get_experiment_by_name", PERMISSION_DENIED, lambda name: name != scenario["name"])
    assert_logged(MlflowClient(store), *clforget.run(scenario).runs)
    refuse(monkeypatch, "search_experiments", PERMISSION_DENIED, lambda *_: True)
    with pytest.raises(UserError, match="credentials"):
        clforget.run(scenario)


def test_where_names_are_paths_records_wait_for_the_experiments_name(scenario, store, monkeypatch, caplog):
    for method in ("get_experiment_by_name", "create_experiment"):
        refuse(monkeypatch, method, INVALID_PARAMETER_VALUE, lambda name, *_: not name.startswith("/"))
    clforget.run(scenario, out="out")
    assert waiting() and "MLFLOW_EXPERIMENT_NAME" in caplog.text
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", path := f"/Users/me/{scenario['name']}")
    clforget.report("out")
    client, (run,) = MlflowClient(store), Results.load("out").runs
    assert_logged(client, run)
    assert ([logged.info.run_id for logged in runs_in(client, path)], waiting()) == ([run.mlflow_run_id], [])


def test_a_refused_record_is_kept_and_holds_up_no_other(scenario, store, monkeypatch):
    with monkeypatch.context() as patch:
        refuse(patch, "create_run", PERMISSION_DENIED, lambda *arguments: "frozen" in arguments)
        refused, taken = clforget.run(scenario, strategies=["frozen", "naive"], out="out").runs
    assert_logged(MlflowClient(store), taken)
    assert refused.mlflow_run_id == ""
    clforget.report("out")
    assert_logged(MlflowClient(store), Results.load("out").runs[0])


def test_a_project_keeps_to_its_own_folder_whatever_its_name_and_wherever_it_goes(scenario, tmp_path, monkeypatch):
    def replace_as_windows_does(source, target):
        if str(Path(source).resolve()) in [file.path for file in psutil.Process().open_files()]:
            raise PermissionError(f"{source} is open")
        replace(source, target)

    def reported_in(project):
        monkeypatch.chdir(project)
        clforget.report("out")
        return len(list(project.glob("mlruns/*/*/artifacts/report.html")))

    replace, projects = os.replace, tmp_path / "projects"
    original, copy, moved = (projects / name for name in ("50%25 off, what?", "copy", "moved"))
    original.mkdir(parents=True)
    monkeypatch.chdir(original)
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace_as_windows_does)
        (run,) = clforget.run(scenario, out="out").runs
    assert (list(projects.iterdir()), (original / "mlflow.db").exists()) == ([original], True)

    shutil.copytree(original, copy)
    assert (reported_in(copy), list(original.glob("mlruns/**/report.html"))) == (1, [])
    assert (reported_in(original.rename(moved)), sorted(projects.iterdir())) == (1, [copy, moved])
    client = MlflowClient(f"sqlite:///{moved}/mlflow.db")
    assert_logged(client, run)
    assert len(runs_in(client, scenario["name"])) == 1


def test_an_error_on_validation_rows_is_logged_as_measured(scenario, store):
    data = {
        split: tiny.write_csv(Path(f"{split}.csv"), tiny.text_rows(12, [0.5, 2.0, 4.0], seed))
        for seed, split in enumerate(["train", "validation", "test"])
    }
    task = {"name": "t", "kind": "text-regression", "data": data, "metrics": ["mse"], "train": {"patience": 2}}
    (run,) = clforget.run(scenario | {"tasks": [task], "probes": []}).runs
    logged = [value for _, value in series(MlflowClient(store), run, "validation/t")]
    assert min(logged) == pytest.approx(run.validation_scores["t"])

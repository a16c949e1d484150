import shutil
from pathlib import Path

import pytest
import torch
from mlflow import MlflowClient
from outcomes import assert_logged, series

import clforget
from clforget import RunsFailed, Strategy, hookimpl


def test_a_run_has_its_parameters_versions_losses_scores_and_plot(scenario, store):
    runs = clforget.run(scenario, strategies="ewc+coai", seeds=[0, 1]).runs
    client = MlflowClient(store)
    assert {file.path for file in client.list_artifacts(runs[0].mlflow_run_id)} == {"retention.png", "results.json"}
    assert len(client.search_runs([client.get_experiment_by_name(scenario["name"]).experiment_id])) == 2
    for run in runs:
        assert_logged(client, run)
    parameters = client.get_run(runs[1].mlflow_run_id).data.params
    expected = {"strategy": "ewc+coai", "seed": "1", "ewc.strength": "10000.0", "train.lr": "0.003"}
    assert expected.items() <= parameters.items()
    assert torch.__version__.startswith(parameters["version.torch"])
    steps = {
        term: [step for step, _ in series(client, runs[0], f"loss/{term}")] for term in ("task", "wor", "ca", "ewc")
    }
    assert steps == {"task": [*range(12)], "wor": [*range(12)], "ca": [*range(12)], "ewc": [*range(6, 12)]}


def test_with_no_set_up_the_store_is_the_one_that_mlflow_ui_opens(scenario, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    (run,) = clforget.run(scenario).runs
    assert_logged(MlflowClient(f"sqlite:///{Path('mlflow.db').resolve()}"), run)


class Failing(Strategy):
    name = "failing"
    armed = False

    @hookimpl
    def before_task(self, task):
        if self.armed and task.name == "second":
            raise RuntimeError("on purpose")


def test_a_failed_run_is_marked_and_then_finished_without_repeated_points(scenario, store, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(RunsFailed, match="on purpose"):
        patch.setattr(Failing, "armed", True)
        clforget.run(scenario, strategies="failing", plugins=[Failing])
    client = MlflowClient(store)
    (failed,) = client.search_runs([client.get_experiment_by_name(scenario["name"]).experiment_id])
    assert (failed.info.status, "score/first" in failed.data.metrics) == ("FAILED", True)

    (run,) = clforget.run(scenario, strategies="failing", plugins=[Failing]).runs
    assert run.mlflow_run_id == failed.info.run_id
    assert "clforget.cause" not in client.get_run(run.mlflow_run_id).data.tags
    assert_logged(client, run)


def test_a_deleted_experiment_is_logged_again_from_the_checkpoints(scenario, store):
    (first,) = clforget.run(scenario).runs
    client = MlflowClient(store)
    client.delete_experiment(client.get_experiment_by_name(scenario["name"]).experiment_id)
    (again,) = clforget.run(scenario).runs
    assert (again.trained_tasks, again.mlflow_run_id == first.mlflow_run_id) == ([], False)
    assert_logged(client, again)


def test_what_is_trained_anew_is_logged_anew(scenario, store):
    scenario["tasks"][0]["name"] = "glue/sst2"
    (first,) = clforget.run(scenario, out="out").runs
    shutil.rmtree(Path("out/checkpoints", first.checkpoints[-1]))
    (again,) = clforget.run(scenario, out="out").runs
    assert (again.trained_tasks, again.mlflow_run_id == first.mlflow_run_id) == (["second"], False)
    assert_logged(MlflowClient(store), again)


@pytest.mark.plots
def test_any_name_makes_a_key_of_its_own(scenario, store):
    for task, name in zip(
        [*scenario["tasks"], *scenario["probes"]], ["../a: $b^$ [/x]", "../a? $b^$ [/x]", "質問"], strict=True
    ):
        task["name"] = name
    (run,) = clforget.run(scenario).runs
    keys = {key for key in MlflowClient(store).get_run(run.mlflow_run_id).data.metrics if key.startswith("score/")}
    assert len(keys) == 3
    assert "score/質問" in keys


def test_only_the_first_runs_get_the_files_that_cover_all(scenario, store, monkeypatch):
    monkeypatch.setattr("clforget.tracking.mlflow.client.RUNS_WITH_FILES", 1)
    first, second = (run.mlflow_run_id for run in clforget.run(scenario, strategies="frozen", seeds=[0, 1]).runs)
    client = MlflowClient(store)
    assert (len(client.list_artifacts(first)), client.list_artifacts(second)) == (2, [])
    assert client.get_run(second).data.tags["clforget.artifacts_in"] == first

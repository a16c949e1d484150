"""What a command left behind, in forms that can be compared."""

import json
from pathlib import Path

from safetensors.torch import load_file


def written(scenario, name="scenario.yaml"):
    Path(name).write_text(json.dumps(scenario))
    return name


def final_weights(results):
    folder = results.folder / "checkpoints"
    return [load_file(folder / run.checkpoints[-1] / "weights.safetensors") for run in results.runs]


def scores(results):
    return [(run.strategy, run.seed, run.scores, run.metrics, run.examples_seen) for run in results.runs]


def series(client, run, key):
    return sorted((point.step, point.value) for point in client.get_metric_history(run.mlflow_run_id, key))


def assert_logged(client, run):
    logged = client.get_run(run.mlflow_run_id)
    assert logged.info.status == "FINISHED"
    for name, own in run.scores.items():
        assert series(client, run, f"score/{name}") == [(i, s) for i, s in enumerate(own) if s is not None]
    assert {name: logged.data.metrics.get(name) for name in run.metrics} == run.metrics
    steps = [step for step, _ in series(client, run, "loss/task")]
    assert steps == list(range(len(steps))) != []
    assert {file.path for file in client.list_artifacts(run.mlflow_run_id)} >= {"retention.png", "results.json"}


def runs_in(client, experiment):
    return client.search_runs([client.get_experiment_by_name(experiment).experiment_id])

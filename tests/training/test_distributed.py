"""Two `gloo` processes, with the variables that torchrun sets, against one."""

import pytest
import tiny
import torch
from mlflow import MlflowClient
from outcomes import assert_logged, final_weights, runs_in, series, written
from processes import Command, free_port

import clforget
from clforget import Results, api
from clforget.utils import distributed

#: Adam would magnify the rounding in gradients that are zero. The last batch has one example, for two processes.
TRAIN = {"epochs": 1, "batch_size": 3, "optimizer": "sgd", "lr": 0.05, "head_lr": 0.1}
LIMIT = {"train": 22, "test": 13}


def assert_two_end_as_one(scenario, store, strategies):
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "WORLD_SIZE": "2",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    arguments = ["run", written(scenario | {"strategies": strategies}), "--out", "two", "--checkpoint-minutes", 0.001]
    commands = [Command(*arguments, RANK=str(rank), **shared) for rank in range(2)]
    one = clforget.run(scenario | {"name": "alone"}, strategies=strategies, out="one")
    assert [command.wait() for command in commands] == [0, 0], [command.output for command in commands]
    two, client = Results.load("two"), MlflowClient(store)
    torch.testing.assert_close(final_weights(two), final_weights(one), atol=2e-5, rtol=1e-4)
    assert len(runs_in(client, scenario["name"])) == len(strategies)
    for run, same in zip(two.runs, one.runs, strict=True):
        assert_logged(client, run)
        assert run.examples_seen == same.examples_seen
        assert run.scores == {n: [s and pytest.approx(s, rel=1e-4) for s in own] for n, own in same.scores.items()}
        torch.testing.assert_close(
            series(client, run, "loss/task"), series(client, same, "loss/task"), atol=1e-4, rtol=0
        )


def test_avalanche_is_imported_before_the_processes_join(scenario, monkeypatch):
    """Its import fails on any rank but the first. The processes below have it already, and would not show that."""
    order, together = [], distributed.process_group
    monkeypatch.setattr(api, "import_module", order.append)
    monkeypatch.setattr(distributed, "process_group", lambda device: order.append("join") or together(device))
    clforget.run(scenario, strategies="frozen")
    assert order == ["clforget.scenario.avalanche.imports", "join"]


def test_classifiers(scenario, store, tmp_path):
    scenario |= {"model": tiny.save_text_model(tmp_path / "steady", **tiny.NO_DROPOUT), "train": TRAIN}
    for task in scenario["tasks"]:
        task |= {"limit": LIMIT, "data": task["data"] | {"test": task["data"]["train"]}}
    scenario["diagnostics"] = ["geometry"]
    strategies = [
        "ewc(strength=3)",
        "coai",
        "replay(per_batch=2)",
        "nullspace(lr=0.1, refit=0)",
        "agem+scl+lwf+si",
        "frozen",
    ]
    assert_two_end_as_one(scenario, store, strategies)


def test_generation_and_choices(scenario, store, tmp_path):
    scenario |= {"model": tiny.save_generative_model(tmp_path / "gpt2"), "train": TRAIN, "probes": []}
    first, second = scenario["tasks"]
    first |= {"kind": "text-generation", "metrics": ["perplexity", "exact_match"], "limit": {"train": 10}}
    second |= {"kind": "multiple-choice", "limit": {"train": 10}}
    assert_two_end_as_one(scenario, store, ["coai(alignment='kl')+ewc(strength=0.01)+replay(per_batch=1)"])

import json
from pathlib import Path

import pytest
import tiny
import torch
from outcomes import final_weights

import clforget
from clforget import Results, Strategy, UserError, hookimpl
from clforget.tracking.checkpoints.store import Checkpoint

STRATEGIES = [
    "naive",
    "frozen",
    "joint",
    "lora+ewc(separate=True)",
    "vefa+coai(projector=True)",
    "coai(anchor='previous')",
]


@pytest.mark.parametrize("heads", ["per-task", "shared"])
def test_an_appended_task_trains_alone_and_ends_as_a_run_from_scratch(scenario, heads):
    scenario["heads"] = heads
    clforget.run({**scenario, "tasks": scenario["tasks"][:1]}, strategies=STRATEGIES, out="stepwise")
    appended = clforget.run(scenario, strategies=STRATEGIES, out="stepwise")
    scratch = clforget.run(scenario, strategies=STRATEGIES, out="scratch")

    assert {tuple(run.trained_tasks) for run in appended.runs} == {("second",)}
    assert [(run.scores, run.examples_seen) for run in appended.runs] == [
        (r.scores, r.examples_seen) for r in scratch.runs
    ]
    torch.testing.assert_close(final_weights(appended), final_weights(scratch), atol=0, rtol=0)


def test_a_new_probe_or_strategy_trains_nothing_again(scenario):
    clforget.run({**scenario, "probes": []}, strategies="lora", out="stepwise")
    later = clforget.run(scenario, strategies=["naive", "lora(rank=8)"], out="stepwise")
    assert [run.trained_tasks for run in later.runs] == [["first", "second"], []]
    assert later.runs[1].scores == clforget.run(scenario, strategies="lora", out="scratch").runs[0].scores


def test_a_change_retrains_from_the_task_that_it_touches(scenario, tmp_path):
    def trained(**options):
        return clforget.run(scenario, **options).runs[0].trained_tasks

    trained()
    assert trained(overrides={"tasks.second.train.lr": 1e-4}) == ["second"]
    assert trained(overrides={"tasks.first.limit.train": 20}) == ["first", "second"]
    assert trained(overrides={"tasks.first.limit.test": 5}) == []
    assert trained(overrides={"heads": "shared"}) == trained(seeds=[1]) == ["first", "second"]
    assert trained(model=tiny.save_text_model(tmp_path / "other", initializer_range=0.1)) == ["first", "second"]
    file = Path(scenario["tasks"][1]["data"]["train"])
    file.write_text(file.read_text().replace("w1 ", "w2 ", 1))
    assert trained() == ["second"]


def test_a_change_to_a_plugins_code_retrains(scenario):
    code = (
        "from clforget import Strategy, hookimpl\n"
        "class Mine(Strategy):\n    name = 'mine'\n"
        "    @hookimpl\n    def extra_loss(self, step): return {{'mine': {} * step.loss}}\n"
        "@hookimpl\ndef register_strategies(register): register(Mine)\n"
    )
    trained = []
    for factor in (1, 1, 2):
        Path("mine.py").write_text(code.format(factor))
        trained.append(len(clforget.run(scenario, strategies="mine", plugins=["mine.py"]).runs[0].trained_tasks))
    assert trained == [2, 0, 2]


class Interrupted(Strategy):
    name = "interrupted"
    armed = False

    @hookimpl
    def after_update(self, step):
        if self.armed and step.task.name == "second":
            raise KeyboardInterrupt


def test_an_interrupted_command_goes_on_from_the_last_boundary(scenario, monkeypatch):
    options = {"strategies": ["vefa", "ewc+interrupted"], "plugins": [Interrupted]}
    unbroken = clforget.run(scenario, out="unbroken", **options)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Interrupted, "armed", True)
        clforget.run(scenario, out="broken", **options)
    assert [run.strategy for run in Results.load("broken").runs] == ["vefa"]

    resumed = clforget.run(scenario, out="broken", **options)
    assert [run.trained_tasks for run in resumed.runs] == [[], ["second"]]
    torch.testing.assert_close(final_weights(resumed), final_weights(unbroken), atol=0, rtol=0)


def test_an_adapters_checkpoint_holds_only_the_adapter_and_the_heads(scenario):
    (weights,) = final_weights(clforget.run(scenario, strategies="vefa"))
    assert all(name.endswith(".k") or name.startswith("heads.") for name in weights)


def test_nested_state_and_shared_tensors_come_back(tmp_path):
    shared = torch.arange(6.0).view(2, 3)
    state = {"s": {"tensor": [shared, shared.T, {"dict": shared[0]}], "count": 3, "none": None, "best": float("inf")}}
    checkpoint = Checkpoint(tmp_path, "key")
    checkpoint.save({"a": shared, "tied": shared}, state, {"position": 1})
    torch.testing.assert_close(checkpoint.load(tiny.CPU), ({"a": shared, "tied": shared}, state))
    with pytest.raises(UserError, match="holds a set"):
        checkpoint.save({}, {"s": {1}}, {"position": 1})


def test_a_later_format_is_refused_and_not_misread():
    Path("results.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(UserError, match="format 99"):
        Results.load(".")


@pytest.mark.parametrize("strategy", ["replay(size=9)", "olora", "nullspace(protect='general')"])
def test_kept_examples_added_weights_and_covariances_survive_a_restart(scenario, strategy):
    scenario["references"] = [{**scenario["probes"][0], "name": "general"}]
    scenario["tasks"].append({**scenario.pop("probes")[0], "name": "third"})
    (whole,) = clforget.run(scenario, strategies=strategy, out="whole").runs
    clforget.run({**scenario, "tasks": scenario["tasks"][:2]}, strategies=strategy, out="parts")
    (resumed,) = clforget.run(scenario, strategies=strategy, out="parts").runs
    assert resumed.trained_tasks == ["third"]
    files = [Path(out, "checkpoints", whole.checkpoints[-1], "weights.safetensors") for out in ("whole", "parts")]
    assert files[0].read_bytes() == files[1].read_bytes()

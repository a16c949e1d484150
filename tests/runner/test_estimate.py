"""`check`'s estimates, against what torch allocates and what is written in a real run."""

import json
from pathlib import Path

import pytest
import tiny
import torch
from exports import text_task
from torch.profiler import profile

import clforget
from clforget import Strategy, hookimpl
from clforget.commands.check import check_in_this_process
from clforget.training.learner import Learner
from clforget.utils.dry_run import DryRun
from clforget_plugins import _moments


@pytest.fixture
def chat():
    base = tiny.save_generative_model(
        Path("base").resolve(), "llama", hidden_size=256, intermediate_size=1024, initializer_range=0.02
    )
    tasks = [text_task(name, ["yes", "no"], kind="text-generation", metrics=["perplexity"])[0] for name in "abcd"]
    return {"model": base, "train": {"epochs": 1, "batch_size": 6, "lr": 1e-4}, "tasks": tasks}


def test_a_dry_run_counts_what_lives_and_touches_nothing():
    with DryRun() as dry:
        weight = torch.zeros(2**14, 2**14)
        copy, product = weight.clone(), weight @ weight
        assert dry.content(weight) == dry.content(copy) != dry.content(product)
        assert dry.content(copy.add_(1)) != dry.content(weight)
        del copy, product
        assert torch.arange(4).sum() == 6
    assert (dry.live // 2**30, dry.peak // 2**30) == (1, 3)


@pytest.mark.parametrize("strategy", ["lora", "ewc(samples=6)", "nullspace(samples=6)"])
def test_memory_and_disk_are_within_a_quarter(chat, monkeypatch, strategy):
    weights = Path(chat["model"], "model.safetensors")
    weights.rename("aside")
    estimate = check_in_this_process(chat, strategy, True, None, None, ())["estimates"][strategy]
    _moments._test_matrix.cache_clear()
    Path("aside").rename(weights)
    learn, peaks = Learner.learn, []

    def profiled(learner, task, *arguments):
        if task.name != "d":
            return learn(learner, task, *arguments)
        held = learner.held_bytes()
        with profile(profile_memory=True) as profiler:
            record = learn(learner, task, *arguments)
        changes = [
            (e.start_ns(), e.nbytes()) for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"
        ]
        peaks.append(held + int(torch.tensor(sorted(changes))[:, 1].cumsum(0).max()))
        return record

    monkeypatch.setattr(Learner, "learn", profiled)
    clforget.run(chat, strategies=strategy, out="out", device="cpu")
    disk = sum(file.stat().st_size for file in Path("out").rglob("*.safetensors"))
    assert estimate == {
        "memory": pytest.approx(peaks[0], rel=0.25),
        "disk": pytest.approx(disk, rel=0.25),
        "cause": None,
    }


def test_a_strategy_that_cannot_be_tried_says_why_and_the_others_are_estimated(scenario, cli):
    class Picky(Strategy):
        name = "picky"

        @hookimpl
        def after_task(self):
            raise ValueError("no real values")

    found = clforget.check(scenario, strategies=["picky", "lora"], estimate=True, plugins=[Picky])["estimates"]
    assert (found["picky"]["memory"], "no real values" in found["picky"]["cause"]) == (None, True)
    assert found["lora"]["memory"] > found["lora"]["disk"] > 0
    Path("mine.yaml").write_text(json.dumps(scenario))
    assert "memory while training" in cli("check", "mine.yaml").out
    assert "memory while training" not in cli("check", "mine.yaml", "--no-estimate").out

from importlib import import_module
from pathlib import Path

import pytest
import tiny
import torch

from clforget import Strategy, hookimpl
from clforget.evaluation import inference


def test_lora_adds_a_scaled_low_rank_update(bert):
    learner = tiny.learner_for(bert, "lora(rank=2, alpha=6, lr=0.05, targets=['layer.1.attention.self.key'])")
    record = learner.learn(tiny.task_for(bert))
    a, b = learner.run.trainable().values()
    path, x = "encoder.layer.1.attention.self.key", torch.randn(5, 16)
    update = learner.run.backbone.get_submodule(path)(x) - bert.backbone.get_submodule(path)(x)
    torch.testing.assert_close(update, 3 * x @ a.T @ b.T)
    assert update.abs().max() > 0.01
    assert record.trainable_parameters == 2 * 2 * 16


@pytest.mark.parametrize("text", ["frozen", "frozen+ewc", "frozen+coai"])
def test_frozen_trains_the_heads_alone(bert, text):
    learner, first = tiny.learner_for(bert, text), tiny.task_for(bert, "a")
    learner.learn(first)
    before = inference.logits(learner, first, first.test)
    assert learner.learn(tiny.task_for(bert, "b")).trainable_parameters == 0
    assert torch.equal(inference.logits(learner, first, first.test), before)
    assert not torch.equal(
        learner.run.initial_weights()["heads.a.blocks.0.weight"], learner.network.heads.a.blocks[0].weight
    )


class Witness(Strategy):
    name = "witness"

    @hookimpl
    def before_task(self, run):
        self.start = {name: weight.clone() for name, weight in run._network.state_dict().items()}
        self.batches = []

    @hookimpl
    def batch_examples(self, examples):
        self.batches.append([example.id for example in examples])


@pytest.mark.parametrize("text", ["joint", "lora+joint"])
def test_joint_restarts_and_shuffles_all_tasks_together(bert, text):
    seen = Witness()
    learner = tiny.learner_for(bert, text, seen)
    tasks = [tiny.task_for(bert, "a"), tiny.task_for(bert, "b", labels=(0.5, 2.0))]
    learner.learn(tasks[0])
    as_it_came = seen.start
    learner.learn(tasks[1])

    assert all(torch.equal(seen.start[name], weight) for name, weight in as_it_came.items())
    assert sorted(id_ for batch in seen.batches for id_ in batch) == sorted(e.id for t in tasks for e in t.train)
    assert any({id_[0] for id_ in batch} == {"a", "b"} for batch in seen.batches)


def test_the_benchmarks_shortcut_ends_with_the_weights_of_joint(bert, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    shortcut = import_module("separate_tasks").JointAtEnd(tasks=3)
    learners = [tiny.learner_for(bert, "joint"), tiny.learner_for(bert, "naive", shortcut)]
    for learner in learners:
        for seed, name in enumerate("abc"):
            learner.learn(tiny.task_for(bert, name, seed=seed))
    torch.testing.assert_close(*map(tiny.weights_of, learners), rtol=0, atol=0)

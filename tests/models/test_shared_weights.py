"""Frozen weights exist once, and no run can change those of the base model."""

import pytest
import tiny
import torch

from clforget import Strategy, hookimpl
from clforget.evaluation.scoring import predict
from clforget.models.shared_weights import is_shared

ADAPTERS = ["lora", "vefa", "nullspace(rank=1)", "olora", "vera(rank=4)", "lora+ewc+lwf", "vefa+coai", "lora+l2sp+si"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("text", ADAPTERS)
def test_an_adapter_copies_and_saves_no_frozen_weight(tmp_path, text, dtype):
    model = tiny.CausalModel.load(tiny.save_generative_model(tmp_path, "llama"), dtype=dtype)
    learner = tiny.learner_for(model, text)
    came_with = {name: w for name, w in learner.network.distinct_state().items() if w in learner.run._came_with}
    for name in "ab":
        learner.learn(task := tiny.task_for(model, name, kind="text-generation", count=4))
        predict(learner, task, task.test[:1], probe=False)
    assert len(came_with) == len(list(model.backbone.parameters()))
    assert [name for name, weight in came_with.items() if not is_shared(weight)] == []
    assert not came_with.keys() & learner.changed_weights().keys()


@pytest.mark.parametrize(
    "write", [lambda w: w.data.mul_(2), lambda w: w.detach().numpy().fill(1), lambda w: w.data[0].zero_()]
)
def test_a_write_to_a_frozen_weight_is_saved_and_leaves_the_base_model(bert, write):
    class Writer(Strategy):
        name = "writer"

        @hookimpl
        def after_task(self, run):
            write(run.backbone.embeddings.word_embeddings.weight)

    before = tiny.joined(bert.backbone.state_dict())
    learner = tiny.learner_for(bert, "lora", Writer())
    learner.learn(tiny.task_for(bert))
    assert torch.equal(tiny.joined(bert.backbone.state_dict()), before)
    assert "backbone.embeddings.word_embeddings.weight" in learner.changed_weights()

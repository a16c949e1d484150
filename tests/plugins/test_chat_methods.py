"""`asft` and `eaft` against loops over transformers' own model, and `osf` against PEFT."""

import copy

import peft
import pytest
import tiny
import torch
from torch.distributions import Categorical, kl_divergence


@pytest.fixture
def llama(tmp_path):
    return tiny.load(tmp_path, "llama")


def target_logits(backbone, task):
    """With the targets, text by text."""
    sequences = [example.input.sequences[0] for example in task.train]
    logits = [backbone(torch.tensor(own.ids)[None].long()).logits[0, own.reads.tolist()] for own in sequences]
    return torch.cat(logits), torch.tensor([token for own in sequences for token in own.targets.tolist()])


def by_probability(logits, targets):
    return logits.softmax(1)[range(len(targets)), targets]


@pytest.mark.parametrize(
    ("text", "weigh", "strength"),
    [
        ("asft(strength=0.5)", by_probability, 0.5),
        ("asft(strength=0)", by_probability, 0),
        ("asft(weighted=False, strength=2)", lambda *_: torch.ones(()), 2),
        ("eaft", lambda logits, _: Categorical(logits=logits.sort().values[:, -20:]).entropy() / 3, 0),
    ],
)
def test_the_gradient_is_that_of_the_formula(llama, text, weigh, strength):
    first, second = (
        tiny.task_for(llama, name, kind="text-generation", count=4, labels=("x", "yes no")) for name in "ab"
    )
    learner = tiny.learner_for(llama, text)
    learner.learn(first)  # so that the model is no longer the base model
    model = copy.deepcopy(learner.run.backbone)
    model.zero_grad()
    (logits, targets), base = target_logits(model, second), target_logits(llama.backbone, second)[0].detach()
    losses = weigh(logits, targets).detach() * torch.nn.functional.cross_entropy(logits, targets, reduction="none")
    (losses + strength * kl_divergence(Categorical(logits=base), Categorical(logits=logits))).mean().backward()
    expected = tiny.joined({name: weight.grad for name, weight in model.named_parameters()})
    tiny.assert_near(tiny.first_gradients(llama, second, text, tasks_before=[first])[1], expected, 1e-3)


def test_osf_ends_a_task_with_pefts_weights(llama):
    settings = {"optimizer": "sgd", "momentum": 0.0, "clip": 0, "schedule": "constant", "warmup": 0, "epochs": 3}
    task = tiny.task_for(llama, kind="text-generation", count=4, **settings)
    learner = tiny.learner_for(llama, "osf(targets=['up_proj', 'v_proj'], lr=0.1)")
    learner.learn(task)
    theirs = peft.get_peft_model(copy.deepcopy(llama.backbone), peft.OSFConfig(target_modules=["up_proj", "v_proj"]))
    optimizer = torch.optim.SGD([weight for weight in theirs.parameters() if weight.requires_grad], 0.1)
    for _ in range(3):
        torch.nn.functional.cross_entropy(*target_logits(theirs, task)).backward()
        optimizer.step()
        optimizer.zero_grad()
    merged = theirs.merge_and_unload()
    for path in ("model.layers.0.mlp.up_proj", "model.layers.1.self_attn.v_proj"):
        ours, expected, base = (
            own.get_submodule(path).weight for own in (learner.run.backbone, merged, llama.backbone)
        )
        tiny.assert_near(ours - base, expected - base, 1e-2)

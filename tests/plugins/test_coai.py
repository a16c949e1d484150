import copy

import pytest
import tiny
import torch
from torch.nn import functional

from clforget import Strategy, hookimpl


class LastUpdate(Strategy):
    """Keeps a copy of the model, the batch and the total gradient."""

    name = "last_update"

    @hookimpl
    def before_update(self, step):
        self.network, self.batch = copy.deepcopy(step.run._network), step.batch
        self.gradient = {name: w.grad.clone() for name, w in step.run._network.named_parameters() if w.grad is not None}


def contrast(z_s, z_a, labels, tau, paper):
    z_s, z_a = [z / z.norm() for z in z_s], [z / z.norm() for z in z_a]

    def s(a, b):
        return torch.exp(a @ b / tau)

    total = 0
    for i, label in enumerate(labels):
        others = [j for j in range(len(labels)) if j != i]
        own = s(z_s[i], z_a[i])
        pos = sum(s(z_a[i], z_a[j]) for j in others if labels[j] == label)
        neg = sum(s(z_a[i], z_a[j]) + s(z_a[i], z_s[j]) for j in others if labels[j] != label)
        total -= torch.log((own + pos) / (own + neg + (0 if paper else pos)))
    return total / len(labels)


def plain_gradient(coai, model, batch, anchor, regression):
    """The formulas, with a real second model."""
    model.zero_grad()
    specific = model(batch)
    specific.loss.backward()
    theta = {name: w for name, w in model.named_parameters() if w.requires_grad and name.startswith("backbone")}
    norm = sum(w.grad.square().sum() for w in theta.values()).sqrt()
    twin = copy.deepcopy(model)
    twin.zero_grad()
    sign = 1 if coai.direction == "ascent" else -1
    for name, weight in theta.items():
        twin.get_parameter(name).data += sign * coai.epsilon * weight.grad / norm

    auxiliary = twin(batch)
    regret = auxiliary.loss + coai.beta * sum((twin.get_parameter(n) - anchor[n]).square().sum() for n in theta)
    if coai.alignment != "kl":
        z_a = twin.auxiliary["coai_projector"](auxiliary.representation)
        labels = range(len(batch)) if regression else batch.targets.tolist()
        alignment = contrast(specific.representation.detach(), z_a, labels, coai.tau, coai.alignment == "paper")
    elif regression:
        alignment = functional.mse_loss(auxiliary.logits, specific.logits.detach()) / 2
    else:
        alignment = functional.cross_entropy(auxiliary.logits, specific.logits.detach().softmax(1))
    (coai.gamma1 * regret + coai.gamma2 * alignment).backward()
    parts = [{name: w.grad for name, w in m.named_parameters() if w.grad is not None} for m in (model, twin)]
    return {name: parts[0].get(name, 0) + gradient for name, gradient in parts[1].items()}


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        ("coai(beta=2)", {}),
        ("coai(beta=2)", {"gradient_checkpointing": True}),
        ("coai", {"labels": (0.5, 3.0)}),
        ("coai(alignment='paper', gamma1=0.1, gamma2=0.5, tau=0.5)", {}),
        ("coai(alignment='kl', epsilon=0.5)", {}),
        ("coai(alignment='kl', epsilon=0.5)", {"labels": (0.5, 3.0)}),
        ("coai(direction='descent', anchor='previous', beta=2)", {"head": "shared"}),
        ("coai(projector=True)", {}),
        ("coai(epsilon=0)", {}),
        ("coai(beta=2)+vefa", {}),
        ("coai(beta=2)+lora", {"gradient_checkpointing": True}),
    ],
)
def test_the_gradient_equals_plain_autograd_on_a_copied_model(steady_bert, text, settings):
    seen = LastUpdate()
    learner = tiny.learner_for(steady_bert, text, seen)
    coai = learner.hooks.strategies[0]
    anchors = {"pretrained": tiny.weights_of(learner)}
    learner.learn(tiny.task_for(steady_bert, "a", count=14, batch_size=7, **settings))
    anchors["previous"] = tiny.weights_of(learner)
    learner.learn(tiny.task_for(steady_bert, "b", count=14, batch_size=7, seed=1, **settings))

    seen.network.set_gradient_checkpointing(False)
    expected = plain_gradient(coai, seen.network, seen.batch, anchors[coai.anchor], "labels" in settings)
    torch.testing.assert_close(seen.gradient, expected, atol=2e-5, rtol=1e-3)


def test_a_batch_of_one_label_or_one_example_is_finite(bert):
    learner = tiny.learner_for(bert, "coai")
    record = learner.learn(tiny.task_for(bert, count=5, labels=("x",)))
    assert [terms["ca"] for terms in record.losses] == [0, 0]
    assert all(weight.isfinite().all() for weight in tiny.weights_of(learner).values())

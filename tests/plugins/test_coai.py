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
    epsilon = min(coai.rise * specific.loss.item() / norm, 1) if coai.epsilon is None else coai.epsilon
    for name, weight in theta.items():
        twin.get_parameter(name).data += sign * epsilon * weight.grad / norm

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
        ("coai", {}),
        ("coai(rise=0.3, gamma2=0.3, beta=2)", {"gradient_checkpointing": True}),
        ("coai(epsilon=0.1, gamma2=0.3, beta=2, anchor='pretrained', radius=None)", {}),
        ("coai", {"labels": (0.5, 3.0)}),
        ("coai(alignment='paper', gamma1=0.1, gamma2=0.5, tau=0.5)", {}),
        ("coai(alignment='kl', epsilon=0.5, gamma2=0.3)", {}),
        ("coai(alignment='kl', epsilon=0.5, gamma2=0.3)", {"labels": (0.5, 3.0)}),
        ("coai(direction='descent', beta=2)", {"head": "shared"}),
        ("coai(projector=True)", {}),
        ("coai(epsilon=0)", {}),
        ("coai(gamma1=0, gamma2=0)", {}),
        ("coai(beta=2, anchor='pretrained')+vefa", {}),
        ("coai(beta=2)+lora", {"gradient_checkpointing": True}),
    ],
)
def test_the_gradient_equals_plain_autograd_on_a_copied_model(steady_bert, text, settings):
    seen = LastUpdate()
    learner = tiny.learner_for(steady_bert, text, seen)
    coai = learner.strategies[0]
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


class Watcher(Strategy):
    """Keeps each step's loss, size and gradient norms."""

    name = "watcher"

    @hookimpl
    def before_task(self):
        self.steps = []

    @hookimpl
    def after_backward(self, step):
        norms = {name: step.gradient[name].norm().item() for name in step.run.trainable(head=False)}
        self.steps.append((step.loss.item(), len(step.batch), norms))


@pytest.mark.parametrize("scale", [0.1, 10])
def test_the_perturbation_raises_the_loss_by_its_share_whatever_the_gradients_size(steady_bert, scale):
    model = copy.deepcopy(steady_bert)
    learner = tiny.learner_for(model, "coai(rise=1e-3, gamma1=1)")
    learner.run.backbone.embeddings.word_embeddings.weight.data *= scale  # the norm that follows undoes this
    (terms,) = learner.learn(tiny.task_for(model, count=4)).losses
    assert terms["wor"] / terms["task"] - 1 == pytest.approx(1e-3, rel=0.2)


def moves(model, text, **settings):
    """How far the second of two tasks moves each tensor, and the bound that the formula gives it."""
    seen = Watcher()
    learner = tiny.learner_for(model, text, seen)
    learner.learn(tiny.task_for(model, "a", lr=0.01))
    start = tiny.weights_of(learner)
    learner.learn(tiny.task_for(model, "b", seed=1, lr=0.01, **settings))
    end, names = tiny.weights_of(learner), seen.steps[0][2]
    loss = sum(loss for loss, _, _ in seen.steps)
    sums = {name: sum(size**0.5 * norms[name] for _, size, norms in seen.steps) for name in names}
    per_radius = {name: loss / (len(names) * total) if total else float("inf") for name, total in sums.items()}
    return {name: end[name] - start[name] for name in names}, per_radius


@pytest.mark.parametrize("settings", [{"count": 14}, {"count": 14, "batch_size": 3, "accumulate": 2}])
def test_no_tensor_ends_beyond_its_bound_and_some_would_have(steady_bert, settings):
    for text, holds in [("coai(radius=0.01)", True), ("coai(radius=None)", False)]:
        moved, per_radius = moves(steady_bert, text, **settings)
        assert all(move.norm() <= 0.01 * per_radius[name] * 1.001 + 1e-6 for name, move in moved.items()) == holds


def test_an_update_is_shortened_to_the_bound_and_keeps_its_direction(steady_bert):
    def first_update(text):
        seen = Watcher()
        learner = tiny.learner_for(steady_bert, text, seen)
        start = tiny.weights_of(learner)
        learner.learn(tiny.task_for(steady_bert, count=4, lr=0.01))
        end = tiny.weights_of(learner)
        return {name: end[name] - start[name] for name in start}, *seen.steps

    free, _ = first_update("coai(radius=None)")
    held, (loss, size, norms) = first_update("coai(radius=0.1)")
    shortened = []
    for name, norm in norms.items():
        bound = 0.1 * loss / (len(norms) * size**0.5 * max(norm, 1e-30))
        shortened.append(bound < free[name].norm())
        expected = free[name] * bound / free[name].norm() if shortened[-1] else free[name]
        torch.testing.assert_close(held[name], expected, atol=1e-6, rtol=1e-3)
    assert any(shortened)
    assert not all(shortened)

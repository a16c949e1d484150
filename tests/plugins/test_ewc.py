import pytest
import tiny
import torch

from clforget import Strategy, hookimpl
from clforget.training.ops import per_sample_gradients
from clforget.training.ops.per_sample_gradients import batching_is_exact


@pytest.fixture(autouse=True)
def _both_sizes_of_matrix(monkeypatch):
    """The larger of a tiny model's then go the way of a real model's."""
    monkeypatch.setitem(per_sample_gradients.NUMBERS_AT_ONCE, "cpu", 600)


def squared_gradient(value, weights):
    gradients = torch.autograd.grad(value, list(weights.values()), retain_graph=True, materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in gradients]) ** 2


def looped_fisher(learner, task, variant):
    """The definition, one example and one label at a time."""
    weights, total = learner.run.trainable(), 0
    for example in task.train:
        output = learner.network(learner.network.collate([example])).logits[0]
        if not task.labels:
            residual = (example.target - output[0].detach()) if variant == "empirical" else 1
            total += residual**2 * squared_gradient(output[0], weights)
            continue
        for label, log_p in zip(task.labels, output.log_softmax(0), strict=True):
            share = float(label == example.target) if variant == "empirical" else log_p.exp().item()
            total += share * squared_gradient(log_p, weights)
    return total / len(task.train)


def stored_fisher(learner, penalty=-1):
    fisher = learner.state_dict()["ewc"]["penalties"][penalty]["fisher"]
    return torch.cat([information.flatten() for information in fisher.values()])


@pytest.mark.parametrize("variant", ["exact", "empirical"])
@pytest.mark.parametrize(
    ("family", "base", "batched"),
    [
        ("bert", "naive", True),
        ("roberta", "lora", True),
        ("distilbert", "vefa", True),
        ("dinov2", "naive", True),
        ("resnet", "naive", True),
        ("deberta-v2", "naive", False),
    ],
)
def test_the_fisher_equals_a_loop_over_examples(tmp_path, family, base, batched, variant):
    model = tiny.load(tmp_path, family)
    learner, task = (
        tiny.learner_for(model, f"{base}+ewc(fisher={variant!r})"),
        tiny.task_for(model, head="shared", count=7),
    )
    learner.learn(task)
    assert batching_is_exact(learner.network, list(learner.run.trainable().values()), task.train[:2]) == batched
    torch.testing.assert_close(stored_fisher(learner), looped_fisher(learner, task, variant), atol=1e-7, rtol=2e-3)


@pytest.mark.parametrize("variant", ["exact", "empirical"])
def test_the_fisher_of_a_regression_is_a_unit_gaussians(bert, variant):
    learner, task = tiny.learner_for(bert, f"ewc(fisher={variant!r})"), tiny.task_for(bert, labels=(0.5, 3.0))
    learner.learn(task)
    torch.testing.assert_close(stored_fisher(learner), looped_fisher(learner, task, variant), atol=1e-6, rtol=2e-3)


@pytest.mark.parametrize("labels", [("x", "y", "z"), (0.5, 3.0, -2.0)])
def test_the_sampled_fisher_approaches_the_exact_one(bert, labels):
    learner, task = tiny.learner_for(bert, "vefa+ewc"), tiny.task_for(bert, count=3, labels=labels, batch_size=16)
    learner.add_task(task)
    torch.manual_seed(0)
    sampled = learner.strategies[1].fisher_information(learner.run, task, task.train * 800)
    exact = looped_fisher(learner, task, "exact")
    assert (torch.cat(list(sampled.values())) - exact).norm() < 0.1 * exact.norm()


def test_the_batched_fisher_is_the_empirical_one_only_at_batch_size_one(bert):
    for batch_size, equal in ((1, True), (6, False)):
        learner, task = tiny.learner_for(bert, "ewc(fisher='batched')"), tiny.task_for(bert, batch_size=batch_size)
        learner.learn(task)
        assert torch.allclose(stored_fisher(learner), looped_fisher(learner, task, "empirical"), 1e-3, 1e-7) == equal


@pytest.mark.parametrize("separate", [False, True])
def test_earlier_fishers_decay_and_are_summed_or_kept_apart(bert, separate):
    learner = tiny.learner_for(bert, f"ewc(fisher='exact', decay=0.5, separate={separate})")
    own = []
    for name in "ab":
        task = tiny.task_for(bert, name, count=4)
        learner.learn(task)
        own.append(looped_fisher(learner, task, "exact"))
    expected = [own[0] / 2, own[1]] if separate else [own[0] / 2 + own[1]]
    found = [stored_fisher(learner, index) for index in range(len(learner.state_dict()["ewc"]["penalties"]))]
    torch.testing.assert_close(found, expected, atol=1e-7, rtol=2e-3)


class Gradients(Strategy):
    name = "gradients"

    @hookimpl
    def after_backward(self, step):
        self.task = dict(step.gradient)

    @hookimpl
    def before_update(self, step):
        self.weights = {name: w.detach().clone().requires_grad_() for name, w in step.run.trainable().items()}
        self.added = {name: w.grad - self.task[name] for name, w in step.run.trainable().items()}


def test_the_added_gradient_is_the_penaltys_even_as_a_shared_head_grows(bert):
    seen = Gradients()
    learner = tiny.learner_for(bert, "ewc(strength=30, separate=True)", seen)
    first = learner.learn(tiny.task_for(bert, "a", head="shared"))
    assert "ewc" not in first.losses[0]
    learner.learn(tiny.task_for(bert, "b", head="shared", labels=("x", "new")))
    last = learner.learn(tiny.task_for(bert, "c", head="shared", labels=("newer", "y")))

    penalty = sum(
        30 / 2 * (kept["fisher"][name] * (seen.weights[name] - anchor) ** 2).sum()
        for kept in learner.state_dict()["ewc"]["penalties"][:2]
        for name, anchor in kept["anchor"].items()
    )
    expected = torch.autograd.grad(penalty, list(seen.weights.values()), materialize_grads=True)
    torch.testing.assert_close(list(seen.added.values()), list(expected), atol=1e-6, rtol=1e-4)
    assert last.losses[-1]["ewc"] == pytest.approx(penalty.item(), rel=1e-4)
    assert penalty > 0

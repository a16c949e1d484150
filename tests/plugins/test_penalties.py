"""si, mas, l2sp and lwf, against their formulas written out."""

import copy

import pytest
import tiny
import torch
from torch.nn import functional

from clforget import Strategy, hookimpl


class Path(Strategy):
    """Notes each update's weights and task gradient, and what the strategies before it have added to that."""

    name = "path"

    @hookimpl
    def before_task(self):
        self.steps = []

    @hookimpl
    def after_backward(self, step):
        self.task = tiny.joined(step.gradient)

    @hookimpl
    def before_update(self, step):
        weights = step.run.trainable()
        added = tiny.joined({name: weight.grad for name, weight in weights.items()}) - self.task
        self.steps.append({"weights": tiny.joined(weights), "task": self.task, "added": added})


def test_si_sums_the_path_and_pulls_by_it(bert):
    path, importance, least = Path(), 0, 0
    learner = tiny.learner_for(bert, "si(strength=3, xi=0.01)", path)
    for name in "abc":
        learner.learn(tiny.task_for(bert, name, seed=ord(name), epochs=3, weight_decay=1.0))
        points = [*(step["weights"] for step in path.steps), tiny.joined(learner.run.trainable())]
        torch.testing.assert_close(path.steps[-1]["added"], 3 * importance * (points[-2] - points[0]))
        omega = sum(-step["task"] * (points[n + 1] - points[n]) for n, step in enumerate(path.steps))
        importance = importance + omega.clamp_min(0) / ((points[-1] - points[0]) ** 2 + 0.01)
        least = min(least, omega.min())
    assert least < 0 < omega.max()
    torch.testing.assert_close(tiny.joined(learner.state_dict()["si"]["importance"]), importance)


@pytest.mark.parametrize(("family", "kind"), [("bert", None), ("gpt2", "text-generation"), ("gpt2", "multiple-choice")])
def test_mas_is_the_mean_absolute_gradient_of_the_squared_outputs(tmp_path, family, kind):
    model, path, importance = tiny.load(tmp_path, family), Path(), 0
    learner = tiny.learner_for(model, "mas(strength=0.5)", path)
    for name in "ab":
        task, start = tiny.task_for(model, name, kind=kind, count=6), tiny.joined(learner.run.trainable())
        learner.learn(task)
        expected = 0.5 * importance * (path.steps[-1]["weights"] - start)
        torch.testing.assert_close(path.steps[-1]["added"], expected, rtol=2e-3, atol=1e-4)
        for example in task.train:
            logits = learner.network(learner.network.collate([example])).logits
            weights = list(learner.run.trainable().values())
            gradients = torch.autograd.grad(logits.square().sum(), weights, materialize_grads=True)
            importance = importance + tiny.joined(dict(enumerate(gradients))).abs() / 6
    found = tiny.joined(learner.state_dict()["mas"]["importance"])
    torch.testing.assert_close(found, importance, rtol=2e-3, atol=1e-4)


def test_l2sp_pulls_the_backbone_to_the_model_as_it_came_in_every_task(bert):
    path, pretrained = Path(), tiny.joined(dict(bert.backbone.named_parameters()))
    learner = tiny.learner_for(bert, "l2sp(strength=0.7)", path)
    for name in "ab":
        record = learner.learn(tiny.task_for(bert, name, head="shared"))
        drift = path.steps[-1]["weights"][: len(pretrained)] - pretrained
        backbone, head = path.steps[-1]["added"].tensor_split([len(pretrained)])
        torch.testing.assert_close(backbone, 0.7 * drift)
        assert len(head) > 0 == head.abs().max()
        assert record.losses[-1]["l2sp"] == pytest.approx(0.35 * drift.square().sum().item(), rel=1e-4)


def kl(previous, now, temperature):
    log_p, log_q = (previous / temperature).log_softmax(-1), (now / temperature).log_softmax(-1)
    return functional.kl_div(log_q, log_p, log_target=True, reduction="none").sum(-1)


class Distilled(Strategy):
    """LwF's term the plain way: from a copy of the whole network, with a pass for each earlier task."""

    name = "distilled"

    @hookimpl
    def before_task(self, run):
        self.previous = copy.deepcopy(run._network).eval()

    @hookimpl
    def extra_loss(self, step):
        self.term = 0
        for task in step.run.tasks[:-1]:
            now = step.forward(head=task)
            before = self.previous(now.batch).logits
            if not task.labels and not task.predicts_tokens:
                self.term += (before - now.logits).square().mean() / 2
            elif task.predicts_tokens:
                owners = now.batch.inputs["owners"]
                rows = kl(before, now.logits, 3)
                self.term += 9 * torch.stack([rows[owners == owner].mean() for owner in owners.unique()]).mean()
            else:
                self.term += 9 * kl(before, now.logits, 3).mean()


def test_lwf_distils_every_earlier_head_on_the_new_inputs(steady_bert):
    plain = Distilled()
    learner = tiny.learner_for(steady_bert, "lwf(strength=2, temperature=3)", plain)
    assert "lwf" not in learner.learn(tiny.task_for(steady_bert, "a")).losses[-1]
    learner.learn(tiny.task_for(steady_bert, "b", labels=(0.5, 2.0)))
    record = learner.learn(tiny.task_for(steady_bert, "c", labels=("p", "q"), seed=1))
    assert record.losses[-1]["lwf"] == pytest.approx(2 * plain.term.item(), rel=1e-3)
    assert plain.term > 1e-4


def test_lwf_distils_a_generative_model_at_the_target_tokens(tmp_path):
    model, plain = tiny.load(tmp_path, "gpt2"), Distilled()
    learner = tiny.learner_for(model, "lwf(temperature=3)", plain)
    for seed in (0, 1):
        record = learner.learn(tiny.task_for(model, kind="text-generation", labels=("yes", "no at all"), seed=seed))
    assert record.losses[-1]["lwf"] == pytest.approx(plain.term.item(), rel=1e-3)


def test_lwfs_teacher_has_no_dropout_and_the_batch_statistics_of_before(tmp_path):
    model = tiny.load(tmp_path, "resnet")
    plain = Distilled()
    learner = tiny.learner_for(model, "lwf(temperature=3)", plain)
    records = [learner.learn(tiny.task_for(model, name, seed=ord(name))) for name in "ab"]
    assert records[1].losses[-1]["lwf"] == pytest.approx(plain.term.item(), rel=1e-3)


@pytest.mark.parametrize("strategy", ["lwf(strength=30, {})", "replay({})", "nullspace(lr=0.02, damp=100, {})"])
def test_a_protected_reference_moves_less_in_the_first_task(steady_bert, strategy):
    reference, moved = tiny.task_for(steady_bert, "general", labels=("p", "q"), count=8, seed=5), []
    for option in ("", "protect='general'"):
        learner = tiny.learner_for(steady_bert, strategy.format(option), references=[reference])
        batch = learner.network.collate(learner.run.reference("general").train)
        before = learner.network(batch)
        learner.learn(tiny.task_for(steady_bert, labels=tuple("abcde"), count=20, epochs=3))
        moved.append(learner.network(batch).divergence_from(before).mean())
    assert moved[1] < moved[0] / 3

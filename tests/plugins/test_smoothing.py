"""scl, r3f and freelb, against their papers' formulas on the stock model, one example at a time."""

import copy
import math

import pytest
import tiny
import torch
from torch.nn import functional

from clforget import Strategy, hookimpl


class Seen(Strategy):
    name = "seen"

    @hookimpl
    def batch_examples(self, run, examples):
        self.examples, self.network = examples, copy.deepcopy(run._network)

    @hookimpl
    def before_update(self, step):
        self.step = step
        self.gradient = {name: w.grad.clone() for name, w in step.run._network.named_parameters() if w.grad is not None}

    def logits(self, example, delta):
        ids = torch.tensor(example.input.sequences[0].ids).long()[None]
        backbone = self.network.backbone
        hidden = backbone(inputs_embeds=backbone.get_input_embeddings()(ids) + delta).last_hidden_state
        return self.network.heads["a"](hidden[:, 0])

    def assert_gradient_of(self, loss):
        weights = dict(self.network.named_parameters())
        expected = torch.autograd.grad(loss, [weights[name] for name in self.gradient], materialize_grads=True)
        torch.testing.assert_close(list(self.gradient.values()), list(expected), atol=2e-5, rtol=1e-3)


def one_update(model, strategy, **task):
    seen = Seen()
    record = tiny.learner_for(model, strategy, seen).learn(tiny.task_for(model, count=7, batch_size=7, **task))
    return seen, record.losses[0]


def label(example):
    return torch.tensor([example.task.labels.index(example.target)])


def test_scl_is_its_equation_3_over_the_batch_size(steady_bert):
    seen, terms = one_update(steady_bert, "scl(strength=0.5, tau=0.2)", labels=("x", "y", "z", "w"))
    z, total = functional.normalize(seen.step.representation).tolist(), 0

    def similarity(i, j):
        return math.exp(sum(a * b for a, b in zip(z[i], z[j], strict=True)) / 0.2)

    for i, example in enumerate(seen.examples):
        same = [j for j, other in enumerate(seen.examples) if j != i and other.target == example.target]
        for j in same:
            total -= math.log(similarity(i, j) / sum(similarity(i, k) for k in range(7) if k != i)) / len(same)
    assert terms["scl"] == pytest.approx(0.5 * total / 7, rel=1e-4)


def test_scl_has_nothing_to_draw_together_in_a_batch_of_one(bert):
    record = tiny.learner_for(bert, "scl").learn(tiny.task_for(bert, count=2, batch_size=1))
    assert [terms["scl"] for terms in record.losses] == [0, 0]


def test_r3f_adds_the_symmetric_kl_with_a_gradient_through_both_passes(steady_bert, monkeypatch):
    noise = torch.linspace(-1, 1, 16)
    monkeypatch.setattr(torch.Tensor, "normal_", lambda z, *_, **__: z.copy_(noise.expand_as(z)))
    seen, terms = one_update(steady_bert, "r3f(strength=2, sigma=0.3, noise='normal')")
    task = term = 0
    for example in seen.examples:
        p, q = (seen.logits(example, delta).softmax(1) for delta in (0, 0.3 * noise))
        term += 2 * ((p - q) * (p.log() - q.log())).sum() / 7
        task -= p[0, label(example)].log()[0] / 7
    assert terms["r3f"] == pytest.approx(term.item(), rel=1e-3)
    seen.assert_gradient_of(task + term)


def test_freelb_trains_on_the_mean_loss_along_each_examples_own_ascent(steady_bert):
    seen, terms = one_update(steady_bert, "freelb(steps=4, alpha=0.2, epsilon=0.3)")
    total = 0
    for example in seen.examples:
        delta = torch.zeros(len(example.input.sequences[0].ids), 16)
        for _ in range(4):
            loss = functional.cross_entropy(seen.logits(example, delta.requires_grad_()), label(example))
            (g,) = torch.autograd.grad(loss, delta, retain_graph=True)
            total += loss / 4 / 7
            delta = delta.detach() + 0.2 * g / g.norm()
            delta = delta * min(1, 0.3 / delta.norm())
    assert terms["task"] + terms["freelb"] == pytest.approx(total.item(), rel=1e-4)
    assert terms["freelb"] > 0
    seen.assert_gradient_of(total)


@pytest.mark.parametrize(
    ("family", "kind"), [("t5", "text-generation"), ("llama", "multiple-choice"), ("resnet", None), ("dinov2", None)]
)
def test_freelb_raises_the_loss_and_packing_changes_nothing(tmp_path, family, kind):
    model = tiny.load(tmp_path, family)
    task = {"kind": kind, "labels": ("yes", "no at all")}
    packed, padded = (one_update(model, "freelb", packing=packing, **task)[1] for packing in (True, False))
    assert packed == pytest.approx(padded, rel=1e-3)
    assert packed["freelb"] > 0

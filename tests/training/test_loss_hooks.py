"""Hooks that change the task's loss, against the same loss written out."""

import pytest
import tiny
import torch
from torch.nn import functional

from clforget import Strategy, UserError, hookimpl


class Reshaping(Strategy):
    """Raises the first logit, weights each row by its example's id and its own place, and checks the gradient."""

    name = "reshaping"

    @hookimpl
    def adjust_logits(self, step):
        self.plain = step.logits
        return step.logits + 2 * (torch.arange(step.logits.shape[1]) == 0)

    @hookimpl
    def loss_weights(self, step):
        numbers = torch.tensor([float(example.id.rpartition(":")[2]) for example in step.examples])
        self.weights = numbers[step.output.example_index] + torch.arange(len(step.logits)) % 2
        return self.weights

    @hookimpl
    def extra_loss(self, step):
        raised, smoothing = self.plain.clone(), step.task.settings.label_smoothing
        raised[:, 0] += 2
        rows = functional.cross_entropy(raised, step.output.targets.long(), reduction="none", label_smoothing=smoothing)
        theta = list(step.run.trainable().values())
        found = torch.autograd.grad((rows * self.weights).mean(), theta, retain_graph=True, materialize_grads=True)
        self.expected = dict(zip(step.run.trainable(), found, strict=True))
        self.rows = [step.examples[index] for index in step.output.example_index.tolist()], step.output.targets

    @hookimpl
    def before_update(self, step):
        self.found = {name: weight.grad.clone() for name, weight in step.run.trainable().items()}


@pytest.mark.parametrize("smoothing", [0, 0.2])
@pytest.mark.parametrize(("family", "kind"), [("bert", None), ("gpt2", "text-generation")])
def test_the_gradient_is_that_of_the_changed_and_weighted_loss(tmp_path, family, kind, smoothing):
    model, seen = tiny.load(tmp_path, family), Reshaping()
    task = tiny.task_for(model, kind=kind, labels=("yes", "no at all"), count=4, label_smoothing=smoothing)
    tiny.learner_for(model, "naive", seen).learn(task)
    torch.testing.assert_close(seen.found, seen.expected, atol=1e-5, rtol=1e-4)
    examples, targets = seen.rows
    for example in task.train:
        own = [int(target) for owner, target in zip(examples, targets, strict=True) if owner is example]
        if kind:
            assert model.tokenizer.decode(own, skip_special_tokens=True).strip() == example.target[0]
        else:
            assert own == [task.labels.index(example.target)]


class Halving(Strategy):
    name = "halving"
    replayable = True

    @hookimpl
    def adjust_logits(self, step):
        return step.logits / 2

    @hookimpl
    def loss_weights(self, step):
        return step.logits.new_full([len(step.logits)], 0.5)


class HalvingAgain(Halving):
    name = "halving_again"


class Watching(Strategy):
    name = "watching"

    @hookimpl
    def adjust_logits(self, step):
        self.logits, self.targets = step.logits.detach(), step.batch.targets.long()


def test_joined_strategies_build_on_each_other_in_a_batch_of_several_heads(bert):
    seen = Watching()
    learner = tiny.learner_for(bert, "replay", seen, Halving(), HalvingAgain())
    learner.learn(tiny.task_for(bert, "a", labels=("p", "q")))
    (terms,) = learner.learn(tiny.task_for(bert, "b", count=4)).losses
    assert len(seen.targets) > 4
    assert terms["task"] == pytest.approx(functional.cross_entropy(seen.logits / 4, seen.targets).item() / 4)


def test_a_wrong_shape_and_examples_in_a_replayable_step_are_refused(bert):
    class Wrong(Halving):
        @hookimpl
        def loss_weights(self, step):
            return step.logits

    class Reading(Halving):
        @hookimpl
        def loss_weights(self, step):
            return torch.ones(len(step.examples))

    for strategy, message in [(Wrong(), r"loss_weights must return .* \[4\]"), (Reading(), "replayable = False")]:
        with pytest.raises(UserError, match=message):
            tiny.learner_for(bert, "naive", strategy).learn(tiny.task_for(bert))


def test_smoothing_spreads_over_the_classes_that_are_not_masked(bert):
    class Masking(Watching):
        @hookimpl
        def adjust_logits(self, step):
            super().adjust_logits(step)
            return step.logits.masked_fill(functional.one_hot((self.targets + 1) % 3, 3).bool(), -torch.inf)

    seen = Masking()
    (terms,) = tiny.learner_for(bert, "naive", seen).learn(tiny.task_for(bert, count=4, label_smoothing=0.2)).losses
    left = seen.logits.gather(1, torch.stack([seen.targets, (seen.targets + 2) % 3], 1))
    expected = functional.cross_entropy(left, torch.zeros_like(seen.targets), label_smoothing=0.2)
    assert terms["task"] == pytest.approx(expected.item())

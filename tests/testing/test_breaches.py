"""The contract notices each fault that it is there for."""

import random

import pytest
import torch

from clforget import Strategy, UserError, hookimpl
from clforget.testing import StrategyContract, check_strategy


def strategy(**members):
    marked = {name: hookimpl(value) if callable(value) else value for name, value in members.items()}
    return type("Mine", (Strategy,), {"name": "mine", **marked})()


def term(compute):
    return lambda self, step: {"mine": compute(self, step)}


def count_tasks(self):
    self.count = getattr(self, "count", 0) + 1


def shrink_everything(self, run):
    for weight in run.backbone.parameters():
        weight.data *= 0.99


def keep_a_running_mean(self, step):
    self.mean = 0.9 * getattr(self, "mean", torch.zeros(())) + step.loss.detach()


def count_updates(self, step):
    count_tasks(self)
    return {"mine": self.count * step.loss}


def pull_towards_the_cpu(self, step):
    step.add_penalty("mine", 1, {name: step.run.initial_weights()[name] for name in step.run.trainable()})


def refuse(self):
    raise UserError("no")


REPLAY = "test_is_replayable_if_it_says_so"
BREACHES = {
    "an anchor on the CPU": (
        "test_keeps_its_tensors_on_the_device",
        "on the CPU",
        {"before_update": pull_towards_the_cpu},
    ),
    "a number sent to the device": (
        REPLAY,
        "data on the host",
        {"extra_loss": term(lambda _, s: torch.tensor(0.5, device=s.run.device) * s.loss)},
    ),
    "python's generator": (
        "test_is_repeatable",
        "one seed",
        {"extra_loss": term(lambda _, s: random.random() * s.loss)},
    ),
    "state on self": (
        "test_resumes_from_a_checkpoint",
        "Keep in self.state",
        {"before_task": count_tasks, "extra_loss": term(lambda self, s: self.count * s.representation.square().mean())},
    ),
    "frozen weights": ("test_leaves_frozen_weights_alone", "has changed", {"after_task": shrink_everything}),
    "thawing": (
        "test_leaves_frozen_weights_alone",
        "thaws",
        {"adapt_model": lambda _, run: run.backbone.requires_grad_()},
    ),
    "item": (REPLAY, "reads a value back", {"extra_loss": term(lambda _, s: s.loss * (s.loss.item() > -1))}),
    "branch": (REPLAY, "reads a value back", {"extra_loss": term(lambda _, s: s.loss if s.loss > -1 else 0 * s.loss)}),
    "mask": (REPLAY, "reads a value back", {"extra_loss": term(lambda _, s: s.logits[s.logits > -1e9].mean())}),
    "host data": (REPLAY, "on the host", {"extra_loss": term(lambda _, s: (s.loss * torch.tensor([1.0, 2.0])).sum())}),
    "a counter": (REPLAY, "change from one update to the next", {"extra_loss": count_updates}),
    "a new tensor": (REPLAY, "in place", {"after_update": keep_a_running_mean}),
    "refuses all": ("test_is_repeatable", "does not list that: mine: no", {"check_task": refuse}),
}


@pytest.mark.parametrize(("test", "message", "members"), BREACHES.values(), ids=BREACHES)
def test_a_breach_fails_its_test(test, message, members):
    contract = StrategyContract()
    contract.strategy = strategy(replayable=True, **members)
    with pytest.raises(AssertionError, match=message):
        getattr(contract, test)()


def refuse_shared_numbers(self, task):
    if task.head == "shared" and "number" in task.kind.forms:
        raise UserError("no")


@pytest.mark.parametrize(
    ("refuses", "message"),
    [
        ((), "refuses text-regression with heads: shared"),
        (["text-regression"], "runs text-regression with heads: per-task"),
        (["shared"], "runs text-classification with heads: shared"),
        (["regression"], "never tried"),
    ],
)
def test_the_refusals_must_be_those_that_are_listed(refuses, message):
    with pytest.raises(AssertionError, match=message):
        check_strategy(strategy(check_task=refuse_shared_numbers), refuses=refuses)


def test_a_listed_refusal_passes_unless_nothing_is_left():
    contract = StrategyContract()
    contract.strategy, contract.refuses = strategy(check_task=refuse_shared_numbers), [("text-regression", "shared")]
    contract.test_runs_on("text-regression")
    contract.strategy, contract.refuses = strategy(check_task=refuse), ["shared", "per-task"]
    with pytest.raises(AssertionError, match="refuses every task"):
        contract.test_is_repeatable()


def test_without_pytest_a_sound_strategy_passes_and_a_breach_names_its_test():
    check_strategy(strategy(extra_loss=term(lambda _, step: torch.rand(()) * step.loss)))
    with pytest.raises(AssertionError, match="test_runs_on text-regression"):
        check_strategy(strategy(extra_loss=term(lambda _, step: step.logits[:, 1].mean())))

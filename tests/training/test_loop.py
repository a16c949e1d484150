import copy

import pytest
import tiny
import torch

from clforget import Strategy, UserError, hookimpl
from clforget.evaluation import inference
from clforget.tasks.config import TrainSettings
from clforget.training.optimizer import rate_factor


class Batches(Strategy):
    name = "batches"

    @hookimpl
    def batch_examples(self, examples):
        vars(self).setdefault("seen", []).append(examples)


def trained(model, text="naive", *extra, seed=0, **settings):
    learner = tiny.learner_for(model, text, *extra, seed=seed)
    for name in "ab":
        learner.learn(tiny.task_for(model, name, **settings))
    return tiny.weights_of(learner)


@pytest.mark.parametrize("optimizer", ["adamw", "adam", "sgd"])
def test_the_loop_is_the_textbook_one(steady_bert, optimizer):
    settings = {"lr": 1e-3, "head_lr": 1e-2, "weight_decay": 0.1, "clip": 0.5, "warmup": 2, "momentum": 0.9}
    task = tiny.task_for(steady_bert, count=10, epochs=2, optimizer=optimizer, **settings)
    recorder = Batches()
    learner, plain = tiny.learner_for(steady_bert, "naive", recorder), tiny.learner_for(steady_bert)
    record = learner.learn(task)
    assert [len(batch) for batch in recorder.seen] == [4, 4, 2, 4, 4, 2]
    assert record.examples_seen == 20

    plain.add_task(task)
    network = plain.network
    groups = [
        {"params": [w for w in network.backbone.parameters() if w.ndim > 1], "lr": 1e-3, "weight_decay": 0.1},
        {"params": [w for w in network.backbone.parameters() if w.ndim == 1], "lr": 1e-3, "weight_decay": 0},
        {"params": network.heads.parameters(), "lr": 1e-2, "weight_decay": 0},
    ]
    makers = {"adamw": torch.optim.AdamW, "adam": torch.optim.Adam, "sgd": lambda g: torch.optim.SGD(g, momentum=0.9)}
    descent = makers[optimizer](groups)
    schedule = torch.optim.lr_scheduler.LambdaLR(descent, [1 / 3, 2 / 3, 1, 3 / 4, 2 / 4, 1 / 4, 0].__getitem__)
    for batch, terms in zip(recorder.seen, record.losses, strict=True):
        loss = network(network.collate(batch)).loss
        assert terms["task"] == pytest.approx(loss.item(), rel=1e-4)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 0.5)
        descent.step()
        schedule.step()
        descent.zero_grad()
    # A key's bias has no true gradient, and Adam blows its rounding noise up.
    ours, theirs = ({n: w for n, w in tiny.weights_of(x).items() if "key.bias" not in n} for x in (learner, plain))
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-4)


def test_schedules():
    def factors(**settings):
        return [rate_factor(update, 4, TrainSettings(**settings)) for update in range(4)]

    assert factors(warmup=0.25) == pytest.approx([1 / 2, 1, 2 / 3, 1 / 3])
    assert factors(warmup=0, schedule="cosine") == pytest.approx([1, 0.8536, 0.5, 0.1464], abs=1e-4)
    assert factors(warmup=9, schedule="constant") == pytest.approx([0.1, 0.2, 0.3, 0.4])


class Shrink(Strategy):
    name = "shrink"

    @hookimpl
    def extra_loss(self, step):
        return {"shrink": step.logits.square().mean()}


@pytest.mark.parametrize("text", ["naive", "ewc(strength=10, fisher='exact')", "coai(epsilon=0, gamma2=0, beta=1)"])
def test_accumulating_uneven_micro_batches_equals_one_batch(steady_bert, text):
    whole = trained(steady_bert, text, Shrink(), count=11, batch_size=6, optimizer="sgd")
    parts = trained(steady_bert, text, Shrink(), count=11, batch_size=3, accumulate=2, optimizer="sgd")
    torch.testing.assert_close(parts, whole, atol=1e-6, rtol=1e-5)


def test_gradient_checkpointing_changes_nothing_even_with_dropout(bert):
    torch.testing.assert_close(trained(bert, "coai", gradient_checkpointing=True), trained(bert, "coai"))


def test_a_seed_fixes_the_weights_and_leaves_the_callers_stream_alone(bert):
    torch.manual_seed(1)
    before = torch.get_rng_state()
    once = trained(bert, "lora+ewc+coai")
    assert torch.equal(torch.get_rng_state(), before)
    torch.manual_seed(2)
    torch.testing.assert_close(trained(bert, "lora+ewc+coai"), once, atol=0, rtol=0)
    assert not torch.equal(
        trained(bert, "lora+ewc+coai", seed=1)["heads.a.blocks.0.weight"], once["heads.a.blocks.0.weight"]
    )


@pytest.mark.parametrize("idle", ["coai(gamma1=0, gamma2=0)", "ewc(strength=0)"])
def test_a_strategys_own_passes_do_not_shift_the_batches_or_the_dropout(bert, idle):
    torch.testing.assert_close(trained(bert, idle), trained(bert), atol=0, rtol=0)


def test_step_gradient_is_the_task_losss_alone(steady_bert):
    compared = []

    class Compare(Strategy):
        name = "compare"

        @hookimpl
        def after_backward(self, step):
            expected = torch.autograd.grad(step.forward().loss, list(step.run.trainable().values()))
            torch.testing.assert_close(tuple(step.gradient.values()), expected)
            compared.append(step)

    trained(steady_bert, "coai", Shrink(), Compare(), batch_size=3, accumulate=2)
    assert len(compared) == 8


def test_hooks_are_called_in_the_order_written(bert):
    calls = []

    def strategy(name):
        hooks = ["adapt_model", "before_task", "task_examples", "batch_examples", "extra_loss"]
        hooks += ["after_backward", "before_update", "after_update", "after_task", "eval_weights"]

        def recorder(hook):
            return hookimpl(lambda self: calls.append(f"{hook} {name}"))

        return type(name, (Strategy,), {"name": name} | {hook: recorder(hook) for hook in hooks})(), hooks

    (one, hooks), (two, _) = strategy("one"), strategy("two")
    learner, task = tiny.learner_for(bert, "naive", one, two), tiny.task_for(bert, count=4)
    learner.learn(task)
    inference.representations(learner, task, task.test)
    assert calls == [f"{hook} {name}" for hook in hooks for name in ("one", "two")]


def test_a_task_may_train_on_nothing(bert):
    class Skip(Strategy):
        name = "skip"

        @hookimpl
        def task_examples(self):
            return []

    learner = tiny.learner_for(bert, "naive", Skip())
    assert learner.learn(tiny.task_for(bert)).examples_seen == 0
    assert all(name.startswith("heads") for name in learner.changed_weights())


def test_eval_weights_are_used_for_scoring_only(bert):
    class Original(Strategy):
        name = "original"

        @hookimpl
        def eval_weights(self, run):
            return {name: run.initial_weights()[name] for name in run.trainable()}

    learner, task = tiny.learner_for(bert, "naive", Original()), tiny.task_for(bert)
    learner.learn(task)
    before = copy.deepcopy(tiny.weights_of(learner))
    untouched = bert.run_backbone(bert.backbone, learner.network.collate(task.test).inputs).representation
    torch.testing.assert_close(inference.representations(learner, task, task.test), untouched)
    torch.testing.assert_close(tiny.weights_of(learner), before, atol=0, rtol=0)


def test_a_further_pass_can_go_through_an_earlier_head(steady_bert):
    shapes = []

    class Earlier(Strategy):
        name = "earlier"

        @hookimpl
        def extra_loss(self, step):
            shapes.append((step.logits.shape[1], step.forward(head=step.run.tasks[0]).logits.shape[1]))

    learner = tiny.learner_for(steady_bert, "naive", Earlier())
    learner.learn(tiny.task_for(steady_bert, "a", count=4, labels=("x", "y")))
    learner.learn(tiny.task_for(steady_bert, "b", count=4))
    assert shapes == [(2, 2), (3, 2)]


def test_divergence_is_reported_and_not_scored(bert):
    with pytest.raises(UserError, match="diverged"):
        trained(bert, labels=(1e30, -1e30), optimizer="sgd", clip=0)

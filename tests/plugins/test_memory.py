"""replay and agem."""

from collections import Counter

import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from clforget import Strategy, hookimpl
from clforget.tracking.checkpoints.store import Checkpoint, resume
from clforget.training.replay_buffer import in_turns


def buffer_of(learner):
    return learner.strategies[0].state["buffer"]


def test_a_shared_heads_buffer_is_balanced_over_classes_and_then_over_tasks(bert):
    learner = tiny.learner_for(bert, "replay(size=12)")
    learner.learn(tiny.task_for(bert, "a", head="shared", labels=("x", "x", "x", "y"), count=24))
    assert Counter(example.target for example in buffer_of(learner)) == {"x": 6, "y": 6}
    learner.learn(tiny.task_for(bert, "b", head="shared", labels=("y", "z"), count=24))
    counts = Counter((example.task.name, example.target) for example in buffer_of(learner))
    assert counts == {("a", "x"): 4, ("a", "y"): 2, ("b", "y"): 2, ("b", "z"): 4}


def test_a_task_with_many_labels_does_not_crowd_out_another_head(bert):
    learner = tiny.learner_for(bert, "replay(size=20)")
    learner.learn(tiny.task_for(bert, "many", labels=tuple("abcdefghij"), count=20))
    learner.learn(tiny.task_for(bert, "numbers", labels=(0.5, 1.5), count=20))
    assert Counter(example.task.name for example in buffer_of(learner)) == {"many": 10, "numbers": 10}


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 4), min_size=1), st.integers(1, 30))
def test_any_first_part_leaves_out_only_what_its_largest_groups_have(groups, size):
    ordered = in_turns(list(enumerate(groups)), [lambda item: item[1]])
    assert sorted(ordered) == list(enumerate(groups))
    kept = Counter(group for _, group in ordered[:size])
    assert all(kept[group] >= max(kept.values()) - 1 for _, group in ordered[size:])


class Batches(Strategy):
    name = "batches"

    @hookimpl
    def before_task(self):
        self.seen = []

    @hookimpl
    def batch_examples(self, examples):
        self.seen.append([example.id for example in examples])


def test_replay_adds_to_the_batches_that_plain_training_gets(bert):
    seen = {}
    for text in ("naive", "replay(size=5, per_batch=3)"):
        learner = tiny.learner_for(bert, text, batches := Batches())
        for name in "ab":
            learner.learn(tiny.task_for(bert, name))
        seen[text] = batches.seen
    for plain, mixed in zip(*seen.values(), strict=True):
        assert mixed[:4] == plain
        assert len({id_ for id_ in mixed[4:] if id_.startswith("a:")}) == len(mixed) - 4 == 3


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("bert", None),
        ("t5", "text-generation"),
        ("llama", "multiple-choice"),
        ("masked bert", "language-modeling"),
        ("resnet", None),
        ("clip", "zero-shot-classification"),
    ],
)
def test_the_buffer_comes_back_from_a_checkpoint_without_the_training_rows(tmp_path, family, kind):
    model = tiny.load(tmp_path, family)
    learner, resumed = (tiny.learner_for(model, "replay(size=6)") for _ in range(2))
    task, checkpoint = tiny.task_for(model, kind=kind), Checkpoint(tmp_path, "key")
    record = learner.learn(task)
    about = {"origins": {}, "task": {}, "record": vars(record)}
    checkpoint.save(learner.changed_weights(), learner.state_dict(), about | {"position": 1})
    originals = {example.id: example for example in task.train}
    task.train = []
    resume(resumed, [task], [checkpoint])
    found = resumed.network.collate(buffer_of(resumed))
    expected = resumed.network.collate([originals[example.id] for example in buffer_of(learner)])
    torch.testing.assert_close((found.inputs, found.targets), (expected.inputs, expected.targets), atol=0, rtol=0)
    assert record.state_bytes > 0


def test_a_randomly_augmented_example_is_kept_as_it_was_read_once(tmp_path):
    class Augmented:
        def __getitem__(self, index):
            return torch.randn(3, 28, 28)

    model = tiny.load(tmp_path, "resnet")
    learner, task = tiny.learner_for(model, "replay"), tiny.task_for(model)
    task.train = task.examples(Augmented(), "xyzx", "abcd")
    learner.learn(task)
    assert torch.equal(buffer_of(learner)[0].input, buffer_of(learner)[0].input)


class Projections(Strategy):
    name = "projections"

    @hookimpl
    def before_task(self):
        self.steps = []

    @hookimpl
    def after_backward(self, step):
        self.task = tiny.joined(step.gradient)

    @hookimpl
    def before_update(self, step):
        weights = step.run.trainable()
        loss = step.forward(next(step.run.batches(step.run.tasks[0].train, 100))).loss
        r = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
        used = {name: weight.grad for name, weight in weights.items()}
        self.steps.append((self.task, tiny.joined(dict(enumerate(r))), tiny.joined(used)))


def test_agem_takes_out_a_conflict_and_leaves_any_other_gradient(steady_bert):
    learner = tiny.learner_for(steady_bert, "agem(samples=100)", seen := Projections())
    learner.learn(tiny.task_for(steady_bert, "a"))
    learner.learn(tiny.task_for(steady_bert, "b", seed=1, labels=("p", "q"), epochs=4))
    assert {bool(g @ r < 0) for g, r, _ in seen.steps} == {True, False}
    for g, r, used in seen.steps:
        torch.testing.assert_close(used, g - (g @ r) / (r @ r) * r if g @ r < 0 else g, atol=1e-5, rtol=1e-4)

import pytest
import tiny
import torch
from torch import nn
from torch.nn import functional

from clforget.evaluation import inference
from clforget.models.torch_module import PlainModel


def test_a_shared_head_grows_by_name_and_keeps_its_rows(bert):
    learner = tiny.learner_for(bert)
    first = tiny.task_for(bert, "a", labels=("Spam", "ham"), head="shared")
    learner.learn(first)
    before = inference.logits(learner, first, first.test)
    learner.add_task(tiny.task_for(bert, "b", labels=("eggs", "spam"), head="shared"))

    assert learner.network.head("shared").labels == ["Spam", "ham", "eggs"]
    assert torch.equal(inference.logits(learner, first, first.test)[:, :2], before)


def test_labels_that_differ_only_in_case_within_one_task_stay_apart(bert):
    learner = tiny.learner_for(bert)
    learner.add_task(tiny.task_for(bert, "a", labels=("a", "b"), head="shared"))
    learner.add_task(tiny.task_for(bert, "b", labels=("a", "A"), head="shared"))
    assert learner.network.head("shared").labels == ["a", "b", "A"]


def test_regularisers_see_a_shared_head_and_no_other(tmp_path):
    bert = tiny.load(tmp_path, labels=("x", "y"))
    for head, expected in (("shared", True), ("own", False)):
        learner = tiny.learner_for(bert)
        learner.add_task(tiny.task_for(bert, head=head))
        assert any(name.startswith("heads") for name in learner.run.trainable()) == expected


def test_a_mixed_batch_gives_each_example_its_own_heads_answer(bert):
    tasks = [
        tiny.task_for(bert, "a", count=3, labels=("x", "y")),
        tiny.task_for(bert, "b", count=4, labels=("p", "q", "r", "s")),
        tiny.task_for(bert, "c", count=2, labels=(7.5, 7.5)),
    ]
    learner = tiny.learner_for(bert)
    for task in tasks:
        learner.add_task(task)
    batch = learner.network.collate([example for task in tasks for example in task.train])
    mixed = learner.network(batch)

    a, b, c = (inference.logits(learner, task, task.train) for task in tasks)
    expected = [
        functional.cross_entropy(a, torch.tensor([0, 1, 0]), reduction="none"),
        functional.cross_entropy(b, torch.arange(4), reduction="none"),
        (c[:, 0] - 7.5) ** 2,
    ]
    torch.testing.assert_close(mixed.losses, torch.cat(expected))
    torch.testing.assert_close(mixed.logits[:3].softmax(1), functional.pad(a.softmax(1), (0, 2)))
    same_class = (batch.classes[:, None] == batch.classes).triu(1).nonzero().tolist()
    assert same_class == [[0, 2]]


@pytest.mark.parametrize(
    ("strategy", "updates"), [("naive", 3), ("coai", 3), ("ewc", 3), ("vefa", 0), ("frozen", 0), ("bitfit", 0)]
)
def test_batch_norm_counts_only_the_main_pass_and_only_when_it_trains(tmp_path, strategy, updates):
    model = tiny.load(tmp_path, "resnet")
    learner = tiny.learner_for(model, strategy)
    learner.learn(tiny.task_for(model, count=12, batch_size=4))
    counts = {int(value) for name, value in tiny.weights_of(learner).items() if name.endswith("batches_tracked")}
    assert counts == {updates}


@pytest.mark.parametrize(("strategy", "drifts"), [("naive", True), ("bitfit", False), ("vefa", False)])
def test_norms_without_weights_keep_their_statistics_under_an_adapter(strategy, drifts):
    norms = [nn.InstanceNorm2d(2, track_running_stats=True), nn.BatchNorm2d(2, affine=False)]
    module = nn.Sequential(nn.Conv2d(3, 2, 14, 14), *norms, nn.Flatten(), nn.Linear(8, 3))
    model = PlainModel(module, "4", torch.zeros(3, 28, 28))
    learner = tiny.learner_for(model, strategy)
    learner.learn(tiny.task_for(model))
    means = [value for name, value in tiny.weights_of(learner).items() if name.endswith("running_mean")]
    assert [bool(mean.any()) for mean in means] == [drifts] * 2

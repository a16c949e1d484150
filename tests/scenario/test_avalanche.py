import copy
import importlib
from pathlib import Path

import pytest
import tiny
import torch
from tiny import blobs, mlp
from torch import nn

import clforget
from clforget import UserError
from clforget.evaluation import inference
from clforget.evaluation.scoring import predict
from clforget.models.torch_module import PlainModel
from clforget.plugin_system.registry import Registry
from clforget.scenario.avalanche.from_benchmark import BenchmarkReader
from clforget.scenario.avalanche.imports import CLScenario

MIRROR = Path(__file__).parents[3] / "shared" / "data"
TRAIN = {"epochs": 8, "lr": 1e-2, "head_lr": 1e-2}


def test_a_stock_class_incremental_benchmark_shows_forgetting():
    model = mlp()
    before = copy.deepcopy(model.state_dict())
    strategies = ["naive", "joint", "ewc", "vefa+coai", "lora"]
    results = clforget.run(blobs(), model=model, strategies=strategies, train=TRAIN)
    naive, joint = results.runs[:2]
    assert naive.order == ["experience-0", "experience-1", "experience-2"]
    assert naive.metrics["learning"] == joint.metrics["average"] == 1
    assert naive.metrics["forgetting"] > 0.1
    assert naive.trainable_parameters == sum(weight.numel() for weight in model.parameters())
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_task_labels_get_a_head_each():
    benchmark = blobs(task_labels=True, class_ids_from_zero_in_each_exp=True)
    (run,) = clforget.run(benchmark, model=mlp(2), head="2", strategies="frozen", train=TRAIN).runs
    assert run.scores["experience-1"] == [None, None, 1, 1]
    assert (run.metrics["forgetting"], run.trainable_parameters) == (0, 0)


def test_a_modules_row_for_a_class_goes_to_one_head_alone():
    model = PlainModel(module := mlp(2), "2", torch.zeros(6))
    learner, kind = tiny.learner_for(model), clforget.Classification("image-classification", "image")
    for name in "ab":
        learner.add_task(clforget.Task(name, kind, name, ("0", "1")))
    first, second = (learner.network.head(name).blocks[0].weight for name in "ab")
    assert torch.equal(first, module[2].weight) and not torch.allclose(second, first)


def test_a_named_head_grows_past_its_width():
    (run,) = clforget.run(blobs(), model=mlp(2), head="2", strategies="joint", train=TRAIN).runs
    assert run.scores["experience-2"] == [None, None, None, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs model="),
        ({"model": mlp(2)}, "has 2 outputs"),
        ({"model": mlp(), "head": "0"}, "must be the last thing|fails on"),
        ({"model": mlp(), "head": "classifier"}, "unknown submodule"),
        ({"model": nn.Linear(5, 6)}, "fails on the first training example"),
    ],
)
def test_a_module_that_does_not_fit_is_named(options, message):
    with pytest.raises(UserError, match=message):
        clforget.run(blobs(), strategies="naive", **options)


def digits(folder, heads, **task):
    data = {"kind": "image-classification", "data": {"builtin": "digits"}, "limit": {"train": 200, "test": 50}}
    return {"model": {"id": folder, "image_size": 14}, "heads": heads, "tasks": [{"name": "digits", **data, **task}]}


def test_avalanches_own_naive_trains_on_our_image_scenario(dinov2_folder):
    from avalanche.evaluation.metrics import accuracy_metrics
    from avalanche.models import SimpleMLP
    from avalanche.training import Naive
    from avalanche.training.plugins import EvaluationPlugin

    transforms = {"plain": "none", "turned": "rotate(degrees=90)"}
    benchmark = clforget.benchmark(digits(dinov2_folder, "shared", cut={"transforms": transforms}))
    assert isinstance(benchmark, CLScenario)
    torch.manual_seed(0)
    model = SimpleMLP(10, input_size=3 * 14 * 14, hidden_size=64, drop_rate=0)
    evaluator = EvaluationPlugin(accuracy_metrics(experience=True), loggers=[])
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    naive = Naive(model=model, optimizer=optimizer, train_mb_size=20, train_epochs=5, evaluator=evaluator)
    naive.train(benchmark.train_stream[0])
    plain, turned = naive.eval(benchmark.test_stream).values()
    assert plain > 0.7 > 0.4 > turned


@pytest.mark.parametrize(
    ("heads", "classes", "task_labels"),
    [("shared", [{0, 1, 2, 3, 4}, {5, 6, 7, 8, 9}], [0, 0]), ("per-task", [{0, 1, 2, 3, 4}] * 2, [0, 1])],
)
def test_experiences_know_their_classes_and_task_labels(dinov2_folder, heads, classes, task_labels):
    benchmark = clforget.benchmark(digits(dinov2_folder, heads, cut={"classes": 2}))
    assert [set(experience.classes_in_this_experience) for experience in benchmark.train_stream] == classes
    assert [experience.task_label for experience in benchmark.test_stream] == task_labels


def test_a_compiled_scenario_runs_as_the_scenario_does(scenario):
    (direct,) = clforget.run(scenario, out="a").runs
    (compiled,) = clforget.run(clforget.benchmark(scenario), out="b").runs
    assert compiled.scores == direct.scores


def test_a_change_to_a_modules_code_or_settings_retrains():
    class Scaled(nn.Sequential):
        def forward(self, x):
            return super().forward(x * self.factor)

    def trained(factor):
        model = Scaled(*mlp())
        model.factor = factor
        return len(clforget.run(blobs(), model=model, strategies="naive").runs[0].trained_tasks)

    assert [trained(1), trained(1), trained(2)] == [3, 0, 3]
    Scaled.forward = lambda self, x: nn.Sequential.forward(self, x + self.factor)
    assert trained(2) == 3


@pytest.mark.parametrize("strategy", ["lora(lr=0.1)", "vefa(lr=0.1)"])
def test_adapters_on_torchs_transformer_layer_count_when_scoring(strategy):
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)
    model = PlainModel(nn.Sequential(nn.Flatten(), nn.Unflatten(1, (-1, 4)), layer, nn.Flatten()), None, torch.ones(8))
    task = tiny.task_for(model, labels=("0", "1"), head="shared")
    task.train = task.examples(torch.randn(4, 8), "0101", "abcd")
    learner = tiny.learner_for(model, strategy)
    learner.learn(task)
    with_gradients = learner.network(learner.network.collate(task.train)).logits
    torch.testing.assert_close(inference.logits(learner, task, task.train), with_gradients)


BUILT_IN = [name for name, origin in Registry().strategies.origins.items() if origin == "built in"]


@pytest.mark.parametrize("setting", ["class", "task", "domain"])
@pytest.mark.parametrize("head", [None, "2"])
def test_every_strategy_runs_on_a_stock_benchmark(setting, head):
    from avalanche.benchmarks import ni_benchmark

    benchmark = blobs(2, task_labels=setting == "task")
    if setting == "domain":
        benchmark = ni_benchmark(benchmark.original_train_dataset, benchmark.original_test_dataset, 2, seed=0)
    model = PlainModel(mlp(), head, torch.zeros(6))
    reader = BenchmarkReader(benchmark, model, {"updates": 4, "lr": 1e-2}, shared_head=head is None)
    tasks = reader.task_sequence().tasks
    unfit = {"rehearse", "extendner", "zscl"}  # which need texts
    unfit |= {"er_ace"} if tasks[0].head != "shared" else set()
    unfit |= {"analytic", "ncm"} if head is None else set()  # which solve for a last layer
    for name in (name for name in BUILT_IN if name not in unfit):
        learner = tiny.learner_for(model, "ranpac(features=20)" if name == "ranpac" else name)
        if name == "isolated" and setting != "task":
            with pytest.raises(UserError, match="by the task's id"):
                learner.learn(tasks[0])
            continue
        for task in tasks:
            learner.learn(task)
        assert len(predict(learner, tasks[0], tasks[0].test, probe=False)["label"]) == len(tasks[0].test), name


def test_a_domain_incremental_benchmark_with_one_test_set_scores_every_task_on_it():
    from avalanche.benchmarks import ni_benchmark

    whole = blobs()
    benchmark = ni_benchmark(whole.original_train_dataset, whole.original_test_dataset, 2, seed=0)
    (run,) = clforget.run(benchmark, model=mlp(), strategies="replay", train=TRAIN).runs
    assert run.scores["experience-0"] == run.scores["experience-1"]
    assert run.metrics["average"] == 1


@pytest.mark.parametrize("form", ["one", "one with task labels", "all for each"])
def test_a_test_set_of_all_classes_scores_each_task_on_its_own(form):
    from avalanche.benchmarks import benchmark_from_datasets
    from avalanche.benchmarks.utils.utils import concat_datasets

    labelled = form == "one with task labels"
    each = blobs(task_labels=labelled, class_ids_from_zero_in_each_exp=labelled)
    whole = concat_datasets([experience.dataset for experience in each.test_stream])
    train = [experience.dataset for experience in each.train_stream]
    benchmark = benchmark_from_datasets(train=train, test=[whole] * (3 if form == "all for each" else 1))
    expected, found = (
        clforget.run(given, model=mlp(), strategies="naive", train=TRAIN).runs[0] for given in (each, benchmark)
    )
    assert found.scores == expected.scores
    assert len({tuple(scores) for scores in found.scores.values()}) > 1


def ragged(collate_fn):
    """Four classes in two tasks. An input repeats its class's token, two to four times."""
    from avalanche.benchmarks import benchmark_from_datasets
    from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute

    def dataset(first):
        items = [(torch.full((2 + row % 3,), 1 + first + row % 2), first + row % 2) for row in range(18)]
        targets = DataAttribute([target for _, target in items], "targets")
        return AvalancheDataset([items], collate_fn=collate_fn, data_attributes=[targets])

    return benchmark_from_datasets(train=[dataset(0), dataset(2)], test=[dataset(0), dataset(2)])


def longest_first(items):
    inputs, targets = zip(*sorted(items, key=lambda item: -len(item[0])), strict=True)
    return nn.utils.rnn.pad_sequence(inputs, batch_first=True), torch.tensor(targets)


def test_batches_come_from_the_data_sets_collate_fn_even_if_it_sorts_them():
    bag = nn.EmbeddingBag.from_pretrained(torch.eye(5)[:, 1:], freeze=False, padding_idx=0)  # right from the start
    (run,) = clforget.run(ragged(longest_first), model=bag, strategies="replay", train=TRAIN).runs
    assert run.scores == {"experience-0": [1, 1, 1], "experience-1": [1, 1, 1]}


@pytest.mark.parametrize(
    ("collate_fn", "message"),
    [(None, "differ in shape"), (lambda items: [part + 0.5 for part in longest_first(items)], "targets unchanged")],
)
def test_batches_that_cannot_be_made_are_refused(collate_fn, message):
    with pytest.raises(UserError, match=message):
        clforget.run(ragged(collate_fn), model=nn.EmbeddingBag(5, 4), strategies="naive")


@pytest.mark.parametrize("make", ["MTSimpleMLP", "as_multitask"])
def test_avalanches_multi_head_models_get_a_head_for_each_task(make):
    from avalanche import models

    torch.manual_seed(0)
    model = models.MTSimpleMLP(6, 64) if make == "MTSimpleMLP" else models.as_multitask(mlp(2), "2")
    benchmark = blobs(task_labels=True, class_ids_from_zero_in_each_exp=True)
    frozen, _ = clforget.run(benchmark, model=model, strategies=["frozen", "lora+ewc"], train=TRAIN).runs
    assert frozen.scores["experience-1"] == [None, None, 1, 1]
    assert (frozen.metrics["average"], frozen.metrics["forgetting"]) == (1, 0)


def test_an_incremental_classifier_is_one_head_that_grows():
    from avalanche.models import IncrementalClassifier

    model = nn.Sequential(*mlp()[:2], IncrementalClassifier(16))
    (run,) = clforget.run(blobs(), model=model, strategies="joint", train=TRAIN).runs
    assert (run.scores["experience-2"], run.metrics["average"]) == ([None, None, None, 1], 1)


def test_a_module_that_grows_or_reads_the_task_label_elsewhere_is_refused():
    from avalanche.models import PNN, MTSimpleMLP

    class Shifted(MTSimpleMLP):
        def forward(self, x, task_labels):
            return super().forward(x + task_labels, task_labels)

    with pytest.raises(UserError, match="PNNLayer changes its own layers"):
        PlainModel(PNN(in_features=6), None, torch.ones(6))
    with pytest.raises(UserError, match="may use the task label only in a MultiHeadClassifier"):
        PlainModel(Shifted(6, 16), None, torch.ones(6))


def test_what_a_strategy_cannot_learn_is_refused_before_any_other_trains():
    with pytest.raises(UserError, match="'isolated': experience-0: isolated: it picks an adapter by the task's id"):
        clforget.run(blobs(), model=mlp(), strategies=["naive", "isolated"], out="out")
    assert not list(Path("out").glob("checkpoints/*"))


@pytest.mark.skipif(not MIRROR.is_dir(), reason="needs MNIST in ../shared/data")
def test_split_mnist_shows_the_known_pattern(monkeypatch):
    monkeypatch.setenv("CLFORGET_DATA_ROOT", str(MIRROR))
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    monkeypatch.setattr(torch, "set_flush_denormal", lambda _: None)  # it would last for the whole process
    accuracy = importlib.import_module("split_mnist").accuracy
    assert accuracy("naive+one_adam", "class", 0, updates=30) < 0.25
    assert accuracy("lwf+one_adam", "task", 0, updates=30) > 0.9

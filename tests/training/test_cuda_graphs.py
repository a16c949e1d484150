"""Replayed against eager work: from CUDA graphs on a GPU, and on a CPU from a tape that keeps their rules."""

import pytest
import tiny
import torch
from tape import Tapes

from clforget import Strategy, hookimpl
from clforget.evaluation import inference
from clforget.kinds import KINDS
from clforget.plugin_system.registry import BUILT_IN, Registry
from clforget.testing import tiny_models
from clforget.training import cuda_graphs

pytestmark = pytest.mark.parametrize("device", tiny.DEVICES)
STRATEGIES = [name for name, origin in Registry().strategies.origins.items() if origin == BUILT_IN]
assert STRATEGIES, "install clforget first"
DIFFERS = "does not do what the eager step does"
#: These take no classifier with a head for each task, train nothing, or read their step's examples.
ELSEWHERE = ("rehearse", "er_ace", "extendner", "zscl", "ncm", "derpp")
OPTIONS = {"ranpac": "(features=32)", "ewc": "(samples=4)", "mas": "(samples=4)", "vera": "(rank=4)"}


@pytest.fixture
def captures(device, monkeypatch, caplog):
    """Grows by one with each graph that is captured."""
    recorder, made = Tapes if device == "cpu" else cuda_graphs.CudaGraphs, []
    capture = recorder.capture

    def counted(*arguments):
        graph = capture(*arguments)
        made.append(None)
        return graph

    monkeypatch.setattr(recorder, "capture", counted)
    if device == "cpu":
        monkeypatch.setattr(cuda_graphs, "recorder_for", lambda _: Tapes())
        monkeypatch.setattr("clforget.models.text.packing.WIDTH_BUCKET", 64)
    yield made
    assert not [record for record in caplog.get_records("call") if DIFFERS in record.message]


def learner_on(device, model, text, *extra):
    learner = tiny.learner_for(model, text, *extra, device=torch.device(device))
    learner.network.few_shapes = True
    return learner


def assert_the_same_replayed(device, monkeypatch, model, text, *extra, **settings):
    ends = []
    for most in (cuda_graphs.MOST_GRAPHS, 0):
        monkeypatch.setattr(cuda_graphs, "MOST_GRAPHS", most)
        learner = learner_on(device, model, text, *extra)
        tasks = [tiny.task_for(model, name, count=21, seed=seed, **settings) for seed, name in enumerate("ab")]
        ends.append(([learner.learn(task).losses for task in tasks], tiny.weights_of(learner)))
    # A GPU adds in no fixed order.
    torch.testing.assert_close(*ends, atol=0 if device == "cpu" else 2e-3, rtol=0 if device == "cpu" else 2e-2)


@pytest.mark.parametrize("name", [name for name in STRATEGIES if name not in ELSEWHERE])
def test_every_strategy_ends_with_the_same_weights_with_dropout_on(device, captures, monkeypatch, bert, name):
    optimizer = {} if device == "cpu" else {"optimizer": "sgd"}  # Adam would magnify rounding
    assert_the_same_replayed(device, monkeypatch, bert, name + OPTIONS.get(name, ""), **optimizer)
    assert captures


@pytest.mark.parametrize(
    ("family", "text", "settings"),
    [
        ("bert", "lora+coai", {"accumulate": 2, "batch_size": 2, "optimizer": "sgd", "momentum": 0.9}),
        ("gpt2", "vefa+lwf+ewc(samples=4)", {"kind": "text-generation", "lr": 1e-4}),
        ("llama", "lora+rehearse(every=1)", {"kind": "text-generation", "epochs": 3}),
        ("bert", "er_ace", {"head": "shared", "lr": 1e-4}),
        ("t5", "naive", {"kind": "text-generation", "lr": 1e-4}),
        ("resnet", "coai", {"lr": 1e-4}),
    ],
)
def test_other_models_and_settings(device, captures, monkeypatch, tmp_path, family, text, settings):
    assert_the_same_replayed(device, monkeypatch, tiny.load(tmp_path, family), text, **settings)
    assert captures


def test_frozen_weights_that_are_cast_once_give_what_autocast_gives(device, captures, monkeypatch, bert):
    monkeypatch.setattr("clforget.models.network.precision", lambda *_: "bf16")
    assert_the_same_replayed(device, monkeypatch, bert, "lora", optimizer="sgd")
    assert captures


def test_validation_is_replayed_between_replayed_epochs(device, captures, monkeypatch, bert):
    ends = []
    for most in (cuda_graphs.MOST_GRAPHS, 0):
        monkeypatch.setattr(cuda_graphs, "MOST_GRAPHS", most)
        learner = learner_on(device, bert, "naive")
        task = tiny.task_for(bert, count=8, batch_size=2, epochs=3, patience=3, optimizer="sgd")
        task.validation = task.test * 8
        record = learner.learn(
            task, validate=lambda t, of=learner: inference.log_likelihoods(of, t, t.validation).mean()
        )
        ends.append((record.validation, tiny.weights_of(learner)))
    assert len(captures) >= 1 + 3
    torch.testing.assert_close(*ends, atol=0 if device == "cpu" else 2e-3, rtol=0 if device == "cpu" else 2e-2)


def test_a_model_that_copies_from_the_host_is_not_captured(device, captures, tmp_path, caplog):
    model = tiny.load(tmp_path, "deberta-v2", position_buckets=8)
    learner_on(device, model, "ewc(samples=4)").learn(tiny.task_for(model))
    assert (captures, caplog.text.count("eagerly")) == ([], 1)
    assert "the model is not replayable" in caplog.text


@pytest.mark.parametrize(("claims", "message"), [(False, "curious is not replayable"), (True, "could not be captured")])
def test_a_plugin_that_reads_its_loss_is_still_right(device, captures, monkeypatch, bert, caplog, claims, message):
    class Curious(Strategy):
        name, replayable = "curious", claims

        @hookimpl
        def before_update(self, step):
            if step.loss > 1:
                step.add_gradient({name: weight.detach() for name, weight in step.run.trainable().items()}, 0.1)

    assert_the_same_replayed(device, monkeypatch, bert, "naive", Curious(), optimizer="sgd")
    assert (captures, message in caplog.text) == ([], True)


def test_a_graph_that_differs_from_the_eager_step_is_dropped_and_leaves_no_trace(
    device, captures, monkeypatch, bert, caplog
):
    class Scheduled(Strategy):
        name, replayable = "scheduled", True

        @hookimpl
        def before_task(self):
            self.seen = 0

        @hookimpl
        def batch_examples(self, examples):
            self.seen += 1
            return examples

        @hookimpl
        def extra_loss(self, step):
            return {"scheduled": step.loss * self.seen}  # a graph keeps the number that it was captured with

    assert_the_same_replayed(device, monkeypatch, bert, "naive", Scheduled(), optimizer="sgd")
    assert (bool(captures), DIFFERS in caplog.text) == (True, True)
    caplog.get_records("call").clear()  # which the fixture would take for a fault


def test_steps_that_rarely_come_from_a_graph_are_reported(device, captures, monkeypatch, bert, caplog):
    monkeypatch.setattr(cuda_graphs, "MOST_GRAPHS", 1)
    learner_on(device, bert, "naive").learn(tiny.task_for(bert, count=5, epochs=3))
    assert (len(captures), "only 1 of 6 steps ran from CUDA graphs" in caplog.text) == (1, True)


@pytest.mark.parametrize(("family", "kind"), [("bert", None), ("masked bert", "language-modeling")])
def test_the_fisher_and_the_scores(device, captures, tmp_path, family, kind):
    model, found = tiny.load(tmp_path, family), []
    for replayed in (True, False):
        task = tiny.task_for(model, count=17, kind=kind, batch_size=1 if kind else 4, cuda_graphs=replayed)
        learner = learner_on(device, model, "naive")
        learner.add_task(task)
        fisher = learner.run.mean_gradient_power(
            task.train, lambda o, t=task: t.kind.log_likelihood(o.logits, o.targets)
        )
        found.append((tiny.joined(fisher), inference.log_likelihoods(learner, task, task.test * (1 if kind else 8))))
    assert len(captures) >= 2
    for replayed, plain in zip(*found, strict=True):
        assert (replayed - plain).norm() <= (1e-5 if device == "cpu" else 5e-2) * plain.norm()


@pytest.mark.parametrize(
    ("kind", "text"),
    [("token-classification", "extendner"), ("text-embedding", "zscl"), ("multi-label-classification", "lwf")],
)
def test_the_kinds_with_several_answers(device, captures, monkeypatch, kind, text):
    ends, kind = [], KINDS[kind]
    for most in (cuda_graphs.MOST_GRAPHS, 0):
        monkeypatch.setattr(cuda_graphs, "MOST_GRAPHS", most)
        learner = learner_on(device, tiny_models.model_for(kind), text)
        for number in range(2):
            learner.learn(tiny_models.task_for(kind, number, "shared", {"epochs": 4, "optimizer": "sgd"}))
        ends.append(tiny.weights_of(learner))
    torch.testing.assert_close(*ends, atol=0 if device == "cpu" else 2e-3, rtol=0 if device == "cpu" else 2e-2)
    assert captures

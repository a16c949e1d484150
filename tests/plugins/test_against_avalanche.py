"""Our strategies and Avalanche's own plugins take the same batches, and must have the same weights after each."""

import copy

import pytest
import tiny
import torch

from clforget import Strategy, hookimpl
from clforget.models.torch_module import PlainModel
from clforget.scenario.avalanche.from_benchmark import BenchmarkReader
from clforget.training.learner import Learner
from clforget_plugins.agem import AGEM
from clforget_plugins.ewc import EWC
from clforget_plugins.lwf import LwF
from clforget_plugins.naive import Naive
from clforget_plugins.si import SI

pytestmark = pytest.mark.filterwarnings("ignore:No loggers specified", "ignore::DeprecationWarning")

RATE, BATCH, STEPS_A_TASK = 0.1, 16, 10
TRAIN = {"optimizer": "sgd", "lr": RATE, "batch_size": BATCH, "schedule": "constant", "warmup": 0, "clip": None}


def flat(module):
    return torch.cat([weight.detach().flatten() for weight in module.parameters()])


def as_tensors(examples):
    labels = torch.tensor([int(example.target) for example in examples])
    return [torch.stack([example.input for example in examples]), labels, torch.zeros_like(labels)]


class Recorder(Strategy):
    name = "recorder"

    @hookimpl
    def adapt_model(self):
        self.batches, self.weights = [], []

    @hookimpl
    def batch_examples(self, examples):
        self.batches.append(as_tensors(examples))

    @hookimpl
    def after_update(self, step):
        self.weights.append(flat(step.run.backbone))


def ours(strategy):
    model, recorder = PlainModel(tiny.mlp(), None, torch.zeros(6)), Recorder()
    learner = Learner(model, [strategy, recorder], 0, tiny.CPU)
    for task in BenchmarkReader(tiny.blobs(), model, TRAIN, shared_head=True).task_sequence().tasks:
        learner.learn(task)
    return recorder


def distances(recorder, plugin):
    """After each step, the largest difference between a weight of Avalanche's and ours."""
    from avalanche.training import Naive
    from avalanche.training.plugins import EvaluationPlugin

    batches, weights = iter(copy.deepcopy(recorder.batches)), []

    class OnOurBatches(Naive):
        def make_train_dataloader(self, **_):
            self.dataloader = [next(batches) for _ in range(STEPS_A_TASK)]

        def optimizer_step(self):
            super().optimizer_step()
            weights.append(flat(self.model))

    model = tiny.mlp()
    optimizer, evaluator = torch.optim.SGD(model.parameters(), RATE), EvaluationPlugin(loggers=[])
    theirs = OnOurBatches(model=model, optimizer=optimizer, train_mb_size=BATCH, plugins=[plugin], evaluator=evaluator)
    for experience in tiny.blobs().train_stream:
        theirs.train(experience)
    assert len(weights) == len(recorder.weights) == 3 * STEPS_A_TASK
    return (torch.stack(weights) - torch.stack(recorder.weights)).abs().amax(1)


def assert_step_for_step(recorder, plugin):
    assert distances(recorder, plugin).max() < 2e-6
    assert (recorder.weights[-1] - ours(Naive()).weights[-1]).abs().max() > 1e-2  # so the method did act


@pytest.mark.parametrize(
    ("options", "theirs"),
    [({"separate": True}, {"mode": "separate"}), ({"decay": 0.5}, {"mode": "online", "decay_factor": 0.5})],
)
def test_ewc_with_twice_their_strength(options, theirs):
    from avalanche.training.plugins import EWCPlugin

    recorder = ours(EWC(strength=10, fisher="batched", samples=None, **options))
    assert_step_for_step(recorder, EWCPlugin(ewc_lambda=5, **theirs))


def test_lwf_with_their_alpha_over_the_squared_temperature():
    from avalanche.training.plugins import LwFPlugin

    assert_step_for_step(ours(LwF(strength=2, temperature=3)), LwFPlugin(alpha=2 * 3**2, temperature=3))


def test_agem_on_the_same_samples_of_the_buffer():
    from avalanche.training.plugins import AGEMPlugin

    drawn = []

    class Noting(AGEM):
        @hookimpl
        def batch_examples(self, run):
            super().batch_examples(run)
            if examples := run._brought[self.name]:
                drawn.append(as_tensors(examples))

    plugin = AGEMPlugin(patterns_per_experience=20, sample_size=16)
    plugin.sample_from_memory = lambda: drawn.pop(0)
    assert_step_for_step(ours(Noting()), plugin)


class AsInAvalanche(SI):
    """Ours with the three differences that the docs name, and no other."""

    @hookimpl
    def before_update(self, step):
        super().before_update(step)
        self.gradient = {name: weight.grad.clone() for name, weight in step.run.trainable().items()}  # with the penalty

    @hookimpl
    def after_task(self):
        totals = self.state.setdefault("totals", {})
        for name, omega in self.omega.items():  # which may be negative
            totals[name] = totals.get(name, 0) + omega / ((self.weights[name] - self.start[name]) ** 2 + self.xi)
        self.state["importance"] = {name: total.clamp_max(0.001) for name, total in totals.items()}


def test_avalanches_si_does_nothing_on_a_cpu():
    """It notes the weights with `.cpu()`, which copies nothing there, so every step seems to have no length."""
    from avalanche.training.plugins import SynapticIntelligencePlugin

    assert distances(ours(Naive()), SynapticIntelligencePlugin(2000, eps=0.1)).max() < 2e-6


@pytest.fixture
def their_si(monkeypatch):
    """As it is on a GPU, where `.cpu()` copies."""
    from avalanche.training.plugins import SynapticIntelligencePlugin

    monkeypatch.setattr(torch.Tensor, "cpu", torch.Tensor.clone)
    return SynapticIntelligencePlugin


def test_si_once_its_three_differences_are_taken_out(their_si):
    assert_step_for_step(ours(AsInAvalanche(strength=2000, xi=0.1)), their_si(2000, eps=0.1))


def test_si_as_it_is_through_the_second_task_while_no_importance_reaches_their_cap(their_si):
    apart = distances(ours(SI(strength=2e4, xi=1000)), their_si(2e4, eps=1000))
    assert apart[: 2 * STEPS_A_TASK].max() < 2e-6
    assert apart[-1] > 1e-4

"""An update must be fit for capture in a CUDA graph: the same operations each time, and no value read back."""

import subprocess
import sys

import pytest
import tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from clforget import Strategy, hookimpl
from clforget.registry import Registry
from clforget.training.loop import update
from clforget.training.optimizer import Optimizer

READS_BACK = ("_local_scalar_dense", "nonzero")


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        leaves = tree_leaves([args, kwargs])
        constants = [tuple(leaf.shape) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        if "profiler" not in str(function):
            self.seen.append((str(function), constants))
        return function(*args, **kwargs or {})


def two_updates(model, text, *extra):
    learner = tiny.learner_for(model, text, *extra)
    first, second = tiny.task_for(model, "a"), tiny.task_for(model, "b", seed=1)
    learner.learn(first)
    learner.learn(second)
    network = learner.network.train()
    optimizer = Optimizer(network, learner.run._rates, second.settings, updates=3)
    recordings = []
    for number in range(3):  # the first makes the optimiser's state
        examples = [*first.train[number : number + 1 + number], *second.train[number:]][:6]
        batch = network.collate(examples)
        batch.inputs.update(model.collate([example.input for example in examples], pack=True, few_shapes=True))
        optimizer.schedule(number)
        with Operations() as operations:
            update(learner.run, learner.hooks, optimizer, [batch])
        recordings.append(operations.seen)
    return recordings[1:]


def reads_back(operations):
    return [name for name, _ in operations if any(word in name for word in READS_BACK)]


BUILT_IN = [name for name, strategy in Registry().strategies.items() if strategy.replayable]


@pytest.mark.parametrize("text", [*BUILT_IN, "vefa(max_scale=1)+coai(alignment='kl')", "lora+ewc(separate=True)"])
def test_built_in_updates_are_replayable(bert, text):
    once, again = two_updates(bert, text)
    assert once == again
    assert reads_back(once) == []


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("gpt2", "text-generation"),
        ("llama", "multiple-choice"),
        ("t5", "text-generation"),
        ("masked bert", "language-modeling"),
        ("siglip", "zero-shot-classification"),
    ],
)
def test_the_models_own_head_reads_nothing_back(tmp_path, family, kind):
    model = tiny.load(tmp_path, family)
    learner, task = tiny.learner_for(model, "vefa+coai"), tiny.task_for(model, kind=kind, label_smoothing=0.1)
    learner.learn(task)
    optimizer = Optimizer(learner.network.train(), learner.run._rates, task.settings, updates=1)
    batch = learner.network.collate(task.train)
    with Operations() as operations:
        update(learner.run, learner.hooks, optimizer, [batch])
    assert reads_back(operations.seen) == []


def test_the_recording_notices_a_branch_on_a_value(bert):
    class Curious(Strategy):
        name = "curious"

        @hookimpl
        def extra_loss(self, step):
            return {"more": step.loss} if step.loss > 1 else None

    assert reads_back(two_updates(bert, "naive", Curious())[0])


def test_the_loop_and_the_strategies_import_without_the_data_and_tracking_libraries():
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['avalanche', 'mlflow', 'datasets', 'pydantic']));"
        "import clforget.training.learner, clforget.models.text, clforget.models.image, clforget.registry;"
        "import clforget.models.causal, clforget.models.seq2seq, clforget.models.dual;"
        "print(*clforget.registry.Registry().strategies)"
    )
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert set(printed.split()) >= {"naive", "frozen", "joint", "lora", "vefa", "ewc", "coai"}

"""An update must be fit for capture in a CUDA graph: the same operations each time, and no value read back."""

import subprocess
import sys
from functools import partial

import pytest
import tiny

from clforget.kinds import KINDS
from clforget.testing.contract import Trial, replay_obstacles
from clforget.testing.graph_safety import obstacles
from clforget.training.optimizer import Optimizer
from clforget.training.update import update


@pytest.mark.parametrize("text", ["vefa(max_scale=1)+coai(alignment='kl')", "lora+ewc(separate=True)"])
def test_combinations_with_other_options_are_replayable(text):
    """The contract tries each strategy alone, at its defaults."""
    parts = tiny.strategies_for(text)
    assert replay_obstacles(Trial(parts, KINDS["text-classification"], 2, "per-task", {})) == []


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
    update(learner, optimizer, [batch])  # makes the optimiser's state
    assert obstacles([lambda: partial(update, learner, optimizer, [batch])] * 2) == []


def test_the_loop_and_the_strategies_import_without_the_data_and_tracking_libraries():
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['avalanche', 'mlflow', 'datasets', 'pydantic']));"
        "import clforget.training.learner, clforget.models.hf.encoder, clforget.models.hf.vision;"
        "import clforget.plugin_system.registry;"
        "import clforget.models.hf.causal_lm, clforget.models.hf.seq2seq, clforget.models.hf.clip;"
        "print(*clforget.plugin_system.registry.Registry().strategies)"
    )
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert set(printed.split()) >= {"naive", "frozen", "joint", "lora", "vefa", "ewc", "coai"}

"""Whether a run's model could be exported, as far as that shows without writing it."""

import copy
from typing import Any

import torch
import transformers
from torch import nn

from clforget.errors import cause_of
from clforget.models.causal import CausalModel
from clforget.models.fetching import silenced
from clforget.models.merging import adapted
from clforget.runner.folding import folded_backbone
from clforget.tasks.task import Task
from clforget.training.learner import Learner

BUILT_IN = "clforget_plugins."


def export_obstacle(learner: Learner) -> str | None:
    """Why not, with the last task's head, as the end of "It cannot be exported: …"."""
    task = learner.run.tasks[-1]
    if (obstacle := evident_obstacle(learner, task)) or not _only_a_trial_shows(learner):
        return obstacle
    try:
        folded_backbone(learner, task)
    except Exception as error:  # a run that has trained must not fail over this
        return cause_of(error).removesuffix(".")
    return None


def evident_obstacle(learner: Learner, task: Task) -> str | None:
    """One that shows without folding the adapters in."""
    pretrained = learner.network.pretrained
    backbone: Any = pretrained.backbone
    if not hasattr(backbone, "save_pretrained"):
        return "it trained an nn.Module, and only a transformers model can be exported"
    if not learner.run.mergeable:
        return "its adapters are not linear and cannot be merged"
    if not learner.network.has_stock_heads:
        return "it replaces the model's heads with its own"
    classifies = not task.kind.own_head(task.name)
    if classifies and isinstance(pretrained, CausalModel) and last_token_output(backbone.config) is None:
        return f"transformers has no classifier that reads the last token of a {backbone.config.model_type} model"
    return None


def last_token_output(config: Any) -> str | None:
    """The name of the stock classifier's head, if there is one and it is a single matrix, as ours is."""
    if type(config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        return None
    with torch.device("meta"), silenced():
        model = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)](copy.deepcopy(config))
    head = {name: part for name, part in model.named_children() if part is not model.base_model}
    (name, layer), *others = head.items()
    return name if not others and isinstance(layer, nn.Linear) and layer.bias is None else None


def _only_a_trial_shows(learner: Learner) -> bool:
    """It takes a copy of the model. The built-in adapters always fold, but for some on a grouped convolution."""
    foreign = [part for part in learner.hooks.strategies if not type(part).__module__.startswith(BUILT_IN)]
    layers = [layer for _, layer, _ in adapted(learner.network.backbone, learner.run._layers)]
    shapes = any(hasattr(part, "adapt_model") or hasattr(part, "eval_weights") for part in foreign)
    return shapes or bool(foreign and layers) or any(getattr(layer, "groups", 1) > 1 for layer in layers)

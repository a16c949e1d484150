"""Whether a run's model could be exported, as far as that shows without writing it."""

import copy
from collections.abc import Collection, Mapping
from typing import Any

import torch
import transformers
from torch import nn

from clforget.errors import UserError, cause_of
from clforget.migrations import BUILT_IN_PACKAGE
from clforget.models.hf.causal_lm import CausalModel
from clforget.models.layers.merge_adapters import adapted
from clforget.models.loading.hub_files import silenced
from clforget.models.network import precision
from clforget.runner.merged_backbone import TOLERANCE, any_outputs, folded_backbone
from clforget.tasks.task import Task
from clforget.training.learner import Learner

OUTPUTS_KEPT = 256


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
    if not learner.network.has_hf_heads:
        return "it replaces the model's heads with its own"
    classifies = not task.uses_pretrained_head and pretrained.heads_for(task.kind) is pretrained
    if classifies and isinstance(pretrained, CausalModel) and last_token_output(backbone.config) is None:
        return f"transformers has no classifier that reads the last token of a {backbone.config.model_type} model"
    has_classifier = type(backbone.config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    if classifies and pretrained.kind == "encoder-decoder" and not has_classifier:
        return f"transformers has no classifier for a {backbone.config.model_type} model"
    return None


def plugin_outputs(learner: Learner, shaping: Collection[str]) -> dict[str, Any] | None:
    """A few outputs of a model that a plugin shapes. They show whether a later edit of it changes the model."""
    if not any(part.name in shaping for part in _foreign(learner)):
        return None
    try:
        values = _some_outputs(learner)
    except Exception:  # it has an obstacle too
        return None
    network = learner.network
    kept = {"values": values.tolist(), "precision": precision(network.pretrained, network.device)}
    return kept if values.isfinite().all() else None


def check_plugin_outputs(learner: Learner, kept: Mapping[str, Any] | None) -> None:
    if kept is None:
        return
    then, now = torch.tensor(kept["values"]), _some_outputs(learner)
    if then.shape != now.shape or not (then - now).norm() <= TOLERANCE[kept["precision"]] * then.norm():
        raise UserError(
            "with the plugin as it is now, the model gives other outputs than when it was scored. "
            "Give the plugin as it was then, or run the scenario again."
        )


def _some_outputs(learner: Learner) -> torch.Tensor:
    with learner.scoring(learner.run.tasks[-1]) as network:
        values = any_outputs(network)[0].flatten()
    return values[torch.linspace(0, len(values) - 1, OUTPUTS_KEPT, dtype=torch.float64).long()].float().cpu()


def _foreign(learner: Learner) -> list[Any]:
    return [part for part in learner.strategies if not type(part).__module__.startswith(BUILT_IN_PACKAGE)]


def last_token_output(config: Any) -> str | None:
    """The name of the standard classifier's head, if there is one and it is a single matrix, as ours is."""
    if type(config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        return None
    with torch.device("meta"), silenced():
        model = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)](copy.deepcopy(config))
    head = {name: part for name, part in model.named_children() if part is not model.base_model}
    (name, layer), *others = head.items()
    return name if not others and isinstance(layer, nn.Linear) and layer.bias is None else None


def _only_a_trial_shows(learner: Learner) -> bool:
    """It takes a copy of the model. The built-in adapters always fold, but for some on a grouped convolution."""
    foreign = _foreign(learner)
    layers = [layer for _, layer, _ in adapted(learner.network.backbone, learner.run._layers)]
    shapes = any(hasattr(part, "adapt_model") or hasattr(part, "eval_weights") for part in foreign)
    return shapes or bool(foreign and layers) or any(getattr(layer, "groups", 1) > 1 for layer in layers)

"""A model from its checkpoints alone, without the rows that it was trained on."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from clforget.errors import UserError
from clforget.migrations import BUILT_IN, DEFAULTS
from clforget.models.base import Pretrained
from clforget.plugin_system.registry import Registry
from clforget.strategy import Strategy
from clforget.tasks.task import SHARED_HEAD
from clforget.tracking.checkpoints.store import Checkpoint, resume
from clforget.tracking.checkpoints.task_metadata import from_outline
from clforget.training.learner import Learner
from clforget.utils.hashing import digest
from clforget.utils.rng import CPU

log = logging.getLogger(__name__)

NEW_HEAD = "-new head"


def restore_model(
    model: Pretrained, strategies: Sequence[Strategy], checkpoint: Checkpoint, known: Registry
) -> Learner:
    chain = checkpoint.chain()
    learner = Learner(model, strategies, checkpoint.about()["seed"], CPU)
    resume(learner, [from_outline(link.about()["task"], known.kinds, known.metrics) for link in chain], chain)
    return learner


def starting_model(model: Pretrained, checkpoint: Checkpoint, known: Registry) -> Pretrained:
    """What the checkpoint's first task started from: `model` as it was loaded, or after its pretraining."""
    about = checkpoint.about()
    model = with_new_head(model) if about["model_fingerprint"].endswith(NEW_HEAD) else model
    check_same_model(model, about)
    if about["pretraining"] is None:
        return under_defaults(model, about["defaults"])
    return after_pretraining(model, Checkpoint(checkpoint.out, about["pretraining"]), known, new_head=about["new_head"])


def check_same_model(model: Pretrained, about: Mapping[str, Any]) -> None:
    if model.fingerprint.partition("-")[0] != about["model_fingerprint"].partition("-")[0]:
        raise UserError(
            f"the checkpoint holds changes to {about['model']}, and {model.name} has other weights. "
            "Name the same model, in the same revision, dtype and quantization."
        )
    if model.fingerprint.removesuffix(NEW_HEAD) != about["model_fingerprint"].removesuffix(NEW_HEAD):
        log.warning("%s has the same weights as then, but its config.json or transformers has changed", model.name)


def check_same_head(new_head: bool, about: Mapping[str, Any]) -> None:
    if new_head != about["new_head"]:
        raise UserError(f"the checkpoint was trained with model.head: {'keep' if new_head else 'new'}. Give the same.")


def check_origins(about: Mapping[str, Any], known: Registry, names: Iterable[str]) -> None:
    """A plugin can have a built-in strategy's name, and neither may stand in for the other."""
    for name in names:
        then, now = about["origins"].get(name), known.strategies.origins.get(name)
        if then and now and then != now and BUILT_IN in (then, now):
            remedy = "Leave that plugin out" if then == BUILT_IN else "Install that plugin, or name it with --plugin"
            raise UserError(f"the run's {name} was {_whose(then)}, and here it is {_whose(now)}. {remedy}.")


def _whose(origin: str) -> str:
    return origin if origin == BUILT_IN else f"from {origin}"


def under_defaults(model: Pretrained, version: int) -> Pretrained:
    if DEFAULTS[version].no_fp16:
        stored_in_bf16 = any(weight.dtype == torch.bfloat16 for weight in model.backbone.parameters())
        model.precision_without_bf16 = "bf16" if stored_in_bf16 else "fp32"
    model.has_rows_for_classes &= not DEFAULTS[version].plain_heads_alike
    if model.pretrained_head:
        model.pretrained_head.as_in_format_1 = DEFAULTS[version].pretrained_head_apart
    return model


def with_new_head(model: Pretrained) -> Pretrained:
    """For `model.head: new`."""
    return model.trained_further(model.backbone, None, model.fingerprint + NEW_HEAD) if model.pretrained_head else model


def headless(model: Pretrained) -> Pretrained:
    return model.trained_further(model.backbone, None, digest(model.fingerprint, "new head"))


def after_pretraining(model: Pretrained, end: Checkpoint, known: Registry, *, new_head: bool) -> Pretrained:
    network = restore_model(headless(model), [], end, known).network
    model = network.pretrained.trained_further(network.backbone, network.head(SHARED_HEAD), end.key)
    model.is_confidential = True
    return under_defaults(with_new_head(model) if new_head else model, end.about()["defaults"])

"""A model from its checkpoints alone, without the rows that it was trained on."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from clforget.errors import UserError
from clforget.hashing import digest
from clforget.models.pretrained import Pretrained
from clforget.registry import Registry
from clforget.seeding import CPU
from clforget.strategy import Strategy
from clforget.tasks.task import SHARED_HEAD
from clforget.tracking.checkpoints import Checkpoint, resume
from clforget.tracking.outlines import from_outline
from clforget.training.learner import Learner

log = logging.getLogger(__name__)


def revive(model: Pretrained, strategies: Sequence[Strategy], checkpoint: Checkpoint, known: Registry) -> Learner:
    chain = checkpoint.chain()
    learner = Learner(model, strategies, checkpoint.about()["seed"], CPU)
    resume(learner, [from_outline(link.about()["task"], known.kinds, known.metrics) for link in chain], chain)
    return learner


def starting_model(model: Pretrained, checkpoint: Checkpoint, known: Registry) -> Pretrained:
    """What the checkpoint's first task started from: `model` as it was loaded, or after its pretraining."""
    about = checkpoint.about()
    check_same_model(model, about)
    if about["pretraining"] is None:
        return model
    return after_pretraining(model, Checkpoint(checkpoint.out, about["pretraining"]), known)


def check_same_model(model: Pretrained, about: Mapping[str, Any]) -> None:
    if model.fingerprint.partition("-")[0] != about["model_fingerprint"].partition("-")[0]:
        raise UserError(
            f"the checkpoint holds changes to {about['model']}, and {model.name} has other weights. "
            "Name the same model, in the same revision and dtype."
        )
    if model.fingerprint != about["model_fingerprint"]:
        log.warning("%s has the same weights as then, but its config.json or transformers has changed", model.name)


def headless(model: Pretrained) -> Pretrained:
    return model.trained_further(model.backbone, None, digest(model.fingerprint, "new head"))


def after_pretraining(model: Pretrained, end: Checkpoint, known: Registry) -> Pretrained:
    network = revive(headless(model), [], end, known).network
    return network.pretrained.trained_further(network.backbone, network.head(SHARED_HEAD), end.key)

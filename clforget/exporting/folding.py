"""A trained backbone in the layers that it came with: adapters are folded in, and the outputs are checked."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from clforget.errors import UserError
from clforget.models.merging import adapted, merged_weight
from clforget.models.network import Network, precision
from clforget.seeding import Stream
from clforget.tasks.task import Task
from clforget.training.learner import Learner

#: Of the outputs' norm.
TOLERANCE = {"fp32": 1e-3, "bf16": 0.1}
NOT_STOCK = "so no stock model computes what was scored"


def folded_backbone(learner: Learner, task: Task) -> nn.Module:
    """In fp32, with the weights that `task` is scored with."""
    if not learner.run.mergeable:
        raise UserError(f"its adapters are not linear and cannot be merged, {NOT_STOCK}.")
    if not learner.network.has_stock_heads:
        raise UserError(f"it replaces the model's heads with its own, {NOT_STOCK}.")
    plain, layers = copy.deepcopy(learner.network.pretrained.backbone).float(), learner.run._layers
    with learner.scoring(task) as network:
        state = network.backbone.state_dict()
        for path, layer in layers.items():
            state |= layer.state_dict(prefix=f"{path}.")
        for path, layer, wrapper in adapted(network.backbone, layers):
            state[f"{path}.weight"] = merged_weight(layer, wrapper)
        # A tied weight is loaded under each of its names, and all have the same value.
        if plain.load_state_dict(state, strict=False).missing_keys or not _same_outputs(network, plain):
            raise UserError(f"it changes more than the layers' weights, {NOT_STOCK}.")
    return plain


def _same_outputs(network: Network, plain: Any) -> bool:
    inputs = _any_inputs(plain.config, has_text=network.pretrained.tokenizer is not None)
    with network.autocast():
        scored = network.backbone(**inputs, return_dict=True)
    folded, tolerance = plain(**inputs, return_dict=True), TOLERANCE[precision(network.pretrained, network.device)]
    pairs = [(scored[name], output) for name, output in folded.items() if isinstance(output, Tensor)]
    return all((theirs - ours).norm() <= tolerance * ours.norm().clamp_min(1) for theirs, ours in pairs)


def _any_inputs(config: Any, *, has_text: bool) -> dict[str, Tensor]:
    inputs = {"input_ids": torch.arange(4, 12)[None]} if has_text else {}
    if getattr(config, "is_encoder_decoder", False):
        inputs["decoder_input_ids"] = inputs["input_ids"]
    vision = getattr(config, "vision_config", config)
    if not has_text or vision is not config:
        side = getattr(vision, "image_size", 64)
        with Stream("checking").active():
            inputs["pixel_values"] = torch.randn(1, vision.num_channels, side, side)
    return inputs

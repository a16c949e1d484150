"""A trained backbone in the layers that it came with: adapters are folded in, and the outputs are checked."""

from typing import Any

import torch
from torch import Tensor, nn

from clforget.errors import UserError
from clforget.models.base import Pretrained
from clforget.models.hf.tracing import image_shape
from clforget.models.layers.merge_adapters import adapted, merged_weight
from clforget.models.network import Network, precision
from clforget.models.shared_weights import fp32_copy
from clforget.models.text.base import TokenModel
from clforget.tasks.task import Task
from clforget.training.learner import Learner
from clforget.utils.rng import RngStream

#: Of the outputs' norm.
TOLERANCE = {"fp32": 1e-3, "bf16": 0.1, "fp16": 0.1}


def folded_backbone(learner: Learner, task: Task) -> nn.Module:
    """In fp32, with the weights that `task` is scored with."""
    plain, layers = fp32_copy(learner.network.pretrained.backbone), learner.run._layers
    with learner.scoring(task) as network:
        state = network.backbone.state_dict()
        for path, layer in layers.items():
            state |= layer.state_dict(prefix=f"{path}.")
        for path, layer, wrapper in adapted(network.backbone, layers):
            state[f"{path}.weight"] = merged_weight(layer, wrapper)
        # A tied weight is loaded under each of its names, and all have the same value.
        if plain.load_state_dict(state, strict=False).missing_keys or not _same_outputs(network, plain):
            raise UserError("it changes more than the layers' weights, so no standard model computes what was scored.")
    return plain


def agree(network: Network, scored: Tensor, found: Tensor) -> bool:
    """Up to the rounding of the network's arithmetic."""
    tolerance = TOLERANCE[precision(network.pretrained, network.device)]
    if scored.shape != found.shape:
        return False
    return bool((scored.cpu().float() - found).norm() <= tolerance * found.norm().clamp_min(1))


def any_outputs(network: Network) -> Any:
    """The backbone's, for a made-up input that is the same every time."""
    inputs = {name: x.to(network.device) for name, x in _any_inputs(network.pretrained).items()}
    with network.autocast(), network.without_dropout():
        return network.backbone(**inputs, return_dict=True)


def _same_outputs(network: Network, plain: Any) -> bool:
    scored, folded = any_outputs(network), plain(**_any_inputs(network.pretrained), return_dict=True)
    return all(agree(network, scored[name], output) for name, output in folded.items() if isinstance(output, Tensor))


def _any_inputs(pretrained: Pretrained) -> dict[str, Tensor]:
    config: Any = pretrained.backbone.config
    inputs = {"input_ids": torch.arange(4, 12)[None]} if pretrained.tokenizer is not None else {}
    if getattr(config, "is_encoder_decoder", False):
        inputs["decoder_input_ids"] = inputs["input_ids"]
    if not isinstance(pretrained, TokenModel):
        vision = getattr(config, "vision_config", config)
        with RngStream("checking").active():
            inputs["pixel_values"] = torch.randn(1, *image_shape(vision))
    return inputs

"""Where each transformers architecture's standard classifier ends its backbone and starts its head.

The families that are listed here get faster paths. `tracing` works the others out.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn


@dataclass(frozen=True)
class Family:
    #: The layers between the representation and the output layer: paths in the standard model, or activations.
    body: tuple[str | Callable[[], nn.Module], ...] = ()
    output: str = "classifier"


@dataclass(frozen=True)
class TextFamily(Family):
    #: The head reads the mean of the tokens' states, and not the first.
    reads_mean: bool = False
    #: Several texts can share a row, given restarted positions and a block mask.
    packs: bool = True
    #: Positions count on from the padding token's id, as in RoBERTa, and not from 0.
    positions_follow_padding: bool = False


@dataclass(frozen=True)
class ImageFamily(Family):
    #: From the last hidden state to what the head reads.
    pool: Callable[[Tensor], Tensor] = lambda hidden: hidden[:, 0]
    arguments: tuple[tuple[str, Any], ...] = ()
    #: Where the head reads the class token alone: the path of the blocks in the base model.
    blocks: str | None = None


def _class_token_and_mean_patch(hidden: Tensor) -> Tensor:
    return torch.cat([hidden[:, 0], hidden[:, 1:].mean(1)], dim=1)


_ROBERTA_BODY = ("classifier.dropout", "classifier.dense", nn.Tanh, "classifier.dropout")
_ROBERTA = TextFamily(_ROBERTA_BODY, "classifier.out_proj", positions_follow_padding=True)
_DEBERTA = TextFamily(("pooler.dropout", "pooler.dense", nn.GELU, "dropout"), packs=False)

TEXT_FAMILIES = {
    "bert": TextFamily(("bert.pooler.dense", nn.Tanh, "dropout")),
    "distilbert": TextFamily(("pre_classifier", nn.ReLU, "dropout")),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "camembert": _ROBERTA,
    "mpnet": TextFamily(_ROBERTA_BODY, "classifier.out_proj", packs=False, positions_follow_padding=True),
    "deberta": _DEBERTA,
    "deberta-v2": _DEBERTA,
}

IMAGE_FAMILIES = {
    "vit": ImageFamily(arguments=(("interpolate_pos_encoding", True),), blocks="layers"),
    "dinov2": ImageFamily(pool=_class_token_and_mean_patch),
    "resnet": ImageFamily(output="classifier.1", pool=lambda hidden: hidden.mean((2, 3))),
}


class LastBlock(NamedTuple):
    """The end of a model's last block, in which no token looks at another."""

    #: Paths: of the blocks in the base model, and in a block of the modules with which the tail begins and ends.
    blocks: str
    first: str
    last: str


LAST_BLOCKS = {
    **dict.fromkeys(
        ("bert", "roberta", "xlm-roberta", "camembert"), LastBlock("encoder.layer", "attention.output", "output")
    ),
    "distilbert": LastBlock("transformer.layer", "sa_layer_norm", "output_layer_norm"),
    "gpt2": LastBlock("h", "mlp", "mlp"),
    **dict.fromkeys(("gpt_neox", "llama", "mistral", "qwen2", "qwen3"), LastBlock("layers", "mlp", "mlp")),
}


class DualFamily(NamedTuple):
    #: How prompts are padded. SigLIP reads the last position, and was trained at full length.
    padding: str
    #: The tokens before this one are not patches.
    first_patch: int


DUAL_FAMILIES = {"clip": DualFamily("longest", 1), "siglip": DualFamily("max_length", 0)}
SEQ2SEQ_FAMILIES = ("t5", "mt5")
#: Any causal language model runs, and these are packed.
PACKED_CAUSAL_FAMILIES = ("gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3")


def is_causal(config: Any) -> bool:
    its_own = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    if getattr(config, "is_encoder_decoder", False) or not (
        its_own or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    ):
        return False
    # Encoders are listed among the causal models too, and are one only if they were saved as one.
    saved_as_one = any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in config.architectures or [])
    decodes = saved_as_one and getattr(config, "is_decoder", False)
    return decodes or type(config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING

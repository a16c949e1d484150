"""Where each transformers architecture's standard classifier ends its backbone and starts its head.

`tracing` works out the others. These are listed because stored checkpoints number the layers of their heads.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn


@dataclass(frozen=True)
class HeadLayout:
    #: The layers between the representation and the output layer: paths in the standard model, or activations.
    body: tuple[str | Callable[[], nn.Module], ...] = ()
    output: str = "classifier"


@dataclass(frozen=True)
class TextHead(HeadLayout):
    #: The head reads the mean of the tokens' states, and not the first.
    reads_mean: bool = False
    #: It reads neither, or the classifier calls its base model in a way of its own.
    needs_forward: bool = False


@dataclass(frozen=True)
class ImageHead(HeadLayout):
    #: From the last hidden state to what the head reads.
    pool: Callable[[Tensor], Tensor] = lambda hidden: hidden[:, 0]
    arguments: tuple[tuple[str, Any], ...] = ()
    #: Where the head reads the class token alone: the path of the blocks in the base model.
    blocks: str | None = None


def _class_token_and_mean_patch(hidden: Tensor) -> Tensor:
    return torch.cat([hidden[:, 0], hidden[:, 1:].mean(1)], dim=1)


_ROBERTA_BODY = ("classifier.dropout", "classifier.dense", nn.Tanh, "classifier.dropout")
_ROBERTA = TextHead(_ROBERTA_BODY, "classifier.out_proj")
_DEBERTA = TextHead(("pooler.dropout", "pooler.dense", nn.GELU, "dropout"))

TEXT_HEADS = {
    "bert": TextHead(("bert.pooler.dense", nn.Tanh, "dropout")),
    "distilbert": TextHead(("pre_classifier", nn.ReLU, "dropout")),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "camembert": _ROBERTA,
    "mpnet": _ROBERTA,
    "deberta": _DEBERTA,
    "deberta-v2": _DEBERTA,
}

IMAGE_HEADS = {
    "vit": ImageHead(arguments=(("interpolate_pos_encoding", True),), blocks="layers"),
    "dinov2": ImageHead(pool=_class_token_and_mean_patch),
    "resnet": ImageHead(output="classifier.1", pool=lambda hidden: hidden.mean((2, 3))),
}


class DualFamily(NamedTuple):
    #: How prompts are padded. SigLIP reads the last position, and was trained at full length.
    padding: str
    #: The tokens before this one are not patches.
    first_patch: int


DUAL_FAMILIES = {"clip": DualFamily("longest", 1), "siglip": DualFamily("max_length", 0)}

#: They read in both directions, and have no head for masked tokens to show it.
OTHER_ENCODERS = ("xlnet", "bert-generation")


def is_seq2seq(config: Any) -> bool:
    its_own = "AutoModelForSeq2SeqLM" in getattr(config, "auto_map", {})
    has_class = its_own or type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    return has_class and getattr(config, "is_encoder_decoder", False)


def is_causal(config: Any) -> bool:
    its_own = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    if getattr(config, "is_encoder_decoder", False) or not (
        its_own or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    ):
        return False
    # Encoders are listed among the causal models too, and are one only if they were saved as one.
    saved_as_one = any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in config.architectures or [])
    decodes = saved_as_one and getattr(config, "is_decoder", False)
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING or config.model_type in OTHER_ENCODERS
    return decodes or not is_encoder

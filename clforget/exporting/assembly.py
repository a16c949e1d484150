"""A backbone and a head, put together again as one of transformers' own classes."""

import copy
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn

from clforget.errors import UserError
from clforget.models.causal import CausalModel
from clforget.models.dual import DualEncoder
from clforget.models.families import IMAGE_FAMILIES, TEXT_FAMILIES, Family
from clforget.models.head import VALUE, Head
from clforget.models.image import ImageModel
from clforget.models.pretrained import Pretrained
from clforget.models.seq2seq import Seq2SeqModel

_T5 = Family((nn.Dropout, "classification_head.dense"), "classification_head.out_proj")


class Assembled(NamedTuple):
    model: Any
    #: The name of the class that loads it.
    auto_class: str
    #: The modules that hold the task's head, unless the model's own answers.
    head_modules: list[str]


def assemble(pretrained: Pretrained, backbone: Any, head: Head | None) -> Assembled:
    if head is None:
        own = {CausalModel: "AutoModelForCausalLM", Seq2SeqModel: "AutoModelForSeq2SeqLM", DualEncoder: "AutoModel"}
        return Assembled(backbone, own.get(type(pretrained), "AutoModelForMaskedLM"), [])
    images = isinstance(pretrained, ImageModel | DualEncoder)
    auto_class = "AutoModelForImageClassification" if images else "AutoModelForSequenceClassification"
    config = copy.deepcopy(backbone.config)
    config.id2label = dict(enumerate(head.labels))
    config.label2id = {label: output for output, label in config.id2label.items()}
    config.problem_type = "regression" if head.labels == [VALUE] else None
    if isinstance(pretrained, CausalModel):
        if type(config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
            raise UserError(f"transformers has no classifier for {config.model_type} models, so it could not load one.")
        config.pad_token_id = padded(pretrained.tokenizer).pad_token_id  # by which it finds a text's last token
    model = getattr(transformers, auto_class).from_config(config, dtype=torch.float32).eval()
    if isinstance(pretrained, DualEncoder):
        model.vision_model.load_state_dict(backbone.vision_model.state_dict(), strict=False)
    else:
        model.base_model.load_state_dict(backbone.base_model.state_dict(), strict=False)
    family = _family(pretrained, config.model_type)
    body = {
        part: layer for part, layer in zip(family.body, head.body.children(), strict=False) if isinstance(part, str)
    }
    for path, layer in body.items():
        model.get_submodule(path).load_state_dict(layer.state_dict())
    blocks = [block.state_dict() for block in head.blocks]
    model.get_submodule(family.output).load_state_dict({n: torch.cat([b[n] for b in blocks]) for n in blocks[0]})
    paths = [path for path, layer in body.items() if layer.state_dict()] + [family.output]
    roots = [path if path.startswith(f"{model.base_model_prefix}.") else path.split(".")[0] for path in paths]
    return Assembled(model, auto_class, list(dict.fromkeys(roots)))


def padded(tokenizer: Any) -> Any:
    """A copy that can make batches, which GPT-2's cannot as it comes."""
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def fit_positions(model: Any, side: int) -> bool:
    """Store the position embeddings as they were interpolated for images of `side` pixels, so no flag is needed.

    Returns whether that changed them.
    """
    config = getattr(model.config, "vision_config", model.config)
    if model.config.model_type in ("dinov2", "resnet") or config.image_size == side:  # those two take any size
        return False
    embeddings = getattr(model, "vision_model", model.base_model).embeddings
    tokens = (side // config.patch_size) ** 2 + (model.config.model_type != "siglip")
    positions = embeddings.interpolate_pos_encoding(torch.empty(1, tokens, config.hidden_size), side, side).detach()
    if model.config.model_type == "vit":
        embeddings.position_embeddings = nn.Parameter(positions)
    else:
        embeddings.position_embedding = nn.Embedding.from_pretrained(positions[0].contiguous())
    config.image_size = side
    return True


def _family(pretrained: Pretrained, model_type: str) -> Family:
    if isinstance(pretrained, Seq2SeqModel):
        return _T5
    if isinstance(pretrained, CausalModel):
        return Family(output="score")
    return {**TEXT_FAMILIES, **IMAGE_FAMILIES}.get(model_type, Family())

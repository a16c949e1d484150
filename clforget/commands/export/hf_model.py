"""A backbone and a head, put together again as one of transformers' own classes."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn

from clforget.kinds import TextEmbedding
from clforget.models.base import Pretrained
from clforget.models.head import Head
from clforget.models.hf.architectures import DUAL_FAMILIES, HeadLayout
from clforget.models.hf.causal_lm import CausalModel
from clforget.models.hf.classifier import ClassifierModel
from clforget.models.hf.clip import DualEncoder
from clforget.models.hf.encoder import AnyTextModel
from clforget.models.hf.seq2seq import Seq2SeqModel
from clforget.models.hf.tracing import sides
from clforget.models.hf.vision import AnyImageModel, ImageModel, resampled_positions
from clforget.models.loading.sentence_config import SentenceConfig, write_sentence_config
from clforget.models.text.base import TokenModel
from clforget.models.text.words import head_layers
from clforget.runner.exportable import last_token_output
from clforget.tasks.task import Task

SENTENCE_TRANSFORMER = "SentenceTransformer"
_SEQ2SEQ = HeadLayout((nn.Dropout, "classification_head.dense"), "classification_head.out_proj")


class Assembled(NamedTuple):
    model: Any
    #: The name of the class that loads it.
    auto_class: str
    #: The modules that hold the task's head, unless the model's own answers.
    head_modules: list[str]
    #: For sentence-transformers, what follows the model.
    sentence_config: SentenceConfig | None = None

    def save(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        if self.sentence_config:
            write_sentence_config(self.sentence_config, self.model.config.get_text_config().hidden_size, folder)


def assemble(
    pretrained: Pretrained, backbone: Any, task: Task, head: Head | None, labels: list[str], padding_id: int | None
) -> Assembled:
    """`padding_id` is how a causal classifier finds a text's last token."""
    if isinstance(pretrained, TokenModel) and pretrained.embeds(task):
        return _sentence_encoder(pretrained, backbone, task, head, labels)
    if head is None:
        own = {CausalModel: "AutoModelForCausalLM", Seq2SeqModel: "AutoModelForSeq2SeqLM", DualEncoder: "AutoModel"}
        return Assembled(backbone, own.get(type(pretrained), "AutoModelForMaskedLM"), [])
    images = isinstance(pretrained, ImageModel | DualEncoder)
    auto_class = (
        f"AutoModelFor{'Image' if images else 'Token' if task.kind.labels_tokens else 'Sequence'}Classification"
    )
    config = copy.deepcopy(backbone.config)
    config.num_labels, config.id2label = len(labels), dict(enumerate(labels))
    config.label2id = {label: output for output, label in config.id2label.items()}
    if config.model_type == "timm_wrapper":  # which saves these in place of id2label
        config.label_names = labels
    config.problem_type = None
    task.kind.configure_export(config)
    if isinstance(pretrained, CausalModel):
        config.pad_token_id = config.get_text_config().pad_token_id = padding_id
    model = getattr(transformers, auto_class).from_config(config, dtype=torch.float32).eval()
    if isinstance(pretrained, DualEncoder):
        model.vision_model.load_state_dict(backbone.vision_model.state_dict(), strict=False)
    elif isinstance(pretrained, AnyImageModel | AnyTextModel):
        model.load_state_dict(backbone.state_dict(), strict=False)
    else:
        model.base_model.load_state_dict(backbone.base_model.state_dict(), strict=False)
    if task.kind.labels_tokens:
        *before, last = head_layers(model)
        layout = HeadLayout(tuple(before), last)
    else:
        layout = _head_layout(pretrained, config)
    layers = head.body if isinstance(head.body, nn.Sequential) else ()
    body = {part: layer for part, layer in zip(layout.body, layers, strict=False) if isinstance(part, str)}
    for path, layer in body.items():
        model.get_submodule(path).load_state_dict(layer.state_dict())
    model.get_submodule(layout.output).load_state_dict(_last_layer(head))
    paths = [path for path, layer in body.items() if layer.state_dict()] + [layout.output]
    roots = [path if path.startswith(f"{model.base_model_prefix}.") else path.split(".")[0] for path in paths]
    return Assembled(model, auto_class, list(dict.fromkeys(roots)))


def _sentence_encoder(
    pretrained: TokenModel, backbone: Any, task: Task, head: Head | None, labels: list[str]
) -> Assembled:
    """A head is its last dense layer, so that `encode` gives the logits."""
    config, classifier = pretrained.sentence_config, None
    prompts = dict(config.prompts)
    if isinstance(task.kind, TextEmbedding):
        prompts |= {role: task.kind.prompt_for(pretrained, role) for role in ("query", "document")}
    if head is not None:
        classifier = nn.Linear(pretrained.representation_size, len(labels))
        classifier.load_state_dict(_last_layer(head))
    model = transformers.AutoModel.from_config(copy.deepcopy(backbone.config), dtype=torch.float32).eval()
    model.load_state_dict(backbone.base_model.state_dict(), strict=False)  # a pooler, which it never reads, stays new
    dense, limit = copy.deepcopy(config.dense).cpu(), pretrained.token_limit(task)
    config = replace(config, dense=dense, max_length=limit, prompts=prompts, labels=labels, classifier=classifier)
    return Assembled(model, SENTENCE_TRANSFORMER, [], config)


def _last_layer(head: Head) -> dict[str, torch.Tensor]:
    blocks = [block.state_dict() for block in head.blocks]
    return {name: torch.cat([block[name] for block in blocks]) for name in blocks[0]}


def fit_positions(model: Any, shapes: set[tuple[int, int]], *, in_weights: bool) -> bool:
    """Returns whether the model needs `interpolate_pos_encoding` for images of these heights and widths.

    With `in_weights`, the positions are stored as they were resampled, if the configuration can say so.
    """
    config, family = getattr(model.config, "vision_config", model.config), model.config.model_type
    if family not in ("vit", *DUAL_FAMILIES) or shapes == {sides(config.image_size)}:  # no other model gets that flag
        return False
    (height, width), *others = shapes
    if not in_weights or others or (height != width and family != "vit"):
        return True
    embeddings = getattr(model, "vision_model", model.base_model).embeddings
    if family == "vit":
        embeddings.position_embeddings = nn.Parameter(resampled_positions(embeddings, height, width).detach())
    else:
        tokens = torch.empty(1, (height // config.patch_size) ** 2 + (family != "siglip"), config.hidden_size)
        positions = embeddings.interpolate_pos_encoding(tokens, height, width).detach()
        embeddings.position_embedding = nn.Embedding.from_pretrained(positions[0].contiguous())
    config.image_size = height if height == width else [height, width]
    return False


def _head_layout(pretrained: Pretrained, config: Any) -> HeadLayout:
    if isinstance(pretrained, Seq2SeqModel):
        return _SEQ2SEQ
    if isinstance(pretrained, CausalModel):
        return HeadLayout(output=last_token_output(config) or "")
    return pretrained.head_layout if isinstance(pretrained, ClassifierModel) else HeadLayout()

"""Choosing the view for a live model, and finding its head."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from transformers.modeling_outputs import ImageClassifierOutput

from clforget.errors import UserError
from clforget.models.base import BackboneOutput
from clforget.models.hf.architectures import DUAL_FAMILIES, IMAGE_HEADS, TEXT_HEADS, HeadLayout, TextHead, is_causal
from clforget.models.hf.classifier import labels_of
from clforget.models.hf.tracing import trace_image_head, trace_text_head
from clforget.models.hf.vision import stacked
from clforget.models.live.base import LiveHead, LiveModel, evaluating, replaced, shallow_copy
from clforget.models.live.text import LiveCausal, LiveEncoder, LiveSentenceEncoder, LiveSeq2Seq
from clforget.models.loading.sentence_config import FLAGS, SentenceConfig
from clforget.models.text.base import outside_base_model
from clforget.models.text.words import head_layers
from clforget.utils.sharding import sharded_modules


class Unknown(UserError):
    """A model or a batch that we cannot take apart. Strategies that read no example work on it all the same."""


def view_of(root: Any, tokenizer: Any) -> LiveModel:
    if is_sentence_transformer(root):
        return _sentence_encoder(root)
    model = without_peft(root)
    names = " ".join(own.__name__ for own in type(model).__mro__) if hasattr(model, "base_model_prefix") else ""
    with evaluating(root):
        if "ForSequenceClassification" in names and not model.config.is_encoder_decoder:
            return _text_classifier(root, model, tokenizer)
        if "ForTokenClassification" in names:
            *body, output = head_layers(model, lambda layer: isinstance(_trained(layer), nn.Linear))
            return _with_head(root, model, tokenizer, "token-classification", HeadLayout(tuple(body), output))
        if "ForImageClassification" in names and model.config.model_type not in DUAL_FAMILIES:
            return LiveImageClassifier(root, model)
        if "ForMaskedLM" in names:
            view = LiveEncoder(root, model, model, tokenizer, "language-modeling")
            view.head_paths = outside_base_model(model)
            view.find_linear_head()
            return view
        if names and model.can_generate() and model.main_input_name == "input_ids":
            return (LiveSeq2Seq if model.config.is_encoder_decoder else LiveCausal)(root, model, tokenizer)
    raise Unknown(f"a {type(model).__name__} is none of the models whose batches clforget can read")


def is_sentence_transformer(model: nn.Module) -> bool:
    return any(own.__name__ == "SentenceTransformer" for own in type(model).__mro__)


def without_peft(model: Any) -> Any:
    """The transformers model inside a `PeftModel`. Its layers have the adapter on them."""
    if not hasattr(model, "get_base_model"):
        return model
    if model.active_peft_config.is_prompt_learning:
        raise Unknown("PEFT's prompt learning changes the model's inputs in ways that clforget cannot follow")
    return model.get_base_model()


class LiveImageClassifier(LiveModel):
    """Its backbone is the whole classifier but for the last layer."""

    kind, task_kind = "image", "image-classification"

    def __init__(self, root: nn.Module, model: Any) -> None:
        layout = _layout(root, model, IMAGE_HEADS, trace_image_head)
        path, self._arguments = layout.output, dict(layout.arguments)
        backbone = owner = shallow_copy(model)
        *above, last = steps = path.split(".")
        for name in above:
            owner._modules[name] = shallow_copy(owner._modules[name])
            owner = owner._modules[name]
        owner._modules[last] = nn.Identity()
        self._view(root, model, backbone)
        self.watched = output = _trained(model.get_submodule(path))
        self.hidden_layers = (steps[0],)
        self.pretrained_head = LiveHead(nn.Identity(), output, labels_of(model.config))
        self.representation_size = output.in_features

    def states_of(self, arguments: tuple[Any, ...], output: Any) -> Tensor:
        return arguments[0]

    def reusing(self, inputs: dict[str, Tensor], states: Sequence[Tensor], positions: Tensor) -> Any:
        output: Any = {"logits": states[0][positions]}
        return replaced(self.backbone, "forward", lambda **_: ImageClassifierOutput(**output))

    def collate(self, inputs: Sequence[Tensor], *, pack: bool, few_shapes: bool) -> dict[str, Tensor]:
        return {"pixel_values": stacked(inputs)}

    def run_backbone(self, backbone: Any, inputs: dict[str, Tensor], heads: Sequence[str] = ()) -> BackboneOutput:
        return BackboneOutput(backbone(**inputs, **self._arguments, return_dict=True).logits)


def _text_classifier(root: nn.Module, model: Any, tokenizer: Any) -> LiveEncoder:
    if is_causal(model.config) and hasattr(model, "score"):
        view = _with_head(root, model, tokenizer, "text-classification", HeadLayout(output="score"))
        view.kind, view._summary_position = "causal", -1
        return view
    layout: TextHead = _layout(root, model, TEXT_HEADS, trace_text_head)
    if layout.needs_forward:
        raise Unknown(f"the head of a {type(model).__name__} reads neither a text's first token nor its mean")
    view = _with_head(root, model, tokenizer, "text-classification", layout)
    view._reads_mean = layout.reads_mean
    return view


def _with_head(root: nn.Module, model: Any, tokenizer: Any, task_kind: str, layout: HeadLayout) -> LiveEncoder:
    view = _without_pooler(LiveEncoder(root, model.base_model, shallow_copy(model.base_model), tokenizer, task_kind))
    body = [_trained(model.get_submodule(part)) if isinstance(part, str) else part() for part in layout.body]
    output = _trained(model.get_submodule(layout.output))
    view.pretrained_head = LiveHead(nn.Sequential(*body), output, labels_of(model.config))
    return view


def _without_pooler(view: Any) -> Any:
    """It is a part of the head, or else unused. Some models call their pooler even if it is None."""
    if view.backbone._modules.get("pooler") is not None:
        view.backbone._modules["pooler"] = None if view.original.config.model_type in TEXT_HEADS else nn.Identity()
        view.hidden_layers = ("pooler",)
    return view


def _sentence_encoder(root: Any) -> LiveEncoder:
    names = [type(module).__name__.removeprefix("FSDP") for module in root]
    dense = [module for module, name in zip(root, names, strict=True) if name == "Dense"]
    if names[:2] != ["Transformer", "Pooling"] or set(names[2:]) - {"Dense", "Normalize"} or "Normalize" in names[:-1]:
        raise Unknown(f"the model is made of {', '.join(names)}, and clforget runs only Pooling, Dense and Normalize")
    if root[1].pooling_mode not in FLAGS or any(module.use_residual for module in dense):
        raise Unknown(f"clforget pools only by {', '.join(FLAGS)}, with no residual layer after that")
    model = without_peft(root[0].auto_model)
    view = _without_pooler(LiveSentenceEncoder(root, model, shallow_copy(model), root.tokenizer, "text-embedding"))
    view.watched = root[0]
    view.sentence_config = SentenceConfig(
        root[1].pooling_mode,
        nn.Sequential(*(nn.Sequential(module.linear, module.activation_function) for module in dense)),
        normalizes="Normalize" in names,
        max_length=root.max_seq_length,
        prompts=root.prompts,
        default_prompt_name=root.default_prompt_name,
        pools_prompt=root[1].include_prompt,
    )
    return view


def _layout(root: nn.Module, model: Any, known: dict[str, Any], trace: Any) -> Any:
    if model.config.model_type in known:
        return known[model.config.model_type]
    if sharded_modules(root):
        raise Unknown(f"under FSDP, clforget finds the head only in these architectures: {', '.join(known)}")
    try:
        return trace(model)
    except UserError as error:
        raise Unknown(str(error).rstrip(".")) from error


def _trained(layer: Any) -> Any:
    """PEFT trains a copy of a head, and keeps the original beside it."""
    return layer.modules_to_save[layer.active_adapters[0]] if hasattr(layer, "original_module") else layer

"""The view of a model of which only the weights are known."""

from collections.abc import Sequence
from typing import Any, NoReturn

from torch import nn

from clforget.errors import UserError
from clforget.models.base import ModelKind
from clforget.models.hf.architectures import DUAL_FAMILIES
from clforget.models.hf.clip import DualEncoder
from clforget.models.live.base import LiveModel


class AnyModel(LiveModel):
    """`head` names the parts that train whole under an adapter."""

    def __init__(self, model: nn.Module, head: Sequence[str] = (), root: nn.Module | None = None) -> None:
        self._view(model if root is None else root, model, model)
        found, kept = _heads(model)
        self.kind, self.watched = _kind_of(model), nn.Identity()
        self.trained_head = list(head) or found
        self.head_paths = (*self.trained_head, *kept)

    def _cannot_read(self, *arguments: Any, **options: Any) -> NoReturn:
        raise UserError(f"it reads examples, and clforget cannot read those of {self.name}.")

    collate = run_backbone = _cannot_read


def _kind_of(model: Any) -> ModelKind:
    if not hasattr(model, "base_model_prefix"):
        return "plain"
    if model.config.model_type in DUAL_FAMILIES and hasattr(model, "logit_scale"):
        return "dual-encoder"
    if model.config.is_encoder_decoder:
        return "encoder-decoder"
    if model.can_generate():
        return "causal"
    return "image" if model.main_input_name == "pixel_values" else "text-encoder"


def _heads(model: Any) -> tuple[list[str], Sequence[str]]:
    """Of the parts that follow the last hidden state: those that train, and those that stay as they came."""
    if not hasattr(model, "base_model_prefix"):
        return [], ()
    if _kind_of(model) == "dual-encoder":
        return [], [path for path, _ in model.named_modules() if path in DualEncoder.head_paths]
    layers, base = dict(model.named_modules()), model.base_model
    # Some models, such as T5, have no base model inside them, but an encoder and a decoder.
    last = [model.get_output_embeddings()] if base is model else [part for part in model.children() if part is not base]
    paths = [path for path, layer in layers.items() if layer in last or layer is getattr(base, "pooler", None)]
    paths = [path for path in paths if next(layers[path].parameters(), None) is not None]
    stacks = [path for path in paths if any(isinstance(part, nn.ModuleList) for part in layers[path].modules())]
    paths = [path for path in paths if path not in stacks]
    return (paths, ()) if model.get_output_embeddings() is None else ([], paths)

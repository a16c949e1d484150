"""A model that someone else built and feeds, as the backbone of a `Network`. Its own `forward` gives the logits."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from torch import Tensor, nn

from clforget.errors import UserError
from clforget.models.base import BackboneOutput, ModelKind, Pretrained
from clforget.models.hf.architectures import DUAL_FAMILIES
from clforget.tasks.task import LOGITS_HEAD

Collator = Callable[[list[Any]], Mapping[str, Tensor]]


class ExternalModel(Pretrained):
    """Its tasks have the head `LOGITS_HEAD`, and their inputs are the rows that `collator` takes."""

    replayable = False

    def __init__(self, model: nn.Module, head_paths: Sequence[str] = (), collator: Collator | None = None) -> None:
        self.name, self.backbone, self.head_paths = type(model).__name__, model, tuple(head_paths)
        self.kind, self._collator = kind_of(model), collator

    def collate(self, inputs: Sequence[Any], *, pack: bool, few_shapes: bool) -> dict[str, Tensor]:
        return dict(self._collator(list(inputs))) if self._collator else self._not_ours()

    def run_backbone(self, backbone: nn.Module, inputs: dict[str, Tensor], heads: Sequence[str] = ()) -> BackboneOutput:
        logits = backbone(**{name: tensor for name, tensor in inputs.items() if name != "labels"}).logits.float()
        return BackboneOutput(logits, {LOGITS_HEAD: logits})

    def stored_input(self, encoded: Any) -> Any:
        return dict(encoded)

    def _not_ours(self, *arguments: Any, **options: Any) -> NoReturn:
        raise UserError("it needs clforget's own loop. Use clforget.run.")

    new_head = new_outputs = _not_ours


def kind_of(model: Any) -> ModelKind:
    if not hasattr(model, "base_model_prefix"):
        return "plain"
    if model.config.model_type in DUAL_FAMILIES and hasattr(model, "logit_scale"):
        return "dual-encoder"
    if model.config.is_encoder_decoder:
        return "encoder-decoder"
    if model.can_generate():
        return "causal"
    return "image" if model.main_input_name == "pixel_values" else "text-encoder"

"""Weights that are not finite, wherever in a model they are."""

from itertools import chain

from torch import Tensor

from clforget.models.base import Pretrained
from clforget.models.loading.hub_files import loading
from clforget.models.loading.saved_model import WEIGHT_FILES, Location, adapter_at


def first_not_finite(model: Pretrained, base: Pretrained, saved_as: str | None = None) -> str | None:
    """The name of such a weight. The files of `saved_as` are read too, since they have parts that we do not load."""
    # A mask or a bound can be infinite by design.
    unbounded = {name.rpartition(".")[2] for name, buffer in base.backbone.named_buffers() if buffer.isinf().any()}
    loaded = [part.state_dict().items() for part in (model.backbone, model.pretrained_head) if part is not None]
    for name, weight in chain(_saved(saved_as).items() if saved_as else (), *loaded):
        if weight.is_floating_point():
            values = weight.float()
            if values.isnan().any() or (values.isinf().any() and name.rpartition(".")[2] not in unbounded):
                return name
    return None


def _saved(model: str) -> dict[str, Tensor]:
    with loading(model):
        if adapter := adapter_at(model):
            return adapter.weights
        return Location(model).weights() if Location(model).file(*WEIGHT_FILES) else {}

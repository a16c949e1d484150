"""Image models. Their inputs arrive as the tensors that the model's own processor makes."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from clforget.errors import UserError
from clforget.models.families import IMAGE_FAMILIES
from clforget.models.fetching import from_pretrained, loading
from clforget.models.last_block import only_at_class_token
from clforget.models.pretrained import Reading
from clforget.models.stock import StockModel, family_of, load_stock
from clforget.tasks.task import Task


class ImageModel(StockModel):
    def __init__(self, stock: Any, missing: Sequence[str]) -> None:
        self._family = family_of(stock.config, IMAGE_FAMILIES, "image")
        super().__init__(stock, self._family, missing)

    @classmethod
    def load(cls, model_id: str, revision: str | None = None, dtype: str = "float32") -> "ImageModel":
        with loading(model_id):
            config = from_pretrained(transformers.AutoConfig, model_id, revision)
            family_of(config, IMAGE_FAMILIES, "image")
            auto_class = transformers.AutoModelForImageClassification
            return cls(*load_stock(auto_class, model_id, config, revision, dtype))

    def encode(self, task: Task, inputs: Sequence[Any], targets: Sequence[Any]) -> Sequence[Any]:
        check_fits(self.name, self.backbone.config, inputs[0])
        return super().encode(task, inputs, targets)

    def collate(self, inputs: Sequence[Tensor], *, pack: bool, few_shapes: bool) -> dict[str, Tensor]:
        return {"pixel_values": torch.stack(list(inputs))}

    def read(self, backbone: nn.Module, inputs: dict[str, Tensor], heads: Sequence[str] = ()) -> Reading:
        with only_at_class_token(backbone, self._family.blocks):
            outputs = backbone(**inputs, **dict(self._family.arguments), return_dict=True)
        return Reading(self._family.pool(outputs.last_hidden_state))


def check_fits(model: str, config: Any, image: Tensor) -> None:
    channels, smallest = config.num_channels, getattr(config, "patch_size", 1)
    if image.ndim != 3 or len(image) != channels or min(image.shape[1:]) < smallest:
        raise UserError(
            f"{model} needs images of {channels} channels and at least {smallest} pixels a side, "
            f"not {list(image.shape)}. In a scenario, model.image_size sets their size."
        )


def load_processor(model_id: str, revision: str | None, image_size: int | None) -> Any:
    """The model's image processor, set to make squares of `image_size` if that is given."""
    with loading(model_id):
        processor = from_pretrained(transformers.AutoImageProcessor, model_id, revision)
    if image_size is None:
        return processor
    settings = processor.to_dict()
    for key in ("size", "crop_size"):
        if settings.get(key):
            settings[key] = {edge: image_size for edge, pixels in dict(settings[key]).items() if pixels}
    if "crop_pct" in settings:
        settings["crop_pct"] = 1.0
    return type(processor).from_dict(settings)

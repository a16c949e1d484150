"""Image models. Their inputs arrive as the tensors that the model's own processor makes."""

from collections.abc import Sequence
from contextlib import suppress
from math import isqrt, prod
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor, nn
from transformers.models.vit.modeling_vit import ViTEmbeddings

from clforget.errors import UserError, first_line
from clforget.models.base import BackboneOutput
from clforget.models.fast.last_block import only_at_class_token
from clforget.models.hf.architectures import IMAGE_HEADS, ImageHead
from clforget.models.hf.classifier import ClassifierModel, check_has_classifier, load_hf_model
from clforget.models.hf.tracing import sides, trace_image_head
from clforget.models.loading.hub_files import from_pretrained, loading
from clforget.models.loading.saved_model import Location
from clforget.tasks.task import Task
from clforget.utils.extras import require


class ImageModel(ClassifierModel):
    kind = "image"
    head_layout: ImageHead

    def __init__(self, hf_model: Any, missing: Sequence[str]) -> None:
        layout = IMAGE_HEADS.get(hf_model.config.model_type) or trace_image_head(hf_model)
        super().__init__(hf_model, layout, missing)
        if hf_model.config.model_type == "vit":
            hf_model.base_model.embeddings.__class__ = _AnyGrid

    @classmethod
    def load(cls, model_id: str, revision: str | None = None, dtype: str = "float32") -> "ImageModel":
        with loading(model_id):
            config = from_pretrained(transformers.AutoConfig, model_id, revision)
            auto_class = transformers.AutoModelForImageClassification
            check_has_classifier(config, auto_class, "image")
            model_class = ImageModel if config.model_type in IMAGE_HEADS else AnyImageModel
            return model_class(*load_hf_model(auto_class, model_id, config, revision, dtype))

    def encode(self, task: Task, inputs: Sequence[Any]) -> Sequence[Any]:
        self._check_fits(inputs[0])
        return inputs

    def _check_fits(self, image: Tensor) -> None:
        check_fits(self.name, self.backbone.config, image)

    def collate(self, inputs: Sequence[Tensor], *, pack: bool, few_shapes: bool) -> dict[str, Tensor]:
        return {"pixel_values": stacked(inputs)}

    def run_backbone(self, backbone: nn.Module, inputs: dict[str, Tensor], heads: Sequence[str] = ()) -> BackboneOutput:
        with only_at_class_token(backbone, self.head_layout.blocks):
            outputs = backbone(**inputs, **dict(self.head_layout.arguments), return_dict=True)
        return BackboneOutput(self.head_layout.pool(outputs.last_hidden_state))


class AnyImageModel(ImageModel):
    """Its backbone is the whole classifier but for its last layer, so its logits are the representation."""

    replayable = False

    def _without_head(self, hf_model: Any, missing: Sequence[str]) -> nn.Module:
        return self._with_idle_head(hf_model, missing)

    def run_backbone(self, backbone: Any, inputs: dict[str, Tensor], heads: Sequence[str] = ()) -> BackboneOutput:
        return BackboneOutput(backbone(**inputs, return_dict=True).logits)

    @torch.no_grad()
    def _check_fits(self, image: Tensor) -> None:
        try:
            self.run_backbone(self.backbone, {"pixel_values": image[None].to(next(self.backbone.parameters()).dtype)})
        except (ValueError, RuntimeError, AssertionError) as error:
            raise UserError(
                f"{self.name} cannot read images of {list(image.shape)}: {first_line(error)} "
                "In a scenario, model.image_size sets their size."
            ) from error


class _AnyGrid(ViTEmbeddings):
    def interpolate_pos_encoding(self, embeddings: Tensor, height: int, width: int) -> Tensor:
        return resampled_positions(self, height, width)


def resampled_positions(embeddings: Any, height: int, width: int) -> Tensor:
    """A ViT's. The standard model resamples them as if they had been learnt on a square of square patches."""
    positions = embeddings.position_embeddings
    own, wanted = (_grid(size, embeddings.patch_size) for size in (embeddings.image_size, (height, width)))
    if wanted == own:
        return positions
    patches = positions[:, 1:].unflatten(1, own).permute(0, 3, 1, 2)
    patches = nn.functional.interpolate(patches, wanted, mode="bicubic", align_corners=False)
    return torch.cat([positions[:, :1], patches.permute(0, 2, 3, 1).flatten(1, 2)], dim=1)


def _grid(size: int | Sequence[int], patch: int | Sequence[int]) -> tuple[int, int]:
    return sides([side // step for side, step in zip(sides(size), sides(patch), strict=True)])


def check_fits(model: str, config: Any, image: Tensor) -> None:
    channels, (height, width) = config.num_channels, sides(getattr(config, "patch_size", 1))
    if image.ndim != 3 or len(image) != channels or image.shape[1] < height or image.shape[2] < width:
        raise UserError(
            f"{model} needs images of {channels} channels and at least {height} pixels high and {width} wide, "
            f"not {list(image.shape)}. In a scenario, model.image_size sets their size."
        )
    if config.model_type == "dinov2":  # its positions are resampled as a square, unless a square image fills them
        positions, patches = (prod(_grid(size, config.patch_size)) for size in (config.image_size, image.shape[1:]))
        if isqrt(positions) ** 2 != positions and (patches != positions or image.shape[1] != image.shape[2]):
            raise UserError(
                f"transformers cannot run {model} on images of {list(image.shape)}, since its {positions} positions "
                "make no square. Choose another model."
            )


def stacked(images: Sequence[Tensor]) -> Tensor:
    if len(shapes := {tuple(image.shape) for image in images}) > 1:
        raise UserError(
            f"the images come in several shapes, such as {list(min(shapes))} and {list(max(shapes))}. "
            "In a scenario, model.image_size gives them one."
        )
    return torch.stack(list(images))


def load_processor(model_id: str, revision: str | None, image_size: int | None) -> Any:
    """The model's image processor, set to make squares of `image_size` if that is given.

    That of a model with one channel has an `image_mode`, to which an image is converted first.
    """
    channels = 3
    with loading(model_id):
        if is_timm := "pretrained_cfg" in Location(model_id, revision).json("config.json"):
            require("timm")
        processor = from_pretrained(transformers.AutoImageProcessor, model_id, revision)
        with suppress(OSError, ValueError):  # an adapter has no configuration
            config = from_pretrained(transformers.AutoConfig, model_id, revision)
            channels = getattr(getattr(config, "vision_config", config), "num_channels", channels)
    if is_timm and image_size is not None:
        raise UserError("a timm model reads images at the size in its configuration. Remove model.image_size.")
    if channels not in (1, 3):
        raise UserError(
            f"{model_id} reads {channels} channels, and an image file is read as 3 or 1. "
            "Give its inputs as tensors, in an Avalanche benchmark."
        )
    if channels == 1:
        statistics = {key: getattr(processor, key, None) for key in ("image_mean", "image_std")}
        grey = {key: [float(np.mean(values))] for key, values in statistics.items() if values is not None}
        processor = _with(processor, do_convert_rgb=False, **grey)
        processor.image_mode = "L"
    return processor if image_size is None else _for_squares(processor, image_size)


def shapes_made(processor: Any) -> set[tuple[int, int]]:
    """The heights and widths that it gives to two unlike images."""
    images = (Image.new(getattr(processor, "image_mode", "RGB"), size) for size in ((48, 32), (40, 56)))
    return {tuple(processor(image, return_tensors="pt")["pixel_values"].shape[2:]) for image in images}


def _for_squares(processor: Any, side: int) -> Any:
    settings = processor.to_dict()
    sizes = {key: dict(settings[key]) for key in ("size", "crop_size") if settings.get(key)}
    changes: dict[str, Any] = {key: {edge: side for edge in size if size[edge]} for key, size in sizes.items()}
    processor = _with(processor, **changes, **({"crop_pct": 1.0} if "crop_pct" in settings else {}))
    if shapes_made(processor) == {(side, side)}:
        return processor
    return _with(processor, do_resize=True, size={"height": side, "width": side})


def _with(processor: Any, **changes: Any) -> Any:
    return type(processor).from_dict(processor.to_dict() | changes)

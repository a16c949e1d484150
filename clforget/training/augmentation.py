"""Random changes to training images, drawn from the loop's own stream each time that an image is read."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

from clforget.errors import UserError
from clforget.models.base import Pretrained
from clforget.tasks.task import Example

#: The share of an image's area that a crop keeps.
KEPT_AREA = (0.5, 1.0)


def augmented(model: Pretrained, examples: Sequence[Example]) -> list[Example]:
    """Each as its own task's `augment` says."""
    return [
        replace(example, _inputs=(model.with_pixels(example.input, partial(_changed, how)),), _index=0)
        if (how := example.task.settings.augment)
        else example
        for example in examples
    ]


def _changed(how: bool | str, pixels: Tensor) -> Tensor:
    from torchvision.transforms import v2  # slow to import

    if not isinstance(pixels, Tensor) or pixels.ndim != 3:
        raise UserError("augment is for images, as tensors of [channels, height, width]. Remove it from train.")
    if how != "flip":
        height, width = pixels.shape[1:]
        ratios = (0.75 * width / height, width / height / 0.75)
        pixels = v2.RandomResizedCrop((height, width), KEPT_AREA, ratios)(pixels)
    return pixels if how == "crop" else v2.RandomHorizontalFlip()(pixels)

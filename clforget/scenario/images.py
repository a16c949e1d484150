"""Images as a model's input tensors, decoded when they are read."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor

from clforget.errors import UserError
from clforget.scenario.rows import Rows
from clforget.scenario.transforms import ImageTransform

#: A split whose tensors fit in this many bytes is decoded once, and not again for each epoch and strategy.
LARGEST_CACHED_SPLIT = 32 * 2**20


class Images(Sequence[Tensor]):
    def __init__(self, rows: Rows, transform: Sequence[ImageTransform], processor: Any) -> None:
        self._rows = rows
        self._transform = transform
        self._processor = processor
        self._cache: dict[int, Tensor] = {}

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, position: Any) -> Any:
        if position in self._cache:
            return self._cache[position]
        image = open_image(self._rows, position)
        try:
            image = _as_rgb(ImageOps.exif_transpose(image))
        except OSError as error:
            raise UserError(f"{self._rows.place(position)}: the image is damaged: {error}") from None
        for step in self._transform:
            image = step(image)
        pixels = self._processor(image, return_tensors="pt")["pixel_values"][0]
        if pixels.nbytes * len(self) <= LARGEST_CACHED_SPLIT:
            self._cache[position] = pixels
        return pixels


def open_image(rows: Rows, position: int) -> Image.Image:
    """Reads the image's header only."""
    try:
        return Image.open(io.BytesIO(rows.image_bytes(position)))
    except (OSError, Image.DecompressionBombError):
        raise UserError(f"{rows.place(position)}: this is not an image that can be read.") from None


def _as_rgb(image: Image.Image) -> Image.Image:
    """As a viewer shows it. A plain conversion clips 16 bits to white, and uncovers what is transparent."""
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype("uint8"))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")

"""Images as a model's input tensors, decoded when they are read."""

import io
import warnings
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
MOST_PIXELS = 150_000_000
Image.init()
#: Not all that Pillow opens: it hands PostScript to an interpreter.
PICTURE_FORMATS: list[str] = [
    name for name in ("JPEG", "PNG", "AVIF", "BMP", "GIF", "JPEG2000", "PPM", "TIFF", "WEBP") if name in Image.OPEN
]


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
        except (OSError, SyntaxError, ValueError) as error:
            raise UserError(f"{self._rows.place(position)}: the image is damaged: {error}") from None
        for step in self._transform:
            image = step(image)
        pixels = self._processor(image, return_tensors="pt")["pixel_values"][0]
        if pixels.nbytes * len(self) <= LARGEST_CACHED_SPLIT:
            self._cache[position] = pixels
        return pixels


def open_image(rows: Rows, position: int) -> Image.Image:
    """Reads the image's header only."""
    too_large = f"{rows.place(position)}: an image has at most {MOST_PIXELS:,} pixels. Scale it down."
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(io.BytesIO(rows.image_bytes(position)), formats=PICTURE_FORMATS)
    except Image.DecompressionBombError:
        raise UserError(too_large) from None
    except OSError:
        raise UserError(f"{rows.place(position)}: this is not an image that can be read.") from None
    if image.width * image.height > MOST_PIXELS:
        raise UserError(too_large)
    return image


def _as_rgb(image: Image.Image) -> Image.Image:
    """As a viewer shows it. A plain conversion clips 16 bits to white, and uncovers what is transparent."""
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype("uint8"))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")

"""Images as a model's input tensors, decoded when they are read."""

import io
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor

from clforget.data.image_transforms import ImageTransform
from clforget.data.readers.image_formats import SAVE_IT, open_picture
from clforget.data.rows import Rows
from clforget.errors import UserError

#: A split whose tensors fit in this many bytes is decoded once, and not again for each epoch and strategy.
LARGEST_CACHED_SPLIT = 32 * 2**20
MOST_PIXELS = 150_000_000
WHITE_LEVELS = (1, 255, 4095, 65535)
SCALE_THEM = "Scale the images so that 0 is black, and white is 1, 255, 4095 or 65535."


class Images(Sequence[Tensor]):
    def __init__(
        self,
        rows: Rows,
        transform: Sequence[ImageTransform],
        processor: Any,
        white_levels: dict[str, int] | None = None,
    ) -> None:
        self._rows = rows
        self._transform = transform
        self._processor = processor
        self._white_levels = white_levels
        self._cache: dict[int, Tensor] = {}

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, position: Any) -> Any:
        if position in self._cache:
            return self._cache[position]
        image = open_image(self._rows, position)
        with _decoding(self._rows, position):
            image = as_rgb(image, self._white_levels)
        for step in self._transform:
            image = step(image)
        image = image.convert(getattr(self._processor, "image_mode", "RGB"))  # some models take one channel
        pixels = self._processor(image, return_tensors="pt")["pixel_values"][0]
        if pixels.nbytes * len(self) <= LARGEST_CACHED_SPLIT:
            self._cache[position] = pixels
        return pixels


def open_image(rows: Rows, position: int) -> Image.Image:
    """Reads the image's header only."""
    too_large = f"{rows.place(position)}: an image has at most {MOST_PIXELS:,} pixels. Scale it down."
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = open_picture(io.BytesIO(rows.image_bytes(position)))
    except Image.DecompressionBombError:
        raise UserError(too_large) from None
    except OSError:
        raise UserError(f"{rows.place(position)}: this is not an image that can be read. {SAVE_IT}") from None
    if image.width * image.height > MOST_PIXELS:
        raise UserError(too_large)
    return image


# A model card shows this function's source, so it uses nothing but np, Image and ImageOps.
def as_rgb(image: Image.Image, white_levels: dict[str, int] | None = None) -> Image.Image:
    """The image upright, in 8 bits, and white where it is transparent."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # grey, in a type that is wider than 8 bits
        pixels = np.asarray(image, "float64")
        own = next((level for level in (1, 255, 4095) if pixels.max() <= level), 65535)
        white = (white_levels or {}).get(image.mode, own)
        image = Image.fromarray((pixels * 256 / white).clip(0, 255).astype("uint8"))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def white_levels_of(splits: Iterable[Rows]) -> dict[str, int]:
    """For each of Pillow's modes that is wider than 8 bits, the number that means white. It opens every image.

    Such a type is seldom filled. All of a task's images decide together, so that a dark one stays dark.
    """
    peaks: dict[str, tuple[float, str]] = {}
    colour = (0, "")
    for rows, position in ((split, position) for split in splits for position in range(len(split))):
        image = open_image(rows, position)
        # Pillow reads only the high byte of colours that have 16 bits.
        deep_colour = any(";16" in str(tile.args) for tile in getattr(image, "tile", ()))
        if deep_colour and image.mode.startswith("RGB"):
            with _decoding(rows, position):
                colour = max(colour, (int(np.asarray(image)[..., :3].max()), rows.place(position)))
        elif image.mode.startswith(("I", "F")):
            with _decoding(rows, position):
                pixels = np.asarray(image)
            least, peak, place = float(pixels.min()), float(pixels.max()), rows.place(position)
            if not 0 <= least <= peak <= WHITE_LEVELS[-1]:
                raise UserError(f"{place}: its pixels go from {least:g} to {peak:g}. {SCALE_THEM}")
            peaks[image.mode] = max(peaks.get(image.mode, (0, "")), (peak, place))
    if colour[1] and colour[0] < 16:
        raise UserError(
            f"{colour[1]}: its colours use at most 12 of their 16 bits, so the images would be black. "
            "Scale them so that white is 65535, or save them with 8 bits."
        )
    levels = {}
    for mode, (peak, place) in peaks.items():
        levels[mode] = next(level for level in WHITE_LEVELS if peak <= level)
        if 0 < peak < levels[mode] / 16:
            raise UserError(f"{place}: the brightest pixel is {peak:g}, so the images would be black. {SCALE_THEM}")
    return levels


@contextmanager
def _decoding(rows: Rows, position: int) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, RuntimeError, SyntaxError, ValueError) as error:
        raise UserError(f"{rows.place(position)}: the image is damaged: {error}") from None

"""Image transforms, which turn one data set into several domains. They act before the model's processor."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageFilter, ImageOps

from clforget.errors import unknown, within
from clforget.options import option
from clforget.utils.call_syntax import parse_calls
from clforget.utils.option_validation import checked_options

ImageTransform = Callable[[Image.Image], Image.Image]


@dataclass(frozen=True)
class Rotate:
    degrees: float = option(90.0, "anticlockwise")

    def __call__(self, image: Image.Image) -> Image.Image:
        return image.rotate(self.degrees, Image.Resampling.BILINEAR)


@dataclass(frozen=True)
class Blur:
    radius: float = option(2.0, "of the Gaussian, in pixels", above=0)

    def __call__(self, image: Image.Image) -> Image.Image:
        return image.filter(ImageFilter.GaussianBlur(self.radius))


@dataclass(frozen=True)
class Permute:
    seed: int = option(0, "fixes the order of the pixels", at_least=0)

    def __call__(self, image: Image.Image) -> Image.Image:
        pixels = np.asarray(image)
        order = np.random.default_rng(self.seed).permutation(image.width * image.height)
        return Image.fromarray(pixels.reshape(len(order), -1)[order].reshape(pixels.shape))


@dataclass(frozen=True)
class Invert:
    def __call__(self, image: Image.Image) -> Image.Image:
        return ImageOps.invert(image)


@dataclass(frozen=True)
class Mirror:
    def __call__(self, image: Image.Image) -> Image.Image:
        return ImageOps.mirror(image)


@dataclass(frozen=True)
class Flip:
    def __call__(self, image: Image.Image) -> Image.Image:
        return ImageOps.flip(image)


@dataclass(frozen=True)
class Grayscale:
    def __call__(self, image: Image.Image) -> Image.Image:
        return image.convert("L").convert("RGB")


TRANSFORMS: dict[str, type] = {
    transform.__name__.lower(): transform for transform in (Rotate, Blur, Permute, Invert, Mirror, Flip, Grayscale)
}


def parse_transform(text: str) -> list[ImageTransform]:
    """The steps of a text such as `rotate(degrees=30)+invert`. An empty text, or `none`, has none."""
    if text.strip().lower() in ("", "none"):
        return []
    steps = []
    with within(f"transform {text!r}"):
        for name, options in parse_calls(text):
            if name not in TRANSFORMS:
                raise unknown("transform", name, TRANSFORMS)
            steps.append(TRANSFORMS[name](**checked_options(TRANSFORMS[name], options)))
    return steps

"""Small data sets that need no download."""

import io
from collections.abc import Callable, Iterable
from functools import cache

import numpy as np
from PIL import Image

from clforget.data.built_in_texts import questions, tickets
from clforget.data.table import Table

SIDE = 56
#: Whether a point lies inside each shape, which fits the unit circle.
SHAPES: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "bar": lambda x, y: (abs(x) < 0.95) & (abs(y) < 0.25),
    "cross": lambda x, y: (np.minimum(abs(x), abs(y)) < 0.25) & (np.maximum(abs(x), abs(y)) < 0.95),
    "disc": lambda x, y: np.hypot(x, y) < 0.85,
    "frame": lambda x, y: abs(np.maximum(abs(x), abs(y)) - 0.6) < 0.15,
    "moon": lambda x, y: (np.hypot(x, y) < 0.95) & (np.hypot(x - 0.5, y) > 0.8),
    "ring": lambda x, y: abs(np.hypot(x, y) - 0.75) < 0.17,
    "square": lambda x, y: np.maximum(abs(x), abs(y)) < 0.7,
    "triangle": lambda x, y: (y > -0.5) & (y + np.sqrt(3) * abs(x) < 1),
}


@cache
def digits() -> Table:
    """The 1,797 handwritten digits of 8×8 pixels that ship with scikit-learn (Alpaydin and Kaynak, 1998)."""
    from sklearn.datasets import load_digits

    data = load_digits()
    return _table("digits", data.images * 255 / 16, data.target.tolist())


@cache
def shapes() -> Table:
    """1,000 drawings of eight shapes, each with its own colours, size, place and angle."""
    generator = np.random.RandomState(0)  # unlike numpy's newer generators, it never changes its numbers
    labels = list(SHAPES) * 125
    return _table("shapes", (_drawn(label, generator) for label in labels), labels)


def _drawn(shape: str, generator: np.random.RandomState) -> np.ndarray:
    size, angle = generator.uniform(0.55, 0.85), generator.uniform(0, 2 * np.pi)
    across, down = generator.uniform(size - 1, 1 - size, 2)
    y, x = np.mgrid[-1 : 1 : SIDE * 1j, -1 : 1 : SIDE * 1j]
    turned = (x - across + 1j * (y - down)) * np.exp(1j * angle) / size
    colours = generator.permutation([generator.randint(0, 110, 3), generator.randint(146, 256, 3)])
    return colours[SHAPES[shape](turned.real, turned.imag).astype(int)]


def _table(name: str, pictures: Iterable[np.ndarray], labels: list[str] | list[int]) -> Table:
    images = []
    for pixels in pictures:
        encoded = io.BytesIO()
        Image.fromarray(pixels.round().astype("uint8")).save(encoded, "PNG")
        images.append({"bytes": encoded.getvalue()})
    return Table(name, {"image": images, "label": labels}, range(len(images)))


DATA_SETS: dict[str, Callable[[], Table | dict[str, Table]]] = {
    "digits": digits,
    "questions": questions,
    "shapes": shapes,
    "tickets": tickets,
}

import io
import math
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from clforget.data.built_in import SHAPES, shapes

AREAS = {
    "bar": 1.9 * 0.5,
    "cross": 2 * 1.9 * 0.5 - 0.5**2,
    "disc": math.pi * 0.85**2,
    "frame": 1.5**2 - 0.9**2,
    "ring": math.pi * (0.92**2 - 0.58**2),
    "square": 1.4**2,
    "triangle": 3 * math.sqrt(3) / 4,
}


@pytest.mark.parametrize(("name", "area"), AREAS.items())
def test_a_shape_has_the_area_of_its_name(name, area):
    y, x = np.mgrid[-1:1:801j, -1:1:801j]
    assert 4 * SHAPES[name](x, y).mean() == pytest.approx(area, rel=0.02)


def test_the_drawings_are_distinct_balanced_and_always_the_same():
    table = shapes()
    files = [cell["bytes"] for cell in table.columns["image"]]
    assert len(set(files)) == 1000
    assert Counter(table.columns["label"]) == dict.fromkeys(SHAPES, 125)
    assert all(len(Image.open(io.BytesIO(file)).getcolors()) == 2 for file in files)
    assert shapes.__wrapped__().columns == table.columns

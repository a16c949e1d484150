"""How representations lie on the unit sphere: alignment and uniformity (Wang and Isola, 2020), and drift.

Features are arrays [examples, features]. Each row is made unit length first; a row of zeros stays as it is.
"""

from collections.abc import Sequence

import numpy as np
from scipy.spatial.distance import pdist
from sklearn.manifold import TSNE

PERPLEXITY = 30
TSNE_STEPS = 500
#: Unit vectors that agree to this many decimals differ by rounding alone.
SAME_POINT_DECIMALS = 6


def same_label_distances(features: np.ndarray, labels: Sequence[str]) -> np.ndarray:
    """The distance within each pair of examples that share a label."""
    names = np.asarray(labels)
    first, second = np.triu_indices(len(names), 1)
    return pdist(_unit(features))[names[first] == names[second]]


def alignment(features: np.ndarray, labels: Sequence[str]) -> float | None:
    """Mean ‖a − b‖² over pairs with the same label: from 0, where each label is one point, to 4."""
    distances = same_label_distances(features, labels)
    return float(np.mean(distances**2)) if len(distances) else None


def uniformity(features: np.ndarray) -> float | None:
    """log mean exp(−2 ‖a − b‖²) over distinct pairs: 0 when collapsed, and near −4 when evenly spread."""
    squares = pdist(_unit(features), "sqeuclidean")
    return float(np.log(np.mean(np.exp(-2 * squares)))) if len(squares) else None


def drift_distances(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """How far each example moved."""
    return np.linalg.norm(_unit(after) - _unit(before), axis=1)


def on_circle(features: np.ndarray) -> np.ndarray:
    """[examples, 2]: each example's direction in the plane through the origin that fits the features best.

    The features are not centred, since that would spread even the narrowest cone over the whole circle.
    """
    vectors, values, _ = np.linalg.svd(_two_wide(_unit(features)), full_matrices=False)
    plane = _two_wide(vectors[:, :2] * values[:2])
    # A singular vector's sign is arbitrary. Fixing it keeps alike features from being drawn as mirror images.
    plane *= np.where((plane**3).sum(0) < 0, -1, 1)
    angles = np.arctan2(plane[:, 1], plane[:, 0])
    return np.column_stack([np.cos(angles), np.sin(angles)])


def tsne(groups: Sequence[np.ndarray]) -> list[np.ndarray]:
    """One seeded t-SNE of all the groups together, split back into an array [examples, 2] for each."""
    # t-SNE would push copies of a point apart, and so show drift or spread where there is none.
    joined = _unit(np.concatenate(groups)).round(SAME_POINT_DECIMALS)
    distinct, places = np.unique(joined, axis=0, return_inverse=True)
    if len(distinct) < 3:
        points = _two_wide(np.arange(len(distinct), dtype=float)[:, None])
    else:
        perplexity = float(np.clip((len(distinct) - 1) / 3, 1, PERPLEXITY))
        embedding = TSNE(perplexity=perplexity, max_iter=TSNE_STEPS, random_state=0)
        points = embedding.fit_transform(_two_wide(distinct - distinct.mean(0)))
    return np.split(points[places.ravel()], np.cumsum([len(group) for group in groups])[:-1])


def _unit(features: np.ndarray) -> np.ndarray:
    rows = np.asarray(features, dtype=float)
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    return rows / np.where(lengths > 0, lengths, 1)


def _two_wide(points: np.ndarray) -> np.ndarray:
    return np.pad(points, [(0, 0), (0, max(0, 2 - points.shape[1]))])

import itertools
import math

import numpy as np
import pytest
from scipy.spatial.distance import cdist, pdist

from clforget.evaluation.diagnostics import geometry

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def sample(seed, count=12, width=5):
    generator = np.random.default_rng(seed)
    return generator.normal(size=(count, width)), generator.choice(list("abc"), count).tolist()


def distance(first, second):
    return math.dist(first / math.hypot(*first), second / math.hypot(*second))


@pytest.mark.parametrize("seed", range(3))
def test_the_formulas_agree_with_loops(seed):
    (features, labels), (moved, _) = sample(seed), sample(seed + 10)
    pairs = {(i, j): distance(features[i], features[j]) for i, j in itertools.combinations(range(12), 2)}
    positive = [length for (i, j), length in pairs.items() if labels[i] == labels[j]]
    potential = sum(math.exp(-2 * length**2) for length in pairs.values()) / len(pairs)
    assert geometry.same_label_distances(features, labels) == pytest.approx(positive)
    assert geometry.alignment(features, labels) == pytest.approx(sum(d**2 for d in positive) / len(positive))
    assert geometry.uniformity(features) == pytest.approx(math.log(potential))
    assert geometry.drift_distances(features, moved) == pytest.approx(list(map(distance, features, moved)))


@pytest.mark.parametrize("seed", range(5))
def test_lengths_and_rotations_change_nothing(seed):
    features, labels = sample(seed)
    stretched = features * np.random.default_rng(seed).uniform(0.01, 100, (12, 1))
    turned = stretched @ np.linalg.qr(sample(seed + 10, 5)[0]).Q
    assert geometry.drift_distances(features, stretched) == pytest.approx(0)
    assert geometry.alignment(turned, labels) == pytest.approx(geometry.alignment(features, labels))
    assert geometry.uniformity(turned) == pytest.approx(geometry.uniformity(features))
    assert geometry.on_circle(turned) == pytest.approx(geometry.on_circle(features))


def test_without_a_pair_there_is_no_value():
    assert geometry.alignment(np.eye(3), ["a", "b", "c"]) is None
    assert geometry.alignment(np.ones((1, 3)), ["a"]) is None
    assert geometry.uniformity(np.ones((1, 3))) is None


@pytest.mark.parametrize("features", [np.ones((4, 3)), np.zeros((4, 3)), np.ones((4, 1))])
def test_collapsed_features_are_one_point(features):
    assert geometry.alignment(features, list("aabb")) == geometry.uniformity(features) == 0
    assert geometry.on_circle(features) == pytest.approx(np.tile([1, 0], (4, 1)))
    assert np.ptp(np.concatenate(geometry.tsne([features, features])), axis=0).tolist() == [0, 0]


def test_features_in_a_plane_keep_their_angles_on_the_circle():
    flat, _ = sample(0, width=2)
    points = geometry.on_circle(flat @ np.linalg.qr(sample(1, 6, 2)[0]).Q.T)
    assert pdist(points) == pytest.approx([distance(*pair) for pair in itertools.combinations(flat, 2)])


def test_a_narrow_cone_stays_narrow_on_the_circle():
    assert pdist(geometry.on_circle(sample(0, 50)[0] + 100)).max() < 0.1


def test_tsne_is_seeded_and_keeps_clusters_together_across_groups():
    centres = 20 * np.eye(5)[np.arange(20) % 2]
    groups = [centres + sample(0, 20)[0], (centres + sample(1, 20)[0])[:14]]
    first, second = geometry.tsne(groups)
    assert (cdist(second, first).argmin(1) % 2).tolist() == [0, 1] * 7
    assert np.array_equal(geometry.tsne(groups)[0], first)


def test_tsne_shows_no_drift_where_there_is_none():
    features, _ = sample(0)
    assert np.array_equal(*geometry.tsne([features, 3 * features]))


@pytest.mark.parametrize("sizes", [[1], [1, 1], [1, 2], [2, 2]])
def test_tsne_places_the_smallest_groups(sizes):
    points = geometry.tsne([sample(seed, size)[0] for seed, size in enumerate(sizes)])
    assert [group.shape for group in points] == [(size, 2) for size in sizes]
    assert (pdist(np.concatenate(points)) > 0).all()

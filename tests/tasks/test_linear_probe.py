import numpy as np
import pytest
from sklearn.linear_model import RidgeClassifier

from clforget.tasks import linear_probe


@pytest.mark.parametrize("count", [2, 5])
def test_the_penalty_is_the_one_with_the_best_leave_one_out_accuracy(monkeypatch, count):
    penalties = [1000.0, 30.0, 1.0, 0.001]
    monkeypatch.setattr(linear_probe, "PENALTIES", penalties)
    generator = np.random.default_rng(0)
    classes = np.arange(300) % count
    points = generator.normal(size=(count, 20))[classes] * 0.4 + generator.normal(size=(300, 20))
    points = (points - points[:40].mean(0)) / points[:40].std(0)
    features, labels, queries = points[:40], classes[:40].astype(str), points[40:]

    def left_out_hits(penalty):
        fits = (RidgeClassifier(penalty).fit(features[np.arange(40) != i], np.delete(labels, i)) for i in range(40))
        return sum(fit.predict(features[[i]])[0] == labels[i] for i, fit in enumerate(fits))

    best = max(penalties, key=left_out_hits)
    assert best != penalties[0]
    expected = RidgeClassifier(best).fit(features, labels).predict(queries)
    assert linear_probe.predict_labels(features, labels.tolist(), queries) == expected.tolist()


def test_a_linear_target_is_recovered():
    points = np.random.default_rng(0).normal(size=(60, 3))
    targets = points @ [2, -1, 0] + 5
    assert linear_probe.predict_numbers(points[:50], targets[:50], points[50:]) == pytest.approx(targets[50:], abs=0.05)

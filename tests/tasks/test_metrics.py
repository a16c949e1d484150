import pytest

from clforget.tasks.metrics.scores import METRICS

TARGETS, ANSWERS = list("nnnnnnyyyy"), list("nnnnnyyynn")  # 2 hits, 1 false alarm, 2 misses, 5 rejections


@pytest.mark.parametrize(
    ("metric", "targets", "answers", "labels", "by_hand"),
    [
        ("accuracy", TARGETS, ANSWERS, "ny", 0.7),
        ("f1", TARGETS, ANSWERS, "ny", 4 / 7),
        ("f1_macro", TARGETS, ANSWERS, "ny", (4 / 7 + 10 / 13) / 2),
        ("f1", list("aabc"), list("aabb"), "abc", (1 + 2 / 3 + 0) / 3),
        ("f1_macro", list("aabb"), list("aabz"), "ab", (1 + 2 / 3) / 2),
        ("mcc", TARGETS, ANSWERS, "ny", (2 * 5 - 1 * 2) / (3 * 4 * 6 * 7) ** 0.5),
        ("mcc", TARGETS, ["y"] * 10, "ny", 0),
        ("pearson", [1, 2, 3], [1, 2, 6], "", 5 / (2 * 14) ** 0.5),
        ("pearson", [1, 2, 3], [2, 2, 2], "", 0),
        ("spearman", [1, 2, 3], [5, 5, 90], "", 3**0.5 / 2),
        ("mse", [1, 2], [2, 5], "", 5),
        ("mae", [1, 2], [2, -1], "", 2),
    ],
)
def test_scores_against_cases_worked_by_hand(metric, targets, answers, labels, by_hand):
    assert METRICS[metric](targets, answers, list(labels)) == pytest.approx(by_hand)

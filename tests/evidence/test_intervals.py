import numpy as np
import pytest
from scipy import stats

from clforget.evidence.intervals import NOT_DISTINGUISHABLE, Estimate, estimate
from clforget.evidence.jackknife import GROUPS, MOST_RESCORED, replicated
from clforget.tasks import KINDS
from clforget.tasks.metrics import METRICS
from clforget.tasks.task import Task

STUDIES = 1000


def task_with(targets, metric="accuracy"):
    task = Task("any", KINDS["text-classification"], "0", ("a", "b"), metrics=(METRICS[metric],))
    task.test = task.examples(targets, targets, list(map(str, range(len(targets)))))
    return task


def accuracies(hits):
    """As `replicated` lays them out, for [seeds, examples] at once."""
    groups = hits.reshape(len(hits), GROUPS, -1).sum(-1)
    without = (hits.sum(1, keepdims=True) - groups) / (hits.shape[1] * (1 - 1 / GROUPS))
    return np.column_stack([hits.mean(1), without])


def simulated(random, ease, seeds, by_seed, by_answer, skill=0.0):
    """A run answers an example rightly if its luck, the example's ease and chance add up to more than 0."""
    luck = by_seed * random.normal(size=(seeds, 1))
    return accuracies(skill + luck + ease + by_answer * random.normal(size=(seeds, len(ease))) > 0)


CONDITIONS = pytest.mark.parametrize(
    ("seeds", "examples", "by_seed", "by_answer"),
    [(3, 200, 0, 0.1), (3, 200, 0.1, 0.5), (3, 2000, 0.3, 0.5), (2, 500, 0.1, 1), (10, 100, 0.1, 1), (1, 400, 0, 0.5)],
)


@CONDITIONS
def test_intervals_cover_the_true_accuracy_as_often_as_they_claim(seeds, examples, by_seed, by_answer):
    random, truth = np.random.default_rng(0), stats.norm.cdf(0.8 / np.sqrt(1 + by_seed**2 + by_answer**2))
    found = [
        estimate(simulated(random, random.normal(0.8, 1, examples), seeds, by_seed, by_answer), examples)
        for _ in range(STUDIES)
    ]
    assert np.mean([own.low <= truth <= own.high for own in found]) >= 0.935  # 0.95, less two standard errors
    # And not by being wide: no wider than Student's would be if the true variance had been estimated from the seeds.
    widest = stats.t.ppf(0.975, seeds - 1 or GROUPS) * np.std([own.mean for own in found])
    assert np.mean([own.margin for own in found]) < 1.1 * widest


@CONDITIONS
def test_equal_strategies_are_rarely_called_different(seeds, examples, by_seed, by_answer):
    random, different = np.random.default_rng(1), 0
    for _ in range(STUDIES):
        ease = random.normal(0.8, 1, examples)
        one, other = (simulated(random, ease, seeds, by_seed, by_answer) for _ in range(2))
        different += estimate(one - other, examples).verdict != NOT_DISTINGUISHABLE
    assert different / STUDIES <= 0.065


def test_pairing_finds_a_difference_that_the_separate_intervals_hide():
    random, found, apart = np.random.default_rng(2), 0, 0
    for _ in range(200):
        ease = random.normal(0.8, 1, 500)
        better, worse = (simulated(random, ease, 5, 0.02, 0.3, skill) for skill in (0.15, 0))
        found += estimate(better - worse, 500).verdict == "higher"
        apart += estimate(better, 500).low > estimate(worse, 500).high
    assert found > 160 and apart < 20


def test_seeds_alone_give_students_interval():
    means = np.array([0.7, 0.74, 0.81])
    found = estimate(means[:, None].repeat(GROUPS + 1, 1), 100)
    assert (found.low, found.high) == pytest.approx(stats.ttest_1samp(means, 0).confidence_interval())


def test_examples_alone_give_the_usual_interval_of_a_mean():
    hits = np.arange(GROUPS) % 5 > 0
    values = replicated(task_with(["a"] * GROUPS), {"label": ["a" if hit else "b" for hit in hits]})
    found = estimate(values[None], GROUPS)
    assert (found.low, found.high) == pytest.approx(stats.ttest_1samp(hits, 0).confidence_interval())


def test_scoring_groups_alone_equals_leaving_them_out_for_a_mean(monkeypatch):
    random = np.random.default_rng(0)
    task, answers = task_with(list(random.choice(["a", "b"], 200))), {"label": list(random.choice(["a", "b"], 200))}
    left_out = replicated(task, answers)
    monkeypatch.setitem(MOST_RESCORED, "label", 100)
    assert left_out.std() > 0
    np.testing.assert_allclose(replicated(task, answers), left_out)


@pytest.mark.parametrize("count", [1, 2, 7])
@pytest.mark.parametrize("metric", ["accuracy", "f1", "mcc"])
def test_a_few_examples_are_enough(count, metric):
    targets = ["a", "b"] * 4
    assert np.isfinite(replicated(task_with(targets[:count], metric), {"label": ["b"] * count})).all()


def test_the_words_for_a_difference():
    verdicts = [Estimate(*values).verdict for values in [(2, 1, 3), (-2, 1, 3), (2, 1, 1), (1, 2, 3), (0, 0, 3)]]
    assert verdicts == ["higher", "lower", "higher with one seed", NOT_DISTINGUISHABLE, NOT_DISTINGUISHABLE]

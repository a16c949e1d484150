from itertools import product

import numpy as np
import pytest
from scipy import stats

from clforget.kinds import KINDS
from clforget.reporting.stats.groups import GROUPS, row_keys, rows_of_mean
from clforget.reporting.stats.intervals import NOT_DISTINGUISHABLE, Estimate, estimate
from clforget.reporting.stats.jackknife import MOST_RESCORED, change_of, replicated
from clforget.tasks.metrics.scores import METRICS
from clforget.tasks.task import Task

STUDIES = 1000
SHARE, CHANGE = (0, 1), (-1, 1)


def task_with(targets, metric="accuracy", inputs=None, name="any"):
    """Without `inputs`, it is like a task of an Avalanche benchmark."""
    task = Task(name, KINDS["text-classification"], "0", ("a", "b"), metrics=(METRICS[metric],))
    ids = [f"test:{row}" for row in range(len(targets))]
    task.test, task.test_inputs = task.examples(targets, targets, ids), dict(zip(ids, inputs or (), strict=False))
    return task


def accuracies(hits):
    """As `replicated` lays them out, for [seeds, examples] at once."""
    groups = np.random.default_rng(hits.shape[1]).integers(GROUPS, size=hits.shape[1])
    right = np.array([own.sum() - np.bincount(groups, own, GROUPS) for own in hits])
    return np.column_stack([hits.mean(1), right / (len(groups) - np.bincount(groups, None, GROUPS))])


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
        estimate(simulated(random, random.normal(0.8, 1, examples), seeds, by_seed, by_answer), examples, SHARE)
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
        different += estimate(one - other, examples, CHANGE).verdict != NOT_DISTINGUISHABLE
    assert different / STUDIES <= 0.065


def test_pairing_finds_a_difference_that_the_separate_intervals_hide():
    random, found, apart = np.random.default_rng(2), 0, 0
    for _ in range(200):
        ease = random.normal(0.8, 1, 500)
        better, worse = (simulated(random, ease, 5, 0.02, 0.3, skill) for skill in (0.15, 0))
        found += estimate(better - worse, 500, CHANGE).verdict == "higher"
        apart += estimate(better, 500).low > estimate(worse, 500).high
    assert found > 160 and apart < 20


def test_seeds_alone_give_students_interval():
    means = np.array([0.7, 0.74, 0.81])
    found = estimate(means[:, None].repeat(GROUPS + 1, 1), 100)
    assert (found.low, found.high) == pytest.approx(stats.ttest_1samp(means, 0).confidence_interval())


def test_examples_alone_give_the_usual_interval_of_a_mean():
    hits, margins = np.arange(200) % 5 > 1, []
    for file in range(30):
        task = task_with(["a"] * 200, inputs=[f"{file} {row}" for row in range(200)])
        values = replicated(task, {"label": ["a" if hit else "b" for hit in hits]})
        margins.append(estimate(values[None], 200, SHARE).margin)
    assert np.mean(margins) == pytest.approx(stats.ttest_1samp(hits, 0).confidence_interval().high - 0.6, rel=0.06)


def test_four_right_answers_have_the_exact_binomial_interval():
    found = estimate(replicated(task_with(["a"] * 4), {"label": ["a"] * 4})[None], 4, SHARE)
    assert (found.low, found.high) == pytest.approx(stats.binomtest(4, 4).proportion_ci())


@pytest.mark.parametrize("count", [1, 2, 4, 10, 40])
def test_few_rows_or_few_errors_are_covered_whatever_the_true_accuracy(count):
    task, truths = task_with(["a"] * count), np.linspace(0.002, 0.998, 250)
    covered = np.zeros(len(truths))
    for right, draw in product(range(count + 1), range(5)):
        answers = np.random.default_rng([right, draw]).permutation(["a"] * right + ["b"] * (count - right)).tolist()
        found = estimate(replicated(task, {"label": answers})[None], count, SHARE)
        covered += stats.binom.pmf(right, count, truths) * (found.low <= truths) * (truths <= found.high) / 5
    assert covered.min() > 0.92 and covered.mean() > 0.95


def test_a_change_on_a_few_rows_is_not_sure():
    right, wrong = ({"label": [answer] * 4} for answer in "ab")
    assert change_of(task_with(["a"] * 4), right, wrong).verdict == NOT_DISTINGUISHABLE  # a sign test gives 0.125
    assert change_of(task_with(["a"] * 4), right, right).low < -0.5
    assert change_of(task_with([1.0], "mae"), {"number": [1.0]}, {"number": [3.0]}) is None


def margin_of_mean(*tasks_and_answers):
    values = np.mean([replicated(task, {"label": [answer] * 200}) for task, answer in tasks_and_answers], 0)
    return estimate(values[None], rows_of_mean([row_keys(task) for task, _ in tasks_and_answers]), SHARE).margin


def test_the_order_of_rows_does_not_matter_and_unrelated_sets_are_not_paired():
    def file(name, rows):
        return task_with(["ab"[row // 100] for row in rows], inputs=[f"{name} {row // 2}" for row in rows])

    ordered, shuffled = range(200), np.random.default_rng(0).permutation(200)
    margin = margin_of_mean((file("x", ordered), "a"), (file("y", ordered), "b"))
    assert margin == margin_of_mean((file("x", shuffled), "a"), (file("y", shuffled[::-1]), "b"))
    assert margin == pytest.approx(1.96 * (0.25 / 400) ** 0.5, rel=0.25)
    same = (file("x", ordered), "a"), (file("x", shuffled), "a")
    assert margin_of_mean(*same) == margin_of_mean(same[0])


def test_a_benchmarks_tasks_are_paired_if_their_targets_show_the_same_rows():
    shuffled = np.random.default_rng(0).choice(["a", "b"], 200).tolist()
    permuted = [(task_with(shuffled, name=name), "a") for name in "xy"]
    assert margin_of_mean(*permuted) == margin_of_mean(permuted[0])
    for regular in (sorted("ab" * 100), list("ab" * 100)):
        margins = [margin_of_mean(*((task_with(regular, name=f"{a}{n}"), a) for a in "ab")) for n in range(10)]
        assert np.mean(margins) == pytest.approx(1.96 * (0.25 / 400) ** 0.5, rel=0.1)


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

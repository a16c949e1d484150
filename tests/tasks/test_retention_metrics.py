import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clforget.tasks.metrics.retention import OF_PROBES, summarise

TASKS = [
    [0.10, 0.80, 0.90, 0.50],  # best after the second task, not after its own
    [0.20, 0.30, 0.70, 0.75],  # still improving at the end
    [None, None, 0.40, 0.60],
]
PROBES = [[0.80, 0.1, 0.1, 0.70], [0.50, 0.1, 0.1, 0.54], [None, 0.2, 0.2, 0.2]]


@pytest.mark.parametrize(
    ("metric", "by_hand"),
    [
        ("average", (0.50 + 0.75 + 0.60) / 3),
        ("learning", (0.80 + 0.70 + 0.60) / 3),
        ("forgetting", (0.40 - 0.05) / 2),
        ("backward_transfer", (-0.30 + 0.05) / 2),
        ("forward_transfer", 0.10),
        ("robustness", (-0.10 + 0.04) / 2),
        ("worst_robustness", -0.10),
    ],
)
def test_each_metric_against_a_case_worked_by_hand(metric, by_hand):
    assert summarise(TASKS, PROBES)[metric] == pytest.approx(by_hand)


def test_a_metric_with_nothing_to_average_is_none():
    present = {name: value for name, value in summarise([[None, 0.5]], []).items() if value is not None}
    assert present == {"average": 0.5, "learning": 0.5}


def test_no_mean_passes_over_a_task_or_probe_without_a_final_score():
    gone = [None] * 4
    assert {name for name, value in summarise([gone, *TASKS[1:]], PROBES).items() if value is not None} == {*OF_PROBES}
    assert {name for name, value in summarise(TASKS, [*PROBES, gone]).items() if value is None} == {*OF_PROBES}


@settings(derandomize=True, deadline=None)
@given(st.integers(2, 6), st.randoms())
def test_the_metrics_agree_with_one_another(count, random):
    metrics = summarise([[random.random() for _ in range(count + 1)] for _ in range(count)], [])
    assert metrics["forgetting"] >= -metrics["backward_transfer"] - 1e-12
    lost = metrics["backward_transfer"] * (count - 1) / count
    assert metrics["average"] == pytest.approx(metrics["learning"] + lost)

"""Retention metrics, from each task's and probe's series of scores.

`series[i]` is the score after `i` tasks, with higher meaning better, or None where there is none.
"""

from collections.abc import Iterable, Sequence
from statistics import fmean

Series = Sequence[float | None]

OF_TASKS = ("average", "learning", "forgetting", "backward_transfer", "forward_transfer")
OF_PROBES = ("robustness", "worst_robustness")


def summarise(tasks: Sequence[Series], probes: Sequence[Series]) -> dict[str, float | None]:
    """`tasks` are in the order in which they were trained.

    A mean over some would pass for the whole. So if a task has no final score, the tasks have no metrics, and
    likewise the probes.
    """
    tasks, probes = (group if all(series[-1] is not None for series in group) else [] for group in (tasks, probes))
    numbered = list(enumerate(tasks, 1))
    earlier = numbered[:-1]
    probe_changes = [change for series in probes if (change := _minus(series[-1], series[0])) is not None]
    return {
        "average": mean_of_all(series[-1] for series in tasks),
        "learning": mean_of_all(series[j] for j, series in numbered),
        "forgetting": mean_of_all(_minus(_best(series[j:-1]), series[-1]) for j, series in earlier),
        "backward_transfer": mean_of_all(_minus(series[-1], series[j]) for j, series in earlier),
        "forward_transfer": mean_of_present(_minus(series[j - 1], series[0]) for j, series in numbered[1:]),
        "robustness": mean_of_all(probe_changes),
        "worst_robustness": min(probe_changes, default=None),
    }


def _minus(a: float | None, b: float | None) -> float | None:
    return None if a is None or b is None else a - b


def _best(scores: Series) -> float | None:
    return max((score for score in scores if score is not None), default=None)


def mean_of_present(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return fmean(present) if present else None


def mean_of_all(values: Iterable[float | None]) -> float | None:
    listed = list(values)
    return None if None in listed else mean_of_present(listed)

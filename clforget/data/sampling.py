"""Seeded, stratified samples. They do not depend on a run's seed, so all runs see the same rows."""

import random
from collections import Counter
from collections.abc import Hashable, Sequence


def stratified_ranking(strata: Sequence[Hashable]) -> list[int]:
    """Positions, ordered so that any number taken from the front holds each stratum in proportion.

    Every stratum has one member at the very front, and a smaller sample is part of a larger one.
    """
    positions = list(range(len(strata)))
    random.Random(0).shuffle(positions)
    sizes = Counter(strata)
    seen: Counter[Hashable] = Counter()
    keys = {}
    for position in positions:
        stratum = strata[position]
        keys[position] = (seen[stratum] + 0.5) / sizes[stratum] if seen[stratum] else 0.0
        seen[stratum] += 1
    return sorted(positions, key=keys.__getitem__)


def proportional_sample(strata: Sequence[Hashable], count: int) -> list[int]:
    """The positions of a sample on which a score estimates the score on all.

    Strata that are too rare to expect a member would be too many at the front of `stratified_ranking`. So then the
    positions are lined up by their stratum's size, and taken at even steps.
    """
    ranking, sizes = stratified_ranking(strata), Counter(strata)
    if count * min(sizes.values()) >= len(strata):
        return ranking[:count]
    places = {stratum: place for place, stratum in enumerate(dict.fromkeys(strata[position] for position in ranking))}
    ranking.sort(key=lambda position: (sizes[strata[position]], places[strata[position]]))
    return [ranking[(2 * step + 1) * len(strata) // (2 * count)] for step in range(count)]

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

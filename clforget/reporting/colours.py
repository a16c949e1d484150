"""A strategy has one colour, in the terminal, in every plot and in the report."""

from collections.abc import Iterable

#: Ten strong colours, and then their pale ones.
PALETTE = (
    *("#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#e377c2", "#7f7f7f", "#bcbd22", "#17becf"),
    *("#aec7e8", "#ffbb78", "#98df8a", "#ff9896", "#c5b0d5", "#c49c94", "#f7b6d2", "#c7c7c7", "#dbdb8d", "#9edae5"),
)


def colours_of(strategies: Iterable[str]) -> dict[str, str]:
    """By the order in which they first ran, which a later run or another ranking does not change."""
    return {name: PALETTE[place % len(PALETTE)] for place, name in enumerate(dict.fromkeys(strategies))}


def ink_on(colour: str) -> str:
    return "white" if colour in PALETTE[:10] else "black"

"""Documented, range-checked fields for the dataclasses that users configure."""

from dataclasses import field
from typing import Any


def option(
    default: Any,
    description: str,
    *,
    above: float | None = None,
    at_least: float | None = None,
    at_most: float | None = None,
    search: tuple[float, float] | list[Any] | None = None,
) -> Any:
    """Declare an option: its default, the line that `clforget list` shows for it, and its range.

    `search` is where `clforget tune` looks: between (low, high), or among a [list] of values.
    """
    limits = {"gt": above, "ge": at_least, "le": at_most}
    limits = {name: limit for name, limit in limits.items() if limit is not None}
    return field(default=default, metadata={"description": description, "limits": limits, "search": search})

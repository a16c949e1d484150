"""The values of the command line's flags, read from their text."""

import re
from collections.abc import Iterator
from typing import Any

from clforget.errors import UserError, within


def parse_seeds(text: str) -> list[int]:
    if not re.fullmatch(r"\s*\d+\s*(,\s*\d+\s*)*", text):
        raise UserError(f"--seeds takes whole numbers with commas between them, such as 0,1,2, not {text!r}.")
    return list(map(int, text.split(",")))


def parse_pairs(flag: str, assignments: list[str] | None) -> Iterator[tuple[str, str]]:
    for assignment in assignments or []:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise UserError(f"{flag} {assignment}: write KEY=VALUE, such as train.epochs=3.")
        yield key.strip(), value


def parse_row_names(assignments: list[str] | None) -> dict[str, str]:
    """A strategy may have equals signs of its own, within its brackets."""
    names = {}
    for assignment in assignments or []:
        if not (found := re.fullmatch(r"((?:[^()=]|\([^()]*\))+)=(.+)", assignment)):
            raise UserError(f"--name {assignment}: write STRATEGY=NAME, such as naive=Fine-tuning.")
        names[found[1].strip()] = found[2].strip()
    return names


def parse_overrides(assignments: list[str] | None) -> dict[str, Any]:
    from clforget.scenario.loader import parse_yaml

    overrides = {}
    for key, value in parse_pairs("--set", assignments):
        with within(f"--set {key}={value}"):
            overrides[key] = parse_yaml(value)
    return overrides


def parse_span(key: str, values: str) -> Any:
    from clforget.scenario.loader import parse_yaml

    with within(f"--search {key}={values}"):
        return tuple(values.split(":")) if ":" in values else parse_yaml(f"[{values.strip('[]')}]")

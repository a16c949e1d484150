"""Checking what the user wrote against a dataclass of options."""

import math
from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass
from typing import Annotated, Any, get_type_hints

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from clforget.errors import UserError, unknown, within


def checked_options(
    owner: type, values: Mapping[str, Any], what: str = "option", config: ConfigDict | None = None
) -> dict[str, Any]:
    """`values`, converted to the types of `owner`'s fields and held to their ranges."""
    declared = {field.name: field for field in fields(owner) if field.init}
    hints = get_type_hints(owner)
    checked: dict[str, Any] = {}
    for name, value in values.items():
        if ours := getattr(owner, "OUR_KEYS", {}).get(name):
            raise UserError(f"unknown {what} {name!r}, which is transformers' name for {ours!r}. Write {ours}.")
        if name not in declared:
            raise unknown(what, name, declared)
        if is_dataclass(section := hints[name]) and isinstance(section, type) and isinstance(value, Mapping):
            with within(name):
                checked[name] = section(**checked_options(section, value, what, config))
            continue
        limited: Any = Annotated[hints[name], Field(**declared[name].metadata.get("limits", {}))]
        try:
            checked[name] = TypeAdapter(limited, config=None if is_dataclass(section) else config).validate_python(
                value
            )
        except ValidationError as error:
            expected = " or ".join(problem["msg"].removeprefix("Input should be ") for problem in error.errors())
            raise UserError(f"{name} should be {expected}, not {value!r}.") from None
        if isinstance(checked[name], float) and not math.isfinite(checked[name]):
            raise UserError(f"{name} should be a finite number, not {value!r}.")
    return checked


def checked_keys(owner: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """For keys of a scenario, where a name such as a label's may be written as a number."""
    return checked_options(owner, values, "key", ConfigDict(coerce_numbers_to_str=True))


def complete_options(plugin: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """The checked options of a strategy or a source, none of which lacks a value."""
    checked = checked_options(plugin, values, f"{plugin.name} option")
    for field in fields(plugin):
        if field.default is MISSING and field.default_factory is MISSING and field.name not in checked:
            raise UserError(f"the option {field.name} of {plugin.name} has no default. Give it a value.")
    return checked

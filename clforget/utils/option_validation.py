"""Checking what the user wrote against a dataclass of options."""

import math
from collections.abc import Mapping
from dataclasses import MISSING, fields
from typing import Annotated, Any, get_type_hints

from pydantic import Field, TypeAdapter, ValidationError

from clforget.errors import UserError, unknown


def checked_options(owner: type, values: Mapping[str, Any], what: str = "option") -> dict[str, Any]:
    """`values`, converted to the types of `owner`'s fields and held to their ranges."""
    declared = {field.name: field for field in fields(owner) if field.init}
    hints = get_type_hints(owner)
    checked: dict[str, Any] = {}
    for name, value in values.items():
        if name not in declared:
            raise unknown(what, name, declared)
        limited: Any = Annotated[hints[name], Field(**declared[name].metadata.get("limits", {}))]
        try:
            checked[name] = TypeAdapter(limited).validate_python(value)
        except ValidationError as error:
            expected = " or ".join(problem["msg"].removeprefix("Input should be ") for problem in error.errors())
            raise UserError(f"{name} should be {expected}, not {value!r}.") from None
        if isinstance(checked[name], float) and not math.isfinite(checked[name]):
            raise UserError(f"{name} should be a finite number, not {value!r}.")
    return checked


def complete_options(plugin: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """The checked options of a strategy or a source, none of which lacks a value."""
    checked = checked_options(plugin, values, f"{plugin.name} option")
    for field in fields(plugin):
        if field.default is MISSING and field.default_factory is MISSING and field.name not in checked:
            raise UserError(f"the option {field.name} of {plugin.name} has no default. Give it a value.")
    return checked

"""What all parts of a scenario file have in common."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, model_validator

from clforget.errors import unknown
from clforget.plugin_system.registry import Registry
from clforget.tasks.config import TrainSettings
from clforget.tasks.labels import spelt_as_in
from clforget.utils.option_validation import checked_options

listed = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
Name = Annotated[str, Field(min_length=1)]
Names = Annotated[list[Name], listed, Field(min_length=1)]
Train = Annotated[dict[str, Any], AfterValidator(lambda values: checked_options(TrainSettings, values, "key"))]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    @classmethod
    def valid_keys(cls, known: Registry) -> list[str]:
        return list(cls.model_fields)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, written: Any, info: ValidationInfo) -> Any:
        if not isinstance(written, Mapping):
            return written
        for key in written:
            if key not in cls.model_fields and key not in (valid := cls.valid_keys(registry_of(info))):
                raise unknown("key", key, valid)
        return {key: value for key, value in written.items() if value is not None}


def one_of(what: str, *known: str) -> BeforeValidator:
    def check(name: Any) -> str:
        if (found := spelt_as_in(known, name)) not in known:
            raise unknown(what, name, known)
        return found

    return BeforeValidator(check)


def registry_of(info: ValidationInfo) -> Registry:
    assert isinstance(info.context, Registry)
    return info.context


def registered(sort: str) -> BeforeValidator:
    """The name of one of the metrics, kinds or sources in the registry."""

    def check(name: Any, info: ValidationInfo) -> str:
        table = getattr(registry_of(info), sort)
        return table[spelt_as_in(table, name)].name

    return BeforeValidator(check)

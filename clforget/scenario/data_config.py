"""The keys under `data`, which say where a task's rows are."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    Field,
    PrivateAttr,
    ValidationInfo,
    model_validator,
)

from clforget.errors import UserError
from clforget.scenario.section import Name, Names, Section, one_of, registered, registry_of
from clforget.source import Source
from clforget.validation import complete_options

SPLITS = ("train", "validation", "test")
#: With one of these keys under `data`, its splits are names. Without, they are files or folders.
NAMED_SOURCES = {"hub", "builtin", "source"}

Split = Annotated[str, one_of("split", *SPLITS)]


def _for_each_split(sheet: Any) -> Any:
    return sheet if isinstance(sheet, dict) else dict.fromkeys(SPLITS, sheet)


class DataConfig(Section):
    hub: Name | None = None
    config: Name | None = None
    revision: Name | None = None
    builtin: Annotated[str, one_of("built-in data set", "digits")] | None = None
    source: Annotated[str, registered("sources")] | None = None
    options: dict[str, Any] = {}
    train: Name | None = None
    validation: Name | None = None
    test: Name | None = None
    columns: Names | None = None
    sheet: Annotated[dict[Split, Name], BeforeValidator(_for_each_split)] = {}
    holdout: float = Field(0.2, gt=0, lt=1)

    _plugin: Source | None = PrivateAttr(None)

    @property
    def plugin(self) -> Source | None:
        return self._plugin

    @property
    def named_sources(self) -> list[str]:
        return sorted(key for key in NAMED_SOURCES if getattr(self, key))

    def lost_splits(self, folder: Path) -> list[str]:
        """Those whose files are gone."""
        named = {} if self.named_sources else {split: getattr(self, split) for split in SPLITS}
        return [split for split, name in named.items() if name and not (folder / Path(name).expanduser()).exists()]

    @model_validator(mode="after")
    def _one_source(self, info: ValidationInfo) -> Self:
        if len(self.named_sources) > 1:
            raise UserError(f"give {self.named_sources[0]} or {self.named_sources[1]}, not both.")
        if self.source:
            source = registry_of(info).sources[self.source]
            self._plugin = source(**complete_options(source, self.options))
        elif self.options:
            raise UserError("options belong to a plugin's source. Add source, or remove them.")
        if not (self.named_sources or self.train or self.test):
            raise UserError("say where the rows are: {hub: ID} or {train: FILE, test: FILE}.")
        if (self.config or self.revision) and not self.hub:
            raise UserError("config and revision belong to a hub data set. Add hub, or remove them.")
        return self

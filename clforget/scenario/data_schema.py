"""The keys under `data`, which say where a task's rows are."""

from pathlib import Path, PureWindowsPath
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PrivateAttr,
    ValidationInfo,
    model_validator,
)

from clforget.data.built_in import DATA_SETS
from clforget.data.readers.paths import is_lost
from clforget.data.source import Source
from clforget.data.table import SPLITS
from clforget.errors import UserError
from clforget.scenario.validators import Name, Names, Section, one_of, registered, registry_of
from clforget.utils.extras import require
from clforget.utils.option_validation import complete_options

#: With one of these keys under `data`, its splits are names. Without, they are files or folders.
NAMED_SOURCES = {"hub", "builtin", "source", "lm_eval"}

Split = Annotated[str, one_of("split", *SPLITS)]


def _for_each_split(sheet: Any) -> Any:
    return sheet if isinstance(sheet, dict) else dict.fromkeys(SPLITS, sheet)


def _one_or_several(paths: Any) -> Any:
    """Tell the two forms apart here, so that a mistake gets one message and not one for each."""
    several = list(paths) if isinstance(paths, list | tuple) else [paths]
    if not several or not all(type(path) in (str, int, float) and str(path) for path in several):
        raise UserError(f"give a name or a list of paths, not {paths!r:.80}.")
    return [str(path) for path in several] if len(several) > 1 else str(several[0])


Paths = Annotated[str | list[str], BeforeValidator(_one_or_several)]


def _known_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise UserError(f"unknown encoding {name!r}. Give one such as utf-8, cp1252, shift_jis or gbk.") from None
    return name


class DataConfig(Section):
    #: A data set's id on the Hugging Face hub.
    hub: Name | None = None
    #: Its configuration.
    config: Name | None = None
    #: Its revision. A mirror has only one.
    revision: Name | None = None
    #: scikit-learn's `digits`, drawn `shapes`, a shop's made-up `tickets`, or everyday `questions` as prompts.
    builtin: Annotated[str, one_of("built-in data set", *DATA_SETS)] | None = None
    #: A plugin's source.
    source: Annotated[str, registered("sources")] | None = None
    #: A task or group of lm-evaluation-harness, or a task's YAML file, which may run code.
    lm_eval: Name | None = None
    #: Those of `source`.
    options: dict[str, Any] = {}
    #: A path relative to the scenario file, or a list of paths. With one of the sources above, it is a split's name.
    train: Paths | None = None
    #: The same. Without it, `limit.validation` takes its rows out of `train`.
    validation: Paths | None = None
    #: The same. Without it, rows of `train` are held out.
    test: Paths | None = None
    #: In retrieval, a file with a document in each row or line, or the name of a split.
    corpus: Paths | None = None
    #: The columns of a corpus without a header.
    corpus_columns: Names | None = None
    #: That of a text file, by any of Python's names, such as `shift_jis`.
    encoding: Annotated[str, AfterValidator(_known_encoding)] | None = None
    #: The columns of a file without a header.
    columns: Names | None = None
    #: A workbook's sheet, for all splits or as `{train: A, test: B}`.
    sheet: Annotated[dict[Split, Name], BeforeValidator(_for_each_split)] = {}
    #: The share of `train` that is held out where there is no `test`.
    holdout: float = Field(0.2, gt=0, lt=1)

    _plugin: Source | None = PrivateAttr(None)
    _has_words: bool = PrivateAttr(False)

    @property
    def has_words(self) -> bool:
        """Whether its task labels words, so that a text file may have one on each line."""
        return self._has_words

    @property
    def of_corpus(self) -> Self:
        """With the corpus as its test split."""
        named = {"train": None, "validation": None, "test": self.corpus}
        return self.model_copy(
            update=named if self.named_sources else named | {"columns": self.corpus_columns, "sheet": {}}
        )

    @property
    def plugin(self) -> Source | None:
        return self._plugin

    @property
    def named_sources(self) -> list[str]:
        return sorted(key for key in NAMED_SOURCES if getattr(self, key))

    @property
    def splits(self) -> dict[str, list[str]]:
        """For each split that is given, its paths, or its one name in a named source."""
        given = {split: getattr(self, split) for split in SPLITS}
        return {split: [names] if isinstance(names, str) else names for split, names in given.items() if names}

    @property
    def description(self) -> str:
        """For people. A file goes by its name, since its folder may say whose machine it was on."""
        if self.hub:
            return "/".join(filter(None, [self.hub, self.config])) + f"@{self.revision}" * bool(self.revision)
        if self.named_sources:
            return f"{self.named_sources[0]}: {PureWindowsPath(getattr(self, self.named_sources[0])).name}"
        return ", ".join(dict.fromkeys(PureWindowsPath(name).name for own in self.splits.values() for name in own))

    def lost_splits(self, folder: Path) -> list[str]:
        """Those whose files are gone, or some of whose listed files are."""
        files = {} if self.named_sources else self.splits
        return [split for split, names in files.items() if is_lost(folder, names, split)]

    @model_validator(mode="after")
    def _one_source(self, info: ValidationInfo) -> Self:
        if len(self.named_sources) > 1:
            raise UserError(f"give {self.named_sources[0]} or {self.named_sources[1]}, not both.")
        if self.lm_eval:
            require("lm-eval")
            if self.splits:
                raise UserError("lm-eval's task names its own split. Remove the others from data.")
        if self.source:
            source = registry_of(info).sources[self.source]
            self._plugin = source(**complete_options(source, self.options))
        elif self.options:
            raise UserError("options belong to a plugin's source. Add source, or remove them.")
        if not (self.named_sources or self.train or self.test):
            raise UserError("say where the rows are: {hub: ID} or {train: FILE, test: FILE}.")
        if self.named_sources and (self.encoding or any(len(names) > 1 for names in self.splits.values())):
            raise UserError(f"encoding and lists of paths are for files. With {self.named_sources[0]}, name one split.")
        if (self.config or self.revision) and not self.hub:
            raise UserError("config and revision belong to a hub data set. Add hub, or remove them.")
        return self

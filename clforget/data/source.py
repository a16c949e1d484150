"""The base class of data sources."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, dataclass_transform


@dataclass_transform(kw_only_default=True)
class Source(ABC):
    """Where rows come from, for `data: {source: NAME, options: {…}}`. A subclass's fields are its options."""

    name: ClassVar[str]

    def __init_subclass__(cls) -> None:
        dataclass(cls, kw_only=True)

    @abstractmethod
    def read(self, folder: Path) -> Mapping[str, Any]:
        """Each split by its name, as a list of dicts, a dict of columns, a `DataFrame` or a `datasets.Dataset`.

        `folder` is the scenario file's, from which relative paths start.
        """

"""A source with a data set's training split alone, so that no default is chosen on test rows."""

import os
from collections.abc import Callable
from pathlib import Path

from datasets import Dataset, load_dataset

from clforget import Source, hookimpl


class TrainingRows(Source):
    """clforget holds a fifth of them out, and scores on those."""

    name = "training_rows"

    hub: str
    config: str | None = None

    def read(self, folder: Path) -> dict[str, Dataset]:
        root = os.environ.get("CLFORGET_DATA_ROOT", "")
        return {"train": load_dataset(str(Path(root, self.hub)), self.config, split="train")}


@hookimpl
def register_sources(register: Callable[[type[Source]], None]) -> None:
    register(TrainingRows)

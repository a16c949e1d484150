"""What a folder or a hub repository holds: a whole model's weights, or a PEFT adapter that names its base model."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from torch import Tensor
from transformers.utils import cached_file

from clforget.errors import UserError

WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
#: By the class that reads them, the files of which any one shows that a folder has its own.
READER_FILES = {
    "AutoConfig": (),  # PEFT passes over one beside an adapter
    "AutoTokenizer": ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "vocab.txt"),
    "AutoImageProcessor": ("preprocessor_config.json", "processor_config.json"),
    "GenerationConfig": ("generation_config.json",),
    "SentenceTransformer": ("modules.json",),
}


class Location(NamedTuple):
    #: A folder or a hub id.
    id: str
    revision: str | None = None

    def file(self, *names: str) -> Path | None:
        """The first of them that is there."""
        lenient = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
        found = (cached_file(self.id, name, revision=self.revision, **lenient) for name in names)
        return next(map(Path, filter(None, found)), None)

    def json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        return json.loads(file.read_bytes()) if (file := self.file(name)) else {}

    def weights(self) -> dict[str, Tensor]:
        """A whole model's, under the names that they were saved with."""
        from transformers.modeling_utils import load_state_dict

        first = self.file(*WEIGHT_FILES)
        assert first is not None
        names = set(self.json(first.name)["weight_map"].values()) if first.suffix == ".json" else {first.name}
        saved = (item for name in names for item in load_state_dict(str(self.file(name))).items())
        return {key: weight for key, weight in saved if isinstance(weight, Tensor)}  # a pickle may hold settings too


_bases: ContextVar[Mapping[str, Location]] = ContextVar("bases", default=MappingProxyType({}))


@contextmanager
def based_on(adapter: str, base: Location | None) -> Iterator[None]:
    """A block in which the adapter's base model is read from `base`, if that is given."""
    token = _bases.set({adapter: base} if base else {})
    try:
        yield
    finally:
        _bases.reset(token)


@dataclass
class Adapter:
    location: Location
    #: Its adapter_config.json.
    settings: dict[str, Any]

    @property
    def named_base(self) -> Location:
        """As in transformers, a whole model in the adapter's own folder comes before the one that it names."""
        if self.location.file(*WEIGHT_FILES):
            return self.location
        name = self.settings.get("base_model_name_or_path") or ""
        beside = Path(self.location.id).resolve().parent / name  # our exports name a local base without its path
        if name.startswith("./") and not Path(name).is_dir() and beside.is_dir():
            name = str(beside)
        return Location(name, self.settings.get("revision"))

    @cached_property
    def base(self) -> Location:
        base = _bases.get().get(self.location.id) or self.named_base
        try:
            found = base.id and base.file("config.json", "adapter_config.json")
        except (OSError, ValueError):  # it is no folder, and no id that the hub has
            found = None
        if not found:
            raise UserError(
                f"{self.location.id} is an adapter whose base model {base.id!r} could not be found. "
                "Set base_model_name_or_path in its adapter_config.json to that model's folder or hub id."
            )
        if base != self.location and adapter_at(*base):
            raise UserError(
                f"{self.location.id} is an adapter whose base model {base.id} is an adapter too. Merge that one with "
                "PEFT's merge_and_unload, and name the result as base_model_name_or_path in adapter_config.json."
            )
        return base

    @cached_property
    def weights(self) -> dict[str, Tensor]:
        """By their names in the model, without PEFT's prefix."""
        from peft import load_peft_weights  # slow to import

        if not self.location.file(*ADAPTER_FILES):  # PEFT would look on the hub for the folder's name
            raise UserError(f"{self.location.id} has an adapter_config.json and no {ADAPTER_FILES[0]}. Save it again.")
        weights = load_peft_weights(self.location.id, device="cpu", revision=self.location.revision)
        return {name.removeprefix("base_model.model."): weight for name, weight in weights.items()}


def adapter_at(model_id: str, revision: str | None = None) -> Adapter | None:
    location = Location(model_id, revision)
    return Adapter(location, settings) if (settings := location.json("adapter_config.json")) else None


def location_for(reader: str, model_id: str, revision: str | None) -> Location:
    """Where one of `READER_FILES` is read from: an adapter that has none of its own uses its base model's."""
    own, adapter = Location(model_id, revision), adapter_at(model_id, revision)
    return adapter.base if adapter and not own.file(*READER_FILES[reader]) else own

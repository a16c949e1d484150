"""Weights and nested state in a folder, as safetensors and JSON, with checksums.

A tensor that the folder or the one before it already has is not written again. The manifest says where it is.
"""

import math
import zlib
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from clforget.errors import Damaged, UserError
from clforget.tracking.atomic_io import read_checked, replacing, write_checked

FORMAT = 2
MANIFEST = "checkpoint.json"
WEIGHTS, STATE = "weights.safetensors", "state.safetensors"
#: Has other folders' tensors, by their hashes, once those folders are emptied.
ADOPTED = "adopted.safetensors"
#: In bytes. A smaller tensor takes less room than a note of its place.
SMALLEST_SHARED = 256


class Place(NamedTuple):
    #: The name of a folder beside this one, or empty for this one.
    folder: str
    file: str
    name: str
    size: int


class Bundle:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._manifest = folder / MANIFEST

    def exists(self) -> bool:
        return self._manifest.exists()

    def manifest(self) -> dict[str, Any]:
        return read_checked(self._manifest, FORMAT)

    def places(self) -> dict[str, Place]:
        """By each tensor's hash."""
        return {own: Place(*place) for own, place in self.manifest().get("places", {}).items()}

    def is_whole(self) -> bool:
        try:
            self.verify()
        except Damaged:
            return False
        return True

    def verify(self) -> None:
        self._verify_own_files()
        self._fetch(own for own, place in self.places().items() if place.folder)

    def write(
        self,
        weights: Mapping[str, torch.Tensor],
        state: Any,
        about: Mapping[str, Any],
        *,
        durable: bool = False,
        previous: "Bundle | None" = None,
    ) -> None:
        state_tensors: dict[str, torch.Tensor] = {}
        layout, checksums = _flatten(state, state_tensors), {}
        for leftover in [*self.folder.glob(".tmp*"), self.folder / ADOPTED]:  # safetensors' own, of a killed write
            leftover.unlink(missing_ok=True)
        earlier = previous._to_lend() if previous else {}
        places: dict[str, Place] = {}
        repeats: dict[str, dict[str, str]] = {WEIGHTS: {}, STATE: {}}
        for file, tensors in ((WEIGHTS, weights), (STATE, state_tensors)):
            new = {}
            for name, tensor in tensors.items():
                tensor = tensor.detach().cpu().contiguous()
                own = _hash(tensor) if tensor.nbytes >= SMALLEST_SHARED else None
                if own and (own in places or own in earlier):
                    repeats[file][name], places[own] = own, places.get(own) or earlier[own]
                    continue
                new[name] = tensor
                places |= {own: Place("", file, name, tensor.nbytes)} if own else {}
            with replacing(self.folder / file, durable=durable) as temporary:
                save_file(_separate(new), temporary, {"format": "pt"})
                checksums[file] = _checksum(temporary)
        # Last, since this is the file that says the others exist.
        content = {**about, "state": layout, "checksums": checksums, "places": places, "repeats": repeats}
        write_checked(self._manifest, FORMAT, content, durable=durable)

    def load(self, device: torch.device) -> tuple[dict[str, torch.Tensor], Any]:
        self._verify_own_files()
        manifest, files = self.manifest(), {file: load_file(self.folder / file) for file in (WEIGHTS, STATE)}
        for file, repeats in manifest.get("repeats", {}).items():
            found = self._fetch(repeats.values())
            files[file] |= {name: found[own] for name, own in repeats.items()}
        return files[WEIGHTS], _rebuild(manifest["state"], files[STATE], device)

    def adopt(self, folders: Iterable[str], source: "Bundle | None" = None) -> None:
        """Take a copy of what it needs from these folders, which may then go. `source` is a copy of it elsewhere."""
        leaving = set(folders)
        if needed := [own for own, place in self.places().items() if place.folder in leaving]:
            with replacing(self.folder / ADOPTED, durable=True) as temporary:
                save_file((source or self)._fetch([*needed, *self.adopted()]), temporary)

    def adopted(self) -> set[str]:
        with suppress(OSError, SafetensorError), safe_open(self.folder / ADOPTED, "pt") as file:
            return set(file.keys())
        return set()

    def _to_lend(self) -> dict[str, Place]:
        """As a folder beside it sees them."""
        adopted, name = self.adopted(), self.folder.name
        return {
            own: Place(name, ADOPTED, own, place.size)
            if own in adopted
            else place._replace(folder=place.folder or name)
            for own, place in self.places().items()
        }

    def _verify_own_files(self) -> None:
        checksums = self.manifest()["checksums"]
        for name in (WEIGHTS, STATE):
            if not (self.folder / name).is_file() or _checksum(self.folder / name) != checksums[name]:
                raise _damaged(self.folder / name)

    def _fetch(self, hashes: Iterable[str]) -> dict[str, torch.Tensor]:
        places, adopted, found = self.places(), self.adopted(), {}
        with ExitStack() as stack:
            files: dict[Path, Any] = {}
            for own in set(hashes):
                folder, file, name, _ = Place("", ADOPTED, own, 0) if own in adopted else places[own]
                path = (self.folder.parent / folder if folder else self.folder) / file
                with suppress(OSError, SafetensorError):
                    files[path] = files.get(path) or stack.enter_context(safe_open(path, "pt"))
                    found[own] = files[path].get_tensor(name)
                if own not in found or _hash(found[own]) != own:
                    raise _damaged(path)
        return found


def _damaged(path: Path) -> Damaged:
    return Damaged(f"{path} is damaged. The command that made it trains that task again.")


def _hash(tensor: torch.Tensor) -> str:
    hasher = xxhash.xxh3_128(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
    hasher.update(tensor.flatten().view(torch.uint8).numpy().data)
    return hasher.hexdigest()


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb", buffering=0) as file:
        for block in iter(partial(file.read, 2**20), b""):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _separate(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """safetensors refuses tensors that share memory, as tied weights do."""
    separate, storages = {}, set()
    for name, tensor in tensors.items():
        separate[name] = tensor.clone() if tensor.untyped_storage().data_ptr() in storages else tensor
        storages.add(separate[name].untyped_storage().data_ptr())
    return separate


def _flatten(state: Any, tensors: dict[str, torch.Tensor]) -> Any:
    """`state` as JSON, with its tensors moved to `tensors`."""
    if isinstance(state, torch.Tensor):
        tensors[str(len(tensors))] = state
        return {"tensor": str(len(tensors) - 1), "on_cpu": state.is_cpu}
    if isinstance(state, dict) and all(isinstance(key, str) for key in state):
        return {"dict": {key: _flatten(value, tensors) for key, value in state.items()}}
    if isinstance(state, list):
        return [_flatten(value, tensors) for value in state]
    if isinstance(state, float) and not math.isfinite(state):  # JSON has no such numbers
        return {"float": str(state)}
    if state is None or isinstance(state, str | int | float):
        return state
    raise UserError(
        f"a strategy's state holds a {type(state).__name__} that cannot be checkpointed. "
        "Use tensors, examples, numbers and text, in lists and in dicts with text keys."
    )


def _rebuild(layout: Any, tensors: Mapping[str, torch.Tensor], device: torch.device) -> Any:
    match layout:
        case {"tensor": name, "on_cpu": on_cpu}:
            return tensors[name].to("cpu" if on_cpu else device, copy=True)
        case {"float": text}:
            return float(text)
        case {"dict": items}:
            return {key: _rebuild(value, tensors, device) for key, value in items.items()}
        case list():
            return [_rebuild(value, tensors, device) for value in layout]
    return layout

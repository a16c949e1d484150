"""Weights and nested state in a folder, as safetensors and JSON, with checksums."""

import math
import zlib
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from clforget.errors import Damaged, UserError
from clforget.tracking.atomic_io import read_checked, replacing, write_checked

FORMAT = 2
MANIFEST = "checkpoint.json"
WEIGHTS, STATE = "weights.safetensors", "state.safetensors"


class Bundle:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._manifest = folder / MANIFEST

    def exists(self) -> bool:
        return self._manifest.exists()

    def manifest(self) -> dict[str, Any]:
        return read_checked(self._manifest, FORMAT)

    def is_whole(self) -> bool:
        try:
            self.verify()
        except Damaged:
            return False
        return True

    def verify(self) -> None:
        checksums = self.manifest()["checksums"]
        for name in (WEIGHTS, STATE):
            if not (self.folder / name).is_file() or _checksum(self.folder / name) != checksums[name]:
                raise Damaged(f"{self.folder / name} is damaged. The command that made it trains that task again.")

    def write(
        self, weights: Mapping[str, torch.Tensor], state: Any, about: Mapping[str, Any], *, durable: bool = False
    ) -> None:
        state_tensors: dict[str, torch.Tensor] = {}
        layout, checksums = _flatten(state, state_tensors), {}
        for leftover in self.folder.glob(".tmp*"):  # safetensors' own, from a write that was killed
            leftover.unlink(missing_ok=True)
        for name, tensors in ((WEIGHTS, weights), (STATE, state_tensors)):
            with replacing(self.folder / name, durable=durable) as temporary:
                save_file(_separate(tensors), temporary, {"format": "pt"})
                checksums[name] = _checksum(temporary)
        # Last, since this is the file that says the others exist.
        write_checked(self._manifest, FORMAT, {**about, "state": layout, "checksums": checksums}, durable=durable)

    def load(self, device: torch.device) -> tuple[dict[str, torch.Tensor], Any]:
        self.verify()
        return load_file(self.folder / WEIGHTS), _rebuild(
            self.manifest()["state"], load_file(self.folder / STATE), device
        )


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
        tensor = tensor.detach().cpu().contiguous()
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

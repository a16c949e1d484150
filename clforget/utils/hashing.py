"""Fingerprints of settings, rows and weights, from which checkpoint keys are made."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

import torch

from clforget.utils.dry_run import is_dry_run


def digest(*parts: Any) -> str:
    return digest_each(parts)


def digest_each(parts: Iterable[Any]) -> str:
    """A short hash of tensors, bytes and anything that JSON can hold, read one at a time."""
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, torch.Tensor):
            hasher.update(f"{part.dtype}{tuple(part.shape)}".encode())
            flat = (part.new_empty(0) if is_dry_run() else part).detach().contiguous().flatten().view(torch.uint8)
            hasher.update(len(flat).to_bytes(8))
            for piece in flat.split(2**20):  # copies, since torch cannot share memory that NumPy has seen
                hasher.update(piece.to("cpu", copy=True).numpy().data)
            continue
        content = part if isinstance(part, bytes) else json.dumps(part, sort_keys=True, default=repr).encode()
        hasher.update(len(content).to_bytes(8))
        hasher.update(content)
    return hasher.hexdigest()[:24]

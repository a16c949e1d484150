"""Fingerprints of settings, rows and weights, from which checkpoint keys are made."""

import hashlib
import inspect
import json
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch


def digest(*parts: Any) -> str:
    return digest_each(parts)


def digest_each(parts: Iterable[Any]) -> str:
    """A short hash of tensors, bytes and anything that JSON can hold, read one at a time."""
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, torch.Tensor):
            hasher.update(f"{part.dtype}{tuple(part.shape)}".encode())
            content = part.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data
        elif isinstance(part, bytes):
            content = memoryview(part)
        else:
            content = memoryview(json.dumps(part, sort_keys=True, default=repr).encode())
        hasher.update(len(content).to_bytes(8))
        hasher.update(content)
    return hasher.hexdigest()[:24]


def source_of(code: Callable[..., Any]) -> str:
    """A hash of the module that defines a class or a function, as it is on disk now."""
    try:
        return digest(inspect.getsource(sys.modules[code.__module__]))
    except (OSError, TypeError, KeyError, AttributeError):  # defined at a prompt or in a notebook
        return methods_of(code) if isinstance(code, type) else digest(_compiled(getattr(code, "__code__", None)))


def methods_of(cls: type) -> str:
    """A hash of what the methods of `cls` compute, wherever in a file they stand."""
    return digest(
        {name: _compiled(member.__code__) for name, member in vars(cls).items() if inspect.isfunction(member)}
    )


def _compiled(value: Any) -> Any:
    if inspect.iscode(value):
        return [value.co_code.hex(), value.co_names, [_compiled(constant) for constant in value.co_consts]]
    return sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)

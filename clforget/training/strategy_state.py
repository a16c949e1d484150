"""What strategies hold in the middle of a task, in `state` or in any other attribute, saved and put back.

A resumed task first gets ready as the broken one did, and so has the same objects under the same paths. Those are
filled in place, which keeps every reference to them good.
"""

from collections.abc import Iterator, Sequence
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from clforget.kinds.base import TaskKind
from clforget.strategy import Strategy
from clforget.tasks.task import Example, Task
from clforget.training.run import Run
from clforget.utils.sharding import is_sharded, local_shard, placed_like

PLAIN = (type(None), bool, int, float, str)
#: Training changes none of these.
INERT = (
    *(Task, TaskKind, Example, Strategy, Run, torch.device, torch.dtype),
    *(type, FunctionType, BuiltinFunctionType, MethodType, frozenset, range, bytes, PurePath),
)


class NotSerializable(Exception):
    """Its text names the attribute."""


class StrategyAttributes:
    """Made as a task's updates are about to start."""

    def __init__(self, strategies: Sequence[Strategy], run: Run) -> None:
        network = run._network
        weights = network.distinct_state()
        #: What is saved elsewhere, or never changes.
        self._given: dict[str, Any] = {
            **{f"module {path}": module for path, module in network.named_modules()},
            **{f"weight {name}": weight for name, weight in weights.items()},
            **{f"task {task.name}": task for task in run.tasks},
            "run": run,
        }
        self._given_paths = {id(value): path for path, value in self._given.items()}
        self._weight_paths = [f"weight {name}" for name in weights]
        for strategy in strategies:
            strategy.state  # noqa: B018  # it is made on first use
        self._roots = {strategy.name: vars(strategy) for strategy in strategies}
        self._found = {path: value for name, root in self._roots.items() for path, value in self._walk(name, root, ())}
        self._found_paths = {id(value): path for path, value in reversed(self._found.items())}

    def saved(self) -> dict[str, Any]:
        """As tensors, examples, numbers and text."""
        numbers: dict[int, int] = {}
        needed: list[str] = []
        # Found anew, since a weight may have been given other memory, and a new tensor may then have its old one.
        weights = {_memory(self._given[path]): path for path in self._weight_paths}

        def describe(value: Any, place: str) -> Any:
            if type(value) in PLAIN:
                return value
            if id(value) in self._given_paths:
                return {"given": self._given_paths[id(value)]}
            if id(value) in numbers:
                return {"again": numbers[id(value)]}
            numbers[id(value)] = len(numbers)
            path = self._found_paths.get(id(value))
            about: dict[str, Any] = {"number": numbers[id(value)], "path": path}
            if isinstance(value, Tensor) and _memory(value) not in weights:
                return about | {"tensor": value, "trains": value.requires_grad and value.is_leaf}
            if isinstance(value, Tensor) and value.is_set_to(self._given[weights[_memory(value)]]):
                return about | {"detached": weights[_memory(value)]}
            if isinstance(value, Example) and path is None:
                return about | {"example": value}
            if type(value) not in (dict, list, tuple):  # it cannot be made anew
                if path is None or not isinstance(value, (dict, list, tuple, Tensor, nn.Module, *INERT)):
                    raise NotSerializable(f"{place} holds a {type(value).__name__}")
                needed.append(path)
            about["items"] = [describe(item, f"{place}.{name}") for name, item in _parts(value)]
            if isinstance(value, dict):
                about["keys"] = [describe(key, place) for key in value]
            return about | {"type": type(value).__name__}

        return {"roots": [describe(root, name) for name, root in self._roots.items()], "needed": needed}

    def fits(self, saved: dict[str, Any]) -> bool:
        return all(path in self._found for path in saved["needed"])

    @torch.no_grad()
    def restore(self, saved: dict[str, Any]) -> None:
        made: dict[int, Any] = {}

        def build(about: Any) -> Any:
            if not isinstance(about, dict):
                return about
            if "number" not in about:
                return self._given[about["given"]] if "given" in about else made[about["again"]]
            value = self._found.get(about["path"])
            if "tensor" in about:
                value = _filled(value, about["tensor"].requires_grad_(about["trains"]))
            elif "items" not in about:
                value = about["example"] if "example" in about else self._given[about["detached"]].detach()
            elif about["type"] == "tuple":
                value = tuple(map(build, about["items"]))
            else:
                value = made[about["number"]] = ({} if "keys" in about else []) if value is None else value
                items = list(map(build, about["items"]))
                if isinstance(value, dict):
                    keys = list(map(build, about["keys"]))
                    value.clear()
                    for key, item in zip(keys, items, strict=True):  # a Counter's update would count them
                        value[key] = item
                elif isinstance(value, list):
                    value[:] = items
            made[about["number"]] = value
            return value

        for root in saved["roots"]:
            build(root)

    def _walk(self, path: str, value: Any, above: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
        if type(value) not in PLAIN and id(value) not in self._given_paths and id(value) not in above:
            yield path, value
            for name, part in _parts(value):
                yield from self._walk(f"{path}.{name}", part, (*above, id(value)))


def _parts(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, nn.Module):
        return list(value.state_dict(keep_vars=True).items())
    if isinstance(value, dict):
        return [(key if isinstance(key, str) else f"#{n}", item) for n, (key, item) in enumerate(value.items())]
    return list(enumerate(value)) if isinstance(value, list | tuple) else []


def _memory(tensor: Tensor) -> int:
    """Not its address: asking for that would copy a weight that is shared with the base model."""
    return local_shard(tensor).untyped_storage()._cdata


def _filled(found: Any, saved: Tensor) -> Tensor:
    if not isinstance(found, Tensor) or (found.shape, found.dtype) != (saved.shape, saved.dtype):
        return saved
    if is_sharded(found):
        return found.copy_(placed_like(saved, found))
    # One that has not changed may be the pre-trained model's own memory, which all runs read.
    return found if torch.equal(found, saved) else found.copy_(saved)

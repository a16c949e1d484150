"""After a model's last attention, each token is computed alone. So only those that a head reads need be."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from clforget.models.fast.switch import patches_enabled

#: With more of the positions read than this, picking them out costs what it saves.
MOST_READ = 0.9

#: The present pass's shortcut, which a block that is recomputed later must take again.
in_force: ContextVar[Callable[[], AbstractContextManager[Any]]] = ContextVar("shortcut", default=nullcontext)


def slots(read: np.ndarray, positions: int) -> np.ndarray:
    """For each position, where it is among those `read`. Any will do for the others."""
    places = np.zeros(positions, dtype=np.int64)
    places[read] = np.arange(len(read))
    return places


def is_watched(module: nn.Module) -> bool:
    """Whether a hook may be looking at what its layers compute, and so must see all of it."""
    return any(part._forward_hooks or part._forward_pre_hooks for part in module.modules())


@contextmanager
def only_where_read(trunk: Any, paths: tuple[str, str, str] | None, inputs: dict[str, Tensor]) -> Iterator[None]:
    """A block for one pass, whose last hidden state is right at the `summaries` and `reads` alone.

    `paths` are a family's `last_block`.
    """
    block = trunk.get_submodule(paths[0])[-1] if paths and "slots" in inputs and patches_enabled() else None
    read = len(inputs["summaries"]) + len(inputs["reads"])
    if paths is None or block is None or is_watched(block) or read > MOST_READ * len(inputs["slots"]):
        yield
        return
    with _taking(partial(_picking, block.get_submodule(paths[1]), block.get_submodule(paths[2]), inputs)):
        yield


def only_at_class_token(trunk: Any, blocks: str | None) -> AbstractContextManager[None]:
    """A block for one pass of an image model, whose last hidden state is right at the first token alone."""
    if blocks is None or not patches_enabled() or is_watched(block := trunk.get_submodule(blocks)[-1]):
        return nullcontext()
    # Adding the residual spreads the one token's answer over them all.
    return _taking(partial(block.mlp.register_forward_pre_hook, lambda _, arguments: arguments[0][:, :1]))


@contextmanager
def _taking(shortcut: Callable[[], AbstractContextManager[Any]]) -> Iterator[None]:
    token = in_force.set(shortcut)
    try:
        with shortcut():
            yield
    finally:
        in_force.reset(token)


@contextmanager
def _picking(first: nn.Module, last: nn.Module, inputs: dict[str, Tensor]) -> Iterator[None]:
    def pick(module: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        positions = torch.cat([inputs["summaries"], inputs["reads"]])
        return tuple(hidden.flatten(0, 1).index_select(0, positions)[None] for hidden in arguments)

    def put_back(module: nn.Module, arguments: Any, hidden: Tensor) -> Tensor:
        return hidden[0].index_select(0, inputs["slots"]).unflatten(0, inputs["input_ids"].shape)

    with first.register_forward_pre_hook(pick), last.register_forward_hook(put_back):
        yield

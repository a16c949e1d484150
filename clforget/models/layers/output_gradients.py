"""How much the model's answers depend on each output of a backbone's layers."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from clforget.models.network import Network
from clforget.tasks.task import Batch

if TYPE_CHECKING:
    from clforget.kinds.base import TaskKind


def output_gradients(network: Network, paths: Iterable[str], batch: Batch, kind: TaskKind) -> list[tuple[str, Tensor]]:
    """For each call of a layer that the answers depend on, the gradient of sampled answers' log-likelihood."""
    calls: list[tuple[str, Tensor]] = []

    def keep(path: str, layer: Any, inputs: Any, y: Tensor) -> Tensor:
        calls.append((path, y if y.requires_grad else y.detach().requires_grad_()))
        return calls[-1][1].clone()  # what follows may work in place

    with ExitStack() as hooks, torch.enable_grad(), network.without_dropout():
        for path in paths:
            hooks.enter_context(network.backbone.get_submodule(path).register_forward_hook(partial(keep, path)))
        output = network.extra_pass(batch, None)
        total = output.map_logits(lambda logits, _: kind.log_likelihood(logits, kind.sample(logits))).sum()
    if not calls or not total.requires_grad:
        return []
    gradients = torch.autograd.grad(total, [y for _, y in calls], allow_unused=True)
    return [(path, gradient) for (path, _), gradient in zip(calls, gradients, strict=True) if gradient is not None]

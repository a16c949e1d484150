"""One task's optimiser, with its schedule and clipping."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from clforget.models.network import Network
from clforget.tasks.config import TrainSettings
from clforget.training.ops.penalty import total_norm


class Rate(NamedTuple):
    lr: float
    weight_decay: float


class Optimizer:
    """Learning rates are tensors, filled in before an update, so that every update is the same computation."""

    def __init__(
        self, network: Network, own_rates: Mapping[nn.Parameter, Rate], settings: TrainSettings, updates: int
    ) -> None:
        self._settings = settings
        self._updates = updates
        self.weights = [weight for weight in network.parameters() if weight.requires_grad]
        backbone = set(network.backbone.parameters())
        by_rate = defaultdict(list)
        for weight in self.weights:
            by_rate[own_rates.get(weight) or _default_rate(weight, weight in backbone, settings)].append(weight)
        self._peaks = [rate.lr for rate in by_rate]
        groups: list[dict[str, Any]] = [
            {"params": weights, "lr": torch.tensor(lr, device=network.device), "weight_decay": decay}
            for (lr, decay), weights in by_rate.items()
        ]
        self._optimizer: torch.optim.Optimizer
        fused = network.device.type != "meta"
        if settings.optimizer == "sgd":
            self._optimizer = torch.optim.SGD(groups, momentum=settings.momentum, fused=fused)
            # The fused kernel fails when some weights have a momentum buffer and others, unused heads, have none.
            for weight in self.weights if settings.momentum else ():
                self._optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        else:
            adam = torch.optim.AdamW if settings.optimizer == "adamw" else torch.optim.Adam
            self._optimizer = adam(groups, fused=fused, capturable=network.device.type == "cuda")

    def set_lr(self, update: int) -> None:
        factor = rate_factor(update, self._updates, self._settings)
        for group, peak in zip(self._optimizer.param_groups, self._peaks, strict=True):
            group["lr"].fill_(peak * factor)

    def step(self) -> None:
        if self._settings.clip and (gradients := [w.grad for w in self.weights if w.grad is not None]):
            nn.utils.clip_grads_with_norm_(self.weights, self._settings.clip, total_norm(gradients))
        self._optimizer.step()

    def zero_grad(self) -> None:
        self._optimizer.zero_grad()

    def state_dict(self) -> list[dict[str, Any]]:
        return [self._optimizer.state.get(weight, {}) for weight in self.weights]

    def load_state_dict(self, saved: Sequence[Mapping[str, torch.Tensor]]) -> None:
        for weight, state in zip(self.weights, saved, strict=True):
            for name, value in state.items():  # the fused kernels need a moment to be laid out as its weight is
                moment = value.shape == weight.shape
                self._optimizer.state[weight][name] = torch.empty_like(weight).copy_(value) if moment else value


def rate_factor(update: int, updates: int, settings: TrainSettings) -> float:
    """The share of the peak rate at which `update`, counted from 0, is made. No update is spent at rate 0."""
    warmup = int(settings.warmup if settings.warmup >= 1 else settings.warmup * updates)
    if update < warmup:
        return (update + 1) / (warmup + 1)
    progress = (update - warmup) / (updates - warmup)
    decays = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2, "constant": 1.0}
    return decays[settings.schedule]


def _default_rate(weight: nn.Parameter, in_backbone: bool, settings: TrainSettings) -> Rate:
    lr = settings.lr if in_backbone else settings.head_lr
    decay = settings.weight_decay if in_backbone else settings.head_weight_decay
    return Rate(lr, decay if weight.ndim > 1 else 0.0)  # biases and norms' scales are not decayed

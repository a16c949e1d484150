"""Nullspace, our own method: steer each layer's update away from the inputs that earlier tasks use.

An update Δ changes a layer's outputs on inputs of covariance Σ by Tr(Δ Σ Δᵀ). So each layer trains Δ = B A P, where
P ∝ (I + damp · C)⁻¹ and C sums the earlier tasks' Σ. After a task, Δ is merged and its Σ joins C.
It is kin to OWM (Zeng et al., 2019), Adam-NSCL (Wang et al., 2021) and InfLoRA (Liang and Li, 2024).
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from clforget import Run, Strategy, Task, hookimpl, option

from ._layers import Wrapper, matrix, transposed

REFIT_RATE = 2e-3


class Projected(Wrapper):
    """W + B A P. Between tasks there is no P, and it is the layer alone."""

    def __init__(self, layer: Any, rank: int) -> None:
        super().__init__(layer)
        layer.weight.data = layer.weight.data.float()  # bf16 would round a merged update away
        outputs, inputs = matrix(layer).shape
        self.A = nn.Parameter(layer.weight.new_empty(rank, inputs))
        self.B = nn.Parameter(layer.weight.new_empty(outputs, rank))
        self.start_afresh()

    def start_afresh(self) -> None:
        nn.init.kaiming_uniform_(self.A, a=math.sqrt(5))  # as LoRA does
        nn.init.zeros_(self.B)
        self.P: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        if self.P is None:
            return self.layer(x)
        if self.convolves:
            return self.layer._conv_forward(x, self.weight + self.update(), self.layer.bias)
        return self.layer(x) + linear(linear(x, self.A @ self.P), self.B)

    def update(self) -> Tensor:
        """Δ, laid out as the layer's weight is."""
        delta = self.B @ (self.A @ self.P)  # type: ignore[operator]
        return delta.T if transposed(self.layer) else delta.view_as(self.weight)


class Nullspace(Strategy):
    """Train low-rank updates that avoid earlier tasks' inputs, and merge them. It keeps no examples."""

    name = "nullspace"
    replayable = True
    selects_weights = True
    resets_weights = True

    rank: int = option(32, "rank of each task's update", at_least=1)
    damp: float = option(10.0, "how firmly earlier inputs are avoided; 0 is the control", at_least=0)
    lr: float = option(2e-3, "learning rate of A and B", at_least=0)
    samples: int = option(512, "examples that each Σ is computed from", at_least=1)
    refit: int = option(100, "full-batch updates of a task's own output layer, after the task", at_least=0)
    targets: list[str] | str | None = option("all", 'layer names, or "all"; None is query and value')
    protect: str | None = option(None, "a reference set, treated as a task that came first")

    @property
    def references(self) -> list[str]:
        return [self.protect] if self.protect else []

    @hookimpl
    def adapt_model(self, run: Run) -> None:
        run.backbone.requires_grad_(False)
        self.layers = {path: Projected(layer, self.rank) for path, layer in run.target_layers(self.targets).items()}
        for path, layer in self.layers.items():
            run.backbone.set_submodule(path, layer)
        run.set_rate(run.trainable(head=False).values(), lr=self.lr)

    @hookimpl
    def before_task(self, run: Run) -> None:
        if self.protect and len(run.tasks) == 1:
            self.add_covariances(run, run.reference(self.protect, inputs_only=True))
        for paths, C in self.state.items():
            P = torch.cholesky_inverse(
                torch.linalg.cholesky(torch.eye(len(C), device=C.device) + self.damp * C.double())
            )
            P = (P * math.sqrt(len(P)) / P.norm()).float()  # its singular values have a mean square of 1
            for path in paths.split():
                self.layers[path].P = P
        for layer in self.layers.values():
            if layer.P is None:
                layer.P = torch.eye(layer.A.shape[1], device=run.device)

    @hookimpl
    def after_task(self, run: Run, task: Task) -> None:
        with torch.no_grad():
            for layer in self.layers.values():
                layer.weight.add_(layer.update())
                layer.start_afresh()
        self.add_covariances(run, task)
        if self.refit and task.has_task_id and sum(other.head == task.head for other in run.tasks) == 1:
            self.refit_head(run, task)

    def refit_head(self, run: Run, task: Task) -> None:
        """One task's updates are too few for a head with many labels. In joint training it gets all tasks'."""
        head = run.head(task)
        if head is None or not (weights := list(head.blocks.parameters())):
            return
        with torch.no_grad():
            batches = run.batches(task.train, 4 * task.settings.batch_size)
            pairs = [(head.body(run.forward(batch).representation), batch.targets) for batch in batches]
        features, targets = map(torch.cat, zip(*pairs, strict=True))
        optimizer = torch.optim.Adam(weights, lr=REFIT_RATE)
        for _ in range(self.refit):
            task.kind.losses(head.blocks[0](features), targets).mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    def add_covariances(self, run: Run, task: Task) -> None:
        examples = [task.train[index] for index in torch.randperm(len(task.train))[: self.samples].tolist()]
        sums: dict[str, Tensor] = {}
        for readers, x in run.layer_inputs(self.layers, examples):
            sums.setdefault(" ".join(readers), x.new_zeros(x.shape[1], x.shape[1])).addmm_(x.T, x)
        for paths, sigma in sums.items():
            self.state[paths] = self.state.get(paths, 0) + sigma / sigma.diagonal().mean().clamp_min(1e-30)


@hookimpl
def register_strategies(register: Callable[[type[Strategy]], None]) -> None:
    register(Nullspace)

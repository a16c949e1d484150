"""Nullspace, our own method: steer each layer's update away from the inputs and outputs that earlier tasks use.

An update Δ changes a task's answers by about Tr(Δ C Δᵀ G), with C = E[xxᵀ] over the layer's inputs and G = E[ggᵀ] over
the gradients at its outputs. So each layer trains Δ = Q B A P, where P ∝ (I + damp · C)⁻¹, Q is the same of G, and both
sum the earlier tasks. After a task, Δ is merged.
It is kin to OWM (Zeng et al., 2019), Adam-NSCL (Wang et al., 2021) and InfLoRA (Liang and Li, 2024).
"""

import math
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from clforget import Example, Run, Strategy, Task, UserError, hookimpl, option

from ._memory import shuffled
from ._projected import Projected

REFIT_RATE = 2e-3


class Nullspace(Strategy):
    """Train low-rank updates that avoid what earlier tasks use, and merge them. It keeps no examples."""

    name = "nullspace"
    checkpoint_version = 1
    protects = True
    replayable = True
    selects_weights = True
    resets_weights = True

    rank: int = option(32, "rank of each task's update", at_least=1)
    damp: float = option(1.0, "how firmly earlier inputs are avoided; 0 is the control", at_least=0, search=(0.03, 30))
    output_damp: float = option(10.0, "the same for earlier outputs, as a multiple of damp", at_least=0)
    lr: float = option(2e-3, "learning rate of A and B", at_least=0, search=(2e-4, 1e-2))
    samples: int = option(512, "examples that a task's C and G are computed from", at_least=1)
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
            self.add_inputs(run, run.reference(self.protect, inputs_only=True))
            with suppress(UserError):  # the model cannot answer it, as an encoder without its masked-token head
                self.add_gradients(run, run.reference(self.protect))
        for paths, C in self.state.get("C", {}).items():
            P = damper(C, self.damp)
            for path in paths.split():
                self.layers[path].P = P
        for path, G in self.state.get("G", {}).items():
            self.layers[path].Q = damper(G, self.output_damp * self.damp)
        for layer in self.layers.values():
            layer.active = True

    @hookimpl
    def after_task(self, run: Run, task: Task) -> None:
        with torch.no_grad():
            for layer in self.layers.values():
                layer.weight.add_(layer.update())
                layer.start_afresh()
        if self.refit and task.has_task_id and sum(other.head == task.head for other in run.tasks) == 1:
            self.refit_head(run, task)
        self.add_inputs(run, task)
        self.add_gradients(run, task)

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

    def add_inputs(self, run: Run, task: Task) -> None:
        add_moments(self.state.setdefault("C", {}), run.input_moments(self.layers, self.sample(task)))

    def add_gradients(self, run: Run, task: Task) -> None:
        if self.output_damp:
            add_moments(self.state.setdefault("G", {}), run.gradient_moments(self.layers, self.sample(task)))

    def sample(self, task: Task) -> list[Example]:
        return shuffled(task.train)[: self.samples]


def add_moments(totals: dict[str, Tensor], sums: dict[str, Tensor]) -> None:
    """Each total gains E[vvᵀ] over the mean of its diagonal, so that all tasks count alike."""
    for name, moment in sums.items():
        totals[name] = totals.get(name, 0) + moment / moment.diagonal().mean().clamp_min(1e-30)


def damper(moments: Tensor, damp: float) -> Tensor:
    """(I + damp · moments)⁻¹, scaled so that its singular values have a mean square of 1."""
    identity = torch.eye(len(moments), device=moments.device)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(identity + damp * moments.double()))
    return (inverse * math.sqrt(len(inverse)) / inverse.norm()).float()


@hookimpl
def register_strategies(register: Callable[[type[Strategy]], None]) -> None:
    register(Nullspace)

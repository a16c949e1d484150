"""Nullspace, our own method: steer each layer's update away from the inputs and outputs that earlier tasks use.

An update Δ changes a task's answers by about Tr(Δ C Δᵀ G), with C = E[xxᵀ] over the layer's inputs and G = E[ggᵀ] over
the gradients at its outputs. So each layer trains Δ = Q B A P, where P ∝ (I + damp · C)⁻¹, Q is the same of G, and both
sum the earlier tasks. After a task, Δ is frozen. A shared head rehearses on representations drawn for them.
It is kin to OWM (Zeng et al., 2019), Adam-NSCL (Wang et al., 2021) and InfLoRA (Liang and Li, 2024).

C and G are the factors of K-FAC (Martens and Grosse, 2015), with answers drawn from the model. A head with many
labels gets too few updates in one task, so its last layer gets `refit` more, on fixed features. For a shared head it
keeps each label's mean and one covariance, as SLCA does (Zhang et al., 2023). A plain module must name that head with
`head=`.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from clforget import Classification, Example, Regression, Run, Step, Strategy, Task, UserError, hookimpl, option

from ._moments import add_moments, damper, moments
from ._projected import Projected
from ._rehearsal import gaussians, rehearsal_loss, shares_a_head, summarised

REFIT_RATE = 2e-3
#: The representations that are drawn for a shared head, in a step and in an update of its refit.
STEP_DRAWS, REFIT_DRAWS = 64, 1024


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
    statistics_rank: int | None = option(256, "directions kept of a wider layer's C and G; None is all", at_least=1)
    refit: int = option(100, "further updates of the head alone, after each task", at_least=0)
    targets: list[str] | str | None = option("all", 'layer names, or "all"; None is query and value')
    protect: str | None = option(None, "a reference set, treated as a task that came first")
    shared_head: bool = option(True, "protect a shared head too; False is the control")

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
    def check_tasks(self, run: Run, tasks: Sequence[Task]) -> None:
        bare = [task for task in tasks if run.head(task) is not None and not shares_a_head(run, task)]
        if self.shared_head and len({frozenset(task.labels) for task in bare}) > 1:
            raise UserError("new classes need a head that it can protect. Name the module's last layer with head=.")

    @hookimpl
    def check_task(self, task: Task) -> None:
        if self.shared_head and task.head == "shared" and not isinstance(task.kind, Classification | Regression):
            raise UserError(f"it cannot protect a shared head for {task.kind.name}. Set shared_head=False.")

    @hookimpl
    def before_task(self, run: Run, task: Task) -> None:
        if self.protect and len(run.tasks) == 1:
            self.add_inputs(run, run.reference(self.protect, inputs_only=True))
            with suppress(UserError):  # the model cannot answer it, as an encoder without its masked-token head
                self.add_gradients(run, reference := run.reference(self.protect))
                if self.shared_head and shares_a_head(run, reference):
                    self.state["head"] = summarised({}, run, reference)
        self.earlier = gaussians(self.state["head"]) if "head" in self.state and shares_a_head(run, task) else {}
        for paths, C in self.state.get("C", {}).items():
            P = damper(C, self.damp)
            for path in paths.split():
                self.layers[path].P = P
        for path, G in self.state.get("G", {}).items():
            self.layers[path].Q = damper(G, self.output_damp * self.damp)
        for layer in self.layers.values():
            layer.active = True

    @hookimpl
    def extra_loss(self, step: Step) -> dict[str, Tensor] | None:
        return {"nullspace": rehearsal_loss(step.run, step.task, self.earlier, STEP_DRAWS)} if self.earlier else None

    @hookimpl
    def after_task(self, run: Run, task: Task) -> None:
        for layer in self.layers.values():
            layer.keep_update()
        if self.shared_head and shares_a_head(run, task):
            self.state["head"] = summarised(self.state.get("head", {}), run, task)
            if self.earlier:  # training weighed all earlier labels together like the few new ones
                source, weights = gaussians(self.state["head"]), run.trainable().items()
                head = [weight for name, weight in weights if name.startswith("heads.")]
                self.minimise(lambda: rehearsal_loss(run, task, source, REFIT_DRAWS), head)
        elif self.refit and task.has_task_id and sum(other.head == task.head for other in run.tasks) == 1:
            self.refit_head(run, task)
        self.add_inputs(run, task)
        self.add_gradients(run, task)

    def refit_head(self, run: Run, task: Task) -> None:
        """One task's updates are too few for a head with many labels. In joint training it gets all tasks'."""
        head = run.head(task)
        if head is None or not (weights := list(head.blocks.parameters())):
            return
        with torch.no_grad():
            outputs = map(run.forward, run.batches(task.train, 4 * task.settings.batch_size))
            pairs = [(head.body(output.read_by(task.kind)), output.targets) for output in outputs]
        features, targets = map(torch.cat, zip(*pairs, strict=True))
        self.minimise(lambda: task.kind.losses(head.blocks[0](features), targets).mean(), weights)

    def minimise(self, loss: Callable[[], Tensor], weights: Iterable[Tensor]) -> None:
        optimizer = torch.optim.Adam(weights, lr=REFIT_RATE)
        for _ in range(self.refit):
            loss().backward()
            optimizer.step()
            optimizer.zero_grad()

    def add_inputs(self, run: Run, task: Task) -> None:
        add_moments(self.state.setdefault("C", {}), run.input_moments(self.layers, self.sample(task), self.moments))

    def add_gradients(self, run: Run, task: Task) -> None:
        if self.output_damp:
            add_moments(
                self.state.setdefault("G", {}), run.gradient_moments(self.layers, self.sample(task), self.moments)
            )

    def moments(self, vectors: Tensor) -> Tensor:
        return moments(vectors, self.statistics_rank)

    def sample(self, task: Task) -> list[Example]:
        return [task.train[index] for index in torch.randperm(len(task.train))[: self.samples].tolist()]


@hookimpl
def register_strategies(register: Callable[[type[Strategy]], None]) -> None:
    register(Nullspace)

"""Analytic, our own method for new classes on one head. It keeps each class's mean and one covariance, and no example.

1. A LoRA draws each of a task's features towards its class's mean, by a softmax over the cosines with the task's means.
2. A linear map from the task's features before to those after moves the earlier classes' statistics along.
3. The head's last layer is solved by linear discriminant analysis, with its shrinkage and temperature cross-validated.

It is kin to streaming LDA (Hayes and Kanan, 2020) and to learnable drift compensation (Gomez-Villa et al., 2024).
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from clforget import Run, Step, Task, hookimpl, option

from ._discriminant import Statistics, drift
from ._solved_head import SolvesHead, features_of, straighten
from .lora import LoRA

FOLDS = 5
#: The shrinkage of the covariance, as rows for each feature, and the temperatures that are tried.
PRIORS = [0.1, 0.3, 1.0, 3.0, 10.0]
TEMPERATURES = [2 ** (step / 4) for step in range(-8, 41)]


class Analytic(SolvesHead, LoRA):
    """Adapt the backbone to each task, and solve the head from class statistics that follow it."""

    name = "analytic"
    checkpoint_version = 1
    anchored = True
    replayable = True

    targets: list[str] | str | None = option("all-linear", 'layer names, or "all"; None is query and value')
    scale: float = option(8.0, "what cosines are multiplied by in training", above=0, search=(2, 16))
    decay: float = option(1.0, "task t trains at lr / t^decay, since each moves all that came before", at_least=0)
    ridge: float = option(1.0, "penalty on the map that follows the features; more moves the statistics less", above=0)

    @hookimpl
    def before_task(self, run: Run, task: Task) -> None:
        head: Any = run.head(task)
        straighten(head)
        self.before, targets = features_of(run, task, self.rows(run, task))
        own = Statistics.of(self.before, targets, len(head.labels))
        self.is_absent = torch.ones_like(own.counts, dtype=torch.bool)
        self.is_absent[run.outputs(task)] = False
        self.centre = own.means[run.outputs(task)].mean(0).float()
        self.directions = normalize(own.means.float() - self.centre)
        run.set_rate(
            run.trainable(head=False).values(),
            lr=self.lr / len(run.tasks) ** self.decay,
            weight_decay=self.weight_decay,
        )
        self.fit = self.held_out_losses(task, head, targets)
        self.solve(head, own.merged(self.statistics(task)), self.fit)  # for early stopping to score

    @hookimpl
    def adjust_logits(self, step: Step) -> Tensor | None:
        """The earlier classes are left out. Pushing away from them would move them in ways that no new row shows."""
        if len(step.batch.heads) > 1:
            return None
        head: Any = step.run.head(step.task)
        cosines = normalize(head.body(step.representation) - self.centre) @ self.directions.T
        return (self.scale * cosines).masked_fill(
            self.is_absent.index_fill(0, step.batch.targets.long(), False), -torch.inf
        )

    @hookimpl
    def after_task(self, run: Run, task: Task) -> None:
        after, targets = features_of(run, task, self.rows(run, task))
        matrix, shift = drift(self.before, after, self.ridge)
        for earlier in {earlier.head: earlier for earlier in run.tasks}.values():
            head: Any = run.head(earlier)
            kept, fit = self.statistics(earlier), self.state.get(str(earlier.head), {}).get("fit")
            statistics = kept and kept.moved(matrix, shift)
            if earlier is task:
                statistics, fit = Statistics.of(after, targets, len(head.labels)).merged(statistics), self.fit
            assert statistics is not None
            self.state[str(earlier.head)] = {**statistics._asdict(), "fit": fit}
            self.solve(head, statistics, fit)

    def statistics(self, task: Task) -> Statistics | None:
        kept = self.state.get(str(task.head))
        return Statistics(*(kept[name] for name in Statistics._fields)) if kept else None

    def held_out_losses(self, task: Task, head: Any, targets: Tensor) -> Tensor:
        """[priors, temperatures], of rows that neither head nor backbone has seen. Earlier tasks' count less."""
        earlier, classes = self.statistics(task), len(head.labels)
        fit = (
            self.state[str(task.head)]["fit"] / 2 if earlier else self.before.new_zeros(len(PRIORS), len(TEMPERATURES))
        )
        folds = targets.argsort(stable=True).argsort() % FOLDS
        # As in Platt's scaling, rows that are all answered rightly do not prove that the next will be.
        loss = partial(cross_entropy, label_smoothing=1 / (len(targets) + 2), reduction="sum")
        for held in (folds == fold for fold in range(min(FOLDS, len(targets)))):
            rest = Statistics.of(self.before[~held], targets[~held], classes).merged(earlier)
            known = rest.counts > 0
            for row, prior in enumerate(PRIORS if (held := held & known[targets]).any() else ()):
                weight, bias = rest.last_layer(prior, bias=head.blocks[0].bias is not None)
                logits, right = (self.before[held] @ weight.T + bias)[:, known], known.cumsum(0)[targets[held]] - 1
                fit[row] += torch.stack([loss(logits / temperature, right) for temperature in TEMPERATURES])
        return fit

    def solve(self, head: Any, statistics: Statistics, fit: Tensor) -> None:
        row, column = divmod(int(fit.argmin()), len(TEMPERATURES))
        prior, temperature = (PRIORS[row], TEMPERATURES[column]) if fit.any() else (1.0, 1.0)
        weight, bias = statistics.last_layer(prior, bias=head.blocks[0].bias is not None)
        head.set_output_layer(weight / temperature, bias / temperature)


@hookimpl
def register_strategies(register: Callable[[type[LoRA]], None]) -> None:
    register(Analytic)

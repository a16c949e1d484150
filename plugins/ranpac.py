"""RanPAC (McDonnell et al., 2023): a ridge head on random projections of features that stay fixed after the first task.

With H = ReLU(f R), a head sums G = HᵀH and C = HᵀY over its tasks, and its weights are (G + λ I)⁻¹ C   (Eq. 5).
Sums forget nothing, so the head is that of all the data at once.

R has 2,000 columns, where the paper has 10,000. The paper's first task trains an adapter: write `lora+ranpac`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot, pad

from clforget import Classification, Example, Regression, Run, Strategy, Task, UserError, hookimpl, option

#: The values of λ that are tried, as multiples of the mean of G's diagonal.
PENALTIES = [10.0**power for power in range(3, -5, -1)]


class RanPAC(Strategy):
    """Train on the first task alone, and solve every head in closed form on random features."""

    name = "ranpac"
    checkpoint_version = 1
    protects = True
    trains_later_tasks = False
    replayable = True
    anchored = True

    features: int | None = option(
        2000, "M, the width of H; sums take 8 M² bytes. None is the standard head's layer, which exports", at_least=1
    )

    @hookimpl
    def adapt_model(self, run: Run) -> None:
        if self.features is None:
            return
        projection = nn.Linear(run.representation_size, self.features, bias=False).requires_grad_(False)
        nn.init.normal_(projection.weight, std=self.features**-0.5)
        run.replace_heads(nn.Sequential(projection, nn.ReLU()), self.features)

    @hookimpl
    def check_task(self, task: Task) -> None:
        if task.uses_pretrained_head:
            raise UserError(f"it solves a new head, and in {task.kind.name} the model's pre-trained head answers.")
        if not isinstance(task.kind, Classification | Regression):
            raise UserError(f"it solves for one class or one number, and {task.kind.name} has other targets.")

    @hookimpl
    def before_task(self, run: Run, task: Task) -> None:
        if self.features is None and str(task.head) not in self.state:
            head: Any = run.head(task)
            if not (hidden := [layer for layer in head.body.modules() if isinstance(layer, nn.Linear)]):
                raise UserError("this model's standard head has no hidden layer. Give features a number.")
            for layer in hidden:
                nn.init.normal_(layer.requires_grad_(False).weight, std=layer.in_features**-0.5)

    @hookimpl
    def task_examples(self, run: Run, examples: Sequence[Example]) -> Sequence[Example]:
        return examples if len(run.tasks) == 1 else []

    @hookimpl
    @torch.no_grad()
    def after_task(self, run: Run, task: Task) -> None:
        head: Any = run.head(task)
        width, M = len(head.labels), head.blocks[0].in_features

        def sums(rows: Tensor) -> tuple[Tensor, Tensor]:
            G, C = (torch.zeros(M, n, dtype=torch.float64, device=run.device) for n in (M, width))
            for batch in run.batches([task.train[row] for row in rows.tolist()], 4 * task.settings.batch_size):
                H = head.body(run.forward(batch).representation).double()
                Y = one_hot(batch.targets.long(), width) if task.classes else batch.targets[:, None]
                G.addmm_(H.T, H)
                C.addmm_(H.T, Y.double())
            return G, C

        held_out, rest = torch.randperm(len(task.train)).tensor_split([len(task.train) // 5])
        (G_held, C_held), (G, C) = sums(held_out), sums(rest)
        if earlier := self.state.get(str(task.head)):
            G, C = G + earlier["G"], C + pad(earlier["C"], (0, width - earlier["C"].shape[1]))

        def held_out_error(penalty: float) -> float:
            W = ridge(G, C, penalty)
            return float((W * (G_held @ W - 2 * C_held)).sum())  # ‖H W − Y‖², less the constant ‖Y‖²

        scale = float(G.diagonal().mean()) or 1.0
        penalty = min((scale * multiple for multiple in PENALTIES), key=held_out_error) if len(held_out) else scale
        self.state[str(task.head)] = {"G": G + G_held, "C": C + C_held, "penalty": penalty}
        head.set_output_layer(ridge(G + G_held, C + C_held, penalty).T)


def ridge(G: Tensor, C: Tensor, penalty: float) -> Tensor:
    return torch.cholesky_solve(C, torch.linalg.cholesky(G + penalty * torch.eye(len(G), device=G.device)))


@hookimpl
def register_strategies(register: Callable[[type[Strategy]], None]) -> None:
    register(RanPAC)

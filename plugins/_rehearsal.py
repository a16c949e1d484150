"""What `nullspace` keeps of a shared head's tasks, in place of their examples.

A row is a representation with its target as a last column. Each label of each task has a mean row, and all share one
covariance, so that rows can be drawn again, as in SLCA (Zhang et al., 2023). A regression's rows make one group.
"""

from typing import Any

import torch
from torch import Tensor

from clforget import Run, Task

#: The share of the mean variance that is added in every direction, since few rows leave some directions empty.
SHRINKAGE = 0.1


@torch.no_grad()
def summarised(earlier: dict[str, Tensor], run: Run, task: Task) -> dict[str, Tensor]:
    """The summary of the `earlier` tasks and of one more."""
    outputs = map(run.forward, run.batches(task.train, 4 * task.settings.batch_size))
    rows = torch.cat([torch.column_stack([output.representation, output.targets]) for output in outputs]).double()
    _, groups, counts = (rows[:, -1] * bool(task.classes)).unique(return_inverse=True, return_counts=True)
    means = rows.new_zeros(len(counts), rows.shape[1]).index_add(0, groups, rows) / counts[:, None]
    deviations = rows - means[groups]
    own = {"means": means.float(), "counts": counts}
    together = {name: torch.cat([earlier[name], part]) for name, part in own.items()} if earlier else own
    return {**together, "scatter": earlier.get("scatter", 0) + deviations.T @ deviations}


def gaussians(summary: dict[str, Tensor]) -> dict[str, Tensor]:
    """A summary in the form that `rehearsal_loss` draws from, with each group as frequent as it was."""
    counts = summary["counts"]
    covariance = summary["scatter"] / (counts.sum() - len(counts)).clamp_min(1)
    of_representation = covariance.diagonal()[:-1]
    of_representation += SHRINKAGE * of_representation.mean()
    variances, axes = torch.linalg.eigh(covariance)
    root = (axes * variances.clamp_min(0).sqrt()) @ axes.T
    return {"means": summary["means"], "groups": torch.repeat_interleave(counts), "root": root.float()}


def rehearsal_loss(run: Run, task: Task, source: dict[str, Tensor], count: int) -> Tensor:
    """The loss of the task's head on `count` rows that are drawn afresh."""
    head: Any = run.head(task)
    means = source["means"][source["groups"][torch.randint(len(source["groups"]), (count,), device=run.device)]]
    rows = means + torch.randn_like(means) @ source["root"]
    return task.kind.losses(head(rows[:, :-1]), (means if task.classes else rows)[:, -1]).mean()


def shares_a_head(run: Run, task: Task) -> bool:
    """One with weights, which a plain module's has only if its last layer is named."""
    head = run.head(task)
    return task.head == "shared" and head is not None and any(weight.requires_grad for weight in head.parameters())

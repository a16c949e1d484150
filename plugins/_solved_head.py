"""A standard head whose last layer is solved for, and not trained. It is then exported like any other."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from clforget import Classification, Example, Run, Strategy, Task, UserError, hookimpl, option

#: tanh is all but linear for inputs this much smaller, and ReLU and GELU for inputs this much higher.
TANH_SCALE, RELU_OFFSET = 0.02, 8.0


class SolvesHead(Strategy):
    """A strategy that solves the last layer anew from what it keeps of each class."""

    name = "solves_head"  # never registered; its version goes into checkpoints' keys under this name
    checkpoint_version = 1
    protects = True
    reads_references_once = True

    protect: str | None = option(None, "a reference set with rows of the classes that the model's head came with")

    @property
    def references(self) -> list[str]:
        return [self.protect] if self.protect else []

    @hookimpl
    def check_task(self, run: Run, task: Task) -> None:
        if task.uses_pretrained_head:
            raise UserError(f"it solves a new head, and in {task.kind.name} the model's pre-trained head answers.")
        if not isinstance(task.kind, Classification):
            raise UserError(f"it solves for one class an example, and {task.kind.name} has other targets.")
        if (head := run.head(task)) and not all(isinstance(block, nn.Linear) for block in head.blocks):
            raise UserError("it solves for the module's last layer, which must be linear. Name it with head=.")

    @hookimpl
    def check_tasks(self, run: Run, tasks: Sequence[Task]) -> None:
        """It would lose any class that the head came with and that has no rows."""
        head = run.head(first := tasks[0])
        if head is None or not head.came_with or first.has_task_id or run.model_kind == "plain":
            return
        labels = {*first.labels, *(row.target for row in self.protected_rows(run, first))}
        known = head.outputs(list(labels)).values()
        if lost := [label for output, label in enumerate(head.labels[: head.came_with]) if output not in known]:
            raise UserError(
                f"it needs a few rows of each class that the model's head came with, and {lost[0]!r} has none. "
                "List them under references, and name that in protect=."
            )

    def protected_rows(self, run: Run, task: Task) -> list[Example]:
        """The reference's rows, which stand for the classes that the head came with."""
        references = [run.reference(name) for name in self.references]
        if any(reference.head != task.head for reference in references):
            raise UserError("protect takes rows of the classes that the model's head came with, under heads: shared.")
        return [example for reference in references for example in reference.train]

    def rows(self, run: Run, task: Task) -> list[Example]:
        """The task's, and in the first task the reference's too."""
        return [*([] if self.state else self.protected_rows(run, task)), *task.train]


@torch.no_grad()
def straighten(head: Any) -> None:
    """Freeze the head, and have its hidden layer, such as BERT's pooler, pass the representation on.

    Untrained, that layer would only lose some of it. One that came trained with the model's classifier stays.
    """
    head.requires_grad_(False)
    layers = list(head.body.modules())
    for layer, following in zip(layers, [*layers[1:], None], strict=True):
        if isinstance(layer, nn.Dropout):
            layer.p = 0.0
        if isinstance(layer, nn.Linear) and layer.bias is not None and not head.came_with:
            saturates = isinstance(following, nn.Tanh)
            nn.init.eye_(layer.weight).mul_(TANH_SCALE if saturates else 1.0)
            layer.bias.fill_(0.0 if saturates else RELU_OFFSET)


@torch.no_grad()
def features_of(run: Run, task: Task, examples: Sequence[Example]) -> tuple[Tensor, Tensor]:
    """What the last layer of the task's head reads of each example, and the example's output there."""
    head: Any = run.head(task)
    batches = run.batches(examples, 4 * task.settings.batch_size)
    pairs = [(head.body(run.forward(batch).representation), batch.targets) for batch in batches]
    features, targets = map(torch.cat, zip(*pairs, strict=True))
    return features.double(), targets.long()

"""The nearest class mean on a frozen backbone, as in SimpleCIL (Zhou et al., 2024).

A class's score is the cosine between the representation and the mean of that class's training rows.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.functional import normalize, pad

from clforget import Example, Run, Strategy, Task, hookimpl

from ._solved_head import SolvesHead, features_of, straighten

#: A logit is about this many times its cosine.
SCALE = 16.0


class NCM(SolvesHead):
    """Train nothing, and answer with the class whose mean is nearest."""

    name = "ncm"
    checkpoint_version = 1
    selects_weights = True
    trains_later_tasks = False
    replayable = True

    @hookimpl
    def adapt_model(self, run: Run) -> None:
        run.backbone.requires_grad_(False)

    @hookimpl
    def task_examples(self) -> Sequence[Example]:
        return []

    @hookimpl
    @torch.no_grad()
    def after_task(self, run: Run, task: Task) -> None:
        head: Any = run.head(task)
        straighten(head)
        earlier = self.state.get(str(task.head))
        features, outputs = features_of(run, task, self.rows(run, task))
        # The head's hidden layer may move the origin, from which angles are measured.
        origin = head.body(torch.zeros(1, run.representation_size, device=run.device))[0].double()
        sums = features.new_zeros(len(head.labels), len(origin)).index_add(0, outputs, features - origin)
        if earlier:
            sums += pad(earlier["sums"], (0, 0, 0, len(sums) - len(earlier["sums"])))
        self.state[str(task.head)] = {"sums": sums}
        weight = SCALE * normalize(sums) / (features - origin).norm(dim=1).mean()
        head.set_output_layer(weight, -weight @ origin)


@hookimpl
def register_strategies(register: Callable[[type[Strategy]], None]) -> None:
    register(NCM)

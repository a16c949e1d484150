"""The base model's similarities, distilled as ZSCL does for CLIP (Zheng et al., 2023).

Each text of a batch has a softmax over its cosines with the others. The loss gains λ KL(p_base ‖ p).

The paper also averages weights, as `wise_ft` does.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from clforget import Example, Run, Step, Strategy, Task, TextEmbedding, UserError, hookimpl, option


class ZSCL(Strategy):
    """Keep texts as alike as the base model found them."""

    name = "zscl"
    checkpoint_version = 1
    acts_on = "backbone"
    replayable = True
    anchored = True

    strength: float = option(1.0, "λ", at_least=0, search=(0.1, 30))
    scale: float = option(20.0, "what cosines are multiplied by", above=0)
    protect: str | None = option(None, "a reference set of texts; None distils on the task's own")
    per_batch: int = option(16, "rows of the reference set in each step", at_least=3)

    @property
    def references(self) -> list[str]:
        return [self.protect] if self.protect else []

    @hookimpl
    def check_task(self, task: Task) -> None:
        if not isinstance(task.kind, TextEmbedding):
            raise UserError(f"it keeps the similarities of text-embedding, and this is {task.kind.name}.")

    @hookimpl
    def before_task(self, run: Run) -> None:
        if "base" not in self.state:
            self.state["base"] = run.snapshot()

    @hookimpl
    def batch_examples(self, run: Run) -> None:
        if self.protect:
            rows: Sequence[Example] = run.reference(self.protect, inputs_only=True).train
            drawn = [rows[row] for row in torch.randperm(len(rows))[: self.per_batch].tolist()]
            run.bring(self.name, run.for_own_head(drawn, run.tasks[-1]))

    @hookimpl
    def extra_loss(self, step: Step) -> dict[str, Tensor]:
        batch, kind = step.brought(self.name), step.task.kind
        assert isinstance(kind, TextEmbedding)
        with torch.no_grad():
            base = step.forward(batch, weights=self.state["base"], dropout=False)
        now = step.output if batch is None else step.forward(batch)
        taught, texts = (kind.embeddings(output.logits).flatten(0, 1) for output in (base, now))
        present = taught.any(1)
        hidden = ~present | torch.eye(len(texts), dtype=torch.bool, device=texts.device)
        log_p, log_q = ((self.scale * z @ z.T).masked_fill(hidden, -1e4).log_softmax(1) for z in (taught, texts))
        return {"zscl": self.strength * ((log_p.exp() * (log_p - log_q)).sum(1) * present).sum() / present.sum()}


@hookimpl
def register_strategies(register: Callable[[type[Strategy]], None]) -> None:
    register(ZSCL)

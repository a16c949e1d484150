"""One update in clforget's own loop: the forward and backward passes, the strategies' hooks and the optimiser."""

from collections.abc import Sequence

from torch import Tensor

from clforget.tasks.task import Batch
from clforget.training.optimizer import Optimizer
from clforget.training.session import Session


def update(session: Session, optimizer: Optimizer, batches: Sequence[Batch]) -> dict[str, Tensor]:
    """Returns its loss terms. It can be a CUDA graph: nothing here reads from the device, or branches on a value."""
    terms: dict[str, Tensor] = {}
    total = sum(batch.total_weight for batch in batches)
    for batch in batches:
        step = None  # so that the last micro-batch's activations are gone before the next are made
        step = session.make_step(session.network(batch), batch.total_weight / total, terms)
        session.backward(step)
    assert step is not None
    session.before_update(step)
    optimizer.step()
    session.after_update(step)
    optimizer.zero_grad()
    return terms

"""How many times the mean loss of an update a trainer's gradient is of.

A `Trainer` leaves it to the model to divide by the number of labels in an update. Many, such as BERT's classifier, do
not, so the trainer sums their micro-batches and processes. A strength must mean the same beside that sum.
"""

from collections.abc import Mapping
from typing import Any

import torch

from clforget.integrations.protection.trainer_settings import loss_owner
from clforget.models.live.base import evaluating
from clforget.utils.rng import RngStream, seeded
from clforget.utils.sharding import reshard


class LossScale:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        #: Whether the loss ignores the count, and what it is then multiplied by for the processes.
        self._found: tuple[bool, int] | None = None

    def of(self, batches: list[Mapping[str, Any]], count: Any) -> int:
        """`count` is the trainer's `num_items_in_batch`."""
        trainer = self._trainer
        is_plain = len(batches) == trainer.args.world_size == 1 or loss_owner(trainer).__name__ == "SFTTrainer"
        if is_plain or not batches or (count is None and trainer.compute_loss_func is None):
            return 1
        ignores_count, processes = self._found = self._found or self._try(batches[0], count)
        is_summed = ignores_count and getattr(trainer, "loss_is_scaled_for_ga", None) is None
        return processes * (len(batches) if is_summed else 1)

    @torch.no_grad()
    def _try(self, batch: Mapping[str, Any], count: Any) -> tuple[bool, int]:
        trainer = self._trainer

        def loss(count: Any) -> float:
            with seeded(0), RngStream("trial", device=trainer.args.device).active(), evaluating(trainer.model):
                inputs = trainer._prepare_inputs(dict(batch))
                return float(trainer.compute_loss(trainer.model, inputs, num_items_in_batch=count).mean())

        if count is None:
            return True, 1
        given, doubled = abs(loss(count)), abs(loss(2 * count))
        ignores_count = doubled > 0.75 * given
        # Every process makes the same passes. A loss function of the user's own may not take None.
        alone = 0.0 if trainer.compute_loss_func else abs(loss(None))
        multiplied = ignores_count and trainer.args.average_tokens_across_devices and given > 1.5 * alone
        reshard(trainer.model)
        # A process whose batch has no label cannot tell.
        votes = trainer.accelerator.gather(
            torch.tensor([[ignores_count, multiplied]], device=trainer.args.device).int()
        )
        return bool(votes[:, 0].any()), trainer.args.world_size if votes[:, 1].any() else 1

"""A micro-batch of a user's loop, as strategies see it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from clforget.integrations.protection.batches import Rows
from clforget.models.output import Output
from clforget.tasks.task import Batch, Example
from clforget.training.loop_backend import LoopBackend
from clforget.training.run import Run
from clforget.training.step import Step
from clforget.utils import distributed


@dataclass
class Contents:
    """What a micro-batch has on all processes together."""

    #: This process's rows.
    own: Rows
    #: The user's examples.
    given: Sequence[Example]
    #: Where this process's rows are among those.
    shard: range
    #: As the strategies left them.
    examples: Sequence[Example]
    brought: dict[str, Sequence[Example]] = field(default_factory=dict)

    @property
    def added(self) -> Sequence[Example] | None:
        """The examples that follow the user's. None if those were not left as they were."""
        kept = list(self.examples[: len(self.given)]) == list(self.given)
        return list(self.examples[len(self.given) :]) if kept else None


@dataclass
class MicroBatch:
    #: It is called only if a strategy asks, so a penalty on the weights reads no batch.
    read: Callable[[], Contents]
    #: Its share of the update.
    share: float
    #: The share of the update that the user's own examples have, beside those that strategies added.
    own_share: float = 1.0

    @cached_property
    def contents(self) -> Contents:
        return self.read()


class ExternalStep(Step):
    """Its `output` is made when first read. If it can, it runs the head alone, on the states of the user's pass."""

    def __init__(
        self,
        run: Run,
        backend: LoopBackend,
        micro_batch: MicroBatch,
        states: Sequence[Tensor],
        terms: dict[str, Tensor],
        *,
        shards_brought: bool,
    ) -> None:
        super().__init__(run, backend, None, micro_batch.share, terms)
        self._micro_batch, self._states, self._shards_brought = micro_batch, states, shards_brought

    @cached_property
    def batch(self) -> Batch:
        contents, network = self._micro_batch.contents, self.run._network
        shard = None
        if distributed.world_size() > 1 and contents.added == []:
            shard = list(contents.shard) or [len(contents.examples)]
        batch = network.collate(contents.examples, pack=False, sharded=True, shard=shard)
        return replace(batch, brought=self._brought)

    def brought(self, name: str) -> Batch | None:
        return self._brought.get(name)

    def _first_pass(self) -> Output:
        contents, network = self._micro_batch.contents, self.run._network
        model: Any = network.pretrained
        fits = [tuple(part.shape[:-1]) for part in self._states] == contents.own.shapes
        if not (fits and contents.own.rows and contents.added == []):
            return network(self.batch)
        positions = torch.from_numpy(np.concatenate([row.positions for row in contents.own.rows]))
        with model.reusing(self.batch.inputs, self._states, positions.to(self._states[0].device)):
            return network(self.batch)

    @cached_property
    def _brought(self) -> dict[str, Batch]:
        further, collate = self._micro_batch.contents.brought, self.run._network.collate
        return {name: collate(examples, sharded=self._shards_brought) for name, examples in further.items()}

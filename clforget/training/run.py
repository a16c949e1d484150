"""What a strategy can see of, and do to, the run that it is part of."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from clforget.errors import unknown
from clforget.models.network import Network
from clforget.models.output import Output
from clforget.models.targets import find_targets, fused_outputs
from clforget.tasks.task import SHARED_HEAD, Batch, Example, Task
from clforget.training.optimizer import Rate
from clforget.training.per_example import mean_gradient_power
from clforget.training.references import fit_head


class Run:
    """One strategy's way through the tasks, with one seed. Weights go by the same names in every method."""

    def __init__(self, network: Network, references: Sequence[Task] = ()) -> None:
        self._network = network
        self._references = {reference.name: reference for reference in references}
        self._initial: dict[str, Tensor] = {}
        self._rates: dict[nn.Parameter, Rate] = {}
        #: The tasks begun so far, the current one last. Later ones are hidden, so nothing can depend on them.
        self.tasks: list[Task] = []

    @property
    def device(self) -> torch.device:
        return self._network.device

    @property
    def backbone(self) -> nn.Module:
        """The model without its heads, for `adapt_model` to change in place."""
        return self._network.backbone

    @property
    def representation_size(self) -> int:
        return self._network.pretrained.representation_size

    def trainable(self, *, head: bool = True) -> dict[str, nn.Parameter]:
        """The weights that train and that tasks share: the backbone's and, with `head`, a shared head's."""
        weights = dict(self.backbone.named_parameters("backbone"))
        if head and any(task.head == SHARED_HEAD for task in self.tasks):
            weights.update(self._network.heads[SHARED_HEAD].named_parameters(f"heads.{SHARED_HEAD}"))
        return {name: weight for name, weight in weights.items() if weight.requires_grad}

    def initial_weights(self) -> Mapping[str, Tensor]:
        """Every weight as it was before it first trained, on the CPU. Read them; never change them."""
        return self._initial

    def restart(self) -> None:
        """Set the backbone, its adapters and the heads back to their initial weights."""
        self._network.load_distinct_state(self._initial)

    def reference(self, name: str) -> Task:
        """One of the reference sets that the strategy's `references` names, with its examples in `train`.

        If it has labels or numbers as targets, its head is fitted to the model as it came, and never trains.
        """
        if name not in self._references:
            raise unknown("reference", name, self._references)
        reference, network = self._references[name], self._network
        if reference.head and not reference.kind.own_head(name) and reference.head not in network.fixed_heads:
            network.fixed_heads[reference.head] = fit_head(network.pretrained, reference, self.device)
        return reference

    def target_layers(self, targets: str | Sequence[str] | None = None) -> dict[str, nn.Module]:
        """The layers for an adapter, by their path in the backbone.

        None means the query and value projections or, in a model without attention, every linear layer and
        convolution. "all" is every linear layer. A list gives the ends of paths, such as `output.dense`.
        """
        return find_targets(self.backbone, targets, self._network.pretrained.head_paths)

    def fused_outputs(self, path: str) -> dict[str, Tensor]:
        """If one layer computes the "query", "key" and "value", the positions of each among its outputs."""
        return fused_outputs(self.backbone, path)

    def set_rate(self, weights: Iterable[nn.Parameter], *, lr: float, weight_decay: float = 0.0) -> None:
        """Train `weights` at their own rate, in place of `train.lr` and `train.weight_decay`."""
        self._rates.update(dict.fromkeys(weights, Rate(lr, weight_decay)))

    def add_module(self, name: str, module: nn.Module) -> None:
        """In `adapt_model`: have a module of the strategy's own trained like a head, and checkpointed."""
        self._network.auxiliary[name] = module.to(self.device)

    def batches(self, examples: Sequence[Example], size: int) -> Iterator[Batch]:
        """`examples`, of references and of any tasks begun so far, in their order."""
        for start in range(0, len(examples), size):
            yield self._network.collate(examples[start : start + size])

    def forward(self, batch: Batch, weights: Mapping[str, Tensor] | None = None) -> Output:
        """A pass with `weights` in place of the model's own. Dropout is on only in the hooks that get a step."""
        return self._network.extra_pass(batch, weights)

    def mean_gradient_power(
        self, examples: Sequence[Example], objective: Callable[[Output], Tensor], power: float = 2
    ) -> dict[str, Tensor]:
        """For each of `trainable()`, the mean over examples of |one example's gradient|^power, without dropout.

        `objective` gives one value for each row of the logits; an example's target tokens are summed. If it gives
        several, [rows, terms], their powers are summed.
        """
        return mean_gradient_power(self._network, self.trainable(), examples, objective, power)

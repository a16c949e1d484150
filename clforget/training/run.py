"""What a strategy can see of, and do to, the run that it is part of."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from clforget.errors import UserError, unknown
from clforget.models.base import ModelKind
from clforget.models.head import Head
from clforget.models.layers.inputs import as_rows, received
from clforget.models.layers.merge_adapters import adapted, merged_weight
from clforget.models.layers.output_gradients import output_gradients
from clforget.models.layers.target_modules import CONVOLUTIONS, adaptable, find_targets, fused_outputs
from clforget.models.network import Network
from clforget.models.output import Output
from clforget.tasks.config import TrainSettings
from clforget.tasks.task import SELF, SHARED_HEAD, Batch, Example, Task
from clforget.training.initial_weights import InitialWeights
from clforget.training.ops.covariance import Statistic, add_products, of_all_processes, own_chunks
from clforget.training.ops.per_sample_gradients import mean_gradient_power
from clforget.training.ops.reference_head import fit_head, on_shared_head
from clforget.training.optimizer import Rate
from clforget.training.sampler import answered_by_base_model, self_written
from clforget.utils import distributed

#: The examples in the reference "self".
SELF_WRITTEN = 256


class Run:
    """One strategy's way through the tasks, with one seed. Weights go by the same names in every method."""

    def __init__(self, network: Network, references: Sequence[Task] = (), *, mergeable: bool = True) -> None:
        self._network = network
        self._references = {reference.name: reference for reference in references}
        self._sharing = {r.name: shared for r in references if (shared := on_shared_head(network.pretrained, r))}
        self._answered: dict[str, Task] = {}
        self._initial = InitialWeights(network)
        self._rates: dict[nn.Parameter, Rate] = {}
        self._came_with = set(network.parameters())
        self._layers = adaptable(network.backbone, network.pretrained.head_paths)
        self._brought: dict[str, Sequence[Example]] = {}
        #: The tasks begun so far, the current one last. Later ones are hidden, so nothing can depend on them.
        self.tasks: list[Task] = []
        #: Whether `merged_weights` can be had.
        self.mergeable = mergeable

    @property
    def device(self) -> torch.device:
        """Where the model and the batches are."""
        return self._network.device

    @property
    def backbone(self) -> nn.Module:
        """The model without its heads, for `adapt_model` to change in place."""
        return self._network.backbone

    @property
    def model_kind(self) -> ModelKind:
        """One of "text-encoder", "image", "causal", "encoder-decoder", "dual-encoder", or "plain" for any other."""
        return self._network.pretrained.kind

    @property
    def representation_size(self) -> int:
        """The width of what a head reads."""
        return self._network.pretrained.representation_size

    def trainable(self, *, head: bool = True) -> dict[str, nn.Parameter]:
        """The weights that train and that tasks share: the backbone's and, with `head`, a shared head's."""
        weights = dict(self.backbone.named_parameters("backbone"))
        shared = [*self.tasks, *self._sharing.values()]
        if head and any(task.head == SHARED_HEAD for task in shared):
            weights.update(self._network.heads[SHARED_HEAD].named_parameters(f"heads.{SHARED_HEAD}"))
        return {name: weight for name, weight in weights.items() if weight.requires_grad}

    def initial_weights(self) -> Mapping[str, Tensor]:
        """Every weight as it was before it first trained, on the CPU. Read them; never change them."""
        self._initial.add_new()
        return self._initial

    def snapshot(self) -> dict[str, Tensor]:
        """Copies of all that training can change in the backbone, running statistics too, for `forward`."""
        norms = [
            (path, norm) for path, norm in self.backbone.named_modules(prefix="backbone") if isinstance(norm, _NormBase)
        ]
        statistics = {name: statistic for path, norm in norms for name, statistic in norm.named_buffers(path)}
        return {name: tensor.detach().clone() for name, tensor in {**self.trainable(head=False), **statistics}.items()}

    def merged_weights(self) -> dict[str, Tensor]:
        """The model as it is now, in the weights that it came with: adapters are folded in, and set back.

        New heads are left out, and so is every weight that has its initial value and is to keep it.
        """
        if not self.mergeable:
            raise UserError("this run's adapters cannot be merged into the model's weights.")
        state, initial = self._network.distinct_state(), self.initial_weights()
        names = {weight: name for name, weight in state.items()}
        merged = {
            name: weight.detach()
            for name, weight in state.items()
            if weight in self._came_with or name.startswith("backbone.")
            if self._initial.differs(name, weight)
        }
        for _, layer, wrapper in adapted(self.backbone, self._layers):
            merged[names[layer.weight]] = merged_weight(layer, wrapper)
            own = [names[part] for part in wrapper.state_dict(keep_vars=True).values() if part not in self._came_with]
            merged |= {name: initial[name].to(self.device) for name in own}
        return merged

    def restart(self) -> None:
        """Set the backbone, its adapters and the heads back to their initial weights."""
        self._network.load_distinct_state(self.initial_weights())

    def reference(self, name: str, *, inputs_only: bool = False) -> Task:
        """One of the reference sets that the strategy's `references` names, with its examples in `train`.

        If the model came with a head for its labels or numbers, and tasks share that head, so does the reference.
        Otherwise its head is fitted to the base model, and never trains.
        With `inputs_only` it needs no head, and serves for `layer_inputs` alone.
        The base model writes the reference "self", and the answers to one that has only prompts, once a task has begun.
        """
        if name not in (*self._references, SELF):
            raise unknown("reference", name, [*self._references, SELF])
        reference, network = self._references.get(name), self._network
        if reference is None or not reference.kind.has_targets:
            return self._written(name, reference)
        if inputs_only:
            return reference
        if name in self._sharing:
            return self._sharing[name]
        network.pretrained.check_has_head(reference)
        if reference.head and not reference.uses_pretrained_head and reference.head not in network.fixed_heads:
            network.fixed_heads[reference.head] = fit_head(network.pretrained, reference, self.device)
        return reference

    def _written(self, name: str, prompts: Task | None) -> Task:
        if not self.tasks:  # while the tasks are checked, nothing is written
            return replace(prompts, train=[]) if prompts else self_written(self._network, TrainSettings(), 0)
        if name not in self._answered:
            if prompts is None:
                self._answered[name] = self_written(self._network, self.tasks[0].settings, SELF_WRITTEN)
            else:
                self._answered[name] = task = replace(prompts)
                task.train = answered_by_base_model(self._network, task, prompts.train)
        return self._answered[name]

    def head(self, task: Task) -> Head | None:
        """The module from a representation to the logits of a task begun so far. None if the model's own answers."""
        return self._network.head(task.head)

    def outputs(self, task: Task) -> list[int]:
        """Where in its head's logits the task's labels are, or its number is."""
        return list(self._network.outputs(task).values()) if task.labels else [0]

    def replace_heads(self, body: nn.Module, features: int) -> None:
        """In `adapt_model`: have every head be this one `body`, and then linear `blocks` without a bias."""
        self._network.replace_heads(body, features)
        self._sharing.clear()

    def target_layers(self, targets: str | Sequence[str] | None = None) -> dict[str, nn.Module]:
        """The layers for an adapter, by their path in the backbone.

        None means the query and value projections or, in a model without attention, every linear layer and
        convolution. "all" is every linear layer, and is refused if a mixture's experts cannot be among them.
        "all-linear" then leaves those out. A list gives the ends of paths, such as `output.dense`.
        """
        return find_targets(self.backbone, targets, self._network.pretrained.head_paths)

    def fused_outputs(self, path: str) -> dict[str, Tensor]:
        """If one layer computes the "query", "key" and "value", the positions of each among its outputs."""
        return fused_outputs(self.backbone, path)

    def set_rate(self, weights: Iterable[nn.Parameter], *, lr: float, weight_decay: float = 0.0) -> None:
        """Train `weights` at their own learning rate, in place of `train.lr` and `train.weight_decay`."""
        self._rates.update(dict.fromkeys(weights, Rate(lr, weight_decay)))

    def add_module(self, name: str, module: nn.Module) -> None:
        """Have a module of the strategy's own trained like a head, and checkpointed."""
        self._network.auxiliary[name] = module.to(self.device)

    def batches(self, examples: Sequence[Example], size: int) -> Iterator[Batch]:
        """`examples`, of references and of any tasks begun so far, in their order."""
        for start in range(0, len(examples), size):
            yield self._network.collate(examples[start : start + size])

    def bring(self, name: str, examples: Sequence[Example]) -> None:
        """In `batch_examples`: have a further batch made on the host, which the step gets as `brought(name)`."""
        self._brought[name] = examples

    def for_own_head(self, examples: Sequence[Example], like: Task) -> list[Example]:
        """A classifier's examples as inputs for the pre-trained head, which answers `like`. They have no targets."""
        return like.kind.for_pretrained_head(self._network.pretrained, examples, like) if examples else []

    def forward(self, batch: Batch, weights: Mapping[str, Tensor] | None = None, *, dropout: bool = True) -> Output:
        """A pass with `weights` in place of the model's own. Dropout is on only in the hooks that get a step.

        Without `dropout`, the model computes as it does when scored, BatchNorm too.
        """
        with nullcontext() if dropout else self._network.without_dropout():
            return self._network.extra_pass(batch, weights)

    def layer_inputs(
        self, paths: Collection[str], examples: Sequence[Example]
    ) -> Iterator[tuple[tuple[str, ...], Tensor]]:
        """Batch by batch, what the layers' matrices multiply, as [vectors, features], without padding or dropout.

        Layers that read the same tensor, as the query, key and value do, come together. `paths` are those of
        `target_layers`, and a convolution's vectors are its patches.
        """
        for readers, x in received(self._network, paths, examples):
            yield readers, as_rows(self._layers[readers[0]], x)

    def layer_gradients(self, paths: Collection[str], examples: Sequence[Example]) -> Iterator[tuple[str, Tensor]]:
        """Batch by batch, the gradients at the layers' outputs, as [vectors, outputs], for one task's examples.

        They are of the log-likelihood of answers drawn from the model, without dropout. Padding gives rows of 0.
        """
        task = examples[0].task
        for batch in self.batches(examples, task.settings.batch_size):
            for path, gradient in output_gradients(self._network, paths, batch, task.kind):
                outputs = gradient.movedim(1, -1) if isinstance(self._layers[path], CONVOLUTIONS) else gradient
                yield path, outputs.reshape(-1, outputs.shape[-1]).float()

    def input_moments(
        self, paths: Collection[str], examples: Sequence[Example], statistic: Statistic | None = None
    ) -> dict[str, Tensor]:
        """Σ xxᵀ over `layer_inputs`, by the paths that read them, with spaces between. Processes share the work.

        With `statistic`, the sum of what that makes of each batch's vectors.
        """
        sums: dict[str, Tensor] = {}
        inputs = self.layer_inputs(paths, distributed.shard(examples))
        add_products(sums, ((" ".join(readers), x) for readers, x in inputs), statistic)
        return of_all_processes(sums, self.device)

    def gradient_moments(
        self, paths: Collection[str], examples: Sequence[Example], statistic: Statistic | None = None
    ) -> dict[str, Tensor]:
        """Σ ggᵀ over `layer_gradients`, by path, or the sum of `statistic`. Processes share the work."""
        sums: dict[str, Tensor] = {}
        for chunk, stream in own_chunks(examples, examples[0].task.settings.batch_size, self.device):
            with stream.active():
                add_products(sums, self.layer_gradients(paths, chunk), statistic)
        return of_all_processes(sums, self.device)

    def mean_gradient_power(
        self, examples: Sequence[Example], objective: Callable[[Output], Tensor], power: float = 2
    ) -> dict[str, Tensor]:
        """For each of `trainable()`, the mean over examples of |one example's gradient|^power, without dropout.

        `objective` gives one value for each row of the logits; an example's target tokens are summed. If it gives
        several, [rows, terms], their powers are summed.
        """
        return mean_gradient_power(self._network, self.trainable(), examples, objective, power)

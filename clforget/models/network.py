"""The model that one run trains: a copy of the backbone, and the heads made so far."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.utils.stateless import _reparametrize_module

from clforget.errors import UserError
from clforget.models.base import BackboneOutput, Pretrained
from clforget.models.chunked_logits import whole
from clforget.models.collate import collate
from clforget.models.fast import cpu_dropout, last_block, sdpa_backend
from clforget.models.head import Head
from clforget.models.output import HeadOutput, Output
from clforget.models.quantized import QuantizedWeight
from clforget.models.shared_weights import copy_on_write, is_shared, same_values
from clforget.tasks.task import SHARED_HEAD, Batch, Example, Task, is_pretrained_head
from clforget.utils.device import autocast_type
from clforget.utils.rng import RngStream

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Network(nn.Module):
    """The backbone that is being trained, with its heads."""

    #: FSDP shards its weights, so every process takes part in every pass.
    is_sharded = False

    def __init__(
        self,
        pretrained: Pretrained,
        device: torch.device,
        *,
        in_place: bool = False,
        at_hand: Mapping[Tensor, Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.pretrained = pretrained
        self.device, self.in_place = device, in_place
        self.backbone = pretrained.backbone if in_place else copy_on_write(pretrained.backbone, device, at_hand or {})
        self._copies = dict(zip(pretrained.backbone.parameters(), self.backbone.parameters(), strict=True))
        self.heads = nn.ModuleDict()
        #: Modules that a strategy trains for its own use.
        self.auxiliary = nn.ModuleDict()
        if pretrained.pretrained_head is not None:
            head = pretrained.pretrained_head
            self.heads[SHARED_HEAD] = head = copy.copy(head) if in_place else copy.deepcopy(head).to(device)
            head.came_with = len(head.labels)
        self._came_trainable = [weight for weight in self.backbone.parameters() if weight.requires_grad]
        #: The heads of reference sets. They never train, and so are kept out of the network's state.
        self.fixed_heads: dict[str, Head] = {}
        #: A strategy's body for all heads, and its width.
        self._head_body: tuple[nn.Module, int] | None = None
        #: That of the backbone's arithmetic.
        self.dtype = DTYPES[precision(pretrained, device)]
        self.mixed_precision = self.dtype != torch.float32
        for weight in self.backbone.parameters() if not in_place else ():
            if weight.dtype == torch.bfloat16 != self.dtype:
                weight.data = weight.data.to(self.dtype)
        #: A GPU gains most from batches whose shapes recur.
        self.few_shapes = device.type != "cpu"
        #: Whether the model and all of its strategies can be replayed from a CUDA graph.
        self.replayable = False
        #: Where several processes train, the dropout on this one's share draws from this.
        self.rank_rng: RngStream | None = None
        self._substitutes: Mapping[str, Tensor] = {}
        self.recomputes = False
        plain_cpu = device.type == "cpu" and not self.mixed_precision and not in_place
        self._quick_dropout = plain_cpu and cpu_dropout.is_worth_it(self.backbone, pretrained.representation_size)

    def base_model(self) -> "Network":
        """To be read, and never trained. On a GPU it shares the weights that have not changed here."""
        base = self.pretrained.tuned_from or self.pretrained
        copies = self._copies.items() if self.device.type != "cpu" and base is self.pretrained else ()
        at_hand: dict[Tensor, Tensor] = {
            original: own
            for original, own in copies
            if own.dtype == original.dtype and (is_shared(own) or same_values(own, original))
        }
        return Network(base, self.device, at_hand=at_hand).eval()

    def head(self, name: str | None) -> Head | None:
        head: Any = self.heads[name] if name is not None and name in self.heads else self.fixed_heads.get(name or "")
        return head

    def make_head(self, task: Task) -> None:
        """Make the task's head, or give the one it shares an output for each new label."""
        assert task.head is not None
        if task.uses_pretrained_head:
            return
        (body, width), standard = self._head_body or (None, 0), self.pretrained.heads_for(task.kind)
        head = self.head(task.head) or (standard.new_head() if body is None else Head(body))
        if head.labels and not head.suits(task.labels):
            raise UserError(f"{task.name} cannot share a head with a different kind. Use heads: per-task.")
        labels = task.output_labels
        known = head.outputs(labels)
        if new := [label for label in labels if label not in known]:
            block: Any = standard.new_outputs(new) if body is None else nn.Linear(width, len(new), bias=False)
            heads: list[Any] = list(self.heads.values())
            if self.pretrained.has_rows_for_classes and any({*new} & {*other.labels} for other in heads):
                block.reset_parameters()  # heads that start alike pull the same features, and forget far more
            head.grow(new, block)
        self.heads[task.head] = head.to(self.device)

    def replace_heads(self, body: nn.Module, width: int) -> None:
        self.heads.clear()
        self._head_body = body, width

    @property
    def has_hf_heads(self) -> bool:
        return self._head_body is None

    def outputs(self, task: Task) -> dict[str, int]:
        """The head's output for each of the task's labels."""
        if task.uses_pretrained_head:
            return {label: output for output, label in enumerate(task.labels)}
        head = self.head(task.head)
        assert head is not None, f"{task.name} has not started, so it has no head"
        return head.outputs(task.labels)

    def output_labels(self, task: Task) -> list[str]:
        """The names of the outputs of the task's head, with its own labels as it spells them."""
        spellings, head = {output: label for label, output in self.outputs(task).items()}, self.head(task.head)
        return [spellings.get(output, label) for output, label in enumerate(head.labels if head else task.labels)]

    def collate(self, examples: Sequence[Example], **options: Any) -> Batch:
        return collate(self, examples, **options)

    def forward(self, batch: Batch) -> Output:
        if batch.local_examples > 1:
            return self._forward(batch)
        # One example has no batch statistics, so it goes by the running ones.
        norms = [layer.eval() for layer in self.modules() if isinstance(layer, _BatchNorm) and layer.training]
        try:
            return self._forward(batch)
        finally:
            for layer in norms:
                layer.train()

    def _forward(self, batch: Batch) -> Output:
        pretrained_heads = [name for name, _ in batch.heads if is_pretrained_head(name)]
        if batch.features is not None:
            computed = BackboneOutput(batch.features)
        else:
            stream = None if batch.shard_indices is None else self.rank_rng
            with self.autocast(), self._dropout(), stream.active() if stream else nullcontext():
                computed = self.pretrained.run_backbone(self.backbone, batch.inputs, pretrained_heads)
            # Heads are small, and a regression needs the digits.
            computed = computed._replace(representation=batch.all_gather(computed.representation.float()))
        heads, answers = {**self.fixed_heads, **self.heads}, []
        for position, (name, kind) in enumerate(batch.heads):
            rows = kind.logit_examples(batch)
            if name in pretrained_heads:
                found = batch.all_gather(whole(computed.logits[name])) if rows is None else computed.logits[name]
            else:
                found = heads[name](computed.token_states if kind.labels_tokens else computed.representation)
            answers.append(HeadOutput(kind, found, position, rows))
        return Output(batch, computed.representation, answers, computed.token_states)

    def _dropout(self) -> AbstractContextManager[Any]:
        return cpu_dropout.FastDropout() if self._quick_dropout and self.backbone.training else nullcontext()

    @contextmanager
    def autocast(self) -> Iterator[None]:
        """The backbone's precision, and its kernels for attention."""
        dtype = self.dtype if self.mixed_precision else None
        casting = torch.autocast(autocast_type(self.device), dtype, self.mixed_precision, cache_enabled=False)
        with casting, sdpa_backend.without_cudnn():
            yield

    @contextmanager
    def without_dropout(self) -> Iterator[None]:
        """A block in which the network computes as it does when scored."""
        training = [module for module in self.modules() if module.training]
        for module in training:
            module.training = False
        try:
            yield
        finally:
            for module in training:
                module.training = True

    def substituted(self, weights: Mapping[str, Tensor]) -> AbstractContextManager[Any]:
        """A block in which `weights` stand in for the network's own."""
        return _reparametrize_module(self, dict(weights), tie_weights=True) if weights else nullcontext()

    def distinct_state(self) -> dict[str, Tensor]:
        """The weights and statistics. A tied weight is there once, under its first name."""
        state = self.state_dict(keep_vars=True)
        return {name: state[name] for name, first in self._first_names().items() if name == first}

    @torch.no_grad()
    def load_distinct_state(self, state: Mapping[str, Tensor], *, strict: bool = True) -> None:
        for name, own in self.distinct_state().items():
            if not strict and name not in state:
                continue
            value, is_weight = state[name], isinstance(own, nn.Parameter)
            if is_shared(own) and same_values(own, value):  # writing to it would copy it
                continue
            if is_weight and own.shape != value.shape:
                raise RuntimeError(f"{name} has the shape {list(own.shape)}, and its value {list(value.shape)}")
            if own.shape == value.shape and own.element_size() >= value.element_size():
                own.copy_(value)
            else:  # a buffer that has grown, or a frozen weight into which an update was merged
                own.data = value.to(own.device, copy=True)

    def extra_pass(self, batch: Batch, weights: Mapping[str, Tensor] | None = None) -> Output:
        """A forward pass with `weights` in place of the network's own, which leaves BatchNorm's statistics."""
        substitutes = {
            name: statistic.clone()
            for path, layer in self.named_modules()
            if isinstance(layer, _NormBase) and layer.training
            for name, statistic in layer.named_buffers(path)
        }
        substitutes.update(weights or {})
        batch = replace(batch, features=None)
        if not substitutes:
            return self(batch)
        self._substitutes = substitutes
        try:
            return functional_call(self, substitutes, (batch,))
        finally:
            self._substitutes = {}

    def gradients(self, loss: Tensor, weights: Sequence[Tensor], *, retain_graph: bool) -> Sequence[Tensor | None]:
        """Between updates. They are returned, and not added to `.grad`."""
        return torch.autograd.grad(loss, weights, retain_graph=retain_graph, allow_unused=True)

    def train(self, mode: bool = True) -> "Network":
        """What is frozen computes as it does when scored: a whole backbone, or a norm that is frozen even in part."""
        super().train(mode)
        if not any(weight.requires_grad for weight in self.backbone.parameters()):
            self.backbone.eval()
        for norm in (layer for layer in self.modules() if isinstance(layer, _NormBase)):
            # One without weights goes with the model's own, and not with an adapter's.
            if not all(weight.requires_grad for weight in list(norm.parameters()) or self._came_trainable):
                norm.eval()
        return self

    def compute_in_fp32(self) -> None:
        """Before it is compared with a merged copy. In 16 bits, rounding alone can move a real model's logits far."""
        if not self.pretrained.quantization:
            self.float().dtype, self.mixed_precision = torch.float32, False

    def prepare_weights(self, *, for_training: bool) -> None:
        """Give the weights their dtypes and their device, whenever some may have been added."""
        if for_training:  # a model that is only scored keeps the base model's memory
            self.keep_fp32_where_it_trains()
        self.keep_norms_in_fp32()
        self.leave_casts_to_autocast()
        self.to(self.device).eval()

    def keep_fp32_where_it_trains(self) -> None:
        """In 16 bits, small updates would round to nothing."""
        for weight in self.parameters():
            if weight.requires_grad and not isinstance(weight, QuantizedWeight):
                weight.data = weight.data.float()

    def leave_casts_to_autocast(self) -> None:
        """PEFT copies each adapter's input to fp32, and autocast then copies it back, for the backward pass to keep."""
        for layer in self.modules() if self.mixed_precision else ():
            if getattr(layer, "cast_input_dtype_enabled", False):
                vars(layer)["cast_input_dtype_enabled"] = False

    def keep_norms_in_fp32(self) -> None:
        """They take inputs of either type only if wholly in fp32."""
        for layer in self.modules():
            if isinstance(layer, _BatchNorm | nn.LayerNorm | nn.GroupNorm):
                layer.float()

    def set_gradient_checkpointing(self, wanted: bool) -> None:
        backbone: Any = self.backbone
        if wanted == self.recomputes:
            return
        if not getattr(backbone, "supports_gradient_checkpointing", False):
            raise UserError(f"{self.pretrained.name} has no gradient checkpointing. Remove it from train.")
        # transformers renamed these methods within the releases that we support.
        feature = "activation" if hasattr(backbone, "activation_checkpointing_enable") else "gradient"
        if wanted:
            getattr(backbone, f"{feature}_checkpointing_enable")(
                {"use_reentrant": False, "context_fn": self._recomputation}
            )
        else:
            getattr(backbone, f"{feature}_checkpointing_disable")()
        self.recomputes = wanted

    @contextmanager
    def recomputing(self, wanted: bool) -> Iterator[None]:
        """Gradient checkpointing without dropout, for a pass outside training. transformers has it only in training."""
        before, blocks = self.recomputes, []
        if wanted:
            from transformers.modeling_layers import GradientCheckpointingLayer

            self.set_gradient_checkpointing(True)
            blocks = [layer for layer in self.backbone.modules() if isinstance(layer, GradientCheckpointingLayer)]
            # A block that keeps a dropout rate, as BART's does, would apply it.
            blocks = [b for b in blocks if not any("drop" in key and value for key, value in vars(b).items())]
        for block in blocks:
            block.training = True
        try:
            yield
        finally:
            for block in blocks:
                block.training = False
            self.set_gradient_checkpointing(before)

    def _recomputation(self) -> tuple[AbstractContextManager[Any], AbstractContextManager[Any]]:
        """A layer is recomputed after `functional_call` has returned, and must see the same weights again."""
        weights = partial(self.substituted, self._substitutes)
        return nullcontext(), _Recomputation(
            weights, last_block.in_force.get(), self._dropout, sdpa_backend.without_cudnn
        )

    def _first_names(self) -> dict[str, str]:
        firsts: dict[int, str] = {}
        return {name: firsts.setdefault(id(weight), name) for name, weight in self.state_dict(keep_vars=True).items()}


class _Recomputation(AbstractContextManager[None]):
    """Contexts that are entered anew for each backward pass."""

    def __init__(self, *contexts: Callable[[], AbstractContextManager[Any]]) -> None:
        self._contexts, self._stack = contexts, ExitStack()

    def __enter__(self) -> None:
        for context in self._contexts:
            self._stack.enter_context(context())

    def __exit__(self, *_: object) -> None:
        self._stack.close()


def precision(pretrained: Pretrained, device: torch.device) -> str:
    """The precision of the backbone's arithmetic. Weights that train are kept in fp32 in any case."""
    if pretrained.precision != "auto":
        return pretrained.precision
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else pretrained.precision_without_bf16
    return "bf16" if any(weight.dtype == torch.bfloat16 for weight in pretrained.backbone.parameters()) else "fp32"

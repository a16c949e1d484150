"""The model that one run trains: a copy of the backbone, and the heads made so far."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils.stateless import _reparametrize_module

from clforget.errors import UserError
from clforget.models.head import Head
from clforget.models.pretrained import Pretrained
from clforget.models.stock import VALUE
from clforget.tasks.kind import TaskKind
from clforget.tasks.labels import match_labels
from clforget.tasks.task import SHARED_HEAD, Batch, Example, Task


class _Answer(NamedTuple):
    """One head's logits for every example of a batch, and which of the examples are its own."""

    kind: TaskKind
    logits: Tensor
    owns: Tensor


@dataclass(frozen=True)
class Output:
    """A forward pass, with one entry an example.

    In a batch that mixes tasks, every head answers every example and masks pick the answers that count.
    Shapes then depend on no value, which a replayed step needs.
    """

    batch: Batch
    #: What the head reads.
    representation: Tensor
    _answers: list[_Answer]

    @property
    def logits(self) -> Tensor:
        """Each example's logits from its own head. Narrower heads are filled up with the lowest float."""
        if len(self._answers) == 1:
            return self._answers[0].logits
        width = max(answer.logits.shape[1] for answer in self._answers)
        logits = self.representation.new_full((len(self.batch), width), torch.finfo(torch.float32).min)
        for _, own, owns in self._answers:
            logits[:, : own.shape[1]] = own.where(owns[:, None], logits[:, : own.shape[1]])
        return logits

    @property
    def losses(self) -> Tensor:
        targets = self.batch.targets
        return self._pick([kind.losses(logits, targets * owns) for kind, logits, owns in self._answers])

    @property
    def loss(self) -> Tensor:
        return self.losses.mean()

    def divergence_from(self, reference: "Output") -> Tensor:
        """Each example's KL(reference ‖ this), with no gradient through the reference."""
        pairs = zip(self._answers, reference._answers, strict=True)
        return self._pick([mine.kind.divergence(mine.logits, theirs.logits.detach()) for mine, theirs in pairs])

    def _pick(self, by_head: list[Tensor]) -> Tensor:
        return torch.stack(by_head).gather(0, self.batch.head_index[None])[0]


class Network(nn.Module):
    def __init__(self, pretrained: Pretrained, device: torch.device) -> None:
        super().__init__()
        self.pretrained = pretrained
        self.device = device
        self.backbone = copy.deepcopy(pretrained.backbone).to(device)
        self.heads = nn.ModuleDict()
        #: Modules that a strategy trains for its own use.
        self.auxiliary = nn.ModuleDict()
        if pretrained.own_head is not None:
            self.heads[SHARED_HEAD] = copy.deepcopy(pretrained.own_head).to(device)
        self._mixed_precision = precision(pretrained, device) == "bf16"
        self._substitutes: Mapping[str, Tensor] = {}
        self._recomputes = False

    def head(self, name: str | None) -> Head | None:
        head: Any = self.heads[name] if name is not None and name in self.heads else None
        return head

    def make_head(self, task: Task) -> None:
        """Make the task's head, or give the one it shares an output for each new label."""
        assert task.head is not None
        head = self.head(task.head) or self.pretrained.new_head()
        if head.labels and task.kind.has_labels == (head.labels == [VALUE]):
            raise UserError(f"{task.name} cannot share a head with a different kind. Use heads: per-task.")
        labels = task.labels if task.kind.has_labels else (VALUE,)
        known = match_labels(labels, head.labels)
        if new := [label for label in labels if label not in known]:
            head.grow(new, self.pretrained.new_outputs(new))
        self.heads[task.head] = head.to(self.device)

    def collate(self, examples: Sequence[Example], *, pack: bool = True, labelled: bool = True) -> Batch:
        """Without `labelled`, the batch is for scoring: its labels may be ones that no head has."""
        tasks = list(dict.fromkeys(example.task for example in examples))
        heads = dict(sorted({task.head: task.kind for task in tasks if task.head is not None}.items()))
        places = {task: list(heads).index(task.head) if task.head else 0 for task in tasks}
        outputs = {task: self._outputs(task) for task in tasks if labelled and task.kind.has_labels}
        targets, classes = [], []
        for position, example in enumerate(examples):
            if example.task in outputs:
                targets.append(outputs[example.task][example.target])
                classes.append(targets[-1] * len(heads) + places[example.task])
            else:
                targets.append(example.target if labelled else 0)
                classes.append(-1 - position)
        inputs = self.pretrained.collate(
            [example.input for example in examples],
            pack=pack and all(task.settings.packing for task in tasks),
            few_shapes=self.device.type == "cuda",
        )
        return Batch(
            inputs={name: self._send(tensor) for name, tensor in inputs.items()},
            targets=self._send(torch.tensor(targets, dtype=torch.float32)),
            classes=self._send(torch.tensor(classes)),
            heads=tuple(heads.items()),
            head_index=self._send(torch.tensor([places[example.task] for example in examples])),
        )

    def forward(self, batch: Batch) -> Output:
        if len(batch) > 1:
            return self._answer(batch)
        # One example has no batch statistics, so it goes by the running ones.
        norms = [layer.eval() for layer in self.modules() if isinstance(layer, _BatchNorm) and layer.training]
        try:
            return self._answer(batch)
        finally:
            for layer in norms:
                layer.train()

    def _answer(self, batch: Batch) -> Output:
        with torch.autocast(self.device.type, torch.bfloat16, self._mixed_precision, cache_enabled=False):
            representation = self.pretrained.represent(self.backbone, batch.inputs)
        representation = representation.float()  # heads are small, and a regression needs the digits
        answers = [
            _Answer(kind, self.heads[name](representation), batch.head_index == index)
            for index, (name, kind) in enumerate(batch.heads)
        ]
        return Output(batch, representation, answers)

    def extra_pass(self, batch: Batch, weights: Mapping[str, Tensor] | None = None) -> Output:
        """A forward pass with `weights` in place of the network's own, which leaves BatchNorm's statistics."""
        substitutes = {
            name: statistic.clone()
            for path, layer in self.named_modules()
            if isinstance(layer, _BatchNorm) and layer.training
            for name, statistic in layer.named_buffers(path)
        }
        substitutes.update(weights or {})
        if not substitutes:
            return self(batch)
        self._substitutes = substitutes
        try:
            return functional_call(self, substitutes, (batch,))
        finally:
            self._substitutes = {}

    def train(self, mode: bool = True) -> "Network":
        """What is frozen computes as it does when scored: a whole backbone, or a BatchNorm in any."""
        super().train(mode)
        for part in [self.backbone, *(layer for layer in self.modules() if isinstance(layer, _BatchNorm))]:
            weights = list(part.parameters()) or list(self.backbone.parameters())
            if not any(weight.requires_grad for weight in weights):
                part.eval()
        return self

    def keep_fp32_where_it_trains(self) -> None:
        """In bf16, small updates would round to nothing. A BatchNorm's statistics must match its weights."""
        for weight in self.parameters():
            if weight.requires_grad:
                weight.data = weight.data.float()
        for layer in self.modules():
            if isinstance(layer, _BatchNorm):
                layer.float()

    def set_gradient_checkpointing(self, wanted: bool) -> None:
        backbone: Any = self.backbone
        if wanted == self._recomputes:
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
        self._recomputes = wanted

    def _recomputation(self) -> tuple[AbstractContextManager[Any], AbstractContextManager[Any]]:
        """A layer is recomputed after `functional_call` has returned, and must see the same weights again."""
        if not self._substitutes:
            return nullcontext(), nullcontext()
        return nullcontext(), _reparametrize_module(self, dict(self._substitutes), tie_weights=True)

    def _outputs(self, task: Task) -> dict[str, int]:
        head = self.head(task.head)
        assert head is not None, f"{task.name} has not started, so it has no head"
        return match_labels(task.labels, head.labels)

    def _send(self, tensor: Tensor) -> Tensor:
        return tensor.pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else tensor


def precision(pretrained: Pretrained, device: torch.device) -> str:
    """The precision of the backbone's arithmetic. Weights that train are kept in fp32 in either case."""
    stored_in_bf16 = any(weight.dtype == torch.bfloat16 for weight in pretrained.backbone.parameters())
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return "bf16" if stored_in_bf16 or native else "fp32"

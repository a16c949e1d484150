"""Any `nn.Module` that maps a batch of inputs to class scores, or to one number."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from clforget.errors import UserError, first_line, unknown
from clforget.models import avalanche_modules
from clforget.models.base import BackboneOutput, ModelInput, Pretrained
from clforget.models.head import Head
from clforget.tasks.task import VALUE
from clforget.utils.code_hashing import behaviour_of
from clforget.utils.hashing import digest
from clforget.utils.rng import RngStream


class Collator(NamedTuple):
    """A data set's `collate_fn`, and one of the items that it takes: an input, a target, and maybe more."""

    function: Callable[[list[Any]], Any]
    item: Sequence[Any]

    def __call__(self, inputs: Sequence[Any]) -> dict[str, Tensor]:
        """Each input's position goes in as its target, which shows where a function that sorts has put it."""
        _, target, *rest = self.item
        like = torch.tensor if isinstance(target, Tensor) else type(target)
        x, targets, *_ = self.function([(x, like(position), *rest) for position, x in enumerate(inputs)])
        positions, order = torch.as_tensor(targets).flatten().sort()
        if not isinstance(x, Tensor) or positions.tolist() != list(range(len(inputs))):
            raise UserError("collate_fn must give the inputs as one tensor, and then their targets unchanged.")
        return {"x": x, "order": order}


class PlainModel(Pretrained):
    """All of the module is backbone, and output `c` answers class `c`, unless `head` names its last part.

    A dynamic classifier of Avalanche's is the head without being named.
    """

    kind = "plain"
    replayable = False
    has_rows_for_classes = True
    precision_without_bf16 = "fp32"

    def __init__(self, module: nn.Module, head: str | None, sample: Any, collator: Collator | None = None) -> None:
        self.name = type(module).__name__
        self.backbone = copy.deepcopy(module).cpu().eval()
        self.fingerprint = digest(repr(module), _behaviour(self.backbone), head, *self.backbone.state_dict().values())
        if collator:
            self.fingerprint = digest(self.fingerprint, behaviour_of(collator.function))
        self._collator = collator
        self._takes_task = avalanche_modules.is_avalanches(module, "MultiTaskModule")
        #: Whether it asks for a head for each task label.
        self.is_multi_head = any(
            avalanche_modules.is_avalanches(layer, "MultiHeadClassifier") for layer in module.modules()
        )
        classifier = avalanche_modules.make_static(self.backbone)
        head = classifier if head is None else head
        scores = self._try(sample)
        if self._takes_task and not torch.equal(scores, self._try(sample, task_label=1)):
            raise UserError(f"{self.name} may use the task label only in a MultiHeadClassifier, as its last layer.")
        self._output: nn.Linear | None = None
        self._body: nn.Module = nn.Identity()
        if head is None:
            self.pretrained_head = Head(self._body)
            labels = [VALUE] if scores.shape[1] == 1 else [str(label) for label in range(scores.shape[1])]
            self.pretrained_head.grow(labels, nn.Identity())
        else:
            self._detach_head(head, sample, scores)
        self.representation_size = self._try(sample).shape[1]

    def collate(self, inputs: Sequence[Any], *, pack: bool, few_shapes: bool) -> dict[str, Tensor]:
        if self._collator:
            return self._collator(inputs)
        tensors = [torch.as_tensor(x) for x in inputs]
        if len({tensor.shape for tensor in tensors}) > 1:
            raise UserError("the inputs differ in shape. Give the data sets a collate_fn that pads them.")
        return {"x": torch.stack(tensors)}

    def run_backbone(self, backbone: nn.Module, inputs: dict[str, Tensor], heads: Sequence[str] = ()) -> BackboneOutput:
        return BackboneOutput(self._forward(backbone, inputs))

    def _forward(self, backbone: nn.Module, inputs: dict[str, Tensor], task_label: int = 0) -> Any:
        # In eval mode, torch's fused transformer layer reads its weights directly, and so skips adapters.
        fused = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            outputs = backbone(inputs["x"], task_label) if self._takes_task else backbone(inputs["x"])
        finally:
            torch.backends.mha.set_fastpath_enabled(fused)
        return outputs[inputs["order"]] if "order" in inputs else outputs

    def model_input(self, backbone: nn.Module, inputs: dict[str, Tensor]) -> ModelInput:
        tables = (layer for layer in backbone.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag))
        return ModelInput("x", None if inputs["x"].is_floating_point() else next(tables, None))

    def new_head(self) -> Head:
        return Head(copy.deepcopy(self._body))

    def new_outputs(self, labels: Sequence[str]) -> nn.Module:
        if self._output is None:
            raise UserError(
                f"{self.name} has {self.representation_size} outputs, and none for class {labels[0]}. "
                "Widen it, or name its last layer with head=, which then grows as classes come."
            )
        block = nn.Linear(self._output.in_features, len(labels), bias=self._output.bias is not None)
        with torch.no_grad():  # a class keeps the row that the module had for it, which may be trained
            for row, label in enumerate(labels):
                if label.isdecimal() and int(label) < self._output.out_features:
                    for new, old in zip(block.parameters(), self._output.parameters(), strict=True):
                        new[row] = old[int(label)]
        return block

    @torch.no_grad()
    def _try(self, sample: Any, task_label: int = 0) -> Tensor:
        try:
            torch.as_tensor(sample)  # as fingerprints and checkpoints need it
            with RngStream("reading").active():  # collate_fn may draw random numbers
                outputs = self._forward(self.backbone, self.collate([sample], pack=False, few_shapes=False), task_label)
        except (RuntimeError, TypeError, LookupError) as error:
            raise UserError(f"{self.name} fails on the first training example: {first_line(error)}") from error
        if not isinstance(outputs, Tensor) or outputs.ndim != 2:
            raise UserError(f"{self.name} must give, and its head read, a tensor of shape [examples, features].")
        return outputs

    def _detach_head(self, name: str, sample: Any, scores: Tensor) -> None:
        modules = {path: module for path, module in self.backbone.named_modules() if path}
        if name not in modules:
            raise unknown("submodule", name, modules)
        head = modules[name]
        *body, output = head if isinstance(head, nn.Sequential) else [head]
        if not isinstance(output, nn.Linear):
            raise UserError(f"head={name!r} must be an nn.Linear, or an nn.Sequential that ends in one.")
        self._body, self._output = nn.Sequential(*body), output
        avalanche_modules.put(
            self.backbone,
            name,
            avalanche_modules.Features() if isinstance(head, avalanche_modules.Output) else nn.Identity(),
        )
        features = self._try(sample)
        first = next(layer for layer in head.modules() if isinstance(layer, nn.Linear))
        if features.shape[1] != first.in_features or not torch.allclose(head(features), scores, atol=1e-5):
            raise UserError(f"head={name!r} must be the last thing that {self.name} computes.")


def _behaviour(module: nn.Module) -> list[Any]:
    """What weights do not show: the code and the plain settings of the user's own layers."""
    return [
        (behaviour_of(cls), {key: value for key, value in vars(layer).items() if isinstance(value, int | float | str)})
        for layer in module.modules()
        for cls in type(layer).__mro__
        if issubclass(cls, nn.Module) and not cls.__module__.startswith("torch.")
    ]

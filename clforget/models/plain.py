"""Any `nn.Module` that maps a batch of inputs to class scores, or to one number."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from clforget.code_hashing import behaviour_of
from clforget.errors import UserError, first_line, unknown
from clforget.hashing import digest
from clforget.models.head import VALUE, Head
from clforget.models.pretrained import Entrance, Pretrained, Reading


class PlainModel(Pretrained):
    """All of the module is backbone, and output `c` answers class `c`, unless `head` names its last part."""

    replayable = False

    def __init__(self, module: nn.Module, head: str | None, sample: Any) -> None:
        self.name = type(module).__name__
        self.backbone = copy.deepcopy(module).cpu().eval()
        self.fingerprint = digest(repr(module), _behaviour(self.backbone), head, *self.backbone.state_dict().values())
        scores = self._try(sample)
        self._output: nn.Linear | None = None
        self._body: nn.Module = nn.Identity()
        if head is None:
            self.own_head = Head(self._body)
            labels = [VALUE] if scores.shape[1] == 1 else [str(label) for label in range(scores.shape[1])]
            self.own_head.grow(labels, nn.Identity())
        else:
            self._detach_head(head, sample, scores)
        self.representation_size = self._try(sample).shape[1]

    def collate(self, inputs: Sequence[Any], *, pack: bool, few_shapes: bool) -> dict[str, Tensor]:
        return {"x": torch.stack([torch.as_tensor(x) for x in inputs])}

    def read(self, backbone: nn.Module, inputs: dict[str, Tensor], heads: Sequence[str] = ()) -> Reading:
        # In eval mode, torch's fused transformer layer reads its weights directly, and so skips adapters.
        fused = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            return Reading(backbone(inputs["x"]))
        finally:
            torch.backends.mha.set_fastpath_enabled(fused)

    def entrance(self, backbone: nn.Module, inputs: dict[str, Tensor]) -> Entrance:
        tables = (layer for layer in backbone.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag))
        return Entrance("x", None if inputs["x"].is_floating_point() else next(tables, None))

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
    def _try(self, sample: Any) -> Tensor:
        try:
            outputs, _ = self.read(self.backbone, self.collate([sample], pack=False, few_shapes=False))
        except (RuntimeError, TypeError) as error:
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
        self.backbone.set_submodule(name, nn.Identity())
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

"""Avalanche's dynamic modules. Their classifiers grow with the tasks and classes, as our heads do in their place."""

from typing import Any

from torch import Tensor, nn

from clforget.errors import UserError


class Output(nn.Linear):
    """Stands in for a dynamic classifier, which its model calls with task labels too."""

    def forward(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return super().forward(input.reshape(-1, self.in_features))


class Features(nn.Module):
    """Stands in for an `Output` that was taken off."""

    def forward(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return input.unsqueeze(0) if input.ndim == 1 else input  # some models squeeze a batch of one


def is_avalanches(module: nn.Module, name: str) -> bool:
    """By the name of its class or of a base, since importing Avalanche takes seconds."""
    return any(cls.__name__ == name and cls.__module__.startswith("avalanche.") for cls in type(module).__mro__)


def make_static(module: nn.Module) -> str | None:
    """Put an `Output` in place of the module's dynamic classifier, if it has one, and return its path."""
    kinds = ("MultiHeadClassifier", "IncrementalClassifier")
    layers: dict[str, Any] = dict(module.named_modules())
    path = next((p for p, layer in layers.items() if p and any(is_avalanches(layer, kind) for kind in kinds)), None)
    if path:
        first = next(layer for layer in layers[path].modules() if isinstance(layer, nn.Linear))
        output = Output(first.in_features, first.out_features, device="meta")
        output.weight, output.bias = first.weight, first.bias
        put(module, path, output)
    for layer in module.modules():
        grows = (cls for cls in type(layer).__mro__ if "adaptation" in vars(cls))
        if is_avalanches(layer, "DynamicModule") and next(grows).__name__ not in ("DynamicModule", "MultiTaskModule"):
            raise UserError(
                f"{type(layer).__name__} changes its own layers for each experience, which only Avalanche's strategies "
                "do. Give a module that ends in an nn.Linear, an IncrementalClassifier or a MultiHeadClassifier."
            )
    return path


def put(module: nn.Module, path: str, layer: nn.Module) -> None:
    """Not by `set_submodule`: the wrapper that `as_multitask` makes would pass that on to the model inside it."""
    parent, _, name = path.rpartition(".")
    module.get_submodule(parent)._modules[name] = layer

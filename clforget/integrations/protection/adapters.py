"""Adapters that strategies put on a user's model. Whatever the user saves has them merged."""

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from clforget.models.layers.merge_adapters import adapted, merge_into_layers, merged_weight
from clforget.models.layers.target_modules import adaptable
from clforget.models.layers.wrapper import LayerWrapper
from clforget.models.live.base import HALF, shallow_copy
from clforget.models.live.network import LiveNetwork
from clforget.tracking.atomic_io import write_text
from clforget.utils.device import autocast_type


class Adapters:
    """Made before any strategy has changed the model."""

    def __init__(self, network: LiveNetwork) -> None:
        self._network, self._view = network, network.pretrained
        self._layers = adaptable(network.backbone, self._view.head_paths)

    def weights(self) -> dict[str, Tensor]:
        """Those of the adapters and of the layers under them, from which training can go on exactly."""
        parts = ("auxiliary.", *(f"backbone.{path}." for path, _, _ in self._adapted()))
        return {name: weight for name, weight in self._network.distinct_state().items() if name.startswith(parts)}

    def fit(self, weights: Mapping[str, Tensor]) -> bool:
        own = self.weights()
        return own.keys() == weights.keys() and all(
            weight.shape == weights[name].shape for name, weight in own.items() if isinstance(weight, nn.Parameter)
        )

    def load(self, weights: Mapping[str, Tensor]) -> None:
        self._network.load_distinct_state(weights, strict=False)

    def keep_in_fp32(self) -> None:
        """In 16 bits, small updates would round to nothing. The user's loop may have no autocast to mix the two."""
        for _, layer, wrapper in self._adapted():
            for weight in {*wrapper.parameters()} - {*layer.parameters()}:
                weight.data = weight.data.float()
            if isinstance(wrapper, LayerWrapper) and layer.weight.dtype in HALF and "forward" not in vars(wrapper):
                casting = torch.autocast(autocast_type(layer.weight.device), layer.weight.dtype)
                vars(wrapper)["forward"] = casting(wrapper.forward)

    @contextmanager
    def merged(self) -> Iterator[None]:
        """A block in which the model is an ordinary one, to be saved. The merged weights are copies, on the CPU."""
        with ExitStack() as undo:
            undo.callback(self._view.mirror_layers)
            for path, layer, wrapper in self._adapted():
                plain = shallow_copy(layer)
                plain._parameters = {**layer._parameters, "weight": nn.Parameter(merged_weight(layer, wrapper).cpu())}
                self._network.backbone.set_submodule(path, plain)
                undo.callback(self._network.backbone.set_submodule, path, wrapper)
            self._view.mirror_layers()
            yield

    def note_precision(self, saved: Path) -> None:
        """In a folder that was saved while they were `merged`. Loaded in 16 bits, it would lose much of the update."""
        if (
            any(layer.weight.dtype in HALF for _, layer, _ in self._adapted())
            and (file := saved / "config.json").exists()
        ):
            write_text(file, json.dumps(json.loads(file.read_bytes()) | {"dtype": "float32"}, indent=2) + "\n")

    def merge(self) -> None:
        """For good."""
        if self._adapted():
            merge_into_layers(self._network.backbone, self._layers, self._view.root)
            self._forget()

    def remove(self) -> None:
        if found := self._adapted():
            for path, layer, _ in found:
                self._network.backbone.set_submodule(path, layer)
            self._forget()

    def _forget(self) -> None:
        self._view.mirror_layers()
        vars(self._network.backbone).pop("peft_config", None)

    def _adapted(self) -> list[tuple[str, Any, nn.Module]]:
        return list(adapted(self._network.backbone, self._layers))

"""How far each layer of a trained model has moved from the pre-trained one, and what that does to given inputs."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from clforget.evaluation.diagnostics.intruder_dimensions import (
    Damage,
    intruder_values,
    least_intrusion,
    principal_basis,
)
from clforget.models.base import Pretrained
from clforget.models.layers.inputs import received
from clforget.models.layers.merge_adapters import effective_weight
from clforget.models.layers.target_modules import adaptable
from clforget.models.network import Network
from clforget.tasks.task import Example

#: By quantity, and then by the layer's path.
LayerValues = dict[str, dict[str, float]]


class LayerInspector:
    """One serves all runs, since decomposing the pre-trained layers is slow."""

    def __init__(self, pretrained: Pretrained) -> None:
        self._pretrained = pretrained
        self.layers = adaptable(pretrained.backbone, pretrained.head_paths)
        self._bases: dict[str, Tensor] = {}

    @torch.no_grad()
    def measure(self, network: Network, inputs: Mapping[str, Sequence[Example]]) -> LayerValues:
        """For the layers that have changed. `inputs` reach them through the base model."""
        values: LayerValues = defaultdict(dict)
        untouched = Network(self._pretrained, network.device).eval()
        changes = {}
        for path in self.layers:
            layer: Any = network.backbone.get_submodule(path)
            original: Any = untouched.backbone.get_submodule(path)
            if type(layer) is type(original) and torch.equal(layer.weight.float(), original.weight.float()):
                continue
            before, after = effective_weight(original, original), effective_weight(layer, original)
            if path not in self._bases:
                self._bases[path] = principal_basis(before)
            intruders = intruder_values(self._bases[path], after)
            values["intruders"][path] = len(intruders)
            changes[path] = (original, after - before, self._bases[path], least_intrusion(before, intruders))
        for name, examples in inputs.items() if changes else ():
            damages = {path: Damage(*change) for path, change in changes.items()}
            for paths, x in received(untouched, damages, examples):
                for path in paths:
                    damages[path].add(x)
            for path, damage in damages.items():
                if damage.total is not None and damage.intruder is not None:
                    values[f"damage/{name}"][path] = damage.total
                    values[f"intruder_damage/{name}"][path] = damage.intruder
                    values[f"intruder_bound/{name}"][path] = damage.intruder_bound
        return dict(values)

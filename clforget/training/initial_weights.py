"""Every weight as it was before it first trained. One that came with the base model is not copied."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from clforget.models.network import Network
from clforget.models.shared_weights import bytes_of, is_shared, same_values
from clforget.utils.sharding import is_sharded


class InitialWeights(Mapping[str, Tensor]):
    """By name, on the CPU, and in the dtype that the weight has now."""

    def __init__(self, network: Network) -> None:
        self._network = network
        copies = zip(network.backbone.parameters(), network.pretrained.backbone.parameters(), strict=True)
        self._originals: dict[Tensor, Tensor] = {own: original for own, original in copies if own is not original}
        self._values: dict[str, Tensor] = {}
        self._dtypes: dict[str, torch.dtype] = {}
        self.copied_bytes = 0
        #: The names that have been asked for.
        self.read: set[str] = set()

    def add_new(self) -> None:
        for name, weight in self._network.distinct_state().items():
            self._dtypes[name], original = weight.dtype, self._originals.get(weight)
            if name in self._values:
                continue
            if original is not None and (is_shared(weight) or same_values(weight, original)):
                self._values[name] = original.detach()
            elif self._network.in_place and isinstance(weight, nn.Parameter) and not weight.requires_grad:
                self._values[name] = weight.detach()  # it does not change, and a copy might not fit
            elif is_sharded(weight):
                self._values[name] = weight.detach().clone()
            else:
                self._values[name] = weight.detach().to("cpu", copy=True)
                self.copied_bytes += bytes_of([weight])

    def restore(self, values: Mapping[str, Tensor]) -> None:
        """Those of a model that an earlier script began to train."""
        self._values |= values
        self._dtypes |= {name: value.dtype for name, value in values.items()}

    def differs(self, name: str, weight: Tensor) -> bool:
        return name not in self._values or not (is_shared(weight) or same_values(weight, self._values[name]))

    def __getitem__(self, name: str) -> Tensor:
        self.read.add(name)
        return self._values[name].to(self._dtypes[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

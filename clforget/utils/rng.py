"""Random streams that do not disturb one another."""

import hashlib
import random
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import Tensor

CPU = torch.device("cpu")


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7])


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """A block in which the global generators are as a user would seed them. Afterwards they are as they were."""
    states = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


class RngStream:
    """Stands in for torch's global generators, which dropout and weight initialisers insist on using."""

    def __init__(self, *seed_parts: object, device: torch.device = CPU) -> None:
        seed = derive_seed(*seed_parts)
        self._on_host = torch.Generator().manual_seed(seed).get_state()
        self.on_gpu: torch.Generator | None = None
        if device.type == "cuda":
            torch.cuda.init()
            index = torch.cuda.current_device() if device.index is None else device.index
            self.on_gpu = torch.Generator(torch.device("cuda", index)).manual_seed(seed)

    @contextmanager
    def active(self) -> Iterator[None]:
        with ExitStack() as leaving:
            if self.on_gpu is not None:  # the one way to switch that a CUDA graph can capture
                default = torch.cuda.default_generators[self.on_gpu.device.index]
                leaving.callback(default.graphsafe_set_state, default.graphsafe_get_state())
                default.graphsafe_set_state(self.on_gpu)
                leaving.callback(self.on_gpu.graphsafe_set_state, default)  # a failed capture renews it
            leaving.callback(torch.set_rng_state, torch.get_rng_state())
            torch.set_rng_state(self._on_host)
            try:
                yield
            finally:
                self._on_host = torch.get_rng_state()

    def position(self) -> list[Tensor]:
        """Where it has got to, while it is not active."""
        return [self._on_host] if self.on_gpu is None else [self._on_host, self.on_gpu.get_state()]

    def seek(self, position: Sequence[Tensor]) -> None:
        self._on_host = position[0]
        if self.on_gpu is not None:
            self.on_gpu.set_state(position[1])

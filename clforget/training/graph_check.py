"""Whether a CUDA graph does what the eager step does."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from clforget.utils.dry_run import written_by
from clforget.utils.rng import RngStream

#: Of an output, and of the change that the step makes to a tensor. A GPU adds in no fixed order.
OUTPUT_TOLERANCE, CHANGE_TOLERANCE = 0.02, 0.25
#: Where a gradient is 0 but for rounding, as for a key's bias, Adam's step is noise.
SHARE_OF_NOISY_TENSORS = 0.1

Outputs = dict[str, Tensor]


class _Changes(TorchDispatchMode):
    """Keeps, on the CPU, what each tensor held before the step first wrote to it."""

    def __init__(self) -> None:
        super().__init__()
        self.before: list[tuple[Tensor, Tensor]] = []
        self._known: set[int] = set()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        written = list(written_by(function, args, kwargs))
        if function.overloadpacket.__name__.endswith("batch_norm"):  # whose schemas do not say that they write
            written += [own for own in args[3:5] if isinstance(own, Tensor)]
        for tensor in written:
            if (storage := tensor.untyped_storage())._cdata not in self._known:
                whole = tensor.new_empty(0).set_(storage)
                self._known.add(storage._cdata)
                self.before.append((whole, whole.to("cpu", copy=True)))
        result = function(*args, **kwargs)
        if not function.is_view:
            self._known.update(own.untyped_storage()._cdata for own in tree_leaves(result) if type(own) is Tensor)
        return result


def checked_replay(
    eager: Callable[[], Outputs], replay: Callable[[], Outputs], streams: Sequence[RngStream], device: torch.device
) -> tuple[Outputs, bool]:
    """Run both from the same state. Returns the eager step's outputs, whose effects last, and whether the two agree."""
    rewind = _random_state(streams, device)
    with _Changes() as changes:
        expected = eager()
    expected = {name: output.clone() for name, output in expected.items()}
    afterwards, forward = [own.to("cpu", copy=True) for own, _ in changes.before], _random_state(streams, device)
    for own, before in changes.before:
        own.copy_(before)
    rewind()
    agrees, differing = _same_outputs(expected, replay()), 0
    for (own, before), after in zip(changes.before, afterwards, strict=True):
        change = (after.float() - before.float()).norm()
        differing += not (own.cpu().float() - after.float()).norm() <= CHANGE_TOLERANCE * change
        own.copy_(after)
    forward()
    return expected, agrees and differing <= SHARE_OF_NOISY_TENSORS * len(afterwards)


def _same_outputs(expected: Mapping[str, Tensor], found: Mapping[str, Tensor]) -> bool:
    return expected.keys() == found.keys() and all(
        (found[name].double() - own.double()).norm() <= OUTPUT_TOLERANCE * own.double().norm() + 1e-6
        for name, own in expected.items()
    )


def _random_state(streams: Sequence[RngStream], device: torch.device) -> Callable[[], None]:
    """Returns what brings it back."""
    positions, on_host = [stream.position() for stream in streams], torch.get_rng_state()
    on_gpu = torch.cuda.get_rng_state(device) if device.type == "cuda" else None

    def restore() -> None:
        for stream, position in zip(streams, positions, strict=True):
            stream.seek(position)
        torch.set_rng_state(on_host)
        if on_gpu is not None:
            torch.cuda.set_rng_state(on_gpu, device)

    return restore

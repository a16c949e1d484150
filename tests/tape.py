"""A CUDA graph's rules on a CPU: capturing does no work, and a replay runs no Python and uses the same memory."""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from clforget.utils.rng import RngStream


class Tapes:
    """In the place of `CudaGraphs`."""

    def __init__(self):
        self.replays = 0

    def eagerly(self, work):
        return work()

    def capture(self, work, streams):
        tape, active = _Tape(), RngStream.active

        @contextmanager
        def noted(stream):
            assert stream in streams, "a graph cannot draw from a generator that it was not told of"
            tape.steps.append(stream)
            with active(stream):
                yield
            tape.steps.append(None)

        positions, outer = [stream.position() for stream in streams], torch.get_rng_state()
        try:
            with patch.object(RngStream, "active", noted), tape:
                outputs = work()
        finally:
            tape.undo()
            torch.set_rng_state(outer)
            for stream, position in zip(streams, positions, strict=True):
                stream.seek(position)

        def replay():
            self.replays += 1
            tape.play()

        return replay, outputs


class _Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps, self._before, self._made = [], [], set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket.__name__ in ("_local_scalar_dense", "nonzero"):
            raise RuntimeError("called a synchronizing operation")
        given = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}))
        for tensor in _tensors(given):
            if _memory(tensor) not in self._made:
                self._made.add(_memory(tensor))
                self._before.append((tensor.untyped_storage(), tensor.untyped_storage().clone()))
        result = function(*args, **kwargs or {})
        new = [tensor.detach() if _memory(tensor) not in self._made else None for tensor in _tensors(result)]
        self._made.update(map(_memory, _tensors(result)))
        if function.namespace != "profiler" and torch.Tag.inplace_view not in function.tags:
            self.steps.append((function, given, new))
        return result

    def undo(self):
        for memory, content in self._before:
            memory.copy_(content)

    def play(self):
        with ExitStack() as stream, torch.no_grad():
            for step in self.steps:
                if step is None:
                    stream.close()
                elif isinstance(step, RngStream):
                    stream.enter_context(step.active())
                else:
                    function, (args, kwargs), new = step
                    for kept, result in zip(new, _tensors(function(*args, **kwargs)), strict=True):
                        if kept is not None:
                            kept.copy_(result)


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _memory(tensor):
    return tensor.untyped_storage().data_ptr()

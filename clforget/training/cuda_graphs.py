"""Replaying work from CUDA graphs. On a GPU a small model's step is bound by launching its kernels from Python."""

import logging
import random
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from clforget.errors import first_line
from clforget.models.layers.target_modules import is_linear
from clforget.models.network import Network
from clforget.tasks.task import Batch
from clforget.training.graph_check import Outputs, checked_replay
from clforget.utils.hashing import digest
from clforget.utils.rng import RngStream

log = logging.getLogger(__name__)

MOST_GRAPHS = 48
READS = {"item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__int__", "__float__", "__format__", "__repr__"}

Work = Callable[[Sequence[Batch]], Outputs]


class Recorder(Protocol):
    def eagerly(self, work: Callable[[], Outputs]) -> Outputs:
        """Do the work now, which also prepares for its capture."""

    def capture(self, work: Callable[[], Outputs], streams: Sequence[RngStream]) -> tuple[Callable[[], None], Outputs]:
        """Record the work without doing it. Returns what does it, and the tensors that this fills."""


class CudaGraphs:
    """One task's graphs share a pool of memory, so each one's outputs last only until the next is replayed."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool: Any = None
        self._side = _lend_side_stream(self, device)

    def eagerly(self, work: Callable[[], Outputs]) -> Outputs:
        with _working_on(self._side):
            return work()

    def capture(self, work: Callable[[], Outputs], streams: Sequence[RngStream]) -> tuple[Callable[[], None], Outputs]:
        torch.cuda.synchronize(self._device)
        if self._pool is None:
            torch.cuda.empty_cache()  # nothing else frees the pools of earlier tasks' graphs
            self._pool = torch.cuda.graph_pool_handle()
        with _working_on(self._side):
            graph: Any = torch.cuda.CUDAGraph()
            with warnings.catch_warnings(action="ignore"):  # later releases find the generators by themselves
                for stream in streams if hasattr(graph, "register_generator_state") else ():
                    graph.register_generator_state(stream.on_gpu)
            try:
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    outputs = work()
                finally:
                    graph.capture_end()
            except RuntimeError:
                with suppress(RuntimeError):  # older releases leave the allocator capturing (pytorch#180395)
                    torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), self._pool)
                _renew_generators(streams)
                raise
        return graph.replay, outputs


class _Graph(NamedTuple):
    replay: Callable[[], None]
    inputs: list[Tensor]
    outputs: Outputs


class Replayer:
    """Does `work` on batches: eagerly when their shapes first come, and from graphs once the first has been checked.

    `streams` are those that the work switches to. `tidy` undoes what Python did in a capture that failed.
    """

    def __init__(
        self,
        work: Work,
        network: Network,
        recorder: Recorder,
        streams: Sequence[RngStream] = (),
        tidy: Callable[[], None] = lambda: None,
    ) -> None:
        self._work, self._recorder, self._streams, self._tidy = work, recorder, streams, tidy
        self._rules = _CaptureRules(network)
        self._seen: set[Any] = set()
        self._graphs: dict[Any, _Graph] = {}
        self._device = network.device
        self._failed = self._checked = False
        #: The calls that could have been replayed, and those that were.
        self.calls = self.replays = 0

    def __call__(self, batches: Sequence[Batch]) -> Outputs:
        eager = partial(self._recorder.eagerly, partial(self._work, batches))
        if self._failed or any(batch.has_long_texts for batch in batches):
            return eager()
        self.calls += 1
        total = sum(batch.total_weight for batch in batches)
        shapes = tuple((batch.shape, batch.total_weight / total) for batch in batches)
        if shapes in self._graphs and not self._checked:  # on a later batch than it was captured with
            replay = partial(self._replay, self._graphs[shapes], batches)
            outputs, self._checked = checked_replay(eager, replay, self._streams, self._device)
            if not self._checked:
                self._give_up("a CUDA graph does not do what the eager step does, so this runs eagerly")
            return outputs
        if shapes in self._seen and shapes not in self._graphs and len(self._graphs) < MOST_GRAPHS:
            self._capture(shapes, batches)
        self._seen.add(shapes)
        return self._replay(self._graphs[shapes], batches) if shapes in self._graphs and self._checked else eager()

    @property
    def rarely_replays(self) -> bool:
        return self.calls >= 4 * MOST_GRAPHS > 0 and self.replays < self.calls / 2

    def _replay(self, graph: _Graph, batches: Sequence[Batch]) -> Outputs:
        torch._foreach_copy_(graph.inputs, [tensor for batch in batches for tensor in batch.tensors])
        graph.replay()
        self.replays += 1
        return {name: output.clone() for name, output in graph.outputs.items()}

    def _give_up(self, warning: str) -> None:
        log.warning("%s", warning)
        self._failed = True
        self._graphs.clear()
        self._tidy()

    def _capture(self, shapes: Any, batches: Sequence[Batch]) -> None:
        fixed = [batch.mapped(torch.clone) for batch in batches]
        before = self._host_randomness()
        try:
            with self._rules.in_force():
                replay, outputs = self._recorder.capture(partial(self._work, fixed), self._streams)
            if self._host_randomness() != before:
                raise RuntimeError("it draws random numbers on the host, which every replay would repeat")
        except RuntimeError as error:
            self._give_up(f"a CUDA graph could not be captured, so this runs eagerly: {first_line(error)}")
        else:
            self._graphs[shapes] = _Graph(replay, [tensor for batch in fixed for tensor in batch.tensors], outputs)

    def _host_randomness(self) -> str:
        streams = (stream.position()[0] for stream in self._streams)
        return digest(random.getstate(), torch.get_rng_state(), *streams)


class _CaptureRules(TorchFunctionMode):
    """A read fails here, in Python, before it can spoil the capture. And matrix products get 16-bit copies of the
    frozen weights, which autocast would make anew at each replay."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self._device_type, self._dtype = network.device.type, network.dtype
        layers = [layer for layer in network.backbone.modules() if is_linear(layer) and network.mixed_precision]
        self._frozen = {w: w._version for layer in layers for w in layer.parameters(False) if not w.requires_grad}
        self._copies: dict[int, Tensor] = {}

    def in_force(self) -> "_CaptureRules":
        """A weight that the eager step has changed is not frozen after all."""
        self._copies |= {
            id(w): w.detach().to(self._dtype) for w, version in self._frozen.items() if w._version == version
        }
        self._frozen = {}
        return self

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(function, "__name__", "")) in READS:
            raise RuntimeError(f"it reads a value back from the device ({name})")
        if function in (nn.functional.linear, torch.addmm) and torch.is_autocast_enabled(self._device_type):
            args = [self._copies.get(id(argument), argument) for argument in args]
        return function(*args, **kwargs or {})


_idle_streams: dict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)


def _lend_side_stream(owner: CudaGraphs, device: torch.device) -> torch.cuda.Stream:
    """The default stream cannot be captured. Others are used again, since cuBLAS keeps a workspace for each.

    But one has a single owner at a time: a graph's end frees that workspace, under all graphs of its stream.
    """
    idle = _idle_streams[device]
    side = idle.pop() if idle else torch.cuda.Stream(device)
    weakref.finalize(owner, idle.append, side)
    return side


@contextmanager
def _working_on(side: torch.cuda.Stream) -> Iterator[None]:
    main = torch.cuda.current_stream(side.device)
    side.wait_stream(main)
    try:
        with torch.cuda.device(side.device), torch.cuda.stream(side):
            yield
    finally:
        main.wait_stream(side)


def _renew_generators(streams: Sequence[RngStream]) -> None:
    """A capture that broke off leaves its generators unable to draw."""
    default = torch.cuda.default_generators[torch.cuda.current_device()]
    for generator in [default, *(stream.on_gpu for stream in streams if stream.on_gpu is not None)]:
        generator.graphsafe_set_state(generator.clone_state())


def recorder_for(network: Network) -> Recorder | None:
    """None where there are no graphs to be had."""
    return CudaGraphs(network.device) if network.device.type == "cuda" else None

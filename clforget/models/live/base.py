"""What all views of a live model have in common."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from clforget.errors import UserError
from clforget.models.base import Pretrained
from clforget.models.head import Head
from clforget.utils.sharding import is_sharded, reshard, sharded_modules

T = TypeVar("T")
REPACKS = "support_avx512bf16_for_cpu"
HALF = {torch.bfloat16: "bf16", torch.float16: "fp16"}
#: What Accelerate and TRL set on a model. It is bound to that model, and so must not go into a copy.
BOUND = ("forward", "_original_forward", "_old_forward", "_hf_hook", "generate")


class LiveModel(Pretrained):
    replayable = False
    is_confidential = True
    fingerprint = "live"
    #: The kind of task that the model is made for, by its name. None if nothing is known of it.
    task_kind: str | None = None
    #: The module that the user's loop calls.
    root: Any
    #: The user's own module that `backbone` is, or is a shallow copy of.
    original: Any
    #: The module whose calls, in the user's forward pass, give what `reusing` takes.
    watched: nn.Module
    #: The top layers that the shallow copy has in another form, since they belong to the head.
    hidden_layers: tuple[str, ...] = ()
    #: The parts of the backbone that go on training under an adapter.
    trained_head: Sequence[str] = ()

    def _view(self, root: nn.Module, original: Any, backbone: nn.Module) -> None:
        config = getattr(original, "config", None)
        self.name = getattr(config, "name_or_path", "") or type(original).__name__
        self.root, self.original, self.backbone = root, original, backbone
        self.is_sharded = bool(sharded_modules(root))
        dtypes = (weight.dtype for weight in backbone.parameters() if weight.is_floating_point())
        self.precision = HALF.get(next(dtypes, torch.float32), "fp32")

    def states_of(self, arguments: tuple[Any, ...], output: Any) -> Tensor:
        """Of one call of `watched`."""
        return output[0]

    def reusing(self, inputs: dict[str, Tensor], states: Sequence[Tensor], positions: Tensor) -> Any:
        """A block in which a pass over `inputs` runs the head alone, on the `states` of the user's own pass.

        `positions` says where among those each token or image of `inputs` is.
        """
        raise NotImplementedError

    def new_head(self) -> NoReturn:
        raise UserError("your model gets no new head. Use clforget.run.")

    def new_outputs(self, labels: Sequence[str]) -> NoReturn:
        self.new_head()

    def mirror_layers(self) -> None:
        """Give the user's model any layer that was replaced at the top of the shallow copy."""
        shown = {name: layer for name, layer in self.backbone._modules.items() if name not in self.hidden_layers}
        self.original._modules.update(shown)

    def through_root(self, work: Callable[[], T], outputs: Callable[[T], list[Tensor]] = lambda _: []) -> T:
        """FSDP gathers the weights outside the blocks only in a pass through its root. It hooks the `outputs`."""
        if not self.is_sharded:
            return work()
        from torch.distributed.fsdp import register_fsdp_forward_method

        results: list[T] = []

        def run(root: nn.Module) -> list[Tensor]:
            results.append(work())
            return outputs(results[0])

        if self.backbone is self.root:
            run(self.root)
        else:
            with replaced(self.root, "_clforget_pass", MethodType(run, self.root)):
                register_fsdp_forward_method(self.root, "_clforget_pass")
                self.root._clforget_pass()
        if not torch.is_grad_enabled():
            reshard(self.root)
        return results[0]


class LiveHead(Head):
    """The user's own layers. Its labels keep the order in which they first came, wherever the layer has them now."""

    def __init__(self, body: nn.Module, output: nn.Module, labels: Sequence[str]) -> None:
        super().__init__(body)
        self.grow(labels, output)
        #: For each of `labels`, its row in the layer.
        self.rows = list(range(len(labels)))

    def reorder(self, rows: Sequence[int]) -> None:
        self.labels, self.rows = [self.labels[row] for row in rows], [self.rows[row] for row in rows]

    def set_output_layer(self, weight: Tensor, bias: Tensor | None = None) -> None:
        places = torch.tensor(self.rows).argsort()
        super().set_output_layer(weight[places], None if bias is None else bias[places])

    @contextmanager
    def taking_any_dtype(self) -> Iterator[None]:
        """We give a head its inputs in fp32, and its weights may be in 16 bits, or be so within a pass of FSDP."""
        layers = [layer for layer in self.modules() if isinstance(layer, nn.Linear | nn.LayerNorm)]
        with ExitStack() as hooks:
            for layer in (layer for layer in layers if layer.weight.dtype in HALF or is_sharded(layer.weight)):
                hooks.enter_context(layer.register_forward_pre_hook(_in_own_dtype))
            yield

    def forward(self, representation: Tensor) -> Tensor:
        return super().forward(representation).float()[..., self.rows]


def _in_own_dtype(layer: Any, arguments: tuple[Tensor]) -> Tensor:
    return arguments[0].to(layer.weight.dtype)


def shallow_copy(module: Any) -> Any:
    """It has the module's weights and layers, any of which it may replace, and none of its hooks."""
    copy = object.__new__(type(module))
    own = {name: value for name, value in vars(module).items() if name not in BOUND}
    hooks: dict[str, Any] = {
        name: OrderedDict() for name, value in own.items() if "_hooks" in name and isinstance(value, dict)
    }
    vars(copy).update(own | hooks | {"_modules": dict(module._modules)})
    return copy


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """A block in which an object's attribute has another value."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)


@contextmanager
def keeping_4_bit_layout(model: nn.Module) -> Iterator[None]:
    """At a pass without dropout on some CPUs, bitsandbytes repacks its weights for good, and they no longer train."""
    with ExitStack() as stack:
        for layer in (layer for layer in model.modules() if vars(layer).get(REPACKS)):
            stack.enter_context(replaced(layer, REPACKS, False))
        yield


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """A block without dropout, after which each module is in the mode that it was in."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with keeping_4_bit_layout(model):
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode

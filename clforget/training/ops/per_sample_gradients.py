"""Statistics of per-example gradients, at the speed of whole batches.

A batch's backward pass gives every layer the gradient of its output, example by example. With the layer's
input, that fixes each example's gradient for the layer's weights. This fails where a weight is used outside
its layer, or where the first dimension is not the examples, so it is tried against single examples first.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

from clforget.models.fast.cpu_matmul import fast_matmul
from clforget.models.network import Network, precision
from clforget.models.output import Output
from clforget.tasks.task import CHOICE_HEAD, EMBEDDING_HEAD, Batch, Example
from clforget.training import cuda_graphs
from clforget.training.ops.covariance import own_chunks
from clforget.utils import distributed
from clforget.utils.sharding import local_shard

EXAMPLES_AT_ONCE = 16
#: Per-example gradients of a matrix are formed in blocks of this many numbers, which stay in a CPU's cache.
NUMBERS_AT_ONCE = {"cpu": 2**17, "cuda": 2**26}

Objective = Callable[[Output], Tensor]
Totals = dict[nn.Parameter, Tensor]


class _LayerCall(NamedTuple):
    layer: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Tensor


def mean_gradient_power(
    network: Network,
    weights: Mapping[str, nn.Parameter],
    examples: Sequence[Example],
    objective: Objective,
    power: float,
) -> dict[str, Tensor]:
    if not weights or not examples:
        return {name: _zeros_like(weight) for name, weight in weights.items()}
    training, settings = network.training, examples[0].task.settings
    network.eval()
    recomputes = network.recomputes or settings.gradient_checkpointing
    replayed = settings.cuda_graphs and network.replayable and not recomputes and distributed.world_size() == 1
    recorder = cuda_graphs.recorder_for(network) if replayed else None
    with torch.enable_grad(), fast_matmul(network.device), network.recomputing(recomputes):
        # Before the totals exist, since the trial takes two sets of its own.
        singly = recorder or recomputes or network.is_sharded
        batched = not singly and batching_is_exact(network, list(weights.values()), examples[:2])
        totals: Totals = {weight: _zeros_like(weight) for weight in weights.values()}
        if recorder:
            add_one = cuda_graphs.Replayer(partial(_add_one, network, totals, objective, power), network, recorder)
            for example in examples:
                add_one([network.collate([example], bucketed=True)])
        else:
            by_length = sorted(examples, key=network.pretrained.length)
            for chunk, stream in own_chunks(by_length, min(EXAMPLES_AT_ONCE, settings.batch_size), network.device):
                with stream.active():
                    (_add_batched if batched else _add_singly)(network, totals, chunk, objective, power)
            distributed.all_reduce_sum(list(totals.values()))
    network.train(training)
    return {name: totals[weight].div_(len(examples)) for name, weight in weights.items()}


def batching_is_exact(network: Network, weights: Sequence[nn.Parameter], examples: Sequence[Example]) -> bool:
    expected: Totals = {weight: _zeros_like(weight) for weight in weights}
    found: Totals = {weight: _zeros_like(weight) for weight in weights}

    def objective(output: Output) -> Tensor:
        return output.map_logits(lambda logits, _: logits[:, 0])

    if len(examples) < 2 or examples[0].task.head in (CHOICE_HEAD, EMBEDDING_HEAD):  # an example has several rows
        return False
    if examples[0].task.kind.labels_tokens and any(weight in set(weights) for weight in network.heads.parameters()):
        return False  # the rows of that head are tokens
    _add_singly(network, expected, examples, objective, 2)
    try:
        _add_batched(network, found, examples, objective, 2)
    except (RuntimeError, ValueError, TypeError, IndexError):
        return False
    tolerance = 1e-3 if precision(network.pretrained, network.device) == "fp32" else 0.2
    # Some gradients, such as a key bias's, are zero but for rounding, which no relative bound covers.
    noise = tolerance**3 * 1e-2 * max(float(total.mean()) for total in expected.values())
    return all(found[w].sub_(expected[w]).abs_().mean() <= tolerance * expected[w].mean() + noise for w in weights)


def _zeros_like(weight: Tensor) -> Tensor:
    """A sum in 16 bits would soon stop growing."""
    return torch.zeros_like(weight, dtype=torch.promote_types(weight.dtype, torch.float32))


def _terms(network: Network, batch: Batch, objective: Objective) -> Sequence[Tensor]:
    values = objective(output := network(batch))
    if not values.requires_grad:  # these examples pass no weight that trains
        return ()
    values = values.reshape(len(values), -1)
    return (values * output.is_answer[:, None] if len(values) > len(batch) else values).sum(0).unbind()


def _add_singly(
    network: Network, totals: Totals, examples: Sequence[Example], objective: Objective, power: float
) -> None:
    for example in examples:
        _add_one(network, totals, objective, power, [network.collate([example], pack=False)])


def _add_one(
    network: Network, totals: Totals, objective: Objective, power: float, batches: Sequence[Batch]
) -> cuda_graphs.Outputs:
    """On a GPU, replaying this for each example beats launching a whole batch's kernels from Python."""
    for term in (terms := _terms(network, batches[0], objective)):
        found = network.gradients(term, list(totals), retain_graph=term is not terms[-1])
        if used := [(total, part) for total, part in zip(totals.values(), found, strict=True) if part is not None]:
            sums, gradients = (list(map(local_shard, tensors)) for tensors in zip(*used, strict=True))
            if power == 2:
                torch._foreach_addcmul_(sums, gradients, gradients)
            else:
                for total, gradient in zip(sums, gradients, strict=True):
                    total += gradient.abs().pow_(power)
    return {}


def _add_batched(
    network: Network, totals: Totals, examples: Sequence[Example], objective: Objective, power: float
) -> None:
    calls: list[_LayerCall] = []

    def record(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Tensor) -> Tensor:
        calls.append(_LayerCall(layer, args, kwargs, output))
        if not isinstance(output, Tensor):
            raise TypeError("a layer with weights gives more than one tensor")
        return output.clone()  # the next layer may work in place

    layers = [layer for layer in network.modules() if any(w in totals for w in layer.parameters(recurse=False))]
    handles = [layer.register_forward_hook(record, with_kwargs=True) for layer in layers]
    try:
        terms = _terms(network, network.collate(examples, pack=False), objective)
    finally:
        for handle in handles:
            handle.remove()
    for term in terms:
        outputs = [call.output for call in calls]
        gradients = torch.autograd.grad(term, outputs, retain_graph=True, allow_unused=True)
        used = [(call, gradient) for call, gradient in zip(calls, gradients, strict=True) if gradient is not None]
        weights = [weight for call, _ in used for weight in call.layer.parameters(recurse=False) if weight in totals]
        if len(set(weights)) < len(weights) or any(len(call.output) != len(examples) for call, _ in used):
            raise ValueError("a weight is used twice, or a layer's rows are not the examples")
        for call, gradient in used:
            with torch.no_grad():
                _add_layer(totals, call, gradient.float(), power)


def _add_layer(totals: Totals, call: _LayerCall, output_gradient: Tensor, power: float) -> None:
    if type(call.layer) is nn.Embedding:
        rows, gradients = _embedding_gradients(call.layer, call.args[0], output_gradient)
        totals[call.layer.weight].index_add_(0, rows, gradients.abs_().pow_(power))  # type: ignore[index]
    elif type(call.layer) is nn.Linear:
        _add_linear(totals, call, output_gradient, power)
    else:
        formula = _norm_gradients if type(call.layer) is nn.LayerNorm else _any_gradients
        for weight, gradients in formula(totals, call, output_gradient):
            _add_powers(totals[weight], gradients, power)


def _add_powers(total: Tensor, gradients: Tensor, power: float) -> None:
    if power == 2 and len(gradients) == 1:
        total.addcmul_(gradients[0], gradients[0])
    else:
        total += (gradients.square() if power == 2 else gradients.abs().pow_(power)).sum(0)


def _add_linear(totals: Totals, call: _LayerCall, output_gradient: Tensor, power: float) -> None:
    layer: Any = call.layer
    inputs = call.args[0].float().reshape(len(output_gradient), -1, layer.in_features)
    outputs = output_gradient.reshape(len(output_gradient), -1, layer.out_features)
    if layer.weight in totals:
        _add_products(totals[layer.weight], outputs, inputs, power)
    if layer.bias in totals:
        _add_powers(totals[layer.bias], outputs.sum(1), power)


def _add_products(total: Tensor, lefts: Tensor, rights: Tensor, power: float) -> None:
    """Add the powers of `left.T @ right` for each example."""
    size = NUMBERS_AT_ONCE["cpu" if total.is_cpu else "cuda"] // total.numel()
    if size > 1:
        for left, right in zip(lefts.split(size), rights.split(size), strict=True):
            _add_powers(total, left.mT @ right, power)
    elif total.shape[0] < total.shape[1]:  # a wide matrix takes up to twice as long as its transpose
        tall = total.new_zeros(total.T.shape)
        _add_products(tall, rights, lefts, power)
        total += tall.T
    else:  # mm uses more cores than bmm, and one block for all stays in the cache
        block = total.new_empty(1, *total.shape, dtype=rights.dtype)
        for left, right in zip(lefts, rights, strict=True):
            torch.mm(left.T, right, out=block[0])
            _add_powers(total, block, power)


def _norm_gradients(totals: Totals, call: _LayerCall, output_gradient: Tensor) -> Iterator[tuple[Any, Tensor]]:
    layer: Any = call.layer
    shape = (len(output_gradient), -1, *layer.normalized_shape)
    if layer.weight in totals:
        normalised = nn.functional.layer_norm(call.args[0].float(), layer.normalized_shape, eps=layer.eps)
        yield layer.weight, (output_gradient * normalised).reshape(shape).sum(1)
    if layer.bias in totals:
        yield layer.bias, output_gradient.reshape(shape).sum(1)


def _embedding_gradients(layer: nn.Embedding, ids: Tensor, output_gradient: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient of each row that each example uses, without the whole table of zeros around it."""
    ids = ids.reshape(len(ids), -1)
    owners = torch.arange(len(ids), device=ids.device)[:, None]
    pairs, places = (owners * layer.num_embeddings + ids).flatten().unique(return_inverse=True)
    gradients = output_gradient.new_zeros(len(pairs), layer.embedding_dim)
    gradients.index_add_(0, places, output_gradient.reshape(-1, layer.embedding_dim))
    rows = pairs % layer.num_embeddings
    if layer.padding_idx is not None:
        gradients[rows == layer.padding_idx] = 0
    return rows, gradients


def _any_gradients(totals: Totals, call: _LayerCall, output_gradient: Tensor) -> Iterator[tuple[Any, Tensor]]:
    """Run the one layer again, mapped over the examples."""
    own = {name: weight for name, weight in call.layer.named_parameters(recurse=False) if weight in totals}
    half = next(
        (own for own in (call.args[0].dtype, call.output.dtype) if own in (torch.bfloat16, torch.float16)), None
    )
    autocast = torch.autocast(output_gradient.device.type, half) if half else nullcontext()

    def contribution(weights: dict[str, Tensor], x: Tensor, gradient: Tensor) -> Tensor:
        with autocast:
            return (functional_call(call.layer, weights, (x[None], *call.args[1:]), call.kwargs)[0] * gradient).sum()

    with warnings.catch_warnings(action="ignore", category=UserWarning):  # vmap's notes on its own speed
        values = {name: weight.detach() for name, weight in own.items()}
        gradients = vmap(grad(contribution), in_dims=(None, 0, 0))(values, call.args[0], output_gradient)
    return ((weight, gradients[name]) for name, weight in own.items())

"""An adapter for someone else's training loop, such as transformers' `Trainer`."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from clforget.errors import UserError, within
from clforget.migrations import LATEST_DEFAULTS
from clforget.models.external import ExternalModel, kind_of
from clforget.models.fast.bitsandbytes_import import import_bitsandbytes
from clforget.models.hf.clip import DualEncoder
from clforget.models.layers.merge_adapters import adapted, merged_weight
from clforget.models.network import Network
from clforget.plugin_system.registry import Plugin, Registry
from clforget.plugin_system.strategy_spec import StrategySpec
from clforget.training.hooks import Hooks
from clforget.training.run import Run

Model = TypeVar("Model", bound=nn.Module)
#: The attribute in which an adapted model keeps what `merge` needs.
NOTE = "_clforget_adapted"
#: The key of a transformers configuration under which `adapt` leaves its arguments, so that a checkpoint has them.
ARGUMENTS = "clforget_adapt"


def adapt(
    model: Model,
    strategy: str,
    *,
    head: str | Sequence[str] = (),
    seed: int | None = None,
    plugins: Iterable[Plugin] = (),
) -> Model:
    """Put an adapter on `model`, in place, and freeze the rest but for its head. Returns the model.

    Args:
        model: a transformers model, or any `nn.Module`.
        strategy: an adapter with its options, written as in a scenario.
        head: the submodules that train whole. A transformers model's task head is found without it.
        seed: of the adapter's random weights. By default, torch's generator draws one.
        plugins: as for `run`.
    """
    if hasattr(model, NOTE):
        raise UserError("this model has an adapter already. Call clforget.merge(model) first.")
    plugins = list(plugins)
    spec = StrategySpec.parse(strategy, Registry(plugins).strategies)
    heads, kept = _heads(model)
    heads = [head] if isinstance(head, str) else list(head) or heads
    with within(f"strategy {strategy!r}"):
        if spec.train or any(options.keys() & {"lr", "weight_decay"} for _, options in spec.parts):
            raise UserError("your own optimiser sets the learning rate and the weight decay. Give them to it.")
        strategies = spec.instantiate()
        for part in strategies:
            if part.needs_loop:
                raise UserError(f"as written, {part.name} needs clforget's own loop. Use clforget.run.")
        if missing := set(heads) - dict(model.named_modules()).keys():
            raise UserError(f"the model has no submodule {min(missing)!r} to be its head.")
        device = next(model.parameters()).device
        run = Run(Network(ExternalModel(model, [*heads, *kept]), device, in_place=True))
        trained = {weight: weight.requires_grad for weight in model.parameters()}
        came_with = {*model.parameters(), *model.buffers()}
        hooks = Hooks(strategies)
        import_bitsandbytes()  # before PEFT does
        seed = int(torch.randint(2**31, ())) if seed is None else seed
        hooks.reseed(seed, device=device)
        try:
            hooks.call("adapt_model", run=run)
        except UserError:
            _set_trainable(trained)
            raise
    for path in [*kept, *heads]:
        model.get_submodule(path).requires_grad_(path in heads)
    for weight in {*model.parameters(), *model.buffers()} - came_with:
        if weight.is_floating_point():
            weight.data = weight.data.float()  # in bf16, small updates would round to nothing
    _leave_the_fused_path(model)
    setattr(model, NOTE, (run._layers if all(part.mergeable for part in strategies) else None, trained))
    if hasattr(model, "base_model_prefix") and not plugins:  # whoever reads a checkpoint runs no code of the user's
        arguments = {"strategy": strategy, "head": heads, "seed": seed, "defaults": LATEST_DEFAULTS}
        setattr(model.config, ARGUMENTS, arguments)
    return model.train(model.training)


def merge(model: Model) -> Model:
    """Fold the adapter into the weights, in place, so that the model is saved and loaded as an ordinary one.

    A model in bf16 or fp16 comes back in fp32, since its own precision would round much of the update away.
    """
    if not hasattr(model, NOTE):
        raise UserError("this model has no adapter from clforget.adapt.")
    layers, trained = getattr(model, NOTE)
    if layers is None:
        raise UserError("this adapter is not linear, so it cannot be merged. Save the model's state_dict.")
    # All of them first, so that a refusal leaves the model as it is.
    merged = [(path, layer, merged_weight(layer, wrapper)) for path, layer, wrapper in adapted(model, layers)]
    for path, layer, _ in merged:
        model.set_submodule(path, layer)
    if any(layer.weight.dtype in (torch.bfloat16, torch.float16) for _, layer, _ in merged):
        model.float()
    with torch.no_grad():
        for _, layer, weight in merged:
            layer.weight.copy_(weight)
    for leftover in (NOTE, "peft_config"):
        vars(model).pop(leftover, None)
    if hasattr(config := getattr(model, "config", None), ARGUMENTS):
        delattr(config, ARGUMENTS)
    _set_trainable(trained)
    return model


def _leave_the_fused_path(model: nn.Module) -> None:
    """When scoring, torch's own transformer layers read their parts' weights directly, and so would skip an adapter."""
    for layer in model.modules():
        if isinstance(layer, nn.TransformerEncoderLayer):
            layer.activation_relu_or_gelu = 0
        elif isinstance(layer, nn.TransformerEncoder):
            layer.use_nested_tensor = False


def _set_trainable(trained: dict[nn.Parameter, bool]) -> None:
    for weight, trains in trained.items():
        weight.requires_grad_(trains)


def _heads(model: Any) -> tuple[list[str], Sequence[str]]:
    """Of the parts that follow the last hidden state: those that train, and those that stay as they came."""
    if not hasattr(model, "base_model_prefix"):
        return [], ()
    if kind_of(model) == "dual-encoder":
        return [], [path for path, _ in model.named_modules() if path in DualEncoder.head_paths]
    layers, base = dict(model.named_modules()), model.base_model
    # Some models, such as T5, have no base model inside them, but an encoder and a decoder.
    last = [model.get_output_embeddings()] if base is model else [part for part in model.children() if part is not base]
    paths = [path for path, layer in layers.items() if layer in last or layer is getattr(base, "pooler", None)]
    paths = [path for path in paths if next(layers[path].parameters(), None) is not None]
    stacks = [path for path in paths if any(isinstance(part, nn.ModuleList) for part in layers[path].modules())]
    paths = [path for path in paths if path not in stacks]
    return (paths, ()) if model.get_output_embeddings() is None else ([], paths)

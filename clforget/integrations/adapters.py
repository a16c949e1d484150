"""An adapter for someone else's training loop, such as transformers' `Trainer`."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

import torch
from torch import nn

from clforget.errors import UserError, within
from clforget.migrations import LATEST_DEFAULTS
from clforget.models.fast.bitsandbytes_import import import_bitsandbytes
from clforget.models.layers.merge_adapters import merge_into_layers
from clforget.models.live.any_model import AnyModel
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
    view = AnyModel(model, [head] if isinstance(head, str) else head)
    heads = list(view.trained_head)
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
        run = Run(Network(view, device, in_place=True))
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
    for path in view.head_paths:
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
    merge_into_layers(model, layers, model)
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

"""Strategies in a plain PyTorch loop, and on a model that has been trained already."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from clforget.errors import UserError
from clforget.integrations.protection import refusals
from clforget.integrations.protection.state import StateFolder
from clforget.integrations.protection.training import Setup, Training
from clforget.plugin_system.registry import Plugin, Registry
from clforget.plugin_system.strategy_spec import StrategySpec
from clforget.tasks.config import TrainSettings
from clforget.utils import distributed
from clforget.utils.sharding import sharded_modules


class Protection:
    """Runs strategies in your own loop, for one task. Make it before the optimiser.

    Args:
        model: a transformers, PEFT or sentence-transformers model, on its device. It may be in DDP or FSDP2.
        strategy: written as in a scenario, such as "lora+ewc(strength=100)".
        loader: the loop's `DataLoader`, whose rows the strategies may sample.
        state: a folder, in which what the strategies learn is kept for the next training.
        references: by name, data for the strategies' option `protect`.
        tokenizer: the model's, which `rehearse` needs.
        epochs: how often the loop goes through `loader`, by which `rehearse` plans its samples.
        accumulate: the micro-batches in an update.
        precision: "bf16" or "fp16", if the loop's forward pass is under autocast.
        scaler: the loop's `GradScaler`, if it has one.
        seed: of the strategies' own random numbers.
        plugins: as for `run`.
    """

    def __init__(
        self,
        model: nn.Module,
        strategy: str,
        loader: DataLoader[Any],
        *,
        state: str | Path | None = None,
        references: Mapping[str, Any] | None = None,
        tokenizer: Any = None,
        epochs: int = 1,
        accumulate: int = 1,
        precision: str | None = None,
        scaler: Any = None,
        seed: int = 0,
        plugins: Iterable[Plugin] = (),
    ) -> None:
        if not isinstance(loader, DataLoader):
            raise UserError("give the DataLoader that your loop goes through.")
        if precision not in (None, "bf16", "fp16"):
            raise UserError('precision is "bf16", "fp16" or None.')
        inner = model.module if isinstance(model, DistributedDataParallel) else model
        spec = _checked(inner, strategy, references, plugins, scaled=scaler is not None and scaler.is_enabled())
        with distributed.existing_group():
            size = (loader.batch_size or 1) * distributed.world_size()
        settings = TrainSettings(epochs=epochs, batch_size=size, accumulate=accumulate)
        folder = None if state is None else StateFolder(state)
        setup = Setup(inner, spec, loader, folder, settings, references or {}, tokenizer, precision, seed)
        self._training = training = Training(setup)
        training.begin(training.read_version(training.find_version()))
        self._session, self._model, self._scaler, self._scale_before = training.session, model, scaler, 0.0
        if isinstance(model, DistributedDataParallel):  # it does not know of the weights that adapters added
            self._session.averages_gradients |= any(part.selects_weights for part in training.strategies)
            model.require_backward_grad_sync = not self._session.averages_gradients
        if scaler is not None:
            self._session.backend.run_backward = lambda loss: scaler.scale(loss).backward()

    def param_groups(self) -> list[dict[str, Any]]:
        """All weights that train, for the optimiser. An adapter's come with its own learning rate."""
        groups = self._training.param_groups()
        taken = {weight for group in groups for weight in group["params"]}
        rest = [weight for weight in self._session.trained_weights() if weight not in taken]
        return [{"params": rest}, *groups] if rest else groups

    def backward(self, loss: Tensor, batch: Mapping[str, Any]) -> None:
        """In place of `loss.backward()`. `loss` is the mean over `batch`, and is divided by `accumulate` here."""
        accumulate = self._training.setup.settings.accumulate
        with distributed.existing_group():
            (micro_batch,) = self._session.plan([batch], 1 / accumulate)
            self._session.backward_with(loss / accumulate, micro_batch)

    def before_update(self) -> None:
        """Once an update, before you unscale or clip the gradients."""
        with distributed.existing_group():
            self._session.before_optimizer(self._scale())
        self._scale_before = self._scale()

    def after_update(self) -> dict[str, Tensor]:
        """After the optimiser's step, and the scaler's `update`. Returns the strategies' loss terms."""
        with distributed.existing_group():
            return self._session.after_optimizer(skipped=self._scale() < self._scale_before)

    def finish(self) -> None:
        """After the last update. It saves the state, and merges any adapter into the model's weights."""
        self._training.finish()
        if isinstance(self._model, DistributedDataParallel):
            self._model.require_backward_grad_sync = True

    def _scale(self) -> float:
        return 1.0 if self._scaler is None else self._scaler.get_scale()


def remember(
    model: nn.Module,
    data: Any,
    strategy: str,
    *,
    state: str | Path,
    tokenizer: Any = None,
    seed: int = 0,
    plugins: Iterable[Plugin] = (),
) -> None:
    """Make a state for a model that was trained without clforget, as if `strategy` had been there. Nothing trains.

    Args:
        model: as for `Protection`. It is left as it was.
        data: what the model is to go on knowing: tokenised rows with their labels, or a `DataLoader`.
        strategy: the one that later trainings will use.
        state: the folder that they will name. If it has a state for this model, the data are added to that.
        tokenizer: the model's, which `rehearse` needs.
        seed: of the strategies' own random numbers.
        plugins: as for `run`.
    """
    spec = _checked(model, strategy, None, plugins, scaled=False)
    refusals.check_can_remember(spec.instantiate())
    settings = TrainSettings(epochs=1, batch_size=getattr(data, "batch_size", None) or 16)
    training = Training(Setup(model, spec, data, StateFolder(state), settings, {}, tokenizer, None, seed, True))
    head = training.view.pretrained_head or nn.Identity()
    before = {weight: weight.detach().clone() for weight in head.parameters()}  # a strategy may solve it anew
    try:
        training.begin(training.read_version(training.find_version()))
        training.finish()
    finally:
        for weight, value in before.items():
            weight.detach().copy_(value)


def _checked(
    model: nn.Module, strategy: str, references: Mapping[str, Any] | None, plugins: Iterable[Plugin], *, scaled: bool
) -> StrategySpec:
    spec = StrategySpec.parse(strategy, Registry(plugins).strategies, list(references or ()))
    refusals.check_strategies(spec, model, sharded=bool(sharded_modules(model)), scaled=scaled)
    return spec

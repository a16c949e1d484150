"""Strategies in transformers' `Trainer`, and in the trainers that TRL and sentence-transformers make of it."""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor
from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from clforget.errors import UserError
from clforget.integrations.protection import trainer_settings
from clforget.integrations.protection.checkpoints import Checkpoints
from clforget.integrations.protection.loss_scale import LossScale
from clforget.integrations.protection.memory import Memory
from clforget.integrations.protection.state import StateFolder
from clforget.integrations.protection.step import MicroBatch
from clforget.integrations.protection.training import Training
from clforget.models.live.base import replaced
from clforget.plugin_system.registry import Plugin, Registry
from clforget.plugin_system.strategy_spec import StrategySpec
from clforget.utils import distributed

RESCUED = "model-without-state"
AnyTrainer = TypeVar("AnyTrainer")


def protect(
    trainer: AnyTrainer,
    strategy: str,
    state: str | Path | None = None,
    *,
    references: Mapping[str, Any] | None = None,
    plugins: Iterable[Plugin] = (),
) -> AnyTrainer:
    """Have `trainer.train()` run a strategy. The trainer keeps its data, loss, optimiser and callbacks.

    Args:
        trainer: a `Trainer`, `Seq2SeqTrainer`, `SFTTrainer` or `SentenceTransformerTrainer`, or a subclass of one.
        strategy: written as in a scenario, such as "rehearse" or "lora+ewc(strength=100)".
        state: a folder, in which what the strategy learns is kept for the next training of the same model.
        references: by name, data for the strategies' option `protect`: rows like the trainer's, or plain texts.
        plugins: as for `run`.

    Returns:
        The same trainer.
    """
    if not isinstance(trainer, Trainer):
        raise UserError(f"protect takes a Trainer, not a {type(trainer).__name__}. clforget.Protection takes a model.")
    if isinstance(trainer, ProtectedTrainer):
        raise UserError("this trainer is protected already. Join strategies with +, as in 'lora+ewc'.")
    spec = StrategySpec.parse(strategy, Registry(plugins).strategies, list(references or ()))
    trainer_settings.check(trainer, spec)
    own = type(trainer)
    trainer.__class__ = type(own.__name__, (ProtectedTrainer, own), {"__module__": own.__module__})
    protector = vars(trainer)["_protector"] = Protector(trainer, spec, state, references or {})
    trainer.callback_handler.callbacks.insert(0, protector)  # so that the others see the finished model
    return trainer


class Protector(TrainerCallback):
    """What a protected trainer holds."""

    def __init__(self, trainer: Any, spec: StrategySpec, state: Any, references: Mapping[str, Any]) -> None:
        self._trainer, self._spec, self._references = trainer, spec, references
        self._folder = None if state is None else StateFolder(state)
        self._memory: Memory | None = None
        #: It outlasts an interruption, so that the trainer can still save and resume.
        self.training: Training | None = None
        #: The training whose strategies' weights the optimiser has been given.
        self.grouped: Training | None = None
        self.resumed: str | None = None
        self.micro_batches: deque[MicroBatch] = deque()
        #: By how much the trainer's gradient exceeds that of the update's mean loss. Strategies work on the latter.
        self.loss_scale, self.scale = LossScale(trainer), 1
        #: The sums of the loss terms since the last log, and the number of updates.
        self._sums: dict[str, Any] = defaultdict(float)
        self._updates = 0
        self._made_optimizer: Any = None

    def begin(self) -> Training:
        if self.training is None:
            trainer = self._trainer
            if trainer.optimizer is self._made_optimizer and any(own.selects_weights for own, _ in self._spec.parts):
                trainer.optimizer = None  # it has the last training's adapter
            trainer_settings.place_model(trainer)
            training = Training(trainer_settings.setup_of(trainer, self._spec, self._folder, self._references))
            self.checkpoints = Checkpoints(training, self.resumed, self._memory)
            training.session.own_loss = trainer_settings.own_loss(trainer)
            if trainer.model_wrapped is not trainer.model:  # by an earlier training, so DDP knows no new adapter
                training.session.averages_gradients |= any(part.selects_weights for part in training.strategies)
            self.training = training
        return self.training

    def merged(self) -> Any:
        return self.training.adapters.merged() if self.training else nullcontext()

    def terms(self) -> dict[str, float]:
        """Their means since this was last called."""
        means = {f"loss_{name}": float(total) / self._updates for name, total in self._sums.items()}
        self._sums.clear()
        self._updates = 0
        return means

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.begin()
        if self.resumed:
            self.checkpoints.resume(self.resumed)
        callbacks = self._trainer.callback_handler.callbacks
        for callback in callbacks:
            if any(own.__name__ == "ProbeCallback" for own in type(callback).__mro__):  # whose module loads MLflow
                callback.listeners, callback.merged = callbacks, self.merged

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        with distributed.existing_group():
            terms = self.begin().session.after_optimizer(skipped=self._trainer.accelerator.optimizer_step_was_skipped)
        self._updates += 1
        for name, term in terms.items():
            self._sums[name] += term

    def on_train_end(self, *_: Any, **__: Any) -> None:
        try:
            memory = self.begin().finish()
        except Exception as error:
            if not self._trainer.is_fsdp_enabled:  # there it takes all processes, and this may be the only one
                self._trainer.save_model(rescued := str(Path(self._trainer.args.output_dir, RESCUED)), True)
                error.add_note(f"Training had finished, and its model is saved in {rescued}. The state is not.")
            raise
        self._memory = None if self._folder else memory
        self.training, self.grouped, self._made_optimizer = None, None, self._trainer.optimizer
        del self.checkpoints


def _own_groups(training: Training) -> list[dict[str, Any]]:
    groups = training.param_groups()
    taken = {weight for group in groups for weight in group["params"]}
    if auxiliary := [weight for weight in training.session.network.auxiliary.parameters() if weight not in taken]:
        groups.append({"params": auxiliary})
    return groups


class ProtectedTrainer(Trainer):
    """It goes in front of the trainer's own class. A callback alone would come after clipping, and see no batch."""

    _protector: Protector

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        resumed = resume_from_checkpoint
        if resumed is True:
            resumed = get_last_checkpoint(self.args.output_dir) if Path(self.args.output_dir or "").is_dir() else None
        self._protector.resumed = resumed or None
        if not self.is_fsdp_enabled and (resumed or not resume_from_checkpoint):  # FSDP first shards the weights
            self._protector.begin()
        return super().train(resume_from_checkpoint, *arguments, **options)

    def create_optimizer(self, *arguments: Any, **options: Any) -> Any:
        is_new, training = self.optimizer is None, self._protector.training
        super().create_optimizer(*arguments, **options)
        optimizer: Any = self.optimizer
        if training and self._protector.grouped is not training and (groups := _own_groups(training)):
            if not is_new and self.lr_scheduler is not None:
                raise UserError("a strategy has weights of its own to train, so leave the scheduler to the trainer.")
            moved = {weight for group in groups for weight in group["params"]}
            for group in optimizer.param_groups:
                group["params"] = [weight for weight in group["params"] if weight not in moved]
            for group in groups:
                optimizer.add_param_group(group)
        self._protector.grouped = training
        return optimizer

    def get_batch_samples(self, *arguments: Any, **options: Any) -> Any:
        batches, items = super().get_batch_samples(*arguments, **options)
        self._protector.scale = self._protector.loss_scale.of(batches, items)
        with distributed.existing_group():
            self._protector.micro_batches = deque(self._protector.begin().session.plan(batches))
        return batches, items

    def training_step(self, model: Any, *arguments: Any, **options: Any) -> Tensor:
        session, micro_batches = self._protector.begin().session, self._protector.micro_batches
        micro_batch, accelerator, scale = micro_batches.popleft(), self.accelerator, self._protector.scale
        plain, calls = accelerator.backward, count()

        def backward(loss: Tensor, **keywords: Any) -> None:
            session.backend.run_backward = partial(plain, **keywords)
            if next(calls):  # a subclass has a further loss, and the strategies' terms count once
                session.backend.backward(loss / scale)
                return
            with distributed.existing_group():
                session.backward_with(loss / scale, micro_batch)

        syncing = accelerator.no_sync(model) if session.averages_gradients else nullcontext()
        with syncing, replaced(accelerator, "backward", backward):
            loss = super().training_step(model, *arguments, **options)
        if not micro_batches:  # the trainer clips next
            with distributed.existing_group():
                session.before_optimizer(accelerator.scaler.get_scale() if accelerator.scaler else 1.0)
            for weight in session.trained_weights() if scale != 1 else ():
                if weight.grad is not None:
                    weight.grad.mul_(scale)
        return loss

    def log(self, logs: dict[str, float], *arguments: Any, **options: Any) -> None:
        super().log(logs | self._protector.terms() if "loss" in logs else logs, *arguments, **options)

    def _save(self, output_dir: str | None = None, *arguments: Any, **options: Any) -> None:
        with self._protector.merged():
            super()._save(output_dir, *arguments, **options)
        if self._protector.training and self.args.should_save:
            self._protector.training.adapters.note_precision(Path(output_dir or self.args.output_dir or ""))

    def _save_checkpoint(self, model: Any, trial: Any, *arguments: Any, **options: Any) -> None:
        folder = Path(self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}")
        self._protector.checkpoints.save(folder, resumable=not self.args.save_only_model)
        super()._save_checkpoint(model, trial, *arguments, **options)

    def _load_from_checkpoint(self, *arguments: Any, **options: Any) -> None:
        if self.is_in_train:
            self._protector.begin()
        with self._protector.merged():
            super()._load_from_checkpoint(*arguments, **options)

    def _load_best_model(self) -> None:
        with self._protector.merged():
            super()._load_best_model()
        self._protector.checkpoints.load_adapters(self.state.best_model_checkpoint or "")

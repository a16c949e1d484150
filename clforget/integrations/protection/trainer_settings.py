"""What a trainer's arguments mean for the strategies."""

import math
from collections.abc import Mapping
from typing import Any

from torch.utils.data import ConcatDataset, DataLoader

from clforget.errors import UserError
from clforget.integrations.protection import refusals
from clforget.integrations.protection.datasets import is_texts
from clforget.integrations.protection.state import StateFolder
from clforget.integrations.protection.training import Setup
from clforget.models.live.views import is_sentence_transformer
from clforget.plugin_system.strategy_spec import StrategySpec
from clforget.tasks.config import TrainSettings

#: The classes whose `compute_loss` is the model's usual one.
USUAL_LOSSES = ("Trainer", "SFTTrainer")


def check(trainer: Any, spec: StrategySpec) -> None:
    arguments, accelerator, strategies = trainer.args, trainer.accelerator, spec.instantiate()
    parallelism = getattr(accelerator, "parallelism_config", None)
    other_ways = ("tp_enabled", "cp_enabled", "sp_enabled")
    obstacles = {
        "DeepSpeed. Use DDP or FSDP2": trainer.is_deepspeed_enabled,
        "FSDP1. Set fsdp_config={'version': 2}": trainer.is_fsdp_enabled and not accelerator.is_fsdp2,
        "tensor or sequence parallelism": any(getattr(parallelism, way, False) for way in other_ways),
        "model_init. Give the trainer a model": trainer.model_init is not None,
        "an optimiser that steps during the backward pass": any(n in arguments.optim for n in ("lomo", "layerwise")),
        "a trainer that has no train_dataset": trainer.train_dataset is None,
    }
    if found := [name for name, is_there in obstacles.items() if is_there]:
        raise UserError(f"protect does not work with {found[0]}.")
    refusals.check_strategies(spec, trainer.model, sharded=trainer.is_fsdp_enabled, scaled=bool(accelerator.scaler))
    refusals.check_loss(strategies, own_loss(trainer))
    checkpointing = (
        getattr(arguments, "activation_checkpointing_kwargs", None) or arguments.gradient_checkpointing_kwargs
    )
    for part in strategies:
        if part.selects_weights and trainer.optimizer is not None:
            raise UserError(
                f"{part.name} decides which weights train, so leave it to the trainer to make the optimiser."
            )
        if hasattr(part, "after_backward") and (checkpointing or {}).get("use_reentrant"):
            raise UserError(f"{part.name} needs the gradient of the loss alone. Set use_reentrant=False.")


def place_model(trainer: Any) -> None:
    """With a full evaluation in 16 bits, the trainer does this only once it has begun to train."""
    arguments = trainer.args
    if (arguments.fp16_full_eval or arguments.bf16_full_eval) and not (
        trainer.is_model_parallel or trainer.is_fsdp_enabled
    ):
        trainer._move_model_to_device(trainer.model, arguments.device)


def loss_owner(trainer: Any) -> type:
    return next(own for own in type(trainer).__mro__ if "compute_loss" in vars(own))


def own_loss(trainer: Any) -> str | None:
    """Why the trainer's loss is not the one that clforget would compute, if it is not."""
    owner = loss_owner(trainer)
    is_usual = owner.__name__ in USUAL_LOSSES and owner.__module__.startswith(("transformers.", "trl."))
    if not is_usual or trainer.compute_loss_func or getattr(trainer, "aux_loss_enabled", False):
        return f"this {type(trainer).__name__} has a loss of its own"
    if (loss_type := getattr(trainer.args, "loss_type", "nll")) not in ("nll", "chunked_nll"):
        return f"this trainer has the loss_type {loss_type!r}"
    return None


def setup_of(trainer: Any, spec: StrategySpec, folder: StateFolder | None, references: Mapping[str, Any]) -> Setup:
    arguments = trainer.args
    settings = TrainSettings(
        epochs=math.ceil(arguments.num_train_epochs),
        updates=arguments.max_steps if arguments.max_steps > 0 else None,
        batch_size=arguments.train_batch_size * arguments.world_size,
        accumulate=arguments.gradient_accumulation_steps,
        label_smoothing=arguments.label_smoothing_factor,
    )
    reader = trainer.processing_class or trainer.data_collator
    tokenizer = reader if hasattr(reader, "get_vocab") else getattr(reader, "tokenizer", None)
    precision = trainer.accelerator.mixed_precision
    return Setup(
        trainer.model,
        spec,
        _loader(trainer, trainer.train_dataset),
        folder,
        settings,
        {name: data if is_texts(data) else _loader(trainer, data) for name, data in references.items()},
        tokenizer,
        precision if precision in ("bf16", "fp16") else None,
        arguments.seed,
    )


def _loader(trainer: Any, dataset: Any) -> DataLoader[Any]:
    """Its rows as the trainer's collator gets them."""
    if isinstance(dataset, DataLoader):
        return dataset
    if is_sentence_transformer(getattr(trainer.model, "_orig_mod", trainer.model)):
        rows = ConcatDataset(dataset.values()) if isinstance(dataset, dict) else dataset
        return DataLoader(rows, collate_fn=trainer.data_collator)
    if hasattr(dataset, "column_names") and hasattr(dataset, "__len__"):  # a Dataset of the library datasets
        return DataLoader(trainer._remove_unused_columns(dataset), collate_fn=trainer.data_collator)
    return DataLoader(dataset, collate_fn=trainer._get_collator_with_removed_columns(trainer.data_collator))

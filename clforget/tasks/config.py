"""The keys of `train` and `generate`."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from clforget.options import option


@dataclass(frozen=True)
class TrainSettings:
    epochs: int = option(2, "passes over the task's examples", at_least=1)
    updates: int | None = option(None, "a number of updates, in place of epochs", at_least=1)
    patience: int | None = option(None, "stop after this many epochs without a better validation score", at_least=1)
    batch_size: int = option(16, "examples in a micro-batch", at_least=1)
    accumulate: int = option(1, "micro-batches in an update", at_least=1)
    max_length: int | None = option(None, "tokens at which a text is cut; None is the model's own limit", at_least=4)
    optimizer: Literal["adamw", "adam", "sgd"] = option("adamw", "adamw, adam or sgd; a fresh one for each task")
    lr: float = option(5e-5, "learning rate of the model's own weights", at_least=0)
    head_lr: float = option(2e-3, "learning rate of the heads", at_least=0)
    weight_decay: float = option(0.0, "on the model's own weight matrices", at_least=0)
    head_weight_decay: float = option(0.0, "on the heads' weight matrices", at_least=0)
    momentum: float = option(0.0, "of sgd", at_least=0, at_most=1)
    schedule: Literal["linear", "cosine", "constant"] = option("linear", "linear, cosine or constant, after warm-up")
    warmup: float = option(0.06, "a share of the task's updates or, from 1 up, their number", at_least=0)
    clip: float | None = option(1.0, "largest norm of the total gradient; 0 or null for none", at_least=0)
    label_smoothing: float = option(0.0, "share of the target that is spread over all answers", at_least=0, at_most=1)
    augment: bool | Literal["crop", "flip"] = option(False, "crop images to half or more, and mirror, at random")
    chat: bool = option(True, "put prompts through the model's chat template, if it has one")
    gradient_checkpointing: bool = option(False, "recompute activations to save memory")
    packing: bool = option(True, "put several texts in a row, where that is exact for the model")
    cuda_graphs: bool = option(True, "on a GPU, replay steps from CUDA graphs")

    #: Our keys, by what transformers calls them, for the error that one of its names gets.
    OUR_KEYS: ClassVar[dict[str, str]] = {
        "learning_rate": "lr",
        "num_train_epochs": "epochs",
        "max_steps": "updates",
        "per_device_train_batch_size": "batch_size",
        "gradient_accumulation_steps": "accumulate",
        "max_grad_norm": "clip",
        "optim": "optimizer",
        "lr_scheduler_type": "schedule",
        "warmup_ratio": "warmup",
        "warmup_steps": "warmup",
        "label_smoothing_factor": "label_smoothing",
        "max_seq_length": "max_length",
        "early_stopping_patience": "patience",
    }


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int | None = option(None, "by default, half as long again as the longest reference", at_least=1)
    beams: int = option(1, "1 is greedy", at_least=1)
    length_penalty: float = option(1.0, "a beam's log-likelihood is divided by its length to this power")
    no_repeat_ngram: int = option(0, "no run of this many tokens comes twice; 0 for no such rule", at_least=0)
    stop: str | None = option(None, "an output ends before this text")

    OUR_KEYS: ClassVar[dict[str, str]] = {
        "num_beams": "beams",
        "no_repeat_ngram_size": "no_repeat_ngram",
        "stop_strings": "stop",
    }

"""What cannot work in a user's loop, said before anything trains."""

from collections.abc import Iterable, Sequence
from typing import Any

from clforget.errors import UserError
from clforget.integrations.protection.session import BATCH_HOOKS
from clforget.plugin_system.strategy_spec import StrategySpec
from clforget.strategy import Strategy
from clforget.tasks.labels import label_key
from clforget.tasks.task import EMBEDDING_HEAD, Task

USE_RUN = "Use clforget.run."


def has_hook(strategy: Strategy, hooks: Iterable[str]) -> bool:
    return any(hasattr(strategy, hook) for hook in hooks)


def reads_examples(strategy: Strategy) -> bool:
    return bool(strategy.references) or strategy.protects or has_hook(strategy, (*BATCH_HOOKS, "task_examples"))


def check_strategies(spec: StrategySpec, model: Any, *, sharded: bool, scaled: bool) -> None:
    """`scaled` says that the loss is, as in fp16."""
    if spec.train:
        raise UserError("your own loop has the training settings, so leave train(…) out of the strategy.")
    has_adapter = any(hasattr(module, "peft_config") for module in model.modules())
    quantized = any(getattr(module, "is_quantized", False) for module in model.modules())
    for part in spec.instantiate():
        if hasattr(part, "eval_weights"):
            reason = "is scored with other weights than it trains. Use clforget.run or clforget.repair."
        elif part.rereads_tasks:
            reason = "trains on all earlier data again. Join the data sets yourself."
        elif not part.trains_later_tasks:
            reason = f"solves later tasks without training, and your loop would train on them. {USE_RUN}"
        elif not part.mergeable:
            reason = "adds layers that cannot be merged, so the checkpoints would not load. Use clforget.adapt."
        elif sharded and not part.shardable:
            reason = "does not work on weights that FSDP has sharded, as ewc, l2sp, mas, rehearse and replay do."
        elif part.selects_weights and has_adapter:
            reason = "decides which weights train, and so does the model's PEFT adapter. Keep one of them."
        elif part.selects_weights and quantized:
            reason = "cannot be merged into quantized weights. Give the model a PEFT adapter, and leave it out."
        elif scaled and hasattr(part, "after_backward"):
            reason = "works on each micro-batch's gradient, which fp16 scales. Train in bf16 or fp32."
        else:
            continue
        raise UserError(f"{part.name} {reason}")


def check_loss(strategies: Sequence[Strategy], own_loss: str | None) -> None:
    for part in strategies if own_loss else ():
        if has_hook(part, ("adjust_logits", "loss_weights")):
            raise UserError(f"{part.name} changes the task's loss, and {own_loss}.")


def check_reads_no_examples(strategies: Sequence[Strategy], obstacle: UserError) -> None:
    for part in strategies:
        if reads_examples(part):
            raise UserError(f"{part.name} reads examples, and {obstacle}. l2sp and the adapters need none.")


def check_can_replay(strategies: Sequence[Strategy], task: Task) -> None:
    if task.head == EMBEDDING_HEAD and any(example.target is None for example in task.train):
        for part in (part for part in strategies if part.keeps_examples):
            raise UserError(f"{part.name} replays pairs, triplets or scored pairs, and these rows are none of those.")


def check_has_every_class(strategies: Sequence[Strategy], task: Task, earlier: Sequence[Task]) -> None:
    """For the first rows of a stream. What is kept by class would lose a class that comes only later."""
    known = {label_key(label) for own in earlier for label in own.labels}
    known |= {label_key(label) for example in task.train for label in task.kind.labels_in(example.target)}
    absent = [label for label in task.classes if label_key(label) not in known]
    for part in (part for part in strategies if absent and part.protects and not part.acts_on):
        raise UserError(
            f"{part.name} needs rows of each class, and the stream's first {len(task.train):,} have no {absent[0]!r}. "
            "Shuffle it, or give a data set that has a length."
        )


def check_can_remember(strategies: Sequence[Strategy]) -> None:
    for part in strategies:
        if part.protects and hasattr(part, "after_update"):
            raise UserError(f"{part.name} learns what to keep while the model trains, so it cannot do so afterwards.")

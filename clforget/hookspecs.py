"""Every hook that a plugin can implement. An implementation may leave out arguments that it does not need."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from torch import Tensor

    from clforget import Example, Metric, ModelFamily, Run, Source, Step, Strategy, Task, TaskKind

PROJECT = "clforget"
hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)


class PluginHooks:
    """Implemented by a plugin's module, to say what it brings."""

    @hookspec
    def register_strategies(self, register: Callable[[type[Strategy]], None]) -> None:
        """Call `register` with each strategy class."""

    @hookspec
    def register_metrics(self, register: Callable[[Metric], None]) -> None:
        """Call `register` with each metric."""

    @hookspec
    def register_kinds(self, register: Callable[[TaskKind], None]) -> None:
        """Call `register` with each kind of task."""

    @hookspec
    def register_models(self, register: Callable[[ModelFamily], None]) -> None:
        """Call `register` with each family of models that can take faster paths."""

    @hookspec
    def register_sources(self, register: Callable[[type[Source]], None]) -> None:
        """Call `register` with each data source class."""


class StrategyHooks:
    """Implemented by a strategy. Strategies joined by `+` are called in the order written."""

    @hookspec
    def adapt_model(self, run: Run) -> None:
        """Once, before any optimiser exists: add adapters and decide what trains."""

    @hookspec
    def check_task(self, run: Run, task: Task) -> None:
        """For every task, before anything trains: raise `UserError` if the strategy cannot learn it."""

    @hookspec
    def check_tasks(self, run: Run, tasks: Sequence[Task]) -> None:
        """For each order, before anything trains: raise `UserError` if the strategy could never act in it."""

    @hookspec
    def before_task(self, run: Run, task: Task) -> None:
        """The task's head exists; its optimiser is built afterwards. Fresh adapters may be added."""

    @hookspec
    def task_examples(self, run: Run, task: Task, examples: Sequence[Example]) -> Sequence[Example] | None:
        """Return what this task trains on in place of `examples`, possibly nothing."""

    @hookspec
    def batch_examples(self, run: Run, examples: Sequence[Example]) -> Sequence[Example] | None:
        """On the host, before packing: return this micro-batch's examples, which may mix tasks."""

    @hookspec
    def adjust_logits(self, step: Step) -> Tensor | None:
        """Each micro-batch: return what the loss is computed from in place of `step.logits`."""

    @hookspec
    def loss_weights(self, step: Step) -> Tensor | None:
        """Each micro-batch: return a factor for the loss of each row of `step.logits`, an example or a target token."""

    @hookspec
    def extra_loss(self, step: Step) -> Mapping[str, Tensor] | None:
        """Each micro-batch: return named terms, which the loop adds to the loss and logs."""

    @hookspec
    def after_backward(self, step: Step) -> None:
        """Each micro-batch: may run further passes and add to the gradient."""

    @hookspec
    def before_update(self, step: Step) -> None:
        """Once an update, on the total gradient, before clipping."""

    @hookspec
    def after_update(self, step: Step) -> None:
        """Once an update, after the optimiser has moved the weights."""

    @hookspec
    def after_task(self, run: Run, task: Task) -> None:
        """After every task, the last one too, and before its checkpoint is written."""

    @hookspec
    def eval_weights(self, run: Run, task: Task) -> Mapping[str, Tensor] | None:
        """Return weights, by name, to use in place of the trained ones when `task` is scored."""

    @hookspec
    def diagnose(self, run: Run) -> Mapping[str, Mapping[str, float]] | None:
        """With the `layers` diagnostics on: return measures of the strategy's own, by name and then by layer path."""


PLUGIN_HOOKS, STRATEGY_HOOKS = (
    {name: spec for name, spec in vars(hooks).items() if not name.startswith("_")}
    for hooks in (PluginHooks, StrategyHooks)
)

"""What any training loop calls to run strategies. Nothing else calls their hooks during a run.

A loop calls `begin_task`, then for each update `examples`, `make_step` and `backward` on every micro-batch,
`before_update`, its optimiser, and `after_update`, and at last `end_task`.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from clforget.errors import UserError
from clforget.hookspecs import STRATEGY_HOOKS
from clforget.models.fast.bitsandbytes_import import import_bitsandbytes
from clforget.models.network import Network
from clforget.models.output import Output
from clforget.models.quantized import CANNOT_TRAIN, QuantizedWeight
from clforget.strategy import Strategy
from clforget.tasks.task import Example, Task
from clforget.training import stored_examples
from clforget.training.hooks import Hooks
from clforget.training.loop_backend import LoopBackend
from clforget.training.run import Run
from clforget.training.step import Step
from clforget.utils.rng import RngStream


class Session:
    """Calls the strategies' hooks for a training loop.

    Every random stream is derived from the seed and the task's position, and none carries over. So the weights and
    the strategies' state are all that one task hands to the next.
    """

    def __init__(
        self,
        network: Network,
        strategies: Sequence[Strategy],
        backend: LoopBackend,
        seed: int,
        references: Sequence[Task] = (),
    ) -> None:
        _check_supported(strategies, backend.name, backend.hooks)
        self.network, self.strategies, self.backend, self.seed = network, list(strategies), backend, seed
        network.replayable = network.pretrained.replayable and all(strategy.replayable for strategy in strategies)
        self.run = Run(network, references, mergeable=all(strategy.mergeable for strategy in strategies))
        self.hooks = Hooks(strategies)
        self.hooks.reseed(seed, "adapt", device=network.device)
        if self.hooks.implemented("adapt_model"):
            import_bitsandbytes()  # before PEFT does
        self.hooks.call("adapt_model", run=self.run)
        self._register_new_weights()

    def check_task(self, task: Task) -> None:
        """Refuse a task that one of the strategies cannot learn."""
        self.hooks.call("check_task", run=self.run, task=task)

    def check_tasks(self, tasks: Sequence[Task]) -> None:
        """Refuse an order in which one of the strategies could never act."""
        self.hooks.call("check_tasks", run=self.run, tasks=tasks)

    def check_can_train(self) -> None:
        if any(isinstance(weight, QuantizedWeight) and weight.requires_grad for weight in self.network.parameters()):
            raise UserError(CANNOT_TRAIN)

    def begin_task(self, task: Task) -> Sequence[Example]:
        """Returns the examples to train on. Build the optimiser afterwards, since weights may have been added."""
        self.check_task(task)
        self.add_task(task)
        self.before_task()
        self.check_can_train()
        return self.hooks.chained("task_examples", task.train, run=self.run, task=task)

    def add_task(self, task: Task) -> None:
        """Make `task` the current one, with its head."""
        self.run.tasks.append(task)
        with RngStream(self.seed, len(self.run.tasks), "head").active():
            self.network.make_head(task)
        self._register_new_weights()

    def before_task(self) -> None:
        names = self.network.state_dict().keys()
        self.hooks.reseed(self.seed, len(self.run.tasks), device=self.run.device)
        self.hooks.call("before_task", run=self.run, task=self.run.tasks[-1])
        self._register_new_weights()
        #: Whether the strategies added or removed weights for the current task.
        self.reshaped = names != self.network.state_dict().keys()

    def examples(self, examples: Sequence[Example]) -> tuple[Sequence[Example], dict[str, Sequence[Example]]]:
        """A micro-batch's examples as the strategies leave them, and those of the further batches that they want."""
        self.run._brought = {}
        examples = self.hooks.chained("batch_examples", examples, run=self.run)
        return examples, {name: own for name, own in self.run._brought.items() if own}

    def make_step(self, output: Output, share: float, terms: dict[str, Tensor]) -> Step:
        """With the loss of a micro-batch that is `share` of its update. The update's loss terms add up in `terms`."""
        step = Step(self.run, self.backend, output, share, terms)
        self.reshape_loss(step)
        step.log("task", step.loss)
        self.add_extra_losses(step)
        return step

    def reshape_loss(self, step: Step) -> bool:
        """Returns whether any strategy changed the logits or the weights of the task's loss."""
        changed = False
        for logits in self.hooks.each("adjust_logits", step=step):
            step._replace_output(step.output._with_logits(logits))
            changed = True
        for weights in self.hooks.call("loss_weights", step=step):
            step._replace_output(step.output._weighted(weights))
            changed = True
        return changed

    def add_extra_losses(self, step: Step) -> None:
        for name, term in (item for result in self.hooks.call("extra_loss", step=step) for item in result.items()):
            step.log(name, term)
            step._extra_losses.append(term)

    def backward(self, step: Step) -> None:
        """Add the gradient of the micro-batch's loss, and whatever the strategies add to it."""
        trainable = self.run.trainable()
        if self.hooks.implemented("after_backward"):
            step._backward_in_two_parts(step.loss, trainable)
        else:
            step.backward(sum(step._extra_losses, step.loss))
        for weight in trainable.values():
            if weight.grad is None:  # unused by this batch, yet strategies may add to it
                weight.grad = torch.zeros_like(weight)
        self.hooks.call("after_backward", step=step)

    def before_update(self, step: Step) -> None:
        """With the update's last micro-batch, before the gradient is clipped."""
        self.backend.average_gradients(self.network)
        step._end_accumulation()
        self.hooks.call("before_update", step=step)
        if step._forwarded_a_shard:  # what it added is this process's alone
            self.backend.average_gradients(self.network)

    def after_update(self, step: Step) -> None:
        self.hooks.call("after_update", step=step)

    def end_task(self) -> None:
        self.backend.synchronize_weights(self.network)
        self.hooks.call("after_task", run=self.run, task=self.run.tasks[-1])
        self.backend.synchronize_weights(self.network)
        with RngStream(self.seed, len(self.run.tasks), "remembering").active():
            for strategy in self.strategies:
                stored_examples.fix_inputs(strategy.state, self.network.pretrained)

    def eval_weights(self, task: Task) -> dict[str, Tensor]:
        self.hooks.reseed(self.seed, len(self.run.tasks), "scoring", device=self.run.device)
        return self.hooks.merged("eval_weights", run=self.run, task=task)

    def diagnose(self) -> dict[str, Any]:
        return self.hooks.merged("diagnose", run=self.run)

    def state_dict(self) -> dict[str, Any]:
        """Each strategy's `state`, as tensors, numbers and text."""
        return stored_examples.stored({s.name: s.state for s in self.strategies}, self.network.pretrained)

    def load_state_dict(self, states: Mapping[str, Any]) -> None:
        for strategy in self.strategies:
            strategy.state.clear()
            strategy.state.update(
                stored_examples.restored(states[strategy.name], self.network.pretrained, self.task_called)
            )

    def task_called(self, name: str) -> Task:
        return next((task for task in self.run.tasks if task.name == name), None) or self.run.reference(name)

    def _register_new_weights(self) -> None:
        self.network.prepare_weights(for_training=bool(self.run.tasks))
        if not self.network.in_place:  # where there is no base model beside it, they are copied only when asked for
            self.run._initial.add_new()


def _check_supported(strategies: Sequence[Strategy], backend: str, supported: Collection[str]) -> None:
    for strategy in strategies:
        if lacking := [hook for hook in STRATEGY_HOOKS if hasattr(strategy, hook) and hook not in supported]:
            raise UserError(f"{strategy.name} needs the hook {lacking[0]}, which {backend} cannot call.")

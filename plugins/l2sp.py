"""L²-SP (Li et al., 2018): the loss gains (λ/2) ‖θ − θ_pre‖² over the backbone, from the first task on."""

from collections.abc import Callable

from clforget import Run, Step, Strategy, hookimpl, option


class L2SP(Strategy):
    """Hold every weight alike near the base model."""

    name = "l2sp"
    checkpoint_version = 1
    acts_on = "backbone"
    replayable = True
    shardable = True
    anchored = True

    strength: float = option(0.1, "λ", at_least=0, search=(1e-3, 100))

    @hookimpl
    def before_task(self, run: Run) -> None:
        initial = run.initial_weights()
        self.theta_pre = {name: initial[name].to(run.device) for name in run.trainable(head=False)}

    @hookimpl
    def before_update(self, step: Step) -> None:
        step.add_penalty("l2sp", self.strength, self.theta_pre)


@hookimpl
def register_strategies(register: Callable[[type[Strategy]], None]) -> None:
    register(L2SP)

"""WiSE-FT (Wortsman et al., 2022): train as usual, and score with (1 − α) θ_pre + α θ.

An adapter is merged first, since halving both A and B would leave a quarter of B A. A head that the model did not
come with has no θ_pre, and stays as trained.
"""

from collections.abc import Callable, Sequence

from torch import Tensor

from clforget import Run, Strategy, Task, UserError, hookimpl, option


class WiSEFT(Strategy):
    """Score with weights part of the way back to the base model."""

    name = "wise_ft"
    checkpoint_version = 1
    replayable = True

    alpha: float = option(0.5, "α: 0 is the base model, and 1 the trained one", at_least=0, at_most=1, search=(0.2, 1))

    @hookimpl
    def check_task(self, run: Run) -> None:
        if not run.mergeable:
            raise UserError("it mixes merged weights, and this run's adapter cannot be merged.")

    @hookimpl
    def check_tasks(self, run: Run, tasks: Sequence[Task]) -> None:
        if not run.trainable(head=False) and not any(run.head(task) for task in tasks):
            raise UserError("it mixes the weights that the model came with, and none of those train. Leave it out.")

    @hookimpl
    def eval_weights(self, run: Run) -> dict[str, Tensor]:
        initial = run.initial_weights()
        return {
            name: initial[name].to(weight).lerp(weight, self.alpha)
            for name, weight in run.merged_weights().items()
            if weight.is_floating_point()
        }


@hookimpl
def register_strategies(register: Callable[[type[Strategy]], None]) -> None:
    register(WiSEFT)

import clforget
from clforget.testing import train
from clforget.training.strategy_state import StrategyAttributes


class Idle(clforget.Strategy):
    name = "idle"


def test_a_weight_that_was_given_other_memory_is_known_by_that_and_not_by_its_old_memory():
    trial = train(Idle(), tasks=1)
    (strategy,), (name, weight) = trial.strategies, next(iter(trial.run.trainable().items()))
    attributes = StrategyAttributes([strategy], trial.run)
    strategy.state["old"] = weight.data.flatten()[:2]
    weight.data = weight.data.clone()  # as Accelerate's move to the process's device does
    strategy.state["new"] = weight.detach()

    old, new = attributes.saved()["roots"][0]["items"][-1]["items"]
    assert old["tensor"] is strategy.state["old"]
    assert new["detached"] == f"weight {name}"

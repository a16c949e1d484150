"""VeFA paper, Figure 3: the model y = 5x is tuned on four points, in weight space and in feature space.

Its inputs are numbers, which a scenario file cannot hold. Run it with: python -m clforget_scenarios.vefa_line
"""

import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.utils import AvalancheDataset
from torch import nn
from torch.utils.data import TensorDataset

import clforget

X, Y = [0.2, 0.6, 1.1, 1.6], [0.4, 1.1, 2.2, 2.8]
#: The last is our control: a step in k moves the slope 5² times as far as the same step in the weight.
STRATEGIES = ["naive+train(lr=0.03)", "vefa(lr=0.03)", "naive+train(lr=0.75)"]
PLAIN_DESCENT = {"optimizer": "sgd", "schedule": "constant", "warmup": 0, "clip": 0}


def errors_after(updates: int) -> dict[str, float | None]:
    points = AvalancheDataset([TensorDataset(torch.tensor(X)[:, None], torch.tensor(Y))])
    line = nn.Linear(1, 1, bias=False)
    nn.init.constant_(line.weight, 5)
    results = clforget.run(
        benchmark_from_datasets(train=[points], test=[points]),
        model=nn.Sequential(line),
        strategies=STRATEGIES,
        train={**PLAIN_DESCENT, "updates": updates},
        out="runs/vefa-line",
        quiet=True,
    )
    return {run.strategy: run.scores[results.tasks[0]][-1] for run in results.runs}


if __name__ == "__main__":
    for updates in (1, 5, 50):
        errors = ", ".join(f"{strategy} {error:.3f}" for strategy, error in errors_after(updates).items())
        print(f"mean squared error after {updates} updates: {errors}")

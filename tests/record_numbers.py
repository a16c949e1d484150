"""Record every strategy's gradients and predictions on every kind, to show that a refactoring changes none.

Run it with a new FILE before the change, and with the same FILE after it.
"""

import sys
from pathlib import Path

import torch

from clforget import Strategy, UserError, hookimpl
from clforget.kinds import TASK_KINDS
from clforget.plugin_system.registry import Registry
from clforget.testing import train

OPTIONS = {"ranpac": {"features": 8}}


class Recorder(Strategy):
    name = "recorder"

    @hookimpl
    def adapt_model(self, run):
        self.gradients = []
        for layer in run.backbone.modules():
            if isinstance(layer, torch.nn.Dropout):
                layer.p = 0.0

    @hookimpl
    def before_update(self, step):
        weights = step.run._network.named_parameters()
        self.gradients.append({name: weight.grad.clone() for name, weight in weights if weight.grad is not None})


def record():
    found = {}
    for name, strategy in Registry().strategies.items():
        for kind in TASK_KINDS:
            try:
                trial = train(strategy(**OPTIONS.get(name, {})), Recorder(), kind=kind)
            except UserError:
                continue
            found[f"{name} on {kind}"] = trial.strategies[-1].gradients, trial.losses, trial._predictions()
    return found


if __name__ == "__main__":
    file, now = Path(sys.argv[1]), record()
    if not file.exists():
        torch.save(now, file)
        sys.exit(print(f"Recorded {len(now)} runs."))
    before = torch.load(file)
    assert now.keys() == before.keys(), now.keys() ^ before.keys()
    for run, (gradients, *numbers) in before.items():
        torch.testing.assert_close(now[run][0], gradients, rtol=0, atol=0, msg=f"{run}: other gradients")
        assert list(now[run][1:]) == numbers, f"{run}: other losses or predictions"
    print(f"All {len(now)} runs agree.")

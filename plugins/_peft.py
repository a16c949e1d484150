"""What the strategies that PEFT implements share."""

import re
import warnings
from collections.abc import Collection, Mapping
from typing import Any

from torch import nn

from clforget import Run


def targeting(layers: Mapping[str, nn.Module]) -> dict[str, Any]:
    """The settings of a PEFT configuration that select exactly these layers."""
    return {
        # As a pattern, which must match a whole path: PEFT would match a list by the paths' ends.
        "target_modules": "|".join(map(re.escape, layers)),
        "fan_in_fan_out": any(hasattr(layer, "nf") for layer in layers.values()),  # as GPT-2's Conv1D is
    }


def inject(run: Run, tuner: Any, config: Any, name: str = "default") -> Collection[nn.Parameter]:
    """Have one of PEFT's tuners add its adapter in place and freeze all else. Returns the adapter's weights."""
    before = set(run.backbone.parameters())
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Already found a `peft_config`")  # a further adapter is what we want
        tuner(run.backbone, config, name)
    return [weight for weight in run.backbone.parameters() if weight not in before]

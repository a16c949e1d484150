"""An adapter goes only on those layers of a plain module that it can act through."""

import pytest
import tiny
from torch import nn

import clforget
from clforget import UserError
from clforget.models.layers.target_modules import find_targets
from clforget.runner.model_loading import load_model


class Indirect(nn.Module):
    def __init__(self):
        super().__init__()
        self.read, self.direct, self.rare, self.last = (nn.Linear(6, 6) for _ in range(4))

    def forward(self, x):
        x = self.direct.forward(nn.functional.linear(x, self.read.weight).relu())
        return self.last(self.rare(x) if self.training else x)


def test_a_layer_whose_weight_is_read_without_a_call_is_no_target():
    module, benchmark = Indirect(), tiny.blobs()
    model, _ = load_model(benchmark, module, None)
    assert list(find_targets(model.backbone, None)) == ["direct", "rare", "last"]
    assert model.backbone.read.weight.equal(module.read.weight)
    with pytest.raises(UserError, match="does not call read as a layer"):
        clforget.run(benchmark, model=module, strategies="lora(targets=['read'])", quiet=True)

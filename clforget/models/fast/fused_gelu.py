"""GPT-2's activation, in one operation and not eight."""

from torch import nn
from transformers.activations import NewGELUActivation

from clforget.models.fast.switch import patches_enabled


def fuse_gelu(model: nn.Module) -> None:
    for path, layer in list(model.named_modules()):
        if type(layer) is NewGELUActivation and patches_enabled():
            model.set_submodule(path, nn.GELU("tanh"))

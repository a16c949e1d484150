"""The repairs that only change weights. θ₀ is the base model, and τ = θ − θ₀ is what the fine-tune added."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from clforget.errors import UserError
from clforget.models.base import Pretrained
from clforget.models.layers.target_modules import adaptable, is_linear
from clforget.models.network import Network
from clforget.tasks.labels import match_labels
from clforget.tasks.task import SHARED_HEAD

HEAD = f"heads.{SHARED_HEAD}"
#: As in PEFT: among the first 10 singular vectors, an intruder has a cosine under 0.5 with each of the base model's.
LEADING, INTRUDER_COSINE, INTRUDER_FACTOR = 10, 0.5, 0.75
BLOCK = re.compile(r"(backbone\..*?)\.(\d+)\.")


class Method(NamedTuple):
    family: str
    setting: str
    #: A weight's τ after the repair, from its name and its τ before.
    update: Callable[[str, Tensor], Tensor]


class FineTune:
    """The weights in which `tuned` differs from `base`, by their names in a `Network`."""

    def __init__(self, base: Pretrained, tuned: Pretrained, *, with_head: bool) -> None:
        self._tuned = tuned
        pairs = {**_backbone_pairs(base, tuned), **(_head_pairs(base, tuned) if with_head else {})}
        self._pairs = {name: pair for name, pair in pairs.items() if not torch.equal(pair[0].to(pair[1]), pair[1])}
        if not self._pairs:
            raise UserError(f"{tuned.name} has the weights of {base.name}, so there is nothing to repair.")

    @torch.no_grad()
    def apply(self, method: Method, network: Network) -> None:
        state = network.distinct_state()
        for name, (base, tuned) in self._pairs.items():
            tuned = tuned.to(network.device, torch.float32)
            tau = tuned - base.to(tuned)
            state[name].copy_(tuned + (method.update(name, tau) - tau))

    def methods(self, device: torch.device) -> Iterator[Method]:
        yield Method("as tuned", "", lambda _, tau: tau)
        for alpha in (0.8, 0.6, 0.4, 0.2):
            yield Method("WiSE-FT", f"α = {alpha:g}", partial(lines, {}, alpha))
        if depths := self._depths():
            for alpha in (0.5, 0.25, 0.0):
                yield Method("LiNeS", f"α = {alpha:g}", partial(lines, depths, alpha))
        yield Method("trimming", "keeps a fifth", lambda _, tau: trimmed(tau, 0.2))
        if parts := self._intruders(device):
            yield Method("intruder reduction", f"× {INTRUDER_FACTOR:g}", partial(_reduced, parts))

    def towards(self, weights: Mapping[str, Tensor], family: str) -> Method:
        """The method that ends at `weights`, which are a whole backbone's."""
        state, ends = self._tuned.backbone.state_dict(), {}
        for name, weight in self._tuned.backbone.named_parameters():
            if not torch.equal(weights[name], weight.float()):
                self._pairs.setdefault(f"backbone.{name}", (state[name], state[name]))
                ends[f"backbone.{name}"] = weights[name]

        def update(name: str, tau: Tensor) -> Tensor:
            return ends[name].to(tau) - self._pairs[name][0].to(tau) if name in ends else tau

        return Method(family, "", update)

    def _depths(self) -> dict[str, float]:
        """Of the weights in a stack of blocks: from 0 in its first to 1 in its last."""
        names = (f"backbone.{name}" for name in self._tuned.backbone.state_dict())
        places = {name: (found[1], int(found[2])) for name in names if (found := BLOCK.match(name))}
        last: dict[str, int] = defaultdict(int)
        for stack, block in places.values():
            last[stack] = max(last[stack], block)
        return {name: block / last[stack] for name, (stack, block) in places.items() if last[stack]}

    def _intruders(self, device: torch.device) -> dict[str, tuple[Tensor, Tensor]]:
        parts: dict[str, tuple[Tensor, Tensor]] = {}
        for path, layer in adaptable(self._tuned.backbone, self._tuned.head_paths).items():
            if is_linear(layer) and (name := f"backbone.{path}.weight") in self._pairs:
                transposed = not isinstance(layer, torch.nn.Linear)  # as GPT-2's are
                left, right = intruders(*((own.T if transposed else own).to(device) for own in self._pairs[name]))
                parts |= {name: (right.T, left.T) if transposed else (left, right)} if len(right) else {}
        return parts


def lines(depths: Mapping[str, float], alpha: float, name: str, tau: Tensor) -> Tensor:
    """LiNeS (Wang et al., 2025). With no depths it is WiSE-FT (Wortsman et al., 2022)."""
    return (alpha + (1 - alpha) * depths.get(name, 0.0)) * tau


def trimmed(tau: Tensor, share: float) -> Tensor:
    """Its largest entries, as in TIES (Yadav et al., 2023)."""
    largest = tau.abs().flatten().topk(int(share * tau.numel()), sorted=False).indices
    return torch.zeros_like(tau.flatten()).index_copy(0, largest, tau.flatten()[largest]).view(tau.shape)


def intruders(base: Tensor, tuned: Tensor) -> tuple[Tensor, Tensor]:
    """Two factors of the part of `tuned` that lies in its intruder dimensions (Shuttleworth et al., 2024)."""
    before = torch.linalg.svd(base.float(), full_matrices=False).U
    U, S, V = torch.linalg.svd(tuned.float(), full_matrices=False)
    found = ((before.T @ U[:, :LEADING]).abs().amax(0) < INTRUDER_COSINE).nonzero()[:, 0]
    return (U[:, found] * S[found]).cpu(), V[found].cpu()


def _reduced(parts: Mapping[str, tuple[Tensor, Tensor]], name: str, tau: Tensor) -> Tensor:
    return tau - (1 - INTRUDER_FACTOR) * torch.matmul(*parts[name]).to(tau) if name in parts else tau


def _backbone_pairs(base: Pretrained, tuned: Pretrained) -> dict[str, tuple[Tensor, Tensor]]:
    before: Any = base.backbone
    after: Any = tuned.backbone
    names = {weight: name for name, weight in reversed(after.state_dict(keep_vars=True).items())}
    drawn = {weight for name, weight in before.state_dict(keep_vars=True).items() if name in base.missing}
    if type(before) is not type(after):
        before, after = before.base_model, after.base_model
    originals, pairs = before.state_dict(keep_vars=True), {}
    tables = {layer.weight for layer in tuned.backbone.modules() if isinstance(layer, torch.nn.Embedding)}
    for name, weight in after.state_dict(keep_vars=True).items():
        if (original := originals.get(name)) is None or original in drawn or not weight.is_floating_point():
            continue
        if original.shape != weight.shape:
            by_token = weight in tables or names[weight].startswith(tuple(tuned.head_paths))
            if not by_token or original.shape[1:] != weight.shape[1:]:
                raise UserError(f"{tuned.name} was not tuned from {base.name}: they differ in the shape of {name}.")
            original = torch.cat([original[: len(weight)].to(weight), weight[len(original) :]])  # new tokens stay tuned
        pairs[f"backbone.{names[weight]}"] = original.detach(), weight.detach()
    if not pairs:
        raise UserError(f"{tuned.name} was not tuned from {base.name}: they have no weight in common.")
    return pairs


def _head_pairs(base: Pretrained, tuned: Pretrained) -> dict[str, tuple[Tensor, Tensor]]:
    """The outputs of labels that the base model lacks stay as they were tuned."""
    before, after = base.pretrained_head, tuned.pretrained_head
    if before is None or after is None:
        return {}
    matches = match_labels(before.labels, after.labels)
    originals, pairs = before.state_dict(), {}
    for name, weight in after.state_dict().items():
        if (original := originals.get(name)) is not None and original.shape[1:] == weight.shape[1:]:
            if name.startswith("blocks."):
                rows = original[[before.labels.index(label) for label in matches]]
                original = weight.index_copy(0, torch.tensor(list(matches.values()), dtype=torch.long), rows)
            pairs[f"{HEAD}.{name}"] = original, weight
    return pairs

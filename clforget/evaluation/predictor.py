"""A model's outputs on one split, from which a kind of task makes its predictions. None that has diverged passes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from clforget.errors import Diverged
from clforget.evaluation import inference
from clforget.tasks.task import Example, Task
from clforget.training.learner import Learner
from clforget.training.sampler import answered_by_base_model
from clforget.utils import distributed

#: A perplexity of 5e21. Guessing among a million tokens costs 14.
MOST_NATS_A_TOKEN = 50
#: Before generating, the likelihoods of about this many references show whether the model has diverged.
REFERENCES_TRIED = 16
#: A KL is over this many of the base model's likeliest tokens, and the rest as one. So that model is needed only once.
TOKENS_COMPARED = 1024
NOT_FINITE = "training diverged: the model's outputs are not finite. Lower the learning rate."


@dataclass(frozen=True)
class Predictor:
    learner: Learner
    task: Task
    examples: Sequence[Example]
    is_probe: bool = False

    def labels(self) -> list[str] | None:
        """The names of the head's outputs, as the task spells them. None if the head cannot answer it as yet."""
        task, network = self.task, self.learner.network
        if not task.uses_pretrained_head:
            if (head := network.head(task.head)) is None or not head.suits(task.labels):
                return None
            # A task waits until the head has all its labels. A golden set is scored as soon as the head has any.
            if task.labels and len(head.outputs(task.labels)) < (1 if self.is_probe else len(task.labels)):
                return None
        return network.output_labels(task)

    def logits(self) -> Tensor:
        return _finite(inference.logits(self.learner, self.task, self.examples))

    def representations(self) -> Tensor:
        return _finite(inference.representations(self.learner, self.task, self.examples))

    def token_outputs(self) -> list[Tensor]:
        """For each example, the logits at its tokens or, for a probe that has no head yet, their states."""
        return list(map(_finite, inference.token_outputs(self.learner, self.task, self.examples)))

    def embeddings(self, texts: int = 1) -> Tensor:
        """[examples, texts, size], at a length of 1."""
        return normalize(_finite(inference.embeddings(self.learner, self.task, self.examples, texts)), dim=-1)

    def on(self, examples: Sequence[Example]) -> "Predictor":
        return replace(self, examples=examples)

    def likelihoods(self) -> list[dict[str, float]]:
        """Each example's negative log-likelihood, and its number of target tokens."""
        totals = _finite(inference.log_likelihoods(self.learner, self.task, self.examples)).tolist()
        counts = list(map(self.learner.network.pretrained.target_tokens, self.examples))
        if -sum(totals) > MOST_NATS_A_TOKEN * sum(counts):
            raise Diverged(
                "training diverged: the model predicts tokens far worse than guessing. Lower the learning rate."
            )
        return [{"nll": -total, "tokens": count} for total, count in zip(totals, counts, strict=True)]

    def answered_by_base_model(self) -> "Predictor":
        """For examples that have only prompts."""
        network = self.learner.network
        return replace(self, examples=answered_by_base_model(network, self.task, self.examples, TOKENS_COMPARED))

    def divergences(self) -> list[dict[str, float]]:
        """Each example's KL from the model that wrote it, summed over its target tokens, and their number."""
        means = _finite(inference.divergences(self.learner, self.task, self.examples)).clamp_min(0).tolist()
        counts = map(self.learner.network.pretrained.target_tokens, self.examples)
        return [{"kl": mean * count, "tokens": count} for mean, count in zip(means, counts, strict=True)]

    def texts(self) -> list[str]:
        """Decoding makes text of any numbers at all, so the numbers are looked at too."""
        replace(self, examples=self.examples[:: max(1, len(self.examples) // REFERENCES_TRIED)]).likelihoods()
        finite = torch.ones((), dtype=torch.bool, device=self.learner.network.device)

        def watch(_module: Any, _inputs: Any, output: Any) -> None:
            finite.logical_and_(output.logits[:, -1].amax(-1).isfinite().all())  # a model may rule tokens out by -inf

        with self.learner.network.backbone.register_forward_hook(watch):
            texts = inference.texts(self.learner, self.task, self.examples)
        if not all(distributed.all_gather_dict({distributed.rank(): bool(finite)}).values()):
            raise Diverged(NOT_FINITE)
        return texts


def _finite(outputs: Tensor) -> Tensor:
    if not outputs.isfinite().all():
        raise Diverged(NOT_FINITE)
    return outputs

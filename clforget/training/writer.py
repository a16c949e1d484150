"""Having a generative model write prompts and answers, and noting what it predicted at each token."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from clforget.errors import UserError
from clforget.kinds import KINDS
from clforget.models.base import Pretrained
from clforget.models.fast.cpu_matmul import fast_matmul
from clforget.models.network import Network, precision
from clforget.models.output import with_rest
from clforget.models.text.tokenized import Encoded, Teacher, tokens
from clforget.tasks.config import Decoding, TrainSettings
from clforget.tasks.prompt import USER, Prompt, Turn
from clforget.tasks.task import SELF, TOKEN_HEAD, Task
from clforget.training.sample_cache import Sample
from clforget.utils.dry_run import is_dry_run
from clforget.utils.hashing import digest

PROMPT_TOKENS, ANSWER_TOKENS = 24, 32
#: The tokens whose logits are kept at each position.
LIKELIEST = 64
#: The most tokens that are read at once, over all rows.
TOKENS_IN_A_BATCH = 8192
#: Left alone, a chat model begins nearly every prompt with "Can you" or "I need". Half are given one of these starts.
OPENERS = (
    *("What", "What is", "Who", "Why", "How", "Which", "When", "Where"),
    *("Is", "Give", "List", "Name", "Write", "Explain", "Describe", "Tell"),
)


def blank_task(settings: TrainSettings) -> Task:
    decoding = Decoding(max_new_tokens=ANSWER_TOKENS)
    return Task(
        SELF,
        KINDS["text-generation"],
        TOKEN_HEAD,
        (),
        settings,
        (),
        decoding,
        is_reference=True,
        mean_target_tokens=ANSWER_TOKENS,
    )


class Writer:
    """Has `network` write or, with `base`, the model that it started from."""

    def __init__(self, network: Network, *, base: bool = False) -> None:
        self._given, self._base = network, base
        self.model = generative((base and network.pretrained.tuned_from) or network.pretrained)
        #: All that its output depends on, besides what it is asked.
        self.key = digest(self.model.fingerprint, network.device.type, precision(self.model, network.device))
        if self.model is network.pretrained and network.in_place:  # a later script has no base model to ask again
            self.key = self.model.fingerprint

    @cached_property
    def _network(self) -> Network:
        return self._given.base_model() if self._base else self._given

    def prompts(self, task: Task, count: int) -> list[np.ndarray]:
        model, settings = self.model, task.settings
        openers = [OPENERS[number // 2 % len(OPENERS)] * (number % 2) for number in range(count)]
        invitations = [tokens(model.prompting.invitation(settings, opener)) for opener in openers]
        written = zip(openers, self._continued(invitations, PROMPT_TOKENS, sample=True), strict=True)
        texts = [_whole_sentences(model.prompting.own_prompt(settings, opener, ids)) for opener, ids in written]
        questions = model.encode_questions(task, [Prompt((Turn(USER, text or "?"),)) for text in texts])
        # A model without a chat template also writes running text, from its first token.
        is_plain = model.kind == "causal" and model.chat_messages(task, questions[0].original) is None
        return [
            invitation if is_plain and not opener and len(invitation) else question.prompt
            for opener, invitation, question in zip(openers, invitations, questions, strict=True)
        ]

    @torch.no_grad()
    def answers(
        self, prompts: Sequence[np.ndarray], most: int, *, sample: bool, likeliest: int = LIKELIEST
    ) -> list[Sample]:
        def kept(logits: Tensor, _: Tensor) -> Tensor:
            known = logits[:, : len(self.model.tokenizer)]  # a fine-tune may have dropped the rows that pad these
            top = known.topk(min(likeliest, known.shape[1] - 1)).indices
            return torch.cat([top.float(), with_rest(logits, top)], 1)

        network, task, samples = self._network, blank_task(TrainSettings()), []
        answers = self._continued(prompts, most, sample=sample)
        if not self._has_values:
            blank = Teacher(np.zeros((most, likeliest), np.int32), np.zeros((most, likeliest + 1), np.float32))
            return [Sample(prompt, tokens(answer), blank) for prompt, answer in zip(prompts, answers, strict=True)]
        for rows in _batches(prompts, most, TOKENS_IN_A_BATCH // 4):
            inputs = [Encoded((self.model.answered(prompts[row], answers[row]),)) for row in rows]
            examples = task.examples(inputs, [None] * len(rows), [""] * len(rows))
            with network.without_dropout(), fast_matmul(network.device):
                found = network(network.collate(examples, labelled=False)).map_logits(kept).cpu()
            for row, own in zip(rows, found.split([len(answers[row]) for row in rows]), strict=True):
                top, logits = np.hsplit(own.numpy(), [own.shape[1] // 2])
                samples.append(Sample(prompts[row], tokens(answers[row]), Teacher(tokens(top), logits.copy())))
        return samples

    @property
    def _has_values(self) -> bool:
        """Otherwise only the samples' shapes count, as when memory is estimated."""
        return not is_dry_run() and self._given.device.type != "meta"

    def _continued(self, prompts: Sequence[np.ndarray], most: int, *, sample: bool) -> list[list[int]]:
        if not self._has_values:
            return [[0] * most] * len(prompts)
        network = self._network
        with network.without_dropout(), network.autocast(), fast_matmul(network.device):
            return [
                ids
                for rows in _batches(prompts, most, TOKENS_IN_A_BATCH)
                for ids in self.model.continuations(network.backbone, [prompts[r] for r in rows], most, sample=sample)
            ]


def _batches(prompts: Sequence[np.ndarray], most: int, budget: int) -> list[range]:
    size = max(1, budget // (max(map(len, prompts), default=0) + most))
    return [range(start, min(start + size, len(prompts))) for start in range(0, len(prompts), size)]


def _whole_sentences(text: str) -> str:
    """Without a last sentence that the limit cut short, if another is left."""
    found = re.match(r".*[.?!。？！](?=\s|$)", text.strip(), re.DOTALL)
    return found[0] if found else text.strip()


def generative(model: Pretrained) -> Any:
    if model.kind not in ("causal", "encoder-decoder") or model.missing or not hasattr(model, "continuations"):
        raise UserError(f"{model.name} cannot write examples of its own. GPT-2, Llama and T5 can.")
    return model

"""Running the model over a split, in batches of like length. Every function answers in the examples' order."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from clforget.models.generative import GenerativeModel
from clforget.models.network import Network
from clforget.tasks.choice import ABSENT
from clforget.tasks.settings import Decoding
from clforget.tasks.task import Example, Task
from clforget.training.learner import Learner

#: Scoring keeps no activations, so it takes this many times the training batch.
BATCH_FACTOR = 4


def representations(learner: Learner, task: Task, examples: Sequence[Example]) -> Tensor:
    def work(network: Network, chunk: Sequence[Example]) -> Tensor:
        return network(replace(network.collate(chunk, labelled=False), heads=())).representation.to("cpu", copy=True)

    return torch.stack(_in_batches(learner, task, examples, work))


def logits(learner: Learner, task: Task, examples: Sequence[Example]) -> Tensor:
    """For the kinds that have one row an example."""

    def work(network: Network, chunk: Sequence[Example]) -> Tensor:
        return network(network.collate(chunk, labelled=False)).logits.cpu()

    return pad_sequence(_in_batches(learner, task, examples, work), batch_first=True, padding_value=ABSENT)


def log_likelihoods(learner: Learner, task: Task, examples: Sequence[Example]) -> Tensor:
    def work(network: Network, chunk: Sequence[Example]) -> Tensor:
        return network(network.collate(chunk, labelled=False)).log_likelihoods.cpu()

    return torch.stack(_in_batches(learner, task, examples, work))


def texts(learner: Learner, task: Task, examples: Sequence[Example]) -> list[str]:
    model = learner.network.pretrained
    assert isinstance(model, GenerativeModel)
    decoding = decoding_for(model, task, examples)

    def work(network: Network, chunk: Sequence[Example]) -> list[str]:
        with network.autocast():
            return model.generate(network.backbone, [example.input for example in chunk], decoding)

    return _in_batches(learner, task, examples, work, max(1, task.settings.batch_size * BATCH_FACTOR // decoding.beams))


def decoding_for(model: GenerativeModel, task: Task, examples: Sequence[Example]) -> Decoding:
    """The task's, with its number of tokens settled."""
    wanted = task.decoding.max_new_tokens or max(map(model.target_tokens, examples)) * 3 // 2 + 4
    room = model.room_to_write([example.input for example in examples])
    return replace(task.decoding, max_new_tokens=min(wanted, room))


def _in_batches(
    learner: Learner,
    task: Task,
    examples: Sequence[Example],
    work: Callable[[Network, Sequence[Example]], Iterable[Any]],
    size: int | None = None,
) -> list[Any]:
    # Logits over a vocabulary take as much memory as training does.
    size = size or task.settings.batch_size * (1 if task.kind.per_token or task.kind.prompted else BATCH_FACTOR)
    order = sorted(range(len(examples)), key=lambda index: learner.network.pretrained.length(examples[index]))
    answers: dict[int, Any] = {}
    with learner.scoring(task) as network:
        for start in range(0, len(order), size):
            indices = order[start : start + size]
            answers.update(zip(indices, work(network, [examples[index] for index in indices]), strict=True))
    return [answers[index] for index in range(len(examples))]

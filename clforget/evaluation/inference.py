"""Running the model over a split, as it is scored. Every function answers in the examples' order."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from clforget.models.hf.generation import GenerativeModel
from clforget.models.output import Output
from clforget.tasks.config import Decoding
from clforget.tasks.task import ABSENT, EMBEDDED_TEXTS, Example, Task
from clforget.training import no_grad_passes
from clforget.training.learner import Learner

ROWS_THROUGH_A_HEAD = 4096
#: Generating makes logits for one token at a time, so it takes this many times the training batch.
GENERATION_BATCH_FACTOR = 4
#: The references say nothing of how long a model reasons before it answers.
TOKENS_TO_THINK = 1024


def representations(learner: Learner, task: Task, examples: Sequence[Example]) -> Tensor:
    with learner.scoring(task) as network:
        return no_grad_passes.FeatureCache(network).of(examples)


def logits(learner: Learner, task: Task, examples: Sequence[Example]) -> Tensor:
    """For the kinds that have one row an example."""
    with learner.scoring(task) as network:
        if (head := network.head(task.head)) is None:
            rows = no_grad_passes.outputs(network, examples, lambda output: output.logits)
            return pad_sequence(rows, batch_first=True, padding_value=ABSENT)
        features = no_grad_passes.FeatureCache(network).of(examples)
        return torch.cat([head(part.to(network.device)).cpu() for part in features.split(ROWS_THROUGH_A_HEAD)])


def token_outputs(learner: Learner, task: Task, examples: Sequence[Example]) -> list[Tensor]:
    """Each example's logits at its tokens or, for a probe that has no head yet, their states."""
    with learner.scoring(task) as network:
        return no_grad_passes.token_states(network, examples, network.head(task.head) or torch.nn.Identity())


def embeddings(learner: Learner, task: Task, examples: Sequence[Example], texts: int) -> Tensor:
    """[examples, texts, size], of each example's first `texts`."""

    def wanted(output: Output) -> Tensor:
        return output.logits.unflatten(1, (EMBEDDED_TEXTS, -1))[:, :texts]

    with learner.scoring(task) as network:
        return torch.stack(no_grad_passes.outputs(network, examples, wanted))


def log_likelihoods(learner: Learner, task: Task, examples: Sequence[Example]) -> Tensor:
    with learner.scoring(task) as network:
        return torch.stack(no_grad_passes.outputs(network, examples, lambda output: output.log_likelihoods))


def divergences(learner: Learner, task: Task, examples: Sequence[Example]) -> Tensor:
    with learner.scoring(task) as network:
        return torch.stack(no_grad_passes.outputs(network, examples, lambda output: output.divergence_from_teacher()))


def texts(learner: Learner, task: Task, examples: Sequence[Example]) -> list[str]:
    model = learner.network.pretrained
    assert isinstance(model, GenerativeModel)
    decoding = decoding_for(model, task, examples)
    to_think = 0 if task.decoding.max_new_tokens else TOKENS_TO_THINK
    size = max(1, task.settings.batch_size * GENERATION_BATCH_FACTOR // decoding.beams)
    with learner.scoring(task) as network, network.autocast():

        def generate(chunk: list[Example]) -> list[str]:
            return model.generate(network.backbone, [example.input for example in chunk], decoding, to_think)

        return no_grad_passes.in_batches(
            network, examples, size, generate, max(1, task.settings.batch_size // decoding.beams)
        )


def decoding_for(model: GenerativeModel, task: Task, examples: Sequence[Example]) -> Decoding:
    """The task's, with its number of tokens settled."""
    wanted = task.decoding.max_new_tokens or max(map(model.target_tokens, examples)) * 3 // 2 + 4
    room = max(model.room_to_write(example.input) for example in examples)
    return replace(task.decoding, max_new_tokens=min(wanted, room))

"""Examples that a model writes itself. Each carries that model's predictions, so training needs no teacher."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from clforget.models.network import Network
from clforget.models.text.tokenized import Encoded, tokens
from clforget.tasks.config import TrainSettings
from clforget.tasks.prompt import USER, Prompt, Turn
from clforget.tasks.task import SELF, Example, Task
from clforget.training import sample_cache
from clforget.training.sample_cache import Sample
from clforget.training.writer import ANSWER_TOKENS, LIKELIEST, OPENERS, PROMPT_TOKENS, Writer, blank_task, generative
from clforget.utils import distributed
from clforget.utils.hashing import digest
from clforget.utils.rng import RngStream

if TYPE_CHECKING:
    from clforget.training.run import Run

#: Samples are written and cached this many at a time, so asking for more keeps the first ones.
CHUNK = 128


class Sampler:
    """For a strategy in a causal or an encoder-decoder model. It writes under the `max_length` and `chat` of `task`."""

    def __init__(self, run: "Run", task: Task) -> None:
        self._network, self._settings = run._network, task.settings
        self._model = generative(run._network.pretrained)

    def self_written(self, count: int) -> list[Example]:
        """Prompts and answers that the base model wrote. They are the same for every run on that model."""
        return self_written(self._network, self._settings, count).train

    def prompt_tokens(self, example: Example) -> list[int]:
        """What the model reads of the example before its first target token."""
        return list(self._model.prompt_of(example.input.sequences[0]).tolist())

    def length(self, example: Example) -> int:
        """The tokens that a pass over the example reads."""
        return int(self._model.length(example))

    def answer(self, prompts: Sequence[Sequence[int]], max_new_tokens: int, *, sample: bool = True) -> list[Example]:
        """Examples in which the model, as it is now, has answered `prompts`. Without `sample` it is greedy."""
        write = partial(Writer(self._network).answers, list(map(tokens, prompts)), max_new_tokens, sample=sample)
        with RngStream(int(torch.randint(2**31, ()))).active():  # only the main process draws more
            samples = distributed.run_on_main(write)
        return _examples(blank_task(self._settings), self._model, samples)


def self_written(network: Network, settings: TrainSettings, count: int) -> Task:
    writer, task = Writer(network, base=True), blank_task(settings)
    base = writer.model
    asked = [base.prompt_ids(task, Prompt((Turn(USER, "?"),))), base.token_limit(task), base.output_format.end_ids]
    recipe = [PROMPT_TOKENS, ANSWER_TOKENS, LIKELIEST, OPENERS, CHUNK]

    def write(chunk: int) -> list[Sample]:
        with RngStream(SELF, chunk).active():
            return writer.answers(writer.prompts(task, CHUNK), ANSWER_TOKENS, sample=True)

    samples = [
        sample
        for chunk in range(-(-count // CHUNK))
        for sample in sample_cache.cached(
            base, digest(writer.key, asked, recipe, chunk), partial(write, chunk), on_disk=not base.is_confidential
        )
    ]
    task.train = _examples(task, base, samples[:count])
    return task


def answered_by_base_model(
    network: Network, task: Task, examples: Sequence[Example], likeliest: int = LIKELIEST
) -> list[Example]:
    """Examples that have only prompts, with the base model's likeliest answers. They are a user's, so not on disk."""
    writer, most = Writer(network, base=True), task.decoding.max_new_tokens or ANSWER_TOKENS
    base, originals = writer.model, [example.input.original for example in examples]
    prompts = [encoded.prompt for encoded in base.encode_questions(task, originals)]
    write = partial(writer.answers, prompts, most, sample=False, likeliest=likeliest)
    key = digest(writer.key, most, likeliest, [prompt.tolist() for prompt in prompts])
    answered = _examples(task, base, sample_cache.cached(base, key, write, on_disk=False))
    return [
        replace(new, id=old.id, _inputs=(new.input._replace(original=old.input.original),), _index=0)
        for old, new in zip(examples, answered, strict=True)
    ]


def _examples(task: Task, model: Any, samples: Sequence[Sample]) -> list[Example]:
    inputs = [Encoded((model.answered(s.prompt, s.answer.tolist()),), s.prompt, teacher=s.teacher) for s in samples]
    targets = [(model.decode(sample.answer.tolist()),) for sample in samples]
    return task.examples(inputs, targets, [f"{SELF}:{number}" for number in range(len(samples))])

"""What causal and encoder-decoder models share: answers as targets, choices to rank, and decoding."""

import logging
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from clforget.models.fast.fused_gelu import fuse_gelu
from clforget.models.hf.classifier import fingerprint_of, in_vocabulary
from clforget.models.text.base import TokenModel
from clforget.models.text.max_length import kept_of_prompt
from clforget.models.text.prompting import OutputFormat, Prompting
from clforget.models.text.tokenized import Encoded, TokenSequence, tokens
from clforget.tasks.config import Decoding
from clforget.tasks.prompt import Prompt
from clforget.tasks.task import Task

log = logging.getLogger(__name__)

#: Recurrent models that ignore the attention mask, or whose cache mixes a batch's rows.
UNBATCHED = ("rwkv", "xlstm", "recurrent_gemma")
TOP_K = 50


class GenerativeModel(TokenModel):
    """Its backbone is the whole standard model, with the head that predicts tokens."""

    _summary_position = -1
    _padding_side: str

    def __init__(self, hf_model: Any, prompting: Prompting) -> None:
        config = hf_model.config
        self.name = config.name_or_path or config.model_type
        self.backbone = hf_model.eval()
        fuse_gelu(hf_model)
        self.fingerprint = fingerprint_of(hf_model)
        self.representation_size = hf_model.get_output_embeddings().in_features
        self.prompting, self.tokenizer = prompting, prompting.tokenizer
        self._most_tokens, self._padding_id = prompting.most_tokens, prompting.padding_id
        self.base_generation_config = getattr(hf_model, "generation_config", None)
        hf_model.generation_config = self._plain_generation_config()

    @property
    def output_format(self) -> OutputFormat:
        return self.prompting.output_format

    def asked(self, task: Task, prompt: Prompt) -> tuple[str, bool]:
        """The text that the model is given for `prompt`, and whether the tokenizer adds its special tokens to it."""
        return self.prompting.asked(task.settings, prompt)

    def prompt_ids(self, task: Task, prompt: Prompt) -> list[int]:
        """The tokens of that text, before any are cut."""
        return self.prompting.prompt_ids(task.settings, prompt)

    def chat_messages(self, task: Task, prompt: Prompt) -> list[dict[str, Any]] | None:
        """What `apply_chat_template` is given for `prompt`, if the task goes through a chat template."""
        return None

    def encode_prompts(self, task: Task, prompts: Sequence[Prompt], targets: Sequence[Any]) -> list[Encoded]:
        self.check_has_head(task)
        encoded = self.prompting.encode(task.settings, prompts, targets)
        if cut := sum(example.lost_tokens for example in encoded):
            log.warning(
                "%s: %d of %d prompts or answers lose tokens at the limit of %d",
                *(task.name, cut, len(encoded), self.token_limit(task)),
            )
        return in_vocabulary(self, encoded)

    def encode_questions(self, task: Task, prompts: Sequence[Prompt]) -> list[Encoded]:
        self.check_has_head(task)
        room = max(self._most_tokens // 2, self._most_tokens - (task.decoding.max_new_tokens or 0))
        limit, encoded = min(self.token_limit(task), room), []
        for prompt in prompts:
            ids = tokens(self.prompt_ids(task, prompt))
            kept = ids[kept_of_prompt(len(ids), limit)]
            encoded.append(Encoded((self.answered(kept, []),), kept, prompt, cut=len(kept) < len(ids)))
        return in_vocabulary(self, encoded)

    @abstractmethod
    def answered(self, prompt: np.ndarray, answer: Sequence[int]) -> TokenSequence:
        """The sequence in which the tokens of `answer` are the targets."""

    @abstractmethod
    def prompt_of(self, sequence: TokenSequence) -> np.ndarray:
        """What the model reads before the first target."""

    def continuations(
        self, backbone: Any, prompts: Sequence[np.ndarray], most: int, *, sample: bool
    ) -> list[list[int]]:
        """The tokens that it writes, with the one that ends them. They are the likeliest, unless it is to `sample`."""
        inputs, ends = [Encoded((), prompt) for prompt in prompts], self.output_format.end_ids
        written = self._generated(backbone, inputs, Decoding(), most, [_Sampling()] * sample)
        return [ids[: next((n + 1 for n, token in enumerate(ids) if token in ends), None)] for ids in written]

    def decode(self, ids: Sequence[int], stop: str | None = None) -> str:
        """The text that is scored, from the new tokens."""
        return self.output_format.answer_in(self.prompting.written(ids), stop)

    def generate(self, backbone: Any, inputs: Sequence[Encoded], decoding: Decoding, to_think: int = 0) -> list[str]:
        """An output that is still in its reasoning after `decoding.max_new_tokens` gets `to_think` tokens more."""
        most = decoding.max_new_tokens or self._most_tokens
        written = self._generated(backbone, inputs, decoding, most)
        if to_think and (thinking := [n for n, ids in enumerate(written) if self._is_thinking(inputs[n], ids)]):
            longer = self._generated(backbone, [inputs[n] for n in thinking], decoding, most + to_think)
            for number, ids in zip(thinking, longer, strict=True):
                written[number] = ids
        return [self.decode(ids, decoding.stop) for ids in written]

    def room_to_write(self, encoded: Encoded) -> int:
        return self._most_tokens

    def _find_parts(self, hf_model: Any) -> None:
        """Sets `head_paths`, and any other path by which the family takes the model apart."""
        raise NotImplementedError

    def _plain_generation_config(self) -> Any:
        """The model's own configuration may ask for sampling or penalties, and a score must not depend on those."""
        return transformers.GenerationConfig(
            eos_token_id=list(self.output_format.end_ids) or None,
            stop_strings=list(self.prompting.stop_strings) or None,
            pad_token_id=self._padding_id,
            decoder_start_token_id=getattr(self.backbone.config, "decoder_start_token_id", None),
        )

    def _is_thinking(self, encoded: Encoded, ids: list[int]) -> bool:
        """Whether it ran out of tokens, and reasoning took some of them."""
        form = self.output_format
        if not form.thought_end or set(ids) & set(form.end_ids):
            return False
        text = self.prompting.written(ids)
        return form.thought_end in text or form.thought_start in self.tokenizer.decode(encoded.prompt[-16:]) + text

    def _generated(
        self, backbone: Any, inputs: Sequence[Encoded], decoding: Decoding, most: int, processors: Sequence[Any] = ()
    ) -> list[list[int]]:
        """No row's output depends on the others: on their room, or on a recurrent model's state."""
        alike = defaultdict(list)
        for number, encoded in enumerate(inputs):
            alone = number if backbone.config.model_type in UNBATCHED else None
            alike[min(most, self.room_to_write(encoded)), alone].append(number)
        written: dict[int, list[int]] = {}
        for (room, _), numbers in alike.items():
            written.update(
                zip(
                    numbers,
                    self._batch(backbone, [inputs[n] for n in numbers], decoding, room, processors),
                    strict=True,
                )
            )
        return [written[number] for number in range(len(inputs))]

    def _batch(
        self, backbone: Any, inputs: Sequence[Encoded], decoding: Decoding, most: int, processors: Sequence[Any] = ()
    ) -> list[list[int]]:
        prompts = [torch.tensor(encoded.prompt, dtype=torch.long) for encoded in inputs]
        ids = self._padded(prompts, self._padding_id).to(backbone.device)
        mask = self._padded([torch.ones_like(prompt) for prompt in prompts], 0).to(backbone.device)
        search = {"num_beams": decoding.beams, "length_penalty": decoding.length_penalty} if decoding.beams > 1 else {}
        start = 1 if backbone.config.is_encoder_decoder else ids.shape[1]
        if decoding.no_repeat_ngram:
            processors = [*processors, _NoRepeats(decoding.no_repeat_ngram, start)]
        written = backbone.generate(
            input_ids=ids,
            attention_mask=mask,
            do_sample=False,
            use_cache=True,
            max_new_tokens=most,
            tokenizer=self.tokenizer,
            logits_processor=processors or None,
            **search,
        )
        return written[:, start:].tolist()

    def _padded(self, rows: list[Tensor], value: int) -> Tensor:
        return torch.nn.utils.rnn.pad_sequence(rows, True, value, self._padding_side)


class _Sampling(transformers.LogitsProcessor):
    """Top-k sampling, by the Gumbel trick. transformers would draw a number for every token of the vocabulary."""

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        logits, likeliest = scores.topk(min(TOP_K, scores.shape[1]))
        noise = -torch.empty(logits.shape).exponential_().log().to(logits.device)
        return torch.full_like(scores, -torch.inf).scatter_(1, likeliest, logits + noise)


class _NoRepeats(transformers.NoRepeatNGramLogitsProcessor):
    """Among the new tokens alone. The standard rule counts the prompt, and so forbids copying a name from it."""

    def __init__(self, size: int, start: int) -> None:
        super().__init__(size)
        self._start = start

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        return super().__call__(input_ids[:, self._start :], scores)

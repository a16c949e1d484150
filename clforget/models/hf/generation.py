"""What causal and encoder-decoder models share: answers as targets, choices to rank, and decoding."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from clforget.models.fast.fused_gelu import fuse_gelu
from clforget.models.hf.classifier import fingerprint_of, in_vocabulary
from clforget.models.text.base import TokenModel
from clforget.models.text.prompting import OutputFormat, Prompting
from clforget.models.text.tokenized import Encoded
from clforget.tasks.config import Decoding
from clforget.tasks.prompt import Prompt
from clforget.tasks.task import Task

log = logging.getLogger(__name__)

#: Recurrent models that ignore the attention mask, or whose cache mixes a batch's rows.
UNBATCHED = ("rwkv", "xlstm", "recurrent_gemma")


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
        # The model's own configuration may ask for sampling or penalties, and a score must not depend on those.
        hf_model.generation_config = transformers.GenerationConfig(
            eos_token_id=list(self.output_format.end_ids) or None,
            stop_strings=list(prompting.stop_strings) or None,
            pad_token_id=self._padding_id,
            decoder_start_token_id=getattr(config, "decoder_start_token_id", None),
        )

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

    def _is_thinking(self, encoded: Encoded, ids: list[int]) -> bool:
        """Whether it ran out of tokens, and reasoning took some of them."""
        form = self.output_format
        if not form.thought_end or set(ids) & set(form.end_ids):
            return False
        text = self.prompting.written(ids)
        return form.thought_end in text or form.thought_start in self.tokenizer.decode(encoded.prompt[-16:]) + text

    def _generated(self, backbone: Any, inputs: Sequence[Encoded], decoding: Decoding, most: int) -> list[list[int]]:
        """No row's output depends on the others: on their room, or on a recurrent model's state."""
        alike = defaultdict(list)
        for number, encoded in enumerate(inputs):
            alone = number if backbone.config.model_type in UNBATCHED else None
            alike[min(most, self.room_to_write(encoded)), alone].append(number)
        written: dict[int, list[int]] = {}
        for (room, _), numbers in alike.items():
            written.update(
                zip(numbers, self._batch(backbone, [inputs[n] for n in numbers], decoding, room), strict=True)
            )
        return [written[number] for number in range(len(inputs))]

    def _batch(self, backbone: Any, inputs: Sequence[Encoded], decoding: Decoding, most: int) -> list[list[int]]:
        prompts = [torch.tensor(encoded.prompt, dtype=torch.long) for encoded in inputs]
        ids = self._padded(prompts, self._padding_id).to(backbone.device)
        mask = self._padded([torch.ones_like(prompt) for prompt in prompts], 0).to(backbone.device)
        search = {"num_beams": decoding.beams, "length_penalty": decoding.length_penalty} if decoding.beams > 1 else {}
        start = 1 if backbone.config.is_encoder_decoder else ids.shape[1]
        written = backbone.generate(
            input_ids=ids,
            attention_mask=mask,
            do_sample=False,
            use_cache=True,
            max_new_tokens=most,
            tokenizer=self.tokenizer,
            logits_processor=[_NoRepeats(decoding.no_repeat_ngram, start)] if decoding.no_repeat_ngram else None,
            **search,
        )
        return written[:, start:].tolist()

    def _padded(self, rows: list[Tensor], value: int) -> Tensor:
        return torch.nn.utils.rnn.pad_sequence(rows, True, value, self._padding_side)


class _NoRepeats(transformers.NoRepeatNGramLogitsProcessor):
    """Among the new tokens alone. The standard rule counts the prompt, and so forbids copying a name from it."""

    def __init__(self, size: int, start: int) -> None:
        super().__init__(size)
        self._start = start

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        return super().__call__(input_ids[:, self._start :], scores)

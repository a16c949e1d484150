"""Causal language models, such as GPT-2 and Llama. A classification head reads a text's last token."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import transformers
from torch import Tensor, nn

from clforget.errors import UserError
from clforget.models import dialogue, packing
from clforget.models.families import PACKED_CAUSAL_FAMILIES
from clforget.models.fetching import from_pretrained, loading
from clforget.models.generative import GenerativeModel, kept_of_prompt
from clforget.models.head import Head
from clforget.models.passages import Encoded, Passage, tokens
from clforget.models.stock import fresh_linear, head_of, load_stock
from clforget.models.tokens import compute_dtype, load_tokenizer, outside_base_model
from clforget.tasks.prompt import Prompt
from clforget.tasks.task import Task

#: For a model that names no limit of its own.
MOST_TOKENS = 2**20


class CausalModel(GenerativeModel):
    _padding_side = "left"

    def __init__(self, stock: Any, tokenizer: Any, missing: Sequence[str], classifier: Any = None) -> None:
        config = stock.config
        if tokenizer.eos_token is None:
            raise UserError(f"the tokenizer of {config.name_or_path} has no eos_token, with which an answer ends.")
        self._chat = dialogue.ChatFormat(tokenizer) if tokenizer.chat_template else None
        ends = [tokenizer.eos_token, *([self._chat.end_token] if self._chat else [])]
        super().__init__(stock, tokenizer, tokenizer.convert_tokens_to_ids(ends))
        self.head_paths = outside_base_model(stock)
        self.missing = list(missing)
        if classifier is not None:
            self.own_head = head_of(classifier.config, nn.Identity(), classifier.score.float())
        self._most_tokens = getattr(config, "max_position_embeddings", None) or MOST_TOKENS
        # Our own mask would replace that of a sliding window, which a short trial cannot show.
        windowed = getattr(config, "sliding_window", None)
        self.packs = config.model_type in PACKED_CAUSAL_FAMILIES and not windowed and self._packing_is_exact()

    @classmethod
    def load(cls, model_id: str, revision: str | None = None, dtype: str = "float32", tokenizer: Any = None) -> Self:
        with loading(model_id):
            config = from_pretrained(transformers.AutoConfig, model_id, revision)
            classifier = None
            if any(name.endswith("ForSequenceClassification") for name in config.architectures or []):
                auto_class = transformers.AutoModelForSequenceClassification
                classifier, _ = load_stock(auto_class, model_id, config, revision, dtype)
            stock, missing = load_stock(transformers.AutoModelForCausalLM, model_id, config, revision, dtype)
            return cls(stock, tokenizer or load_tokenizer(model_id, revision), missing, classifier)

    def asked(self, task: Task, prompt: Prompt) -> tuple[str, bool]:
        chat = self._chat if task.settings.chat else None
        text, replies = chat.write(prompt, "?") if chat else dialogue.plain(prompt, "?", "")
        return text[: replies[-1].start], not chat

    def room_to_write(self, inputs: Sequence[Encoded]) -> int:
        return self._most_tokens - max(len(encoded.prompt) for encoded in inputs)

    def new_head(self) -> Head:
        return Head(nn.Identity())

    def new_outputs(self, labels: Sequence[str]) -> nn.Module:
        return fresh_linear(self.representation_size, len(labels), self.backbone.config, bias=False)

    def _whole_texts(self, task: Task, texts: Sequence[Any]) -> list[Passage]:
        if not task.kind.per_token:
            return [Passage(tokens(row["input_ids"])) for row in self._tokenized(texts, task)]
        # After the token that begins a document, so that the text's first token is predicted too.
        begin = self.tokenizer.convert_tokens_to_ids(self.tokenizer.bos_token or self.tokenizer.eos_token)
        rows = (row["input_ids"] for row in self._tokenized(texts, task, add_special_tokens=False))
        return [Passage(tokens([begin, *ids[:-1]]), np.arange(len(ids)), tokens(ids)) for ids in rows]

    def _answered(self, task: Task, prompt: Prompt, answer: str, *, ranked: bool) -> tuple[Passage, np.ndarray]:
        chat, end_token = self._chat if task.settings.chat else None, self.tokenizer.eos_token
        text, replies = chat.write(prompt, answer) if chat else dialogue.plain(prompt, answer, end_token)
        if ranked:
            text, replies = text[: replies[-1].end_of_content], replies[-1:]
        # As one text, since a tokenizer may split its parts otherwise than the whole.
        row = self.tokenizer(text, add_special_tokens=not chat, return_offsets_mapping=True, verbose=False)
        ids, (starts, ends) = tokens(row["input_ids"]), np.transpose(row["offset_mapping"])
        in_reply = [(ends > reply.start) & (starts < reply.end) for reply in replies]
        last = np.flatnonzero(in_reply[-1][1:]) + 1
        if not len(last):
            raise UserError(f"the answer {answer!r:.60} has no tokens.")
        limit = min(task.settings.max_length, self._most_tokens // 2)
        asked = kept_of_prompt(last[0], limit)
        kept = np.r_[asked, last[0] : min(last[-1] + 1, last[0] + limit)]
        ids, taught = ids[kept], np.any(in_reply, axis=0)[kept]
        reads = np.flatnonzero(taught[1:])
        return Passage(ids[:-1], reads, ids[reads + 1], cut=len(kept) <= last[-1]), ids[: len(asked)]

    def _run(self, backbone: Any, inputs: dict[str, Tensor], *, block_mask: bool) -> Any:
        arguments = {"attention_mask": (inputs["segments"] > 0).long()}
        if block_mask:
            mask = packing.block_mask(inputs["segments"], compute_dtype(backbone), causal=True)
            arguments = {"attention_mask": mask, "position_ids": inputs["position_ids"]}
        return backbone(input_ids=inputs["input_ids"], **arguments, use_cache=False, return_dict=True)

    def _trunk(self, backbone: Any) -> nn.Module:
        return backbone.get_decoder()

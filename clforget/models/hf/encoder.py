"""Text encoders. A head reads a text's first token or its mean, and the model's own head fills in masked ones."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import transformers
from torch import Tensor

from clforget.errors import UserError
from clforget.models.hf.architectures import TEXT_FAMILIES
from clforget.models.hf.classifier import ClassifierModel, check_has_classifier, in_vocabulary, load_hf_model
from clforget.models.hf.tracing import trace_text_family
from clforget.models.loading.hub_files import from_pretrained, loading
from clforget.models.text import packing
from clforget.models.text.base import TokenModel, compute_dtype, load_tokenizer, outside_base_model
from clforget.models.text.max_length import positions
from clforget.models.text.tokenized import Encoded, TokenSequence, tokens
from clforget.tasks.task import Task
from clforget.utils.hashing import digest

MASKED_SHARE = 0.15


class TextModel(ClassifierModel, TokenModel):
    kind = "text-encoder"

    def __init__(self, hf_model: Any, tokenizer: Any, missing: Sequence[str], masked: Any = None) -> None:
        """With `masked`, the same checkpoint as an `AutoModelForMaskedLM`, that is the backbone."""
        config = hf_model.config
        family = TEXT_FAMILIES.get(config.model_type) or trace_text_family(hf_model)
        super().__init__(hf_model, family, missing)
        if masked is not None:
            self.backbone, self.head_paths = masked.eval(), outside_base_model(masked)
            self.fingerprint = digest(*masked.state_dict().values()) + self.fingerprint
        self.tokenizer = tokenizer
        self._padding_id = config.pad_token_id or 0
        self._first_position = self._padding_id + 1 if family.positions_follow_padding else 0
        self._most_tokens = positions(config)
        self._has_token_types = getattr(config, "type_vocab_size", 0) > 0
        self._reads_mean = family.reads_mean
        # DeBERTa makes the bounds of its position buckets on the host.
        self.replayable = config.model_type in TEXT_FAMILIES and getattr(config, "position_buckets", 0) <= 0
        self.packs = family.packs and self._packing_is_exact()

    @classmethod
    def load(cls, model_id: str, revision: str | None = None, dtype: str = "float32", tokenizer: Any = None) -> Self:
        with loading(model_id):
            config = from_pretrained(transformers.AutoConfig, model_id, revision)
            auto_class = transformers.AutoModelForSequenceClassification
            check_has_classifier(config, auto_class, "text")
            tokenizer = tokenizer or load_tokenizer(model_id, revision)
            hf_model, missing = load_hf_model(auto_class, model_id, config, revision, dtype)
            # Whether or not a task needs it, so that a probe added later finds the same model.
            if any(name.endswith(("ForMaskedLM", "ForPreTraining")) for name in config.architectures or []):
                masked, lacking = load_hf_model(transformers.AutoModelForMaskedLM, model_id, config, revision, dtype)
                if not lacking and tokenizer.mask_token_id is not None:
                    return cls(hf_model, tokenizer, missing, masked)
        return cls(hf_model, tokenizer, missing)

    def encode(self, task: Task, inputs: Sequence[Any]) -> list[Encoded]:
        return self._encoded(task, inputs, masked=False)

    def encode_for_language_modeling(self, task: Task, texts: Sequence[Any]) -> list[Encoded]:
        if not task.is_reference:  # of which a strategy may need the inputs alone
            self.check_answers(task)
        return self._encoded(task, texts, masked=bool(self.head_paths))

    def check_answers(self, task: Task) -> None:
        if task.predicts_tokens and not self.head_paths:
            raise UserError(f"{self.name} came without its head for masked tokens, so it cannot model {task.name}.")

    def _encoded(self, task: Task, texts: Sequence[Any], *, masked: bool) -> list[Encoded]:
        encoded = []
        for row in self._tokenized(texts, task, return_special_tokens_mask=True):
            sequence = TokenSequence(tokens(row["input_ids"]), types=tokens(row.get("token_type_ids", 0)))
            sequence = self._masked(sequence, row["special_tokens_mask"]) if masked else sequence
            encoded.append(Encoded((sequence,), cut=row["cut"]))
        return in_vocabulary(self, encoded)

    def _spread_targets(self, ids: np.ndarray, stride: int) -> tuple[np.ndarray, np.ndarray]:
        # From the first word on, which follows a special token.
        ids, reads = ids.copy(), np.arange(min(1, len(ids) - 1), len(ids), max(stride, round(1 / MASKED_SHARE)))
        ids[reads] = self.tokenizer.mask_token_id
        return ids, reads

    def _masked(self, sequence: TokenSequence, special: Sequence[int]) -> TokenSequence:
        """The text itself seeds the choice, so that every model is asked the same."""
        words = np.flatnonzero(np.logical_not(special))
        count = max(1, round(MASKED_SHARE * len(words)))
        reads = np.sort(np.random.default_rng(sequence.ids.tolist()).permutation(words)[:count])
        ids = sequence.ids.copy()
        ids[reads] = self.tokenizer.mask_token_id
        return sequence._replace(ids=ids, reads=reads, targets=sequence.ids[reads])

    def _run(self, backbone: Any, inputs: dict[str, Tensor], *, block_mask: bool) -> Any:
        arguments = {"input_ids": inputs["input_ids"]}
        if self._has_token_types:
            arguments["token_type_ids"] = inputs["token_type_ids"]
        if block_mask:
            arguments["position_ids"] = inputs["position_ids"]
            arguments["attention_mask"] = packing.block_mask(inputs["segments"], compute_dtype(backbone))
        else:
            arguments["attention_mask"] = (inputs["segments"] > 0).long()
        return backbone(**arguments, return_dict=True)

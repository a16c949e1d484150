"""Text encoders. A head reads a text's first token or its mean, and the model's own head fills in masked ones."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from clforget.errors import UserError
from clforget.models.base import BackboneOutput, ModelInput
from clforget.models.hf.architectures import TEXT_HEADS, TextHead
from clforget.models.hf.classifier import ClassifierModel, check_has_classifier, in_vocabulary, load_hf_model
from clforget.models.hf.family import ModelFamily, family_of
from clforget.models.hf.tracing import ignores_padding, left_padded, trace_text_head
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

    def __init__(
        self, hf_model: Any, tokenizer: Any, missing: Sequence[str], masked: Any = None, head: TextHead | None = None
    ) -> None:
        """With `masked`, the same checkpoint as an `AutoModelForMaskedLM`, that is the backbone."""
        config = hf_model.config
        head = head or TEXT_HEADS[config.model_type]
        super().__init__(hf_model, head, missing)
        if masked is not None:
            self.backbone, self.head_paths = masked.eval(), outside_base_model(masked)
            self.fingerprint = digest(*masked.state_dict().values()) + self.fingerprint
        self.tokenizer = tokenizer
        self._padding_id = config.pad_token_id or 0
        self._most_tokens = positions(config)
        self._has_token_types = self._takes_token_types(config, tokenizer)
        self._reads_mean = head.reads_mean
        # DeBERTa makes the bounds of its position buckets on the host.
        self.replayable = config.model_type in TEXT_HEADS and getattr(config, "position_buckets", 0) <= 0
        self.use_family(family_of(config.model_type))

    def encode(self, task: Task, inputs: Sequence[Any]) -> list[Encoded]:
        return self._encoded(task, inputs, masked=False)

    def encode_for_language_modeling(self, task: Task, texts: Sequence[Any]) -> list[Encoded]:
        if not task.is_reference:  # of which a strategy may need the inputs alone
            self.check_answers(task)
        return self._encoded(task, texts, masked=bool(self.head_paths))

    def check_answers(self, task: Task) -> None:
        if task.predicts_tokens and not self.head_paths:
            raise UserError(f"{self.name} came without its head for masked tokens, so it cannot model {task.name}.")

    def _takes_token_types(self, config: Any, tokenizer: Any) -> bool:
        return getattr(config, "type_vocab_size", 0) > 0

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


class AnyTextModel(TextModel):
    """For a classifier that computes more before its head than the first token's state or the mean.

    The backbone is the whole classifier, and the representation is what its `forward` gives to the head's first layer.
    """

    def __init__(self, hf_model: Any, tokenizer: Any, missing: Sequence[str], head: TextHead) -> None:
        sides = (side for side in ("right", "left") if ignores_padding(hf_model, side))
        self.padding_side = next(sides, None)
        self._first_layer = str([*head.body, head.output][0])
        super().__init__(hf_model, tokenizer, missing, head=head)

    def _without_head(self, hf_model: Any, missing: Sequence[str]) -> nn.Module:
        return self._with_idle_head(hf_model, missing)

    def _takes_token_types(self, config: Any, tokenizer: Any) -> bool:
        return "token_type_ids" in tokenizer.model_input_names

    def use_family(self, family: ModelFamily) -> None:
        super().use_family(replace(family, packs=False))

    def read(self, backbone: nn.Module, inputs: dict[str, Tensor], heads: Sequence[str] = ()) -> BackboneOutput:
        arguments = {"input_ids": inputs["input_ids"], "attention_mask": (inputs["segments"] > 0).long()}
        if self._has_token_types:
            arguments["token_type_ids"] = inputs["token_type_ids"]
        if self.padding_side:
            batches = [left_padded(arguments) if self.padding_side == "left" else arguments]
        else:
            lengths = enumerate(arguments["attention_mask"].sum(1).tolist())
            batches = [{name: rows[None, row, :length] for name, rows in arguments.items()} for row, length in lengths]
        found: list[Tensor] = []
        with backbone.get_submodule(self._first_layer).register_forward_pre_hook(lambda _, x: found.append(x[0])):
            for batch in batches:
                backbone(**batch)
        return BackboneOutput(torch.cat(found))

    def model_input(self, backbone: Any, inputs: dict[str, Tensor]) -> ModelInput:
        if self.padding_side != "right":
            raise UserError(f"the embeddings of {self.name} cannot be perturbed, since its batches are laid out anew.")
        return super().model_input(backbone, inputs)


def load_encoder(
    model_id: str, revision: str | None = None, dtype: str = "float32", tokenizer: Any = None
) -> TextModel:
    with loading(model_id):
        config = from_pretrained(transformers.AutoConfig, model_id, revision)
        auto_class = transformers.AutoModelForSequenceClassification
        check_has_classifier(config, auto_class, "text")
        tokenizer = tokenizer or load_tokenizer(model_id, revision)
        hf_model, missing = load_hf_model(auto_class, model_id, config, revision, dtype)
        head = TEXT_HEADS.get(config.model_type) or trace_text_head(hf_model)
        if head.needs_forward:
            return AnyTextModel(hf_model, tokenizer, missing, head)
        # Whether or not a task needs it, so that a probe added later finds the same model.
        if any(name.endswith(("ForMaskedLM", "ForPreTraining")) for name in config.architectures or []):
            masked, lacking = load_hf_model(transformers.AutoModelForMaskedLM, model_id, config, revision, dtype)
            if not lacking and tokenizer.mask_token_id is not None:
                return TextModel(hf_model, tokenizer, missing, masked, head)
    return TextModel(hf_model, tokenizer, missing, head=head)

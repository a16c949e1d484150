"""Text encoders. A head reads a text's first token or its mean, and the pre-trained head fills in masked ones."""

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
from clforget.models.hf.tracing import trace_text_head
from clforget.models.loading.hub_files import from_pretrained, loading
from clforget.models.text.base import TokenModel, load_tokenizer, outside_base_model
from clforget.models.text.max_length import positions
from clforget.models.text.sentences import encode_sentences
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
        weights, inner = hf_model.state_dict(), f"{hf_model.base_model_prefix}."
        self.head_weights = {n: w for n, w in weights.items() if not n.startswith(inner) and n not in missing}
        super().__init__(hf_model, head, missing)
        if masked is not None:
            self.backbone, self.head_paths = masked.eval(), outside_base_model(masked)
            self.fingerprint = digest(*masked.state_dict().values()) + self.fingerprint
        self.tokenizer = tokenizer
        self._padding_id = config.pad_token_id or 0
        self._most_tokens = positions(config)
        self._has_token_types = getattr(config, "type_vocab_size", 0) > 0
        self._reads_mean = head.reads_mean
        # DeBERTa makes the bounds of its position buckets on the host.
        self.replayable = config.model_type in TEXT_HEADS and getattr(config, "position_buckets", 0) <= 0
        self.use_family(family_of(config.model_type))
        if masked is not None:
            self._find_linear_head()

    def encode(self, task: Task, inputs: Sequence[Any]) -> list[Encoded]:
        if self.pools_sentences:
            return encode_sentences(self, task, inputs, self.sentence_config.prompt_for("any"))
        return self._encoded(task, inputs, masked=False)

    def encode_for_language_modeling(self, task: Task, texts: Sequence[Any]) -> list[Encoded]:
        if not task.is_reference:  # of which a strategy may need the inputs alone
            self.check_has_head(task)
        return self._encoded(task, texts, masked=bool(self.head_paths))

    def check_has_head(self, task: Task) -> None:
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
        arguments: dict[str, Any] = {"input_ids": inputs["input_ids"]}
        if self._has_token_types:
            arguments["token_type_ids"] = inputs["token_type_ids"]
        if block_mask:
            arguments["position_ids"] = inputs["position_ids"]
            arguments["attention_mask"] = self._mask(backbone, inputs, causal=False)
        else:
            arguments["attention_mask"] = (inputs["segments"] > 0).long()
        return backbone(**arguments, return_dict=True)


class AnyTextModel(TextModel):
    """For a classifier that computes more before its head than the first token's state or the mean.

    The backbone is the whole classifier, and the representation is what its `forward` gives to the head's first layer.
    Only texts of one length are read together, since padding may change what it computes.
    """

    pads = shows_token_states = False

    def use_family(self, family: ModelFamily) -> None:
        super().use_family(replace(family, packs=False))

    def run_backbone(self, backbone: nn.Module, inputs: dict[str, Tensor], heads: Sequence[str] = ()) -> BackboneOutput:
        given = {"input_ids": inputs["input_ids"], "attention_mask": (inputs["segments"] > 0).long()}
        if "token_type_ids" in self.tokenizer.model_input_names:
            given["token_type_ids"] = inputs["token_type_ids"]
        lengths, found = given["attention_mask"].sum(1), []
        first_layer = backbone.get_submodule(str([*self.head_layout.body, self.head_layout.output][0]))
        with first_layer.register_forward_pre_hook(lambda _, arguments: found.append(arguments[0])):
            for length in lengths.unique().tolist():
                backbone(**{name: rows[lengths == length, :length] for name, rows in given.items()})
        return BackboneOutput(torch.cat(found)[lengths.argsort(stable=True).argsort()])

    def model_input(self, backbone: Any, inputs: dict[str, Tensor]) -> ModelInput:
        raise UserError(f"the embeddings of {self.name} cannot be perturbed, since it reads a batch in several parts.")

    def _without_head(self, hf_model: Any, missing: Sequence[str]) -> nn.Module:
        return self._with_idle_head(hf_model, missing)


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
            return AnyTextModel(hf_model, tokenizer, missing, head=head)
        # Whether or not a task needs it, so that a probe added later finds the same model.
        if any(name.endswith(("ForMaskedLM", "ForPreTraining")) for name in config.architectures or []):
            masked, lacking = load_hf_model(transformers.AutoModelForMaskedLM, model_id, config, revision, dtype)
            if not lacking and tokenizer.mask_token_id is not None:
                return TextModel(hf_model, tokenizer, missing, masked, head)
    return TextModel(hf_model, tokenizer, missing, head=head)

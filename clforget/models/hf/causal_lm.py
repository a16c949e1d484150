"""Causal language models, such as GPT-2 and Llama. A classification head reads a text's last token."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from clforget.models.head import Head
from clforget.models.hf.classifier import fresh_linear, head_of, in_vocabulary, load_hf_model
from clforget.models.hf.family import family_of
from clforget.models.hf.generation import GenerativeModel
from clforget.models.loading.hub_files import from_pretrained, loading
from clforget.models.loading.trial_pass import ignores_later_tokens, mark_uncalled
from clforget.models.text.base import load_tokenizer
from clforget.models.text.causal_prompting import CausalPrompting
from clforget.models.text.sentences import encode_sentences
from clforget.models.text.tokenized import Encoded, TokenSequence, tokens
from clforget.tasks.prompt import Prompt
from clforget.tasks.task import LENGTHS, Task


class CausalModel(GenerativeModel):
    kind = "causal"
    _padding_side = "left"
    prompting: CausalPrompting
    #: No token sees a later one.
    _is_causal = False

    def __init__(self, hf_model: Any, tokenizer: Any, missing: Sequence[str], classifier: Any = None) -> None:
        config = hf_model.config
        super().__init__(hf_model, CausalPrompting(config, tokenizer, getattr(hf_model, "generation_config", None)))
        self._find_parts(hf_model)
        mark_uncalled(hf_model)
        self.missing = list(missing)
        if classifier is not None:
            self.pretrained_head = head_of(classifier.config, nn.Identity(), classifier.score.float())
        self.use_family(family_of(config.model_type))
        self._is_causal = self.packs or ignores_later_tokens(hf_model)
        self._find_linear_head()

    @classmethod
    def load(cls, model_id: str, revision: str | None = None, dtype: str = "float32", tokenizer: Any = None) -> Self:
        with loading(model_id):
            config = from_pretrained(transformers.AutoConfig, model_id, revision)
            classifier = None
            if any(name.endswith("ForSequenceClassification") for name in config.architectures or []):
                auto_class = transformers.AutoModelForSequenceClassification
                classifier, _ = load_hf_model(auto_class, model_id, config, revision, dtype)
            hf_model, missing = load_hf_model(transformers.AutoModelForCausalLM, model_id, config, revision, dtype)
            return cls(hf_model, tokenizer or load_tokenizer(model_id, revision), missing, classifier)

    def encode(self, task: Task, inputs: Sequence[Any]) -> list[Encoded]:
        if self.pools_sentences:
            return encode_sentences(self, task, inputs, self.sentence_config.prompt_for("any"))
        rows = self._tokenized(inputs, task)
        return in_vocabulary(
            self, [Encoded((TokenSequence(tokens(row["input_ids"])),), cut=row["cut"]) for row in rows]
        )

    def encode_for_language_modeling(self, task: Task, texts: Sequence[Any]) -> list[Encoded]:
        self.check_has_head(task)
        rows = self._tokenized(texts, task, add_special_tokens=False)
        return in_vocabulary(self, [Encoded((self._modelled(row["input_ids"]),), cut=row["cut"]) for row in rows])

    def chat_messages(self, task: Task, prompt: Prompt) -> list[dict[str, Any]] | None:
        return self.prompting.chat_messages(task.settings, prompt)

    def answered(self, prompt: np.ndarray, answer: Sequence[int]) -> TokenSequence:
        reads = np.arange(len(answer)) + len(prompt) - 1
        return TokenSequence(tokens([*prompt, *answer[:-1]]), reads, tokens(answer))

    def prompt_of(self, sequence: TokenSequence) -> np.ndarray:
        return sequence.ids[: sequence.reads[0] + 1]

    def room_to_write(self, encoded: Encoded) -> int:
        return self._most_tokens - len(encoded.prompt)

    def new_head(self) -> Head:
        return Head(nn.Identity())

    def new_outputs(self, labels: Sequence[str]) -> nn.Module:
        return fresh_linear(self.representation_size, len(labels), self.backbone.config, bias=False)

    def _find_parts(self, hf_model: Any) -> None:
        self._trunk_path = _text_tower(hf_model)
        self.head_paths = _outside(hf_model, self._trunk_path)
        if hf_model.config.get_text_config() is not hf_model.config:
            head = hf_model.get_output_embeddings()
            self.towers = tuple(path for path in self.head_paths if head not in hf_model.get_submodule(path).modules())

    def _modelled(self, ids: list[int]) -> TokenSequence:
        """After the token that begins a document, if there is one, so that the text's first token is predicted too."""
        begins = [token for token in (self.tokenizer.bos_token_id, *self.prompting.end_ids) if token is not None][:1]
        whole = ids if ids[:1] == begins and len(ids) > 1 else [*begins, *ids]
        return TokenSequence(tokens(whole[:-1] or whole), np.arange(len(whole) - 1), tokens(whole[1:]))

    def _run(self, backbone: Any, inputs: dict[str, Tensor], *, block_mask: bool) -> Any:
        arguments: dict[str, Any] = {"attention_mask": (inputs["segments"] > 0).long()}
        if block_mask and (mask := self._mask(backbone, inputs, causal=True)) is not None:
            arguments = {"attention_mask": mask, "position_ids": inputs["position_ids"]}
        elif LENGTHS in inputs and self._is_causal:  # transformers would make a dense mask of any padding
            arguments["attention_mask"] = torch.ones_like(inputs["segments"])
        return backbone(input_ids=inputs["input_ids"], **arguments, use_cache=False, return_dict=True)

    def _trunk(self, backbone: Any) -> nn.Module:
        return backbone.get_submodule(self._trunk_path)


def _text_tower(hf_model: Any) -> str:
    """The path of the innermost model around the token embeddings, whose last hidden state the head reads."""
    table = hf_model.get_input_embeddings()
    around = {path: part for path, part in hf_model.named_modules() if path and table in part.modules()}
    models = [path for path, part in around.items() if isinstance(part, transformers.PreTrainedModel)]
    return models[-1] if models else next(iter(around))


def _outside(hf_model: Any, path: str) -> tuple[str, ...]:
    """All other parts: the head and, in a multimodal model, the other towers."""
    steps = path.split(".")
    return tuple(
        ".".join([*steps[:depth], name])
        for depth, step in enumerate(steps)
        for name, _ in hf_model.get_submodule(".".join(steps[:depth])).named_children()
        if name != step
    )

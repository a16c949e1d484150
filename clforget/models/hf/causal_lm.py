"""Causal language models, such as GPT-2 and Llama. A classification head reads a text's last token."""

from collections.abc import Sequence
from typing import Any, Self

import transformers
from torch import Tensor, nn

from clforget.models.head import Head
from clforget.models.hf.architectures import PACKED_CAUSAL_FAMILIES
from clforget.models.hf.classifier import fresh_linear, head_of, in_vocabulary, load_hf_model
from clforget.models.loading.hub_files import from_pretrained, loading
from clforget.models.loading.trial_pass import mark_uncalled
from clforget.models.text import packing
from clforget.models.text.base import compute_dtype, load_tokenizer
from clforget.models.text.causal_text import CausalText
from clforget.models.text.tokenized import Encoded
from clforget.tasks.task import Task


class CausalModel(CausalText):
    kind = "causal"

    def __init__(self, hf_model: Any, tokenizer: Any, missing: Sequence[str], classifier: Any = None) -> None:
        config = hf_model.config
        super().__init__(hf_model, tokenizer)
        self._trunk_path = _text_tower(hf_model)
        self.head_paths = _outside(hf_model, self._trunk_path)
        mark_uncalled(hf_model)
        if config.get_text_config() is not config:
            head = hf_model.get_output_embeddings()
            self.towers = tuple(path for path in self.head_paths if head not in hf_model.get_submodule(path).modules())
        self.missing = list(missing)
        if classifier is not None:
            self.own_head = head_of(classifier.config, nn.Identity(), classifier.score.float())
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
                classifier, _ = load_hf_model(auto_class, model_id, config, revision, dtype)
            hf_model, missing = load_hf_model(transformers.AutoModelForCausalLM, model_id, config, revision, dtype)
            return cls(hf_model, tokenizer or load_tokenizer(model_id, revision), missing, classifier)

    def encode(self, task: Task, inputs: Sequence[Any], targets: Sequence[Any]) -> list[Encoded]:
        return in_vocabulary(self, super().encode(task, inputs, targets))

    def new_head(self) -> Head:
        return Head(nn.Identity())

    def new_outputs(self, labels: Sequence[str]) -> nn.Module:
        return fresh_linear(self.representation_size, len(labels), self.backbone.config, bias=False)

    def _run(self, backbone: Any, inputs: dict[str, Tensor], *, block_mask: bool) -> Any:
        arguments = {"attention_mask": (inputs["segments"] > 0).long()}
        if block_mask:
            mask = packing.block_mask(inputs["segments"], compute_dtype(backbone), causal=True)
            arguments = {"attention_mask": mask, "position_ids": inputs["position_ids"]}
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

"""Text encoders: tokenising, packing, and reading each text's first token."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from clforget.errors import UserError
from clforget.models import packing
from clforget.models.families import TEXT_FAMILIES
from clforget.models.stock import StockModel, family_of, load_stock, loading
from clforget.tasks.task import Example

log = logging.getLogger(__name__)

TEXTS_AT_ONCE = 4096


class TextModel(StockModel):
    """An encoded text is an array of shape [2, tokens]: token ids above token types."""

    def __init__(self, stock: Any, tokenizer: Any, missing: Sequence[str]) -> None:
        config = stock.config
        family = family_of(config, TEXT_FAMILIES, "text")
        super().__init__(stock, family, missing)
        self._tokenizer = tokenizer
        self._padding_id = config.pad_token_id or 0
        self._first_position = self._padding_id + 1 if family.positions_follow_padding else 0
        self._most_tokens = config.max_position_embeddings - self._first_position
        self._has_token_types = getattr(config, "type_vocab_size", 0) > 0
        self.packs = family.packs and self._packing_is_exact()

    @classmethod
    def load(cls, model_id: str, revision: str | None = None, dtype: str = "float32") -> "TextModel":
        with loading(model_id):
            config = transformers.AutoConfig.from_pretrained(model_id, revision=revision)
            family_of(config, TEXT_FAMILIES, "text")
            tokenizer = transformers.AutoTokenizer.from_pretrained(model_id, revision=revision)
            if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes up when there is none
                raise UserError(f"{model_id} has no tokenizer. Save one there with tokenizer.save_pretrained.")
            auto_class = transformers.AutoModelForSequenceClassification
            stock, missing = load_stock(auto_class, model_id, config, revision, dtype)
        return cls(stock, tokenizer, missing)

    def encode(self, inputs: Sequence[Any], max_length: int) -> list[np.ndarray]:
        """`inputs` are texts, or pairs of them."""
        encoded = []
        for start in range(0, len(inputs), TEXTS_AT_ONCE):
            texts = [inputs[index] for index in range(start, min(start + TEXTS_AT_ONCE, len(inputs)))]
            tokens = self._tokenizer(texts, truncation=True, max_length=min(max_length, self._most_tokens))
            ids = tokens["input_ids"]
            types = tokens.get("token_type_ids") or [[0] * len(row) for row in ids]
            encoded += [np.array(pair, dtype=np.int32) for pair in zip(ids, types, strict=True)]
        return encoded

    def length(self, example: Example) -> int:
        return example.input.shape[1]

    def collate(self, inputs: Sequence[np.ndarray], *, pack: bool, few_shapes: bool) -> dict[str, Tensor]:
        lengths = [text.shape[1] for text in inputs]
        layout = packing.packed(lengths, few_shapes=few_shapes) if pack and self.packs else packing.padded(lengths)
        grid = np.zeros((4, layout.rows * layout.width), dtype=np.int64)
        grid[0] = self._padding_id
        for segment, (text, start, length) in enumerate(zip(inputs, layout.starts, lengths, strict=True), 1):
            span = slice(start, start + length)
            grid[:2, span] = text
            grid[2, span] = np.arange(length) + self._first_position
            grid[3, span] = segment
        planes = torch.from_numpy(grid).view(4, layout.rows, layout.width)
        names = ("input_ids", "token_type_ids", "position_ids", "segments")
        return {**dict(zip(names, planes, strict=True)), "starts": torch.tensor(layout.starts)}

    def represent(self, backbone: nn.Module, inputs: dict[str, Tensor]) -> Tensor:
        return self._first_tokens(backbone, inputs, block_mask=self.packs)

    def _first_tokens(self, backbone: Any, inputs: dict[str, Tensor], *, block_mask: bool) -> Tensor:
        arguments = {"input_ids": inputs["input_ids"]}
        if self._has_token_types:
            arguments["token_type_ids"] = inputs["token_type_ids"]
        if block_mask:
            arguments["position_ids"] = inputs["position_ids"]
            arguments["attention_mask"] = packing.block_mask(inputs["segments"], _compute_dtype(backbone))
        else:
            arguments["attention_mask"] = (inputs["segments"] > 0).long()
        hidden = backbone(**arguments, return_dict=True).last_hidden_state
        return hidden.flatten(0, 1).index_select(0, inputs["starts"])

    @torch.no_grad()
    def _packing_is_exact(self) -> bool:
        """Try it, since a configuration or a release of transformers can break what holds for the family."""
        lengths = [min(length, self._most_tokens) for length in (7, 3, 4)]
        texts = [np.stack([np.arange(length) + 5 + length, np.zeros(length)]) for length in lengths]
        self.packs = True
        together = self.collate(texts, pack=True, few_shapes=False)
        apart = self.collate(texts, pack=False, few_shapes=False)
        expected = self._first_tokens(self.backbone, apart, block_mask=False)
        found = self._first_tokens(self.backbone, together, block_mask=True)
        tolerance = 1e-4 if expected.dtype == torch.float32 else 5e-2
        exact = bool((found - expected).norm() <= tolerance * expected.norm())
        if not exact:
            log.warning("packing would change the outputs of %s, so its batches are padded", self.name)
        return exact


def _compute_dtype(backbone: Any) -> torch.dtype:
    device_type = backbone.device.type
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else backbone.dtype

"""Encoder-decoders, such as T5 and BART: the encoder reads the prompt, and the decoder writes the answer."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from clforget.errors import UserError
from clforget.models.base import ModelInput
from clforget.models.chunked_logits import whole
from clforget.models.head import Head
from clforget.models.hf.classifier import fresh_linear, head_of, load_hf_model
from clforget.models.hf.family import FAMILIES, family_of
from clforget.models.hf.generation import GenerativeModel
from clforget.models.loading.hub_files import from_pretrained, loading
from clforget.models.text import packing
from clforget.models.text.base import compute_dtype, load_tokenizer
from clforget.models.text.seq2seq_prompting import Seq2SeqPrompting
from clforget.models.text.tokenized import Encoded, TokenSequence, tokens
from clforget.tasks.task import TOKEN_HEAD, Task

#: With few shapes wanted, the decoder's width is a multiple of this.
DECODER_BUCKET = 32


class Seq2SeqModel(GenerativeModel):
    kind = "encoder-decoder"
    precision_without_bf16 = "fp32"  # T5's activations overflow in fp16
    _padding_side = "right"
    _attends_by_text = shows_token_states = False
    prompting: Seq2SeqPrompting

    def __init__(self, hf_model: Any, tokenizer: Any) -> None:
        super().__init__(hf_model, Seq2SeqPrompting(hf_model.config, tokenizer, hf_model.generation_config))
        self._config = hf_model.config
        self._find_parts(hf_model)
        self.replayable = self._config.model_type in FAMILIES
        self.use_family(family_of(self._config.model_type))
        if not self.replayable:
            self._check_same_logits()
        self._find_linear_head()

    @classmethod
    def load(cls, model_id: str, revision: str | None = None, dtype: str = "float32", tokenizer: Any = None) -> Self:
        with loading(model_id):
            config = from_pretrained(transformers.AutoConfig, model_id, revision)
            hf_model, missing = load_hf_model(transformers.AutoModelForSeq2SeqLM, model_id, config, revision, dtype)
            classifies = any(name.endswith("ForSequenceClassification") for name in config.architectures or [])
            if missing and not classifies:
                raise UserError(f"{model_id} is not a whole encoder-decoder: it came without {missing[0]}.")
            model = cls(hf_model, tokenizer or load_tokenizer(model_id, revision))
            model.missing = missing
            if classifies:
                auto_class = transformers.AutoModelForSequenceClassification
                head = load_hf_model(auto_class, model_id, config, revision, dtype)[0].classification_head.float()
                body = nn.Sequential(head.dropout, head.dense, nn.Tanh(), head.dropout)
                model.pretrained_head = head_of(config, body, head.out_proj)
            return model

    def answered(self, prompt: np.ndarray, answer: Sequence[int]) -> TokenSequence:
        return TokenSequence(self.prompting.shifted(answer), np.arange(len(answer)), tokens(answer), source=prompt)

    def prompt_of(self, sequence: TokenSequence) -> np.ndarray:
        return sequence.source

    def new_head(self) -> Head:
        size, dropout = self.representation_size, getattr(self._config, "classifier_dropout", 0.0)
        dense = fresh_linear(size, size, self._config)
        return Head(nn.Sequential(nn.Dropout(dropout), dense, nn.Tanh(), nn.Dropout(dropout)))

    def new_outputs(self, labels: Sequence[str]) -> nn.Module:
        return fresh_linear(self.representation_size, len(labels), self._config)

    def encode_for_language_modeling(self, task: Task, texts: Sequence[Any]) -> list[Encoded]:
        raise UserError(f"{self.name} models answers, not whole texts. Use text-generation, with its perplexity.")

    def encode(self, task: Task, inputs: Sequence[Any]) -> list[Encoded]:
        """As in the standard classifier, both halves read the text."""
        rows = ((row["input_ids"], row["cut"]) for row in self._tokenized(inputs, task))
        return [
            Encoded((TokenSequence(self.prompting.shifted(ids), source=tokens(ids)),), cut=cut) for ids, cut in rows
        ]

    def _find_parts(self, hf_model: Any) -> None:
        self.head_paths = tuple(p for p, part in hf_model.named_modules() if part is hf_model.get_output_embeddings())

    def _plain_generation_config(self) -> Any:
        config = super()._plain_generation_config()
        config.decoder_start_token_id = self.prompting.start_id
        config.forced_bos_token_id = next(iter(self.output_format.first_ids), None)
        return config

    def _lay_out(
        self, sequences: Sequence[TokenSequence], *, pack: bool, few_shapes: bool
    ) -> tuple[packing.Layout, dict[str, np.ndarray]]:
        """The sources are packed, and each sequence goes into the row of its own."""
        lengths = [len(sequence.source) for sequence in sequences]
        sources = packing.lay_out(lengths, pack=pack, few_shapes=few_shapes)
        used: Counter[int] = Counter()
        places = []
        for sequence, start in zip(sequences, sources.starts, strict=True):
            row = start // sources.width
            places.append((row, used[row]))
            used[row] += len(sequence.ids)
        bucket = DECODER_BUCKET if pack and few_shapes else 1
        width = -(-max(used.values()) // bucket) * bucket
        return packing.Layout(sources.rows, width, [row * width + column for row, column in places]), {
            "source_ids": packing.fill(
                sources, lengths, np.concatenate([p.source for p in sequences]), self._padding_id
            ),
            "source_segments": packing.segments(sources, lengths),
        }

    def _run(self, backbone: Any, inputs: dict[str, Tensor], *, block_mask: bool) -> Any:
        sources, sequences = inputs["source_segments"], inputs["segments"]
        if not block_mask:
            return backbone(
                input_ids=inputs["source_ids"],
                attention_mask=(sources > 0).long(),
                decoder_input_ids=inputs["input_ids"],
                decoder_attention_mask=(sequences > 0).long(),
                use_cache=False,
                return_dict=True,
            )
        dtype = compute_dtype(backbone)
        encoder_mask = packing.block_mask(sources, dtype)
        cross_mask = packing.block_mask(sequences, dtype, keys=sources)
        decoder_mask = packing.block_mask(sequences, dtype, causal=True)
        # Apart, since the standard model would give the encoder's mask to the decoder too.
        encoded = backbone.get_encoder()(input_ids=inputs["source_ids"], attention_mask=encoder_mask, return_dict=True)
        return backbone(
            encoder_outputs=encoded,
            attention_mask=cross_mask,
            decoder_input_ids=inputs["input_ids"],
            decoder_attention_mask=decoder_mask,
            use_cache=False,
            return_dict=True,
        )

    def model_input(self, backbone: Any, inputs: dict[str, Tensor]) -> ModelInput:
        return ModelInput(
            "source_ids", backbone.get_encoder().get_input_embeddings(), inputs["examples"][inputs["source_segments"]]
        )

    def _trunk(self, backbone: Any) -> nn.Module:
        return backbone.get_decoder()

    @torch.no_grad()
    def _check_same_logits(self) -> None:
        """We compute logits at the target tokens alone, which not every architecture allows."""
        source, answer = np.arange(5, 13), np.arange(7, 11)
        sequence = TokenSequence(self.prompting.shifted(answer.tolist()), np.array([1, 3]), answer[1::2], source=source)
        inputs = self.collate([Encoded((sequence,))], pack=False, few_shapes=False)
        with suppress(RuntimeError, ValueError, TypeError, AttributeError, IndexError):
            found = whole(self._run_backbone(self.backbone, inputs, [TOKEN_HEAD], block_mask=False).logits[TOKEN_HEAD])
            expected = self.backbone(input_ids=inputs["source_ids"], decoder_input_ids=inputs["input_ids"]).logits
            expected = expected[0, 1::2]
            tolerance = 1e-4 if expected.dtype == torch.float32 else 5e-2
            if found.shape == expected.shape and (found - expected).norm() <= tolerance * expected.norm():
                return
        raise UserError(
            f"a {self._config.model_type!r} model cannot run: its logits are not of its decoder's last state."
        )

"""Views of live text models. Their batches are padded, which every implementation of attention takes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions

from clforget.errors import UserError
from clforget.models.base import HeadMaker
from clforget.models.hf.causal_lm import CausalModel
from clforget.models.hf.encoder import TextModel
from clforget.models.hf.family import ModelFamily
from clforget.models.hf.generation import GenerativeModel
from clforget.models.hf.seq2seq import Seq2SeqModel
from clforget.models.live.base import LiveModel, replaced
from clforget.models.text.base import TokenModel
from clforget.models.text.causal_prompting import CausalPrompting
from clforget.models.text.max_length import positions
from clforget.models.text.seq2seq_prompting import Seq2SeqPrompting

if TYPE_CHECKING:
    from clforget.kinds.base import TaskKind


class LiveText(LiveModel, TokenModel):
    packs = False

    def _view_text(self, root: nn.Module, original: Any, backbone: nn.Module, tokenizer: Any) -> None:
        self._view(root, original, backbone)
        config = original.config
        self.tokenizer, self.family, self._most_tokens = tokenizer, ModelFamily(config.model_type), positions(config)
        padding = getattr(tokenizer, "pad_token_id", None) or getattr(config.get_text_config(), "pad_token_id", None)
        self._padding_id, self.watched = max(padding or 0, 0), self._trunk(original)
        self._output_class: Any = BaseModelOutputWithPoolingAndCrossAttentions

    def heads_for(self, kind: "TaskKind") -> HeadMaker:
        return self

    def states_of(self, arguments: tuple[Any, ...], output: Any) -> Tensor:
        self._output_class = type(output) if hasattr(output, "last_hidden_state") else self._output_class
        return output[0]

    def reusing(self, inputs: dict[str, Tensor], states: Sequence[Tensor], positions: Tensor) -> Any:
        rows, present = torch.cat([part.flatten(0, 1) for part in states])[positions], inputs["segments"] > 0
        hidden = rows.new_zeros(*present.shape, rows.shape[1]).index_put((present,), rows)
        return replaced(self._trunk(self.backbone), "forward", lambda *_, **__: self._output_class(hidden))

    def find_linear_head(self) -> None:
        """So that logits can be made in chunks. Under FSDP, the head's weight is whole only within a pass."""
        if not self.is_sharded:
            self._find_linear_head()


class LiveEncoder(LiveText, TextModel):
    """Any text model that does not write: a classifier, a tagger, a sentence encoder or a masked language model."""

    kind: Any

    def __init__(self, root: nn.Module, original: Any, backbone: nn.Module, tokenizer: Any, task_kind: str) -> None:
        self._view_text(root, original, backbone, tokenizer)
        self.task_kind, self.representation_size = task_kind, self.hidden_size
        self._has_token_types = getattr(original.config, "type_vocab_size", 0) > 0


class LiveSentenceEncoder(LiveEncoder):
    def states_of(self, arguments: tuple[Any, ...], output: Any) -> Tensor:
        return output["token_embeddings"]


class LiveGenerative(LiveText, GenerativeModel):
    task_kind = "text-generation"
    _prompting_class: Any

    def __init__(self, root: nn.Module, model: Any, tokenizer: Any) -> None:
        self._find_parts(model)
        self._view_text(root, model, model, tokenizer)
        self.representation_size = self.hidden_size
        self.base_generation_config = model.generation_config
        self.find_linear_head()

    @cached_property
    def prompting(self) -> Any:  # type: ignore[override]
        if self.tokenizer is None:
            raise UserError("it needs the model's tokenizer. Give that to the trainer as processing_class.")
        return self._prompting_class(self.original.config, self.tokenizer, self.base_generation_config)

    def _batch(self, *arguments: Any) -> list[list[int]]:
        with replaced(self.backbone, "generation_config", self._plain_generation_config()):
            return self.through_root(partial(super()._batch, *arguments))


class LiveCausal(LiveGenerative, CausalModel):  # type: ignore[override]
    _prompting_class = CausalPrompting


class LiveSeq2Seq(LiveGenerative, Seq2SeqModel):  # type: ignore[override]
    _prompting_class = Seq2SeqPrompting

    @contextmanager
    def reusing(self, inputs: dict[str, Tensor], states: Sequence[Tensor], positions: Tensor) -> Iterator[None]:
        """The decoder's states are given, so nothing reads the encoder's."""
        encoder = self.original.get_encoder()
        unread = self._output_class(states[0][:, :0])
        with super().reusing(inputs, states, positions), replaced(encoder, "forward", lambda *_, **__: unread):
            yield

"""What all models of text share: texts as tokens, packed into a batch, and read where a head needs them."""

import logging
import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from clforget.errors import UserError
from clforget.models import chunked_logits
from clforget.models.base import BackboneOutput, HeadMaker, ModelInput, Pretrained
from clforget.models.chunked_logits import ChunkedLogits, Logits, map_rows
from clforget.models.fast import last_block
from clforget.models.fast.segment_attention import SegmentMask
from clforget.models.fast.switch import patches_enabled
from clforget.models.hf.family import ModelFamily
from clforget.models.loading.hub_files import from_pretrained, loading
from clforget.models.loading.saved_model import Location, location_for
from clforget.models.loading.sentence_config import SentenceConfig, read_sentence_config
from clforget.models.loading.trial_pass import linear_head_of
from clforget.models.output import sums_by
from clforget.models.text import packing
from clforget.models.text.max_length import limit_for, tokenized
from clforget.models.text.sentences import SentenceHeads
from clforget.models.text.tokenized import Encoded, TokenSequence, restored, stored, tokens
from clforget.models.text.words import TokenHeads
from clforget.tasks.task import (
    ABSENT,
    CHOICE_HEAD,
    EMBEDDED_TEXTS,
    EMBEDDING_HEAD,
    LENGTHS,
    TEACHER_LOGITS,
    TEACHER_TOKENS,
    TOKEN_HEAD,
    Example,
    Task,
)
from clforget.utils.device import autocast_type

if TYPE_CHECKING:
    from clforget.kinds.base import TaskKind

log = logging.getLogger(__name__)

#: `check` counts the texts that are cut however few they are. A run speaks up from this share.
NOTABLE_SHARE = 0.05
#: In `with_token_targets`. Each has a logit for the whole vocabulary.
MOST_TOKEN_TARGETS = 32


class TokenModel(Pretrained):
    #: Several sequences can share a row.
    packs: bool
    family: ModelFamily
    #: Padding on the right changes none of its outputs.
    pads = True
    #: Its last hidden state has a vector for each of a text's tokens, to label or to pool.
    shows_token_states = True
    #: A new head reads a text as a sentence encoder pools it, and not as transformers' classifier does.
    pools_sentences = False
    #: Where it was loaded from.
    location: Location | None = None
    #: The trained weights that its classifier has outside the backbone.
    head_weights: Mapping[str, Tensor] = MappingProxyType({})
    #: The token of a text that a classification head reads.
    _summary_position = 0
    #: It reads the mean of all tokens instead.
    _reads_mean = False
    #: Its attention can go text by text, with no mask over the pairs of tokens.
    _attends_by_text = True
    #: The path of its head for tokens, if the logits are that layer's output, or else that under `_softcap`.
    _linear_head: str | None = None
    _softcap: float | None = None
    _first_position = 0
    _padding_id = 0
    _most_tokens: int

    @abstractmethod
    def _run(self, backbone: Any, inputs: dict[str, Tensor], *, block_mask: bool) -> Any:
        """Call the backbone, with a mask for packed rows or else with the usual one for padding."""

    def _trunk(self, backbone: Any) -> nn.Module:
        """The part that gives the last hidden state."""
        return backbone.base_model

    def use_family(self, family: ModelFamily) -> None:
        """Take the family's faster paths, if they change no output."""
        config: Any = self.backbone.config
        self.family, self._first_position = family, self._padding_id + 1 if family.positions_follow_padding else 0
        # Our own mask would replace that of a sliding window, which a short trial cannot show.
        self.packs = family.packs and not getattr(config, "sliding_window", None) and self._packing_is_exact()

    @property
    def hidden_size(self) -> int:
        config: Any = self.backbone.config
        return config.get_text_config().hidden_size

    @cached_property
    def sentence_config(self) -> SentenceConfig:
        """Its own, or else that of the model that it was tuned from, or else sentence-transformers' default."""
        if self.location:
            with loading(self.location.id):
                if own := read_sentence_config(location_for("SentenceTransformer", *self.location)):
                    self.replayable &= not own.dense  # those layers go to the device within a step
                    return own
        if isinstance(self.tuned_from, TokenModel):
            return self.tuned_from.sentence_config
        return SentenceConfig("lasttoken" if self.kind == "causal" else "mean")

    def heads_for(self, kind: "TaskKind") -> HeadMaker:
        if kind.labels_tokens:
            return TokenHeads(self)
        return SentenceHeads(self.representation_size) if self.pools_sentences else self

    def embeds(self, task: Task) -> bool:
        """Whether it reads the task's texts as a sentence encoder."""
        classifies = not (task.uses_pretrained_head or task.kind.labels_tokens)
        return task.head == EMBEDDING_HEAD or (self.pools_sentences and classifies)

    def token_limit(self, task: Task) -> int:
        """The length at which the task's texts are cut."""
        wanted = task.settings.max_length
        if self.embeds(task):  # later releases of sentence-transformers keep its limit in the tokenizer
            wanted = wanted or self.sentence_config.max_length or int(self.tokenizer.model_max_length)
        return limit_for(wanted, self._most_tokens, self.tokenizer)

    def with_token_targets(self, encoded: Encoded) -> Encoded:
        sequence = encoded.sequences[0]
        ids, reads = self._spread_targets(sequence.ids, math.ceil(len(sequence.ids) / MOST_TOKEN_TARGETS))
        return Encoded((sequence._replace(ids=ids, reads=reads, targets=sequence.ids[reads]),))

    def _spread_targets(self, ids: np.ndarray, stride: int) -> tuple[np.ndarray, np.ndarray]:
        """The tokens that the model then reads, and the positions at which it predicts one."""
        return ids, np.arange(0, len(ids), stride)

    def was_truncated(self, example: Example) -> bool:
        return example.input.lost_tokens

    def length(self, example: Example) -> int:
        return sum(len(sequence.ids) + len(sequence.source) for sequence in example.input.sequences)

    def sequences(self, encoded: Encoded) -> list[Encoded]:
        return [Encoded((sequence,)) for sequence in encoded.sequences]

    def stored_input(self, encoded: Encoded) -> dict[str, Any]:
        return stored(encoded)

    def restored_input(self, stored: dict[str, Any]) -> Encoded:
        return restored(stored)

    def model_input(self, backbone: Any, inputs: dict[str, Tensor]) -> ModelInput:
        return ModelInput("input_ids", backbone.get_input_embeddings(), inputs["examples"][inputs["segments"]])

    def shape(self, encoded: Encoded) -> tuple[int, ...]:
        (sequence,) = encoded.sequences
        return len(sequence.ids), len(sequence.source)

    def target_tokens(self, example: Example) -> int:
        return sum(len(sequence.targets) for sequence in example.input.sequences)

    def collate(self, inputs: Sequence[Encoded], *, pack: bool, few_shapes: bool) -> dict[str, Tensor]:
        sequences = [sequence for encoded in inputs for sequence in encoded.sequences]
        lengths, pack = [len(sequence.ids) for sequence in sequences], pack and self.packs
        others: dict[str, np.ndarray]
        if self._attends_by_text and max(lengths) > packing.LONG_TEXT and patches_enabled():
            layout, others = (packing.end_to_end if pack else packing.padded)(lengths), {LENGTHS: np.array(lengths)}
        else:
            layout, others = self._lay_out(sequences, pack=pack, few_shapes=few_shapes)
        owners = np.repeat(np.arange(len(inputs)), [len(encoded.sequences) for encoded in inputs])
        summaries = np.add(layout.starts, np.mod(self._summary_position, lengths))
        counts = [len(sequence.targets) for sequence in sequences]
        choices = packing.joined([sequence.choices for sequence in sequences], counts)
        offered = np.zeros((len(inputs), choices.max(initial=0) + 1), dtype=bool)
        offered[:, 0] = offered[owners.repeat(counts), choices] = True
        fill = partial(packing.fill, layout, lengths)
        arrays = {
            "input_ids": fill(np.concatenate([sequence.ids for sequence in sequences]), self._padding_id),
            "token_type_ids": fill(packing.joined([sequence.types for sequence in sequences], lengths)),
            "position_ids": fill(packing.within(lengths) + self._first_position),
            "segments": packing.segments(layout, lengths),
            "summaries": summaries[np.unique(owners, return_index=True)[1]],
            # By segment, so that 0 is padding here too.
            "examples": np.r_[0, owners + 1],
            # One entry for each target token.
            "reads": np.concatenate([sequence.reads for sequence in sequences]) + np.repeat(layout.starts, counts),
            "target_ids": np.concatenate([sequence.targets for sequence in sequences]),
            "owners": owners.repeat(counts),
            "choices": choices,
            **others,
        }
        if pack:
            arrays["slots"] = last_block.slots(np.r_[arrays["summaries"], arrays["reads"]], layout.rows * layout.width)
        tensors = {name: torch.from_numpy(array.astype(np.int64, copy=False)) for name, array in arrays.items()}
        if len(teachers := [encoded.teacher for encoded in inputs if encoded.teacher]) == len(inputs):
            likeliest, logits = (torch.from_numpy(np.concatenate(parts)) for parts in zip(*teachers, strict=True))
            tensors |= {TEACHER_TOKENS: likeliest.long(), TEACHER_LOGITS: logits}
        return {**tensors, "offered": torch.from_numpy(offered)}

    def run_backbone(self, backbone: nn.Module, inputs: dict[str, Tensor], heads: Sequence[str] = ()) -> BackboneOutput:
        return self._run_backbone(backbone, inputs, heads, block_mask=self.packs)

    def _lay_out(
        self, sequences: Sequence[TokenSequence], *, pack: bool, few_shapes: bool
    ) -> tuple[packing.Layout, dict[str, np.ndarray]]:
        """Where each sequence goes, and any further arrays that the model needs."""
        return packing.lay_out([len(sequence.ids) for sequence in sequences], pack=pack, few_shapes=few_shapes), {}

    def _run_backbone(
        self, backbone: Any, inputs: dict[str, Tensor], heads: Sequence[str], *, block_mask: bool
    ) -> BackboneOutput:
        states, predicted = {}, len(inputs["reads"]) if TOKEN_HEAD in heads or CHOICE_HEAD in heads else 0

        def keep_what_is_read(trunk: nn.Module, arguments: Any, output: Any) -> None:
            # The model's pre-trained head, whatever its architecture, then computes logits at the target tokens alone.
            hidden = output.last_hidden_state.flatten(0, 1)
            states.update({name: hidden.index_select(0, inputs[name]) for name in ("summaries", "reads")})
            if self._reads_mean:
                owners, count = inputs["examples"][inputs["segments"]].flatten(), len(inputs["summaries"]) + 1
                sizes = sums_by(owners, hidden.new_ones(len(owners), 1, dtype=torch.float32), count)
                states["summaries"] = sums_by(owners, hidden.float(), count)[1:] / sizes[1:]  # 0 owns the padding
            is_target = inputs["owners"] < len(inputs["summaries"])  # a filler passes no gradient back
            output.last_hidden_state = (states["reads"] * is_target[:, None])[None, :predicted]

        trunk = self._trunk(backbone)
        with (
            last_block.only_where_read(trunk, self.family.last_block, inputs),
            trunk.register_forward_hook(keep_what_is_read),
            self._chunking(backbone, predicted) as chunked,
        ):
            output = self._run(backbone, inputs, block_mask=block_mask)
        representation, read, owners = states["summaries"], states["reads"].float(), inputs["owners"]
        logits: dict[str, Logits] = {}
        if len(read):
            means, counts = _means_by(owners, read, len(representation))
            representation = torch.where(counts > 0, means, representation.float())
        if predicted:
            logits[TOKEN_HEAD] = chunked[0] if chunked else output.logits[0].float()
        if predicted and CHOICE_HEAD in heads:
            logits[CHOICE_HEAD] = _choice_logits(logits[TOKEN_HEAD], inputs)
        if EMBEDDING_HEAD in heads:
            texts = owners * EMBEDDED_TEXTS + inputs["choices"].clamp_max(EMBEDDED_TEXTS - 1)
            means, counts = _means_by(texts, read, len(representation) * EMBEDDED_TEXTS)
            embeddings = self.sentence_config.project(means).float() * (counts > 0)
            logits[EMBEDDING_HEAD] = embeddings.view(len(representation), -1)
        if self.pools_sentences:
            representation = self.sentence_config.project(representation.float())
        return BackboneOutput(representation, logits, read)

    @contextmanager
    def _chunking(self, backbone: nn.Module, targets: int) -> Iterator[list[ChunkedLogits]]:
        """If the pass would make too many logits, its head gets no token, and the list gets what makes them later."""
        held: list[ChunkedLogits] = []

        def hold(head: Any, arguments: tuple[Tensor]) -> Tensor:
            logits = ChunkedLogits(arguments[0][0], head.weight, head.bias, self._softcap, compute_dtype(backbone))
            held.append(logits if torch.is_grad_enabled() else logits.detach())
            return arguments[0][:, :0]

        head = backbone.get_submodule(self._linear_head) if self._linear_head and patches_enabled() else None
        chunks = type(head) is nn.Linear and targets * head.out_features > chunked_logits.CHUNK
        with (
            head.register_forward_pre_hook(hold)
            if head and chunks and not last_block.is_watched(head)
            else nullcontext()
        ):
            yield held

    def _find_linear_head(self) -> None:
        backbone: Any = self.backbone
        self._softcap = getattr(backbone.config.get_text_config(), "final_logit_softcapping", None)
        self._linear_head = linear_head_of(backbone, self._softcap)

    def _mask(self, backbone: Any, inputs: dict[str, Tensor], *, causal: bool) -> Tensor | None:
        """For a model that packs."""
        segments, dtype = inputs["segments"], compute_dtype(backbone)
        if LENGTHS not in inputs:
            return packing.block_mask(segments, dtype, causal=causal)
        lengths = inputs[LENGTHS].tolist()
        if len(lengths) > len(segments):
            return SegmentMask.of(segments, lengths, dtype, causal=causal)
        if causal or min(lengths) == max(lengths):  # padding comes last, where no earlier token sees it
            return None
        return packing.block_mask(torch.ones_like(segments[:, :1]), dtype, keys=segments.sign())

    def _tokenized(self, texts: Sequence[Any], task: Task, **options: Any) -> Iterator[dict[str, Any]]:
        """`texts` are single ones, or pairs."""
        limit, cut = self.token_limit(task), 0
        for row in tokenized(self.tokenizer, texts, limit, **options):
            cut += row["cut"]
            yield row
        if cut > NOTABLE_SHARE * len(texts):
            log.warning("%s: %d of %d texts fill all %d tokens, and lose any more", task.name, cut, len(texts), limit)

    @torch.no_grad()
    def _packing_is_exact(self) -> bool:
        """Try it, since a configuration or a release of transformers can break what holds for the family."""
        texts = [tokens(np.arange(length) + 5 + length)[: self._most_tokens] for length in (7, 3, 4)]
        inputs = [Encoded((TokenSequence(ids, source=ids[::-1]),)) for ids in texts]
        self.packs = True
        together = self.collate(inputs, pack=True, few_shapes=False)
        apart = self.collate(inputs, pack=False, few_shapes=False)
        expected = self._run_backbone(self.backbone, apart, (), block_mask=False).representation
        tolerance = 1e-4 if expected.dtype == torch.float32 else 5e-2
        try:
            found = self._run_backbone(self.backbone, together, (), block_mask=True).representation
            exact = bool((found - expected).norm() <= tolerance * expected.norm())
        except (RuntimeError, ValueError, TypeError, AttributeError, IndexError):  # it takes no such mask or positions
            exact = False
        if not exact:
            log.warning("packing would change the outputs of %s, so its batches are padded", self.name)
        return exact


def load_tokenizer(model_id: str, revision: str | None) -> Any:
    tokenizer = from_pretrained(transformers.AutoTokenizer, model_id, revision)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes up when there is none
        raise UserError(f"{model_id} has no tokenizer. Save one there with tokenizer.save_pretrained.")
    return tokenizer


def outside_base_model(model: Any) -> tuple[str, ...]:
    """The parts of a standard model that follow its last hidden state."""
    return tuple(name for name, part in model.named_children() if part is not model.base_model)


def compute_dtype(backbone: Any) -> torch.dtype:
    device_type = autocast_type(backbone.device)
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else backbone.dtype


def _means_by(owners: Tensor, rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The mean of the rows of each of `count` owners, or 0, and their number."""
    counts = sums_by(owners, rows.new_ones(len(owners), 1), count)
    return sums_by(owners, rows, count) / counts.clamp_min(1), counts


def _choice_logits(token_logits: Logits, inputs: dict[str, Tensor]) -> Tensor:
    offered = inputs["offered"]
    likelihoods = -map_rows(partial(nn.functional.cross_entropy, reduction="none"), token_logits, inputs["target_ids"])
    places = inputs["owners"] * offered.shape[1] + inputs["choices"]
    return sums_by(places, likelihoods, offered.numel()).view_as(offered).masked_fill(~offered, ABSENT)

"""The tokenizer of an export, set as it was used in scoring."""

import copy
import json
from typing import Any

from tokenizers import Tokenizer

from clforget.commands.export.generation_config import PROMPTED_CARDS
from clforget.models.base import Pretrained
from clforget.models.hf.causal_lm import CausalModel
from clforget.models.text.base import TokenModel
from clforget.tasks.task import Task

PADDING = "<|padding|>"
#: How a byte-level tokenizer spells the byte 0xFF, which is in no UTF-8 text.
UNUSED_BYTE = "ÿ"


def tokenizer_for(pretrained: Pretrained, task: Task) -> tuple[Any, int | None]:
    """Also the id by which a causal classifier knows padding. Without one, it takes one text at a time."""
    tokenizer, padding_id = copy.deepcopy(pretrained.tokenizer), None
    if isinstance(pretrained, TokenModel) and not task.uses_pretrained_head:
        tokenizer.model_max_length = pretrained.token_limit(task)
        tokenizer.padding_side = "right" if pretrained.pads else tokenizer.padding_side
        if isinstance(pretrained, CausalModel):
            padding_id = _pad_with_what_ends_no_text(tokenizer, pretrained.backbone)
    elif isinstance(pretrained, TokenModel) and pretrained.embeds(task):
        tokenizer.padding_side = "right"  # or a model with absolute positions would embed a padded text otherwise
    elif isinstance(pretrained, CausalModel) and task.kind.card in PROMPTED_CARDS:
        tokenizer.padding_side = "left"
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    # A tokenizer saves what it was made with.
    kept = ("model_max_length", "padding_side", "truncation_side")
    tokenizer.init_kwargs |= {name: getattr(tokenizer, name) for name in kept}
    return tokenizer, padding_id


def _pad_with_what_ends_no_text(tokenizer: Any, model: Any) -> int | None:
    """The standard classifier reads the last token that is not padding, so padding with eos would hide a final eos.

    No token is added, since the embeddings would then no longer be the base model's.
    """
    appended, rows = tokenizer("a").input_ids[-1], len(model.get_input_embeddings().weight)
    ending = {appended, tokenizer.eos_token_id, tokenizer.unk_token_id}

    def serves(number: int | None) -> bool:
        return number is not None and number not in ending and number < rows

    if not serves(tokenizer.pad_token_id):
        special = [number for number, token in tokenizer.added_tokens_decoder.items() if token.special]
        if spare := [number for number in special if serves(number)]:
            tokenizer.pad_token = tokenizer.convert_ids_to_tokens(max(spare))
        elif not _rename_unused_byte(tokenizer):
            tokenizer.pad_token = tokenizer.eos_token
            return None if appended == tokenizer.eos_token_id else tokenizer.eos_token_id
    return tokenizer.pad_token_id


def _rename_unused_byte(tokenizer: Any) -> bool:
    """For GPT-2, whose only special token is its eos."""
    state = json.loads(tokenizer.backend_tokenizer.to_str()) if tokenizer.is_fast else {}
    if "ByteLevel" not in str(state.get("pre_tokenizer")) or UNUSED_BYTE not in state["model"]["vocab"]:
        return False
    if any(UNUSED_BYTE in "".join(merge) for merge in state["model"].get("merges", ())):
        return False
    state["model"]["vocab"][PADDING] = state["model"]["vocab"].pop(UNUSED_BYTE)
    tokenizer.backend_tokenizer.model = Tokenizer.from_str(json.dumps(state)).model
    tokenizer.add_special_tokens({"pad_token": PADDING})
    return True

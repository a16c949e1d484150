"""A model in the middle of its training, ready to be put to a scenario's probes."""

import copy
from collections.abc import Mapping
from typing import Any

from clforget.models.base import Pretrained
from clforget.models.hf.encoder import AnyTextModel, TextModel
from clforget.models.live.base import LiveModel
from clforget.models.live.views import Unknown, view_of
from clforget.models.text.sentences import use_sentence_pooling


def view_for_probes(
    model: Any, tokenizer: Any, base: Pretrained, source: Mapping[str, Any], *, needs_head: bool
) -> LiveModel:
    """It answers as the saved model would in `audit`. `needs_head` says that the head for tokens will be asked."""
    view: Any = view_of(model, tokenizer if hasattr(tokenizer, "get_vocab") else base.tokenizer)
    if view.kind != base.kind or isinstance(base, AnyTextModel):
        raise Unknown(f"{view.name} is read in another way than {base.name}")
    view.tuned_from = base
    if (view.task_kind == "token-classification") != bool(source.get("labels_tokens")):
        view.pretrained_head = None
    if isinstance(base, TextModel):
        view._reads_mean = base._reads_mean
    if source.get("pooling") == "sentence":
        use_sentence_pooling(view)
    if needs_head and base.head_paths and not view.head_paths:
        _lend_masked_head(base, view)
    return view


def _lend_masked_head(base: Any, view: Any) -> None:
    """A classifier has dropped it. Where it is tied to the word embeddings, it reads the tuned ones."""
    table, own_table = base.backbone.get_input_embeddings().weight, view.backbone.get_input_embeddings().weight
    if not isinstance(base, TextModel) or view.is_sharded or table.shape != own_table.shape:
        raise Unknown(f"{view.name} cannot be given the head of {base.name}")
    masked = copy.deepcopy(base.backbone, {id(base.backbone.base_model): view.backbone, id(table): own_table})
    for path in base.head_paths:
        masked.get_submodule(path).to(own_table.device, own_table.dtype)
    view.backbone, view.original, view.head_paths, view.hidden_layers = masked, masked, base.head_paths, ()

"""The faster paths that an architecture can take. Any other runs too, through its own `forward` on padded batches."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ModelFamily:
    """Each text model is tried against its plain computation as it loads, and takes these paths only if they agree."""

    #: The `model_type` of its configuration.
    name: str
    #: Several texts can share a row, given `position_ids` that restart and a 4-D attention mask.
    packs: bool = True
    #: Positions count on from the padding token's id, as in RoBERTa, and not from 0.
    positions_follow_padding: bool = False
    #: Three paths: of the list of blocks in the base model and, within a block, of the first and the last module
    #: of the part in which no token looks at another. The last block computes that part only where a head reads.
    last_block: tuple[str, str, str] | None = None


_BERT, _LLAMA = ("encoder.layer", "attention.output", "output"), ("layers", "mlp", "mlp")

FAMILIES = {
    family.name: family
    for family in (
        ModelFamily("bert", last_block=_BERT),
        *(ModelFamily(name, True, True, _BERT) for name in ("roberta", "xlm-roberta", "camembert")),
        ModelFamily("distilbert", last_block=("transformer.layer", "sa_layer_norm", "output_layer_norm")),
        ModelFamily("mpnet", packs=False, positions_follow_padding=True),
        ModelFamily("gpt2", last_block=("h", "mlp", "mlp")),
        *(ModelFamily(name, last_block=_LLAMA) for name in ("gpt_neox", "llama", "mistral", "qwen2", "qwen3")),
        *map(ModelFamily, ("t5", "mt5")),
    )
}


def family_of(model_type: str) -> ModelFamily:
    return FAMILIES.get(model_type) or ModelFamily(model_type, packs=False)

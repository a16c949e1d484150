"""The base class of strategies."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, dataclass_transform

from clforget.hookspecs import STRATEGY_HOOKS
from clforget.utils.code_hashing import FileHashes, files_of


@dataclass_transform(eq_default=False, kw_only_default=True)
class Strategy:
    """A way to train on a sequence of tasks: typed options, a few hooks, and tensors as its state.

    A subclass is a dataclass whose fields are its options. Whatever it must remember from one task to the
    next goes into `state`, which is checkpointed: tensors and examples, in dicts with text keys and in lists.
    Inside a hook, torch's global generator is the strategy's own random stream.
    """

    name: ClassVar[str]
    #: Its step hooks read no value back from the device and never branch on one.
    replayable: ClassVar[bool] = False
    #: It works on weights that FSDP has sharded: it adds none, replaces none in a pass, and calls no `autograd.grad`.
    shardable: ClassVar[bool] = False
    #: It decides which of the backbone's weights train. Two such strategies cannot be joined.
    selects_weights: ClassVar[bool] = False
    #: It sets trained weights back between tasks, so it cannot be joined with an anchored strategy.
    resets_weights: ClassVar[bool] = False
    #: It holds the weights near earlier values, or builds on what they computed.
    anchored: ClassVar[bool] = False
    #: What it adds to a layer is linear, starts as no change, and so can be folded into the layer's weight.
    mergeable: ClassVar[bool] = True

    #: Its purpose is to protect earlier tasks, or its references. With neither, its run says so.
    protects: ClassVar[bool] = False
    #: It works on the backbone's weights, or on all that tasks share, and is refused if none of those train.
    acts_on: ClassVar[Literal["backbone", "shared"] | None] = None
    #: Without this, only the first task is trained in the loop.
    trains_later_tasks: ClassVar[bool] = True

    #: Its `state` holds examples, which are then in its checkpoints.
    keeps_examples: ClassVar[bool] = False
    #: It trains on earlier tasks' rows again, so they count as data that it keeps.
    rereads_tasks: ClassVar[bool] = False
    #: It reads its `references` in the first task alone, and keeps none of their rows, so it resumes without them.
    reads_references_once: ClassVar[bool] = False
    #: For built-in strategies alone: checkpoints go by this number, not by the source. Raise it when results change.
    checkpoint_version: ClassVar[int | None] = None

    _files: ClassVar[FileHashes | None]

    def __init_subclass__(cls) -> None:
        # Hashed now, since the file may be edited while this version of it is still training.
        cls._files = files_of(cls)
        dataclass(cls, eq=False, kw_only=True)  # pluggy needs instances to be hashable

    @property
    def references(self) -> Sequence[str]:
        """The names of the scenario's reference sets that it reads. Its checkpoints depend on their rows."""
        return ()

    @property
    def needs_loop(self) -> bool:
        """Whether it does more than adapt the model. If not, `clforget.adapt` can take it to any training loop."""
        outside = ("adapt_model", "check_task", "check_tasks", "diagnose")
        return any(hasattr(self, hook) for hook in STRATEGY_HOOKS if hook not in outside)

    @property
    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = vars(self).setdefault("_state", {})
        return state

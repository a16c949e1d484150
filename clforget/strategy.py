"""The base class of strategies."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, dataclass_transform

from clforget.hashing import source_of


@dataclass_transform(eq_default=False, kw_only_default=True)
class Strategy:
    """A way to train on a sequence of tasks: typed options, a few hooks, and tensors as its state.

    A subclass is a dataclass whose fields are its options. Whatever it must remember from one task to the
    next goes into `state`, which is checkpointed: tensors, nested in dicts with text keys and in lists.
    Inside a hook, torch's global generator is the strategy's own random stream.
    """

    name: ClassVar[str]
    #: Its step hooks read no value back from the device and never branch on one.
    replayable: ClassVar[bool] = False
    #: It decides which of the backbone's weights train. Two such strategies cannot be joined.
    selects_weights: ClassVar[bool] = False
    #: It sets trained weights back between tasks, so it cannot be joined with an anchored strategy.
    resets_weights: ClassVar[bool] = False

    _code: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        # Hashed now, since the file may be edited while this version of it is still training.
        cls._code = (source_of(cls), *(code for base in cls.__bases__ for code in getattr(base, "_code", ())))
        dataclass(cls, eq=False, kw_only=True)  # pluggy needs instances to be hashable

    @property
    def anchored(self) -> bool:
        """Whether it holds the weights near values that an earlier task left."""
        return False

    @property
    def references(self) -> Sequence[str]:
        """The names of the scenario's reference sets that it reads. Its checkpoints depend on their rows."""
        return ()

    @property
    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = vars(self).setdefault("_state", {})
        return state

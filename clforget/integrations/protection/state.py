"""The folder that `state=` names. Each training adds a numbered version, and none is ever changed."""

from collections.abc import Callable, Mapping
from itertools import count
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import torch
from torch import Tensor

from clforget.errors import Damaged, UserError
from clforget.integrations.protection.identity import Identity, agree
from clforget.tracking.atomic_io import made, writing
from clforget.tracking.checkpoints.serialization import Bundle
from clforget.utils import distributed
from clforget.utils.sharding import gathered, is_sharded

#: Of what a version and a trainer's checkpoint hold, within the format of the files themselves.
FORMAT = 1


class StateFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()

    def check_writable(self) -> None:
        with writing(self.path), TemporaryFile(dir=made(self.path)):
            pass

    def find(self, model: Identity, head: Identity, data: str | None) -> int | None:
        """The latest version that ended with this model. None if this is the first training.

        One that began with this model and these `data` is an earlier run of the same script, and is passed over.
        """
        abouts = {number: read_about(self.version(number)) for number in self._numbers()}
        began = {number for number, about in abouts.items() if agree(about["start"], model)}
        repeated = {number for number in began if abouts[number]["data"] == data}

        def ended(about: Mapping[str, Any]) -> bool:
            """A head with other labels is new throughout. Otherwise it tells models on a frozen backbone apart."""
            same_head = about["end_head"].keys() != head.keys() or agree(about["end_head"], head)
            return same_head and agree(about["end"], model)

        if fitting := [number for number, about in abouts.items() if number not in repeated and ended(about)]:
            return max(fitting, key=lambda number: (abouts[number]["end_head"].keys() <= head.keys(), number))
        firsts = {number for number in began if len(abouts[number]["tasks"]) == 1}
        if not abouts or firsts & repeated:
            return None
        if firsts:
            raise UserError(
                f"{self.path} belongs to another model: its first training began with this one, on other data. "
                "To go on from there, load the model that you saved then. To begin again, name another folder."
            )
        raise UserError(
            f"{self.path} belongs to another model: this one does not have the weights that any training there ended "
            "with. Load the model that you saved then, or name another folder."
        )

    def version(self, number: int) -> Path:
        return self.path / str(number)

    def new_version(self) -> Path:
        def claim() -> Path:
            for number in count(max(self._numbers(), default=0) + 1):
                with writing(self.path):
                    try:
                        self.version(number).mkdir(parents=True)
                    except FileExistsError:  # another training's, or one that was never finished
                        continue
                return self.version(number)
            raise AssertionError

        return distributed.run_on_main(claim)

    def _numbers(self) -> list[int]:
        folders = self.path.iterdir() if self.path.is_dir() else ()
        return sorted(int(folder.name) for folder in folders if folder.name.isdecimal() and Bundle(folder).exists())


def write(folder: Path, about: Mapping[str, Any], content: Any) -> None:
    """Every process calls this, and the main one writes. The files do not depend on how many there are."""

    def whole(tensor: Tensor) -> Tensor:
        if not is_sharded(tensor):
            return tensor
        tensor = gathered(tensor)
        return tensor.cpu() if distributed.is_main_process() else tensor.new_empty(0)

    content = map_tensors(whole, content)
    distributed.run_on_main(lambda: Bundle(folder).write({}, content, {"protect": FORMAT, **about}, durable=True))


def read_about(folder: Path) -> dict[str, Any]:
    about = Bundle(folder).manifest()
    if "protect" not in about:
        raise UserError(f"{folder} is a checkpoint of clforget run, and no state. Name another folder.")
    if about["protect"] > FORMAT:
        raise UserError(f"{folder} has format {about['protect']}, from a later clforget. Upgrade to read it.")
    return about


def read_content(folder: Path, device: torch.device) -> Any:
    try:
        return Bundle(folder).load(device)[1]
    except Damaged:
        raise Damaged(f"{folder} is damaged. Restore it, or make a state with clforget.remember.") from None


def map_tensors(change: Callable[[Tensor], Tensor], state: Any) -> Any:
    return map_named(lambda _, tensor: change(tensor), state)


def map_named(change: Callable[[str, Tensor], Tensor], state: Any, name: str = "") -> Any:
    """`change` also gets the key that a tensor is under."""
    if isinstance(state, dict):
        return {key: map_named(change, value, key) for key, value in state.items()}
    if isinstance(state, list):
        return [map_named(change, value) for value in state]
    return change(name, state) if isinstance(state, Tensor) else state

"""The strategies' part of a trainer's checkpoint, in a subfolder that transformers does not read."""

import logging
from pathlib import Path
from typing import Any

from clforget.errors import UserError
from clforget.integrations.protection import state
from clforget.integrations.protection.identity import agree
from clforget.integrations.protection.memory import Memory, base_model_of
from clforget.integrations.protection.training import Training
from clforget.tracking.checkpoints.serialization import Bundle
from clforget.training import stored_examples
from clforget.training.strategy_state import NotSerializable, StrategyAttributes
from clforget.utils import distributed
from clforget.utils.rng import RngStream
from clforget.utils.sharding import reshard

log = logging.getLogger(__name__)

SUBFOLDER = "clforget"


class Checkpoints:
    """A resumed training begins as the broken one did, and then takes what the strategies held at the checkpoint."""

    def __init__(self, training: Training, resumed: str | Path | None, earlier: Memory | None) -> None:
        """Begins `training`. Without a folder for the state, `earlier` is what the trainer's last training left."""
        self._training, self._version, content = training, None, None
        if resumed:
            self._version, content = self._check_fits(resumed)["version"], self._content(resumed)
        elif training.setup.folder:
            self._version = training.find_version()
        memory = training.read_version(self._version) if training.setup.folder or self._version else earlier
        training.begin(memory, content)
        self._attributes = StrategyAttributes(training.strategies, training.session.run)
        self._warned = False

    def save(self, checkpoint: Path, *, resumable: bool) -> None:
        training, session = self._training, self._training.session
        reshard(training.setup.model)
        content: dict[str, Any] = {"adapters": training.adapters.weights(), "initial": {}, "samples": {}}
        try:
            if resumable:
                attributes = stored_examples.stored(self._attributes.saved(), training.view)
                streams = [stream.position() for stream in self._streams()]
                content |= {"attributes": attributes, "streams": streams, **base_model_of(session)}
        except NotSerializable as obstacle:
            if not self._warned:
                log.warning("%s, which cannot be saved, so this training cannot be resumed", obstacle)
            self._warned = True
        about = {"version": self._version, "start": training.start, "strategies": [s.name for s in training.strategies]}
        with distributed.existing_group():
            state.write(checkpoint / SUBFOLDER, about | {"task": training.task.name}, content)

    def load_adapters(self, checkpoint: str | Path) -> None:
        if self._training.adapters.weights():
            self._training.adapters.load(self._content(checkpoint)["adapters"])

    def resume(self, checkpoint: str | Path) -> None:
        """Once the trainer has loaded the model's weights."""
        training, content = self._training, self._content(checkpoint)
        known = {task.name: task for task in training.tasks()}
        if "attributes" in content and state.read_about(Path(checkpoint, SUBFOLDER))["task"] == training.task.name:
            attributes = stored_examples.restored(content["attributes"], training.view, known.__getitem__)
            if self._attributes.fits(attributes) and training.adapters.fit(content["adapters"]):
                training.adapters.load(content["adapters"])
                self._attributes.restore(attributes)
                for stream, position in zip(self._streams(), content["streams"], strict=True):
                    stream.seek(position)
                return
        raise UserError(f"{checkpoint} lacks what the strategies need to resume, or they had other options then.")

    def _check_fits(self, checkpoint: str | Path) -> dict[str, Any]:
        if not Bundle(Path(checkpoint, SUBFOLDER)).exists():
            raise UserError(f"{checkpoint} was not saved under protect. Load the model from it, and do not resume.")
        about, training = state.read_about(Path(checkpoint, SUBFOLDER)), self._training
        if about["strategies"] != [part.name for part in training.strategies]:
            raise UserError(f"{checkpoint} was trained with {'+'.join(about['strategies'])}. Resume with the same.")
        if not agree(about["start"], training.start):
            raise UserError(f"load the model that {checkpoint} began with. The trainer then loads the checkpoint.")
        return about

    def _content(self, checkpoint: str | Path) -> dict[str, Any]:
        return state.read_content(Path(checkpoint, SUBFOLDER), self._training.storage_device)

    def _streams(self) -> list[RngStream]:
        hooks = self._training.session.hooks
        return [*hooks.streams(in_step=False), *hooks.streams(in_step=True)]

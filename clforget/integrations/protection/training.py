"""One task in a user's loop, from the state that it begins with to the state that it leaves."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from clforget.errors import UserError, within
from clforget.integrations.protection import refusals, state
from clforget.integrations.protection.adapters import Adapters
from clforget.integrations.protection.datasets import MOST_STREAMED, default_collator, reference_from, task_from
from clforget.integrations.protection.identity import Identity, identity_of, rows_of
from clforget.integrations.protection.kinds import LIVE_KINDS
from clforget.integrations.protection.memory import Memory, from_outline, restore_base_model
from clforget.integrations.protection.session import ExternalSession
from clforget.integrations.protection.state import StateFolder
from clforget.models.live.any_model import AnyModel
from clforget.models.live.base import LiveHead, LiveModel, evaluating, keeping_4_bit_layout
from clforget.models.live.network import LiveNetwork
from clforget.models.live.views import Unknown, view_of
from clforget.plugin_system.strategy_spec import StrategySpec
from clforget.tasks.config import TrainSettings
from clforget.tasks.task import Task
from clforget.utils import distributed
from clforget.utils.rng import seeded
from clforget.utils.sharding import reshard

log = logging.getLogger(__name__)


@dataclass
class Setup:
    """What the user gave."""

    model: nn.Module
    spec: StrategySpec
    #: A `DataLoader`, or rows that need no collator of their own.
    data: Any
    folder: StateFolder | None
    settings: TrainSettings = field(default_factory=TrainSettings)
    references: Mapping[str, Any] = field(default_factory=dict)
    tokenizer: Any = None
    #: That of the loop's autocast, if it has one.
    precision: str | None = None
    seed: int = 0
    #: Whether the model has been trained on `data` already, and does not train now.
    remembers: bool = False

    def __post_init__(self) -> None:
        self.model = getattr(self.model, "_orig_mod", self.model)  # which torch.compile wraps


class Training:
    """Making one reads the data, and changes nothing. `begin` then puts the strategies on the model."""

    def __init__(self, setup: Setup) -> None:
        self.setup, self.strategies = setup, setup.spec.instantiate()
        self.device, *others = dict.fromkeys(weight.device for weight in setup.model.parameters())
        if others:
            raise UserError(f"the model is spread over {self.device} and {others[0]}. Use one device, DDP or FSDP2.")
        self._until_the_end = ExitStack()
        with seeded(0):
            self.view, self._loader, self.task = self._read()
            self.start, self._start_head = self._identity(), rows_of(self.view.pretrained_head)
        self.view.precision = setup.precision or self.view.precision
        self.data = self.task.fingerprints.get("train")

    def find_version(self) -> int | None:
        if self.setup.folder is None:
            return None
        self.setup.folder.check_writable()
        return self.setup.folder.find(self.start, self._start_head, self.data)

    def read_version(self, number: int | None) -> Memory | None:
        if number is None:
            return None
        if self.setup.folder is None:
            raise UserError("that training began from a state. Name the same folder with state=.")
        folder = self.setup.folder.version(number)
        return Memory(state.read_about(folder), state.read_content(folder, self.storage_device))

    @property
    def storage_device(self) -> torch.device:
        """Where tensors are read to. Under FSDP, a device has room only for its shards of them."""
        return torch.device("cpu") if self.view.is_sharded else self.device

    def begin(self, memory: Memory | None, base_model: Mapping[str, Any] | None = None) -> None:
        """`base_model` is what a checkpoint has of it. If this fails, the model is left as it was."""
        setup, view = self.setup, self.view
        self._earlier: dict[str, Any] = memory.about if memory else {"tasks": [], "references": [], "seed": setup.seed}
        self._prepare_head(memory)
        self.task.name = f"task-{len(self._earlier['tasks']) + 1}"
        for weight in setup.model.parameters():
            self._until_the_end.callback(weight.requires_grad_, weight.requires_grad)
        self._until_the_end.enter_context(keeping_4_bit_layout(setup.model))
        network = LiveNetwork(view, self.device)
        self.adapters = Adapters(network)
        try:
            with self._between_updates():
                references = [self._reference(name, data) for name, data in setup.references.items()]
                self.session = ExternalSession(network, self.strategies, self._earlier["seed"], references)
                self._begin_task(memory, base_model)
        except BaseException:
            self.adapters.remove()
            self._until_the_end.close()
            raise
        if not view.is_sharded:
            self._until_the_end.enter_context(view.watched.register_forward_hook(self.session.note_states))

    def finish(self) -> Memory:
        """Has the strategies learn what they keep of the task, saves that, and leaves an ordinary model."""
        with self._between_updates():
            self.session.end_task()
        with distributed.existing_group():
            memory = Memory.of(self.session, self.adapters, self._earlier)
            if self.setup.remembers:
                self.adapters.remove()
            else:
                self.adapters.merge()
            self._until_the_end.close()
            head = self._start_head if self.setup.remembers else rows_of(self.view.pretrained_head)
            memory.about |= {"start": self.start, "end": self._identity(), "end_head": head, "data": self.data}
            if self.setup.folder:
                state.write(self.setup.folder.new_version(), memory.about, memory.content)
        return memory

    def tasks(self) -> list[Task]:
        """All that a strategy's examples may be of."""
        run, earlier = self.session.run, self._earlier["references"]
        return [*(from_outline(own, self.task.settings) for own in earlier), *run._references.values(), *run.tasks]

    def param_groups(self) -> list[dict[str, Any]]:
        """The weights that strategies give a learning rate of their own."""
        groups: dict[Any, list[Tensor]] = {}
        for weight, rate in self.session.run._rates.items():
            if weight.requires_grad:
                groups.setdefault(rate, []).append(weight)
        return [{"params": weights, **rate._asdict()} for rate, weights in groups.items()]

    def _identity(self) -> Identity:
        return identity_of(self.view.backbone, self.view.trained_head)

    def _read(self) -> tuple[LiveModel, Any, Task]:
        model, data, settings = self.setup.model, self.setup.data, self.setup.settings
        try:
            view = view_of(model, self.setup.tokenizer)
            if isinstance(getattr(data, "dataset", data), IterableDataset) and not any(
                map(refusals.reads_examples, self.strategies)
            ):
                raise Unknown("a stream is read only if it must be")
            loader = data if isinstance(data, DataLoader) else DataLoader(data, collate_fn=default_collator(view))
            return view, loader, task_from(view, "task-1", loader, settings)
        except Unknown as obstacle:
            refusals.check_reads_no_examples(self.strategies, obstacle)
        inner: Any = getattr(model, "get_base_model", lambda: model)()
        return AnyModel(inner, root=model), None, Task("task-1", LIVE_KINDS["text-classification"], "", (), settings)

    def _reference(self, name: str, data: Any) -> Task:
        with within(f"reference {name}"):
            return reference_from(self.view, name, data, self._loader, self.setup.settings)

    def _prepare_head(self, memory: Memory | None) -> None:
        if memory:
            memory.check_has(self.strategies, self.task.kind.name if self.task.head else None)
        if not isinstance(head := self.view.pretrained_head, LiveHead):
            return
        if len(set(head.labels)) < len(head.labels):
            raise UserError("two outputs have the same name in the model's id2label. Give each its own.")
        if memory and memory.about["head"]:
            memory.order_labels(head)
        else:
            saved_as = self.view.original.config.architectures or ()
            head.came_with = len(head.labels) * (self.setup.remembers or any("Classification" in n for n in saved_as))
        self._until_the_end.enter_context(head.taking_any_dtype())

    def _begin_task(self, memory: Memory | None, base_model: Mapping[str, Any] | None) -> None:
        session, task = self.session, self.task
        for path in self.view.trained_head if any(part.selects_weights for part in self.strategies) else ():
            self.view.backbone.get_submodule(path).requires_grad_(True)
        self.adapters.keep_in_fp32()
        if memory:
            memory.restore(session, self.adapters, task.settings)
        else:
            session.check_tasks([task])
        if base_model:
            restore_base_model(session, base_model)
        if any(part.checkpoint_version is None for part in self.strategies):
            session.run.initial_weights()  # ours ask before the first update, and another's may ask later
        refusals.check_can_replay(self.strategies, task)
        if isinstance(getattr(self._loader, "dataset", None), IterableDataset) and len(task.train) >= MOST_STREAMED:
            refusals.check_has_every_class(self.strategies, task, session.run.tasks)
        if list(session.begin_task(task)) != task.train:
            raise UserError("a strategy changes the task's examples, and your loop has its own. Use clforget.run.")
        self.adapters.keep_in_fp32()
        for part in self.strategies:
            if part.acts_on and not session.run.trainable(head=part.acts_on == "shared"):
                raise UserError(f"{part.name} acts on weights of which none trains in this model.")
            if part.protects and not (memory or part.references or self.setup.remembers):
                log.warning("%s", _nothing_to_protect(part.name, saves=self.setup.folder is not None))

    @contextmanager
    def _between_updates(self) -> Iterator[None]:
        """Under FSDP every pass takes all processes, so each of them does all of the work."""
        reshard(self.setup.model)
        together = distributed.single_process() if self.view.is_sharded else distributed.existing_group()
        with together, evaluating(self.setup.model), seeded(self.setup.seed):
            yield


def _nothing_to_protect(name: str, *, saves: bool) -> str:
    remedy = "It notes this one for the next" if saves else "With state=, it notes this one for the next"
    return (
        f"{name} protects earlier tasks, and knows of none. {remedy}. "
        "To protect what the model knows already, call clforget.remember first."
    )

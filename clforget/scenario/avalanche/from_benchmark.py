"""Reading any Avalanche benchmark, ours or a standard one, as the tasks that the loop trains on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any

import numpy as np
import torch

from clforget.errors import UserError, within
from clforget.kinds import KINDS
from clforget.models.base import Pretrained
from clforget.models.text.tokenized import Encoded, stored_parts
from clforget.models.torch_module import PlainModel
from clforget.scenario.avalanche.streams import (
    Part,
    classes_of,
    collator_of,
    is_regression,
    paired,
    targets_of,
    task_label_of,
)
from clforget.scenario.avalanche.to_benchmark import Description
from clforget.tasks.config import TrainSettings
from clforget.tasks.metrics.scores import METRICS
from clforget.tasks.task import SHARED_HEAD, Task
from clforget.utils.hashing import digest, digest_each
from clforget.utils.rng import RngStream


@dataclass(frozen=True)
class TaskSequence:
    tasks: list[Task]
    probes: list[Task] = field(default_factory=list)
    references: list[Task] = field(default_factory=list)

    @property
    def scored(self) -> list[Task]:
        return [*self.tasks, *self.probes]

    def on_validation(self, *, probes: bool) -> "TaskSequence":
        """With validation rows in the place of test rows, so that no search can see those."""
        kept = [probe for probe in self.probes if probes and probe.validation]
        for task in [*self.tasks, *kept]:
            if not task.validation:
                raise UserError(f"{task.name} has no validation rows. Give the benchmark a stream called valid.")
            task.test, task.originals, task.fingerprints["test"] = task.validation, (), task.fingerprints["validation"]
            task.leaked, task.test_inputs = [], {}
            task.fingerprints.pop("leaked", None)
        return TaskSequence(self.tasks, kept, self.references)


class _Inputs(Sequence[Any]):
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: Any) -> Any:
        if not 0 <= index < len(self):
            raise IndexError(index)
        return self._dataset[index][0]


def first_input(benchmark: Any) -> Any:
    with RngStream("reading").active():
        streams = sorted(benchmark.streams.items(), key=lambda stream: stream[0] != "train")
        return next(each.dataset for _, stream in streams for each in stream if len(each.dataset))[0][0]


class BenchmarkReader:
    """Encodes each experience once, however many strategies read it."""

    def __init__(
        self,
        benchmark: Any,
        model: Pretrained,
        train: Mapping[str, Any],
        *,
        shared_head: bool,
        encoded: dict[Any, Any] | None = None,
    ) -> None:
        """`train` overrides what the experiences say. `shared_head` puts them all on one, whatever their labels.

        The readers of one scenario's orders share what is `encoded`.
        """
        self._model = model
        self._train = train
        self._encoded = {} if encoded is None else encoded
        streams = {name: list(stream) for name, stream in benchmark.streams.items()}
        #: Whether a scenario was compiled to it.
        self.is_ours = hasattr(benchmark, "description")
        self._tasks = _grouped(streams, "") if self.is_ours else paired(streams)
        self._probes = _grouped(streams, "probe_")
        self._references = _grouped(streams, "reference_")
        self._pretraining = _grouped(streams, "pretraining_")
        labels = [
            task_label_of(splits.get("train") or splits.get("leaked") or splits["test"]) for splits in self._tasks
        ]
        ours = getattr(benchmark, "description", None)
        self._has_task_ids = ours.heads != "shared" if ours else len(set(labels)) > 1
        if isinstance(model, PlainModel):
            shared_head = shared_head and not model.is_multi_head
        elif collator_of(benchmark):
            raise UserError("a transformers model makes its own batches. Move collate_fn's work into the transforms.")
        self._shared_head = shared_head = shared_head or not self._has_task_ids
        self._heads = [SHARED_HEAD if shared_head else str(label) for label in labels]

    def task_sequence(self, train: Mapping[str, Any] = MappingProxyType({})) -> TaskSequence:
        """`train` is a strategy's own `train(…)`, which overrides everything."""
        tasks = [
            self._task(splits, _describe(splits, number), head, train)
            for number, (splits, head) in enumerate(zip(self._tasks, self._heads, strict=True))
        ]
        probes = [
            self._task(splits, splits["test"].description, None if "train" in splits else SHARED_HEAD, train)
            for splits in self._probes
        ]
        references = []
        for splits in self._references:
            about = splits["train"].description
            references.append(self._task(splits, about, f"reference {digest(about.name)}", train, reference=True))
        return TaskSequence(tasks, probes, references)

    @property
    def options(self) -> Mapping[str, Mapping[str, Any]]:
        """The options that an independent task gives the strategies."""
        return _describe(self._tasks[0], 0).options if self._tasks else {}

    def pretraining(self) -> list[Task]:
        """No strategy has a hand in these."""
        return [
            self._task(splits, splits["train"].description, SHARED_HEAD if self._shared_head else str(number), {})
            for number, splits in enumerate(self._pretraining)
        ]

    def _task(
        self,
        splits: Mapping[str, Any],
        about: Description,
        head: str | None,
        train: Mapping[str, Any],
        *,
        reference: bool = False,
    ) -> Task:
        settings = TrainSettings(**{**about.train, **self._train, **train})
        labelled = [
            splits[split] for split in (["train"] if "train" in splits else ["test", "leaked"]) if split in splits
        ]
        numbers = set().union(*map(classes_of, labelled)) if about.classes else set()
        classes = [label for number, label in about.classes.items() if number in numbers]
        labels, head = tuple(about.class_prompts or classes or about.labels), about.kind.head_name(about.name, head)
        task = Task(about.name, about.kind, head, labels, settings, about.metrics, about.kind.decoding)
        task.class_prompts = tuple(about.class_prompts.values())
        task.has_task_id, task.is_reference, task.prompt = self._has_task_ids, reference, about.prompt
        task.fixed_inputs, task.transform, task.white_levels = self.is_ours, about.transform, about.white_levels
        task.test_inputs, task.kind_keys, task.source = about.test_inputs, about.kind_keys, about.source
        if self.is_ours and "train" in splits:
            task.training_inputs = splits["train"].description.training_inputs
        if "test" in splits:
            dataset = splits["test"].dataset
            task.originals = _Inputs(dataset.eval() if hasattr(dataset, "eval") else dataset)
        for split, experience in splits.items():
            key = ((about.name, split) if self.is_ours else id(experience), settings.max_length, settings.chat)
            if key not in self._encoded:
                with within(about.name):
                    own = getattr(experience, "description", about)
                    if isinstance(experience, Part):
                        own = replace(own, ids=[f"{split}:{position}" for position in experience.positions])
                    self._encoded[key] = self._encode(task, experience.dataset, own, split)
            inputs, targets, ids, task.fingerprints[split] = self._encoded[key]
            setattr(task, split, task.examples(inputs, targets, ids))
        return task

    def _encode(
        self, task: Task, dataset: Any, about: Description, split: str
    ) -> tuple[Sequence[Any], Sequence[Any], Sequence[str], str]:
        if hasattr(dataset, "train"):  # a standard data set has separate transforms for training and scoring
            dataset = dataset.train() if split == "train" else dataset.eval()
        if about.targets is not None:
            targets = list(about.targets)
        else:
            targets = [about.classes[int(y)] if about.classes else float(y) for y in targets_of(dataset)]
        with RngStream("reading").active():  # random augmentation must hash the same each time
            inputs = task.kind.encode(self._model, task, _Inputs(dataset), targets) if targets else []
            content = about.inputs_fingerprint or digest_each(map(_hashable, inputs))
        ids = about.ids or [f"{split}:{index}" for index in range(len(targets))]
        return inputs, task.kind.scored_targets(inputs, targets), ids, digest(content, targets, task.class_prompts)


def _hashable(encoded: Any) -> bytes | torch.Tensor:
    if not isinstance(encoded, Encoded):
        return torch.as_tensor(getattr(encoded, "pixels", encoded))
    values = (value for sequence in encoded.sequences for value in stored_parts(sequence).values())
    parts = [value.tobytes() if isinstance(value, np.ndarray) else b"%d" % value for value in values]
    parts += [encoded.corpus.fingerprint.encode()] if encoded.corpus else []
    return b"".join([repr(([*map(len, parts)], getattr(encoded.original, "choices", ()))).encode(), *parts])


def _grouped(streams: Mapping[str, list[Any]], prefix: str) -> list[dict[str, Any]]:
    """Our experiences, by the task that they belong to."""
    tasks: dict[str, dict[str, Any]] = {}
    for split in ("test", "train", "validation", "leaked"):
        for experience in streams.get(prefix + split, []):
            tasks.setdefault(experience.description.name, {})[split] = experience
    return list(tasks.values())


def _describe(splits: Mapping[str, Any], number: int) -> Description:
    if hasattr(splits["test"], "description"):
        return splits["test"].description
    if is_regression(splits["train"]):
        return Description(f"experience-{number}", KINDS["text-regression"], (METRICS["mse"],))
    classes = sorted(set().union(*map(classes_of, splits.values())))
    labels = {class_number: str(class_number) for class_number in classes}
    return Description(f"experience-{number}", KINDS["image-classification"], (METRICS["accuracy"],), labels)

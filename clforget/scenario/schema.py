"""The keys of a scenario file."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, PrivateAttr, model_validator

from clforget.errors import UserError
from clforget.scenario.task_schema import AuditedConfig, ProbeConfig, ReferenceConfig, RepairedConfig, TaskConfig
from clforget.scenario.validators import Name, Names, Section, Train, one_of
from clforget.utils.extras import require

DIAGNOSTICS = ("layers", "agreement", "geometry", "tsne")
Diagnostic = Annotated[str, one_of("diagnostic", *DIAGNOSTICS)]


def _all_or_some(value: Any) -> Any:
    switch = {"true": DIAGNOSTICS, "all": DIAGNOSTICS, "false": ()}
    return value if isinstance(value, list | tuple) else switch.get(str(value).lower(), [value])


def _with_bit(value: Any) -> Any:
    return f"{value}bit" if str(value).isdecimal() else value


class ModelConfig(Section):
    id: Name
    revision: str | None = None
    dtype: Literal["float32", "bfloat16"] = "float32"
    quantize: Annotated[str, one_of("quantization", "4bit", "8bit"), BeforeValidator(_with_bit)] | None = None
    precision: Annotated[str, one_of("precision", "auto", "fp32", "bf16", "fp16")] = "auto"
    image_size: PositiveInt | None = None
    #: What a new head reads of a text: what transformers' classifier does, or the model's sentence embedding.
    pooling: Annotated[str, one_of("pooling", "classifier", "sentence")] = "classifier"
    #: Whether a shared head starts from the classifier that the model came with.
    head: Annotated[str, one_of("head", "keep", "new")] = "keep"

    @model_validator(mode="after")
    def _quantized_in_bf16(self) -> Self:
        if self.quantize:
            require("quantize")
            self.dtype = self.dtype if "dtype" in self.model_fields_set else "bfloat16"
        return self


class Scenario(Section):
    name: Name
    model: Annotated[ModelConfig, BeforeValidator(lambda model: {"id": model} if isinstance(model, str) else model)]
    heads: Annotated[str, one_of("kind of heads", "per-task", "shared")] = "per-task"
    train: Train = {}
    #: Already merged into the tasks and probes when a scenario is validated.
    defaults: dict[str, Any] = {}
    tasks: list[TaskConfig] = Field(min_length=1)
    probes: list[ProbeConfig] = []
    references: list[ReferenceConfig] = []
    pretraining: list[TaskConfig] = []
    orders: dict[Name, Names] = {}
    independent: bool = False
    probe_others: bool = False
    diagnostics: Annotated[list[Diagnostic], BeforeValidator(_all_or_some)] = []
    strategies: Names = ["naive"]
    #: Where examples' texts and images may be written.
    examples: Annotated[str, one_of("place for examples", "folder", "mlflow", "none")] = "folder"

    _file: Path | None = PrivateAttr(None)

    @property
    def folder(self) -> Path:
        """What the scenario's own paths are relative to."""
        return self._file.parent if self._file else Path()

    @property
    def origin(self) -> str:
        return str(self._file or self.name)

    @property
    def model_source(self) -> str:
        """A folder beside the scenario file if there is one, and otherwise the id as written."""
        folder = self.folder / Path(self.model.id).expanduser()
        return str(folder) if folder.is_dir() else self.model.id

    @property
    def entries(self) -> list[TaskConfig]:
        return [*self.pretraining, *self.tasks, *self.probes, *self.references]

    @property
    def modality(self) -> str:
        return self.entries[0].task_kind.modality

    @property
    def labels_tokens(self) -> bool:
        """Whether the head that the model came with is wanted for tokens, and not for whole texts."""
        golden = [probe for probe in self.probes if probe.head == "model"]
        return any(task.task_kind.labels_tokens for task in [*self.pretraining, *self.tasks, *golden])

    @model_validator(mode="after")
    def _one_modality(self) -> Self:
        if not self.entries:
            raise UserError("there is nothing to score. Add probes or tasks.")
        for task in self.entries:
            if task.task_kind.modality != self.modality:
                raise UserError(f"{self.entries[0].name} and {task.name} mix texts and images; a model reads one.")
            if self.modality == "image" and self.model.pooling == "sentence":
                raise UserError("pooling: sentence is for texts, and this scenario has images. Remove it from model.")
            if self.modality == "text" and {**self.train, **task.train}.get("augment"):
                raise UserError("augment crops and mirrors images, and this scenario has texts. Remove it from train.")
        return self

    @model_validator(mode="after")
    def _can_be_trained(self) -> Self:
        golden = [probe for probe in self.probes if probe.head == "model" and not probe.uses_pretrained_head]
        if golden and self.heads != "shared":
            raise UserError(f"probe {golden[0].name} scores the shared head, so it needs heads: shared.")
        sharing = {task.kind for task in [*self.pretraining, *self.tasks, *golden] if not task.uses_pretrained_head}
        if self.heads == "shared" and len(sharing) > 1:
            raise UserError(f"{' and '.join(sorted(sharing))} cannot share a head. Use heads: per-task.")
        if not self.independent and any(task.options for task in self.tasks):
            raise UserError("a strategy keeps its options through a sequence, so a task's need independent: true.")
        if self.model.quantize and self.pretraining:
            raise UserError("pretraining changes all weights, and quantized ones cannot train. Remove one of the two.")
        if self.independent and self.orders:
            raise UserError("independent makes each task an order of its own. Remove it, or remove orders.")
        return self


class AuditScenario(Scenario):
    """Nothing trains, so a task needs only its test rows, and probes alone will do."""

    tasks: list[AuditedConfig] = []  # type: ignore[assignment]

    @model_validator(mode="after")
    def _can_be_trained(self) -> Self:
        return self


class RepairScenario(AuditScenario):
    tasks: list[RepairedConfig] = Field(min_length=1)  # type: ignore[assignment]

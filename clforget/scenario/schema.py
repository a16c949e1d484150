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
    #: A hub id or a folder, with a whole model or a PEFT adapter.
    id: Name
    #: Its revision on the hub.
    revision: str | None = None
    #: How frozen weights are stored: `float32`, or `bfloat16`, the default with `quantize`. Those that train are fp32.
    dtype: Literal["float32", "bfloat16"] = "float32"
    #: `4bit` (NF4) or `8bit`, for the frozen linear layers.
    quantize: Annotated[str, one_of("quantization", "4bit", "8bit"), BeforeValidator(_with_bit)] | None = None
    #: The arithmetic: `auto`, `fp32`, `bf16` or `fp16`.
    precision: Annotated[str, one_of("precision", "auto", "fp32", "bf16", "fp16")] = "auto"
    #: The model's processor makes squares of this size.
    image_size: PositiveInt | None = None
    #: A new head reads what transformers' `classifier` does, or the model's `sentence` embedding.
    pooling: Annotated[str, one_of("pooling", "classifier", "sentence")] = "classifier"
    #: A shared head starts from the classifier that the model came with (`keep`), or empty (`new`).
    head: Annotated[str, one_of("head", "keep", "new")] = "keep"

    @model_validator(mode="after")
    def _quantized_in_bf16(self) -> Self:
        if self.quantize:
            require("quantize")
            self.dtype = self.dtype if "dtype" in self.model_fields_set else "bfloat16"
        return self


class Scenario(Section):
    #: Names the MLflow experiment and the folder under `runs/`. By default it is the file's name.
    name: Name
    #: A hub id or a folder, or the keys of the next table.
    model: Annotated[ModelConfig, BeforeValidator(lambda model: {"id": model} if isinstance(model, str) else model)]
    #: `per-task`, or `shared`: one head, which is not told the task at test time.
    heads: Annotated[str, one_of("kind of heads", "per-task", "shared")] = "per-task"
    #: The training settings.
    train: Train = {}
    #: Keys that all tasks and probes share. `data`, `limit`, `train`, `generate` and `where` merge key by key.
    defaults: dict[str, Any] = {}
    #: They are trained in this order.
    tasks: list[TaskConfig] = Field(min_length=1)
    #: They are scored and never trained on, to show what the model knew when it came.
    probes: list[ProbeConfig] = []
    #: Data, written like tasks, that a strategy's `protect` may read. They are never scored.
    references: list[ReferenceConfig] = []
    #: Tasks that are trained first, once, plainly and with seed 0. The result counts as the base model.
    pretraining: list[TaskConfig] = []
    #: `{name: [task, …]}`. Each order is run with every strategy and seed.
    orders: dict[Name, Names] = {}
    #: Train each task alone, from the base model.
    independent: bool = False
    #: The tasks that an order or an independent run leaves out are its probes.
    probe_others: bool = False
    #: Any of `layers`, `agreement`, `geometry` and `tsne`, or `all`.
    diagnostics: Annotated[list[Diagnostic], BeforeValidator(_all_or_some)] = []
    #: Inside `[…]`, quote one that contains a comma.
    strategies: Names = ["naive"]
    #: Where examples' texts and images may be written: the results `folder`, `mlflow` too, or `none`.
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

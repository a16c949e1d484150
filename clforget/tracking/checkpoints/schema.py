"""What `checkpoint.json` holds. These keys are the stored format, so none is renamed along with the code."""

from typing import Any, TypedDict


class TaskInfo(TypedDict):
    """A task without its rows, from which its model is rebuilt when the files are gone."""

    name: str
    kind: str
    kind_keys: dict[str, Any]
    metric: str
    head: str | None
    labels: list[str]
    class_prompts: list[str]
    has_task_id: bool
    #: By the keys of `train`.
    settings: dict[str, Any]
    mean_target_tokens: float | None
    white_levels: dict[str, int]
    #: The hash of its training rows.
    rows: str


class TrainingInfo(TypedDict):
    """See `TaskRecord`."""

    losses: list[dict[str, float]]
    examples_seen: int
    seconds: float
    trainable_parameters: int
    state_bytes: int
    reshaped: bool
    validation: list[float]
    peak_bytes: int
    learning_rates: dict[str, list[float]]


class CheckpointInfo(TypedDict):
    """All that it takes to rebuild the model at the end of a task, besides the base model and the tensors."""

    model: str
    model_fingerprint: str
    #: The key of the checkpoint at which pretraining ended.
    pretraining: str | None
    new_head: bool
    #: The name of the copy of the base model's small files.
    base_files: str | None
    #: The version of the defaults that its folder began with.
    defaults: int
    strategy: str
    #: Both by strategy.
    options: dict[str, dict[str, Any]]
    origins: dict[str, str]
    #: The strategies without which the model cannot be rebuilt.
    shaping: list[str]
    keeps_examples: bool
    export_obstacle: str | None
    #: A few outputs of a model that a plugin shapes.
    outputs: dict[str, Any] | None
    seed: int
    task: TaskInfo
    #: The task's prompt and decoding.
    asking: dict[str, Any] | None
    transform: str
    #: Whether validation rows were held out for tuning.
    held_out: bool
    #: The number of tasks learnt, and the key of the checkpoint before it.
    position: int
    previous: str
    record: TrainingInfo

"""`results.json`, and the predictions beside it."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from clforget.errors import Damaged, UserError, unknown, within
from clforget.migrations import upgraded_run
from clforget.tasks.task import SHARED_HEAD
from clforget.tracking.atomic_io import read_json, replacing, write_json
from clforget.tracking.ownership import note_plots_of_format_1, writing_ours
from clforget.utils.call_syntax import parse_calls

FORMAT = 2
FILE = "results.json"
PLOT = "retention.png"
REPORT = ("report.html", "table.tex", "table.csv", "retention.pdf")


@dataclass
class RunResult:
    """One strategy, seed and order."""

    #: The text as it was written or, after tuning, that of the best trial.
    strategy: str
    seed: int
    order: list[str]
    order_name: str
    #: All that the text resolved to.
    options: dict[str, Any]
    device: str
    precision: str
    #: After tuning, the text as it was written.
    tuned_from: str | None = None
    #: A hash of all that its results depend on.
    key: str = ""
    mlflow_run_id: str = ""
    #: Those that the latest command trained, and did not find done.
    trained_tasks: list[str] = field(default_factory=list)
    #: `scores[name][i]` is the unrounded score after `i` tasks, or None.
    scores: dict[str, list[float | None]] = field(default_factory=dict)
    #: The same for each of a task's metrics.
    scores_by_metric: dict[str, dict[str, list[float | None]]] = field(default_factory=dict)
    #: The scores on validation rows, after the last task.
    validation_scores: dict[str, float | None] = field(default_factory=dict)
    #: The retention metrics.
    metrics: dict[str, float | None] = field(default_factory=dict)
    #: In generation, eight examples' `id`, `prompt`, `references` and `outputs` after each number of tasks.
    samples: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    #: Series like `scores`.
    diagnostics: dict[str, list[float | None]] = field(default_factory=dict)
    #: Each layer's diagnostics at the end.
    layers: dict[str, dict[str, float]] = field(default_factory=dict)
    #: The heads are not counted.
    trainable_parameters: int = 0
    #: What the strategies' state holds at the end, without the base model and adapters. For `joint` it is the data.
    state_bytes: int = 0
    examples_seen: int = 0
    #: The model and the strategies' state, plus the most that training a task added. On a CPU it varies between runs.
    peak_bytes: int = 0
    #: Over the whole run, whenever the work was done, with the strategies' own passes.
    train_seconds: float = 0.0
    eval_seconds: float = 0.0
    checkpoints: list[str] = field(default_factory=list)
    #: The path of its predictions in the results folder.
    predictions: str = ""
    evidence: str = ""
    #: With one head: the accuracy over all test rows of the classes seen so far, after each number of tasks.
    seen_accuracy: list[float | None] = field(default_factory=list)
    #: The peak rates that were in effect, for "backbone" (its own weights), "adapter" and "head".
    learning_rates: dict[str, list[float]] = field(default_factory=dict)
    #: False if it protects earlier tasks or a reference, and had neither. None if it protects neither anyway.
    protected: bool | None = None
    keeps_examples: bool = False
    #: Why `export` would refuse it, if it would.
    export_obstacle: str | None = None
    #: Where each of its strategies came from: "built in", a package or a file.
    origins: dict[str, str] = field(default_factory=dict)
    #: The plugin files that `export` must be given.
    export_plugins: list[str] = field(default_factory=list)
    #: A hash of the model and the tasks that it was run on, whatever the strategy and the seed.
    scenario_key: str = ""
    #: Whether it trained on all tasks' rows together, which the other strategies may not.
    is_upper_bound: bool = False


@dataclass
class Results:
    """What `clforget.run` returns: the content of `results.json`, and the folder that it is in."""

    scenario: str
    model: str
    tasks: list[str]
    probes: list[str]
    #: The metric that is each task's and probe's score.
    score_metrics: dict[str, str]
    #: Each metric's scale, so that a plugin's can be shown without the plugin.
    scales: dict[str, str]
    runs: list[RunResult]
    folder: Path
    #: Where the model came from, unless it was an `nn.Module`.
    source: dict[str, Any] | None = None
    #: The hash of each plugin file, by its path.
    plugin_files: dict[str, str] = field(default_factory=dict)
    #: For each task that is asked in words: how, and how its answers were decoded.
    asking: dict[str, dict[str, Any]] = field(default_factory=dict)
    plots: list[str] = field(default_factory=list)
    #: More than there are `runs`, if the command did not finish.
    planned_runs: int = 0
    #: The `strategy`, `seed`, `order_name` and `cause` of each run that failed.
    failed: list[dict[str, Any]] = field(default_factory=list)

    #: For each task and probe: the counts of `test` and `leaked` rows, the share of texts `cut` by split, its `head`,
    #: its `labels` and its `source`. Format 1 has none.
    data: dict[str, dict[str, Any]] = field(default_factory=dict)
    #: Where examples' texts may be written: "folder", "mlflow" or "none".
    examples: str = "folder"
    #: Whether the seed also drew the model's starting weights.
    seeded_model: bool = False
    #: Hashes of the scenario's file and of its tasks' data. Two commands that share none ran different scenarios.
    identity: list[str] = field(default_factory=list)
    #: The file in `folder` that lists these runs. Runs that later ones superseded are in `results-N.json`.
    file: str = FILE

    @property
    def independent(self) -> bool:
        """Whether several tasks were each trained alone."""
        return len(self.tasks) > 1 and all(len(run.order) == 1 for run in self.runs)

    def shares_head(self, task: str) -> bool:
        """Whether the task is answered by the one head that all tasks share."""
        return self.data.get(task, {}).get("head") == SHARED_HEAD

    @classmethod
    def load(cls, folder: str | Path) -> "Results":
        """`folder` may also be one of its files, such as `results-1.json`."""
        file = Path(folder) if Path(folder).is_file() else Path(folder) / FILE
        if not file.exists():
            raise UserError(f"{folder} has no {FILE}. Give the folder that clforget run wrote to, such as runs/NAME.")
        content = read_json(file, FORMAT)
        try:
            runs = [RunResult(**upgraded_run(run)) for run in content["runs"]]
            return cls(**{**content, "runs": runs}, folder=file.parent, file=file.name)
        except (TypeError, KeyError) as error:
            raise Damaged(f"{file} is damaged ({error}). The same command writes it again.") from None

    def select(self, strategy: str) -> list[RunResult]:
        """The runs of a strategy, however its text is spaced and quoted, or by the text that it was tuned from."""
        texts = list(dict.fromkeys(run.strategy for run in self.runs))
        with within(f"strategy {strategy[:200]!r}"):
            alike = [text for text in texts if parse_calls(text) == parse_calls(strategy)]
        tuned = [run for run in self.runs if run.tuned_from and parse_calls(run.tuned_from) == parse_calls(strategy)]
        if not alike and len(alike := list(dict.fromkeys(run.strategy for run in tuned))) > 1:
            raise UserError(f"{strategy} was tuned several times. Choose among {', '.join(alike)}.")
        if not alike:
            aside = ", ".join(
                sorted(str(file) for file in self.folder.glob("results-*.json") if file.name != self.file)
            )
            hint = f" Runs that no longer fit the scenario are in {aside}. Give such a file in place of the folder."
            raise UserError(f"{self.folder / self.file}: {unknown('strategy', strategy, texts)}{hint * bool(aside)}")
        return [run for run in self.runs if run.strategy == (strategy if strategy in alike else alike[0])]

    def save(self) -> Path:
        content = {key: value for key, value in asdict(self).items() if key not in ("folder", "file")}
        note_plots_of_format_1(self.folder)
        with writing_ours(self.folder, [self.file]):
            write_json(self.folder / self.file, FORMAT, content, indent=1, durable=True)
        return self.folder / self.file


def write_predictions(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    with replacing(path) as temporary, temporary.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(json.dumps({"format": FORMAT, **row}, ensure_ascii=False) + "\n" for row in rows)

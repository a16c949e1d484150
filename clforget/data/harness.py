"""A task or a group of lm-evaluation-harness: its examples, its metrics, and a model's scores on each example."""

import copy
import io
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, redirect_stderr
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

from clforget.data.table import Table
from clforget.errors import Diverged, UserError, first_line, unknown
from clforget.utils import hub
from clforget.utils.hashing import digest
from clforget.utils.logs import errors_only
from clforget.utils.rng import seeded

#: lm-eval's own defaults.
SEED, FEWSHOT_SEED = 0, 1234
NO_FILTER = "none"
#: Beside an example's values, the task that it is from.
TASK = "lm-eval task"


class Score(NamedTuple):
    aggregate: Callable[[list[Any]], float]
    higher_is_better: bool
    weight_by_size: bool = True


class Harness:
    """`source` is the name of one of lm-eval's tasks or groups, or a YAML file that describes a task."""

    def __init__(self, source: str, folder: Path, *, fewshot: int | None, chat_template: bool) -> None:
        self._source, self._chat_template = source, chat_template
        with _quiet():
            loaded = _load(source, folder)
        self._tasks, group = loaded["tasks"], loaded["groups"].get(source)
        #: The metrics in which each of a group's tasks counts the same, whatever its size.
        self._unweighted = {
            own.metric for own in (group and group.aggregate_metric_list) or () if not own.weight_by_size
        }
        for name, task in self._tasks.items():
            if getattr(task, "UNSAFE_CODE", False) or getattr(task, "MULTIMODAL", False):
                raise UserError(f"{name} runs the code that a model writes, or needs more than text. No probe does.")
            own = task.get_config("num_fewshot")
            # As in lm-eval, a task that asks for no examples gets none.
            task.set_config("num_fewshot", own if own == 0 else own or 0 if fewshot is None else fewshot)
        self.fewshot: int = max(task.get_config("num_fewshot") for task in self._tasks.values())
        #: All that the scores depend on, besides the model and the examples.
        self.key = digest(version("lm-eval"), chat_template, list(map(_settings_of, self._tasks.values())))

    @property
    def scores(self) -> dict[str, Score]:
        """Those that all of its tasks have, in lm-eval's order."""
        first, *others = map(_scores_of, self._tasks.values())
        return {
            name: score._replace(weight_by_size=name.partition(".")[0] not in self._unweighted)
            for name, score in first.items()
            if all(name in other for other in others)
        }

    def tables(self, test: int | None, validation: int | None) -> dict[str, Table]:
        """The first `test` examples of each task, as under lm-eval's `--limit`, and the next `validation`."""
        rows: dict[str, dict[Any, tuple[str, str]]] = defaultdict(dict)
        for name, task in self._tasks.items():
            examples = task.eval_docs
            end = min(test or len(examples), len(examples) - (validation or 0))
            if end < 1:
                raise UserError(f"limit.validation takes all {len(examples)} examples of {name}. Lower it.")
            for number in range(end + (validation or 0)):
                rows["test" if number < end else "validation"][f"{name}/{number}"] = _row(task, examples[number])
        return {
            split: Table(
                self._source, dict(zip(("text", "label"), zip(*own.values(), strict=True), strict=True)), list(own)
            )
            for split, own in rows.items()
        }

    def evaluate(self, places: Sequence[str], model: Any, tokenizer: Any, **options: Any) -> list[dict[str, Any]]:
        """For the example at each of the tables' `places`, its value under each score. `options` are `HFLM`'s."""
        from lm_eval import evaluate
        from lm_eval.models.huggingface import HFLM

        numbers = defaultdict(list)
        for name, _, number in (place.rpartition("/") for place in places):
            numbers[name].append(int(number))
            self._tasks[name].set_fewshot_seed(FEWSHOT_SEED)
        # HFLM would tie the model's weights, and so replace a head such as Flan-T5's with the embeddings.
        with _quiet(), seeded(SEED), patch.object(model, "tie_weights"):
            logged = evaluate(
                HFLM(model, tokenizer=copy.deepcopy(tokenizer), **options),  # it would give ours a padding token
                {"tasks": {name: self._tasks[name] for name in numbers}},
                samples={name: sorted(own) for name, own in numbers.items()},
                bootstrap_iters=0,
                apply_chat_template=self._chat_template,
                fewshot_as_multiturn=self._chat_template,
            )["samples"]
        values: dict[str, dict[str, Any]] = defaultdict(dict)
        for name, samples in logged.items():
            for sample in samples:
                values[f"{name}/{sample['doc_id']}"] |= {
                    _named(m, sample["filter"]): sample[m] for m in sample["metrics"]
                }
        try:
            return json.loads(
                json.dumps(
                    [{TASK: place.rpartition("/")[0], **values[place]} for place in places],
                    default=_plain,
                    allow_nan=False,
                )
            )
        except ValueError:
            raise Diverged("training diverged: lm-eval's scores are not finite. Lower the learning rate.") from None


def _load(source: str, folder: Path) -> Mapping[str, Any]:
    file = folder / Path(source).expanduser()
    is_file = file.suffix.lower() in (".yaml", ".yml")
    if is_file and not file.is_file():
        raise UserError(f"there is no file {file}.")
    manager = _manager(with_own_tasks=not is_file)
    if not is_file and source not in manager.all_tasks:
        raise unknown("lm-eval task", source, manager.all_tasks)
    with nullcontext("") if is_file else hub.reaching() as unreachable:
        try:
            return manager.load(str(file) if is_file else source)
        except Exception as error:  # a task runs code of its own, and may raise anything
            remedy = f" If its data is not in the cache: {unreachable}." if unreachable else ""
            raise UserError(f"lm-eval cannot load {source}: {first_line(error)}{remedy}") from error


@cache
def _manager(*, with_own_tasks: bool) -> Any:
    """Listing lm-eval's own tasks takes seconds."""
    from lm_eval.tasks import TaskManager

    return TaskManager(include_defaults=with_own_tasks)


def _settings_of(task: Any) -> str:
    """With the data, since a row holds neither an example's choices nor its few-shot examples."""
    settings = re.sub(r" at 0x[0-9a-fA-F]+", "", repr(task.dump_config() | {"metadata": None}))  # functions' addresses
    return digest(settings, [getattr(split, "_fingerprint", None) for split in task.dataset.values()])


def _scores_of(task: Any) -> dict[str, Score]:
    filters = [own["name"] for own in task.get_config("filter_list") or ()] or [NO_FILTER]
    return {
        _named(metric, name): Score(aggregate, task.higher_is_better().get(metric) is not False)
        for metric, aggregate in task.aggregation().items()
        for name in filters
    }


def _named(metric: str, filter_name: str) -> str:
    return metric if filter_name == NO_FILTER else f"{metric}.{filter_name}"


def _row(task: Any, example: Mapping[str, Any]) -> tuple[str, str]:
    """Some tasks have a number or nothing as their text, which would make all of their examples one."""
    text = task.doc_to_text(example)
    whole = json.dumps(example, ensure_ascii=False, default=str)
    return text if isinstance(text, str) and text.strip() else whole, str(task.doc_to_target(example))


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


@contextmanager
def _quiet() -> Iterator[None]:
    """It draws progress bars, and warns of a model that is already loaded."""
    with errors_only("lm_eval"), redirect_stderr(io.StringIO()):
        yield

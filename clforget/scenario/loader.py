"""Finding and reading a scenario file."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import yaml
from pydantic import ValidationError

from clforget.data.cells import HALF_A_CHARACTER
from clforget.data.readers.encoding import read_text
from clforget.errors import UserError, unknown, within
from clforget.plugin_system.registry import Registry
from clforget.scenario.bundled import bundled
from clforget.scenario.data_schema import NAMED_SOURCES
from clforget.scenario.schema import Scenario
from clforget.scenario.task_schema import TaskConfig, from_torchmetrics, kinds_with_key

MOST_PROBLEMS_SHOWN = 5
ScenarioSource = str | Path | Mapping[str, Any]

LARGEST_FILE = 2**20
MOST_VALUES, DEEPEST = 100_000, 20
MOST_ENTRIES = 2000
TOO_LARGE = f"a scenario holds at most {MOST_VALUES:,} values, nested {DEEPEST} deep, aliases included."


class _Loader(yaml.SafeLoader):
    """Leaves scalars as text for pydantic to convert, so that the labels `no` and `007` stay what they are."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = self._values = 0
        self._sizes: dict[int, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Counts as it reads, and an alias for all that it stands for, since building that may take for ever."""
        is_alias, before = self.check_event(yaml.AliasEvent), self._values
        self._depth += 1
        if self._depth > DEEPEST + 1:
            raise UserError(TOO_LARGE)
        node = super().compose_node(parent, index)
        self._depth -= 1
        # An alias has no size yet if it is inside what it stands for.
        self._values += self._sizes.get(id(node), 3 * MOST_VALUES) if is_alias else 1
        self._sizes.setdefault(id(node), self._values - before)
        if self._values > 2 * MOST_VALUES:  # here keys count too
            raise UserError(TOO_LARGE)
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise UserError(f"line {key.start_mark.line + 1}: {key.value!r} is there twice. Keep one.")
            seen.add(str(key.value))
        return node


def load_scenario(
    source: str | Path | Mapping[str, Any],
    overrides: Mapping[str, Any] | None = None,
    known: Registry | None = None,
    schema: type[Scenario] = Scenario,
) -> Scenario:
    """`source` is a path, a bundled name, or the keys themselves. `overrides` go by dotted path."""
    known = known or Registry(installed=False)
    file = None if isinstance(source, Mapping) else _locate(source)
    with within(file or "scenario"):
        written = source if file is None else parse_yaml(_text(file))
        if not isinstance(written, Mapping):
            raise UserError("a scenario is a mapping with the keys model and tasks.")
        keys = _unaliased(written)
        keys["name"] = keys.get("name") or (file.stem if file else "scenario")
        for path, value in (overrides or {}).items():
            with within(f"cannot set {path}"):
                _assign(keys, path.split("."), value)
        try:
            scenario = schema.model_validate(_with_defaults(keys, known), context=known)
        except ValidationError as error:
            raise UserError(_explain(error)) from None
    scenario._file = file
    return scenario


def parse_yaml(text: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        above = text.split("\n")[max(0, line - 2) : line]
        odd = [name for sign, name in (("\t", "tab"), ("\xa0", "no-break space")) if any(sign in own for own in above)]
        advice = f" Write plain spaces in place of the {odd[0]}." if odd else ""
        raise UserError(f"line {line} is not valid YAML: {error.problem}.{advice}") from None
    except UserError:
        raise
    except (yaml.YAMLError, ValueError, LookupError, AttributeError):  # the last few from tags, as in `!!int a`
        raise UserError("this is not valid YAML.") from None


def _locate(source: str | Path) -> Path:
    path = Path(source).expanduser()
    if path.is_file():
        return path
    if str(source) in bundled():
        return bundled()[str(source)]
    raise unknown("scenario", str(source), [*bundled(), *map(str, sorted(path.parent.glob("*.y*ml")))])


def _text(file: Path) -> str:
    if file.stat().st_size > LARGEST_FILE:
        raise UserError("a scenario file holds at most 1 MiB. Is this a data file?")
    return read_text(file)


def _unaliased(written: Mapping[str, Any]) -> dict[str, Any]:
    """A copy in which no two places are one object, so that an override changes only the place it names."""
    values = 0

    def visit(value: Any, depth: int) -> Any:
        nonlocal values
        values += 1
        if values > MOST_VALUES or depth > DEEPEST:
            raise UserError(TOO_LARGE)
        if isinstance(value, str) and ("\0" in value or HALF_A_CHARACTER.search(value)):
            raise UserError(f"{value!r:.80} holds a zero byte or half of a character.")
        if isinstance(value, Mapping):
            return {key: visit(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [visit(item, depth + 1) for item in value]
        return str(value) if isinstance(value, Path) else value

    return visit(written, 0)


def _assign(container: Any, path: list[str], value: Any) -> None:
    key: Any = path[0]
    if isinstance(container, list):
        names = [str(item.get("name")) if isinstance(item, dict) else "" for item in container]
        if key not in names and not (key.isdecimal() and int(key) < len(container)):
            raise unknown("entry", key, filter(None, names))
        key = names.index(key) if key in names else int(key)
    elif not isinstance(container, dict):
        raise UserError(f"{container!r} has no keys.")
    if len(path) == 1:
        container[key] = value
        return
    if isinstance(container, dict) and container.get(key) is None:
        container[key] = {}
    elif key == "model" and isinstance(container[key], str):
        container[key] = {"id": container[key]}
    _assign(container[key], path[1:], value)


def _with_defaults(keys: dict[str, Any], known: Registry) -> dict[str, Any]:
    defaults = keys.get("defaults") or {}
    if not isinstance(defaults, dict):
        return keys
    for key in defaults:
        if key not in (valid := TaskConfig.valid_keys(known)):
            raise UserError(f"defaults: {unknown('key', key, valid)}")
    groups = {group: keys.get(group) for group in ("tasks", "probes", "references", "pretraining")}
    if sum(len(entries) for entries in groups.values() if isinstance(entries, list)) > MOST_ENTRIES:
        raise UserError(f"a scenario lists at most {MOST_ENTRIES:,} tasks, probes and references.")
    for group, entries in groups.items():
        for index, entry in enumerate(entries if isinstance(entries, list) else []):
            if isinstance(entry, dict):
                if isinstance(entry.get("data"), dict) and "lm_eval" in entry["data"]:
                    entry = {"kind": "lm-eval", **entry}
                name = f"{group.removesuffix('s')}-{index + 1}"
                keys[group][index] = {"name": name, **_merge(_defaults_for(entry, group, defaults, known), entry)}
    return keys


def _defaults_for(entry: dict[str, Any], group: str, defaults: dict[str, Any], known: Registry) -> dict[str, Any]:
    """Only tasks are cut, and an entry with its own kind takes nothing that belongs to other kinds."""
    left_out = {"cut"} if group != "tasks" else set()
    if kind := known.kinds.get(str(entry.get("kind")).lower()):
        left_out |= kinds_with_key(known).keys() - kind.keys
        metrics = defaults.get("metrics")
        written = metrics if isinstance(metrics, list) else [metrics]
        named = [from_torchmetrics(name) or known.metrics.get(str(name).lower()) for name in written]
        if any(metric and metric.form not in kind.forms for metric in named):
            left_out.add("metrics")
    if kind := kind or known.kinds.get(str(defaults.get("kind")).lower()):
        left_out |= kind.keys_not_inherited(defaults, entry)
    return {key: value for key, value in defaults.items() if key not in left_out}


def _merge(defaults: dict[str, Any], entry: dict[str, Any]) -> dict[str, Any]:
    merged = {**copy.deepcopy(defaults), **entry}
    for key in ("data", "limit", "train", "generate", "where"):
        general, own = defaults.get(key), entry.get(key)
        if isinstance(general, dict) and isinstance(own, dict):
            if key == "data" and "options" in general and "options" in own:
                own = {**own, "options": _both(general["options"], own["options"])}
            # One data set's config and split names mean nothing in another.
            named = [source for source in NAMED_SOURCES if source in own]
            other_source = key == "data" and named and general.keys() & NAMED_SOURCES
            if not (other_source and any(general.get(source) != own[source] for source in named)):
                merged[key] = {**general, **own}
    return merged


def _both(general: Any, own: Any) -> Any:
    return {**general, **own} if isinstance(general, dict) and isinstance(own, dict) else own


def _explain(error: ValidationError) -> str:
    lines = []
    for problem in error.errors()[:MOST_PROBLEMS_SHOWN]:
        place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"])
        if problem["type"] == "value_error":
            message = str(problem["ctx"]["error"])
        elif problem["type"] == "missing":
            message = "this key is required."
        elif problem["type"] in ("model_type", "dict_type"):
            message = f"expected keys and values, such as {{key: value}}, not {problem['input']!r:.80}."
        else:
            message = f"{problem['msg']}; found {problem['input']!r:.80}."
        lines.append(f"{place.lstrip('.')}: {message}" if place else message)
    return "\n  ".join(lines)

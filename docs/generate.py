"""Writes the parts of the reference that come from the code: from docstrings, `#:` comments and options."""

import inspect
import re
from collections.abc import Iterable, Iterator
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from types import FunctionType
from typing import Any

import typer

import clforget
from clforget.cli import app
from clforget.hookspecs import StrategyHooks
from clforget.kinds import KINDS
from clforget.plugin_system.registry import Registry
from clforget.scenario.data_schema import DataConfig
from clforget.scenario.schema import ModelConfig, Scenario
from clforget.scenario.task_schema import ProbeConfig, TaskConfig
from clforget.tasks.config import Decoding, TrainSettings
from clforget.tracking.results import RunResult

PAGES = sorted((Path(__file__).parent / "reference").glob("*.md"))
MARKED = re.compile(r"(<!-- generated: (\S+) -->\n).*?(<!-- end of generated -->)", re.DOTALL)


def entries(items: Iterable[tuple[str, str]]) -> str:
    return "\n".join(f"- `{name}`: {prose(' '.join(text.split()))}" for name, text in items)


def prose(text: str) -> str:
    """Outside code, a star or an angle bracket is no markup."""
    return re.sub(r"(`[^`]*`|^ {4}.*)|([*<])", lambda m: m[1] or {"*": r"\*", "<": "&lt;"}[m[2]], text, flags=re.M)


def comments(cls: type) -> dict[str, str]:
    """The `#:` comment over each public attribute that has one."""
    found = re.findall(r"((?:^ +#: .*\n)+) +(?:self\.)?([a-z]\w*)[: ]", inspect.getsource(cls), re.MULTILINE)
    return {name: comment.replace("#:", "") for comment, name in found}


def keys(*schemas: Any) -> str:
    """Every key, so one without a comment is an error."""
    notes = {name: note for schema in schemas for name, note in comments(schema).items()}
    defaults = {name: field.default for name, field in schemas[-1].model_fields.items()}
    shown = {name: f": {value}" for name, value in defaults.items() if value and isinstance(value, str | float)}
    return entries((name + shown.get(name, ""), notes[name]) for name in defaults)


def options(cls: Any, form: str = "{}: {}") -> list[tuple[str, str]]:
    described = (field for field in fields(cls) if "description" in field.metadata)
    return [(form.format(field.name, field.default), field.metadata["description"]) for field in described]


def call(name: str, function: Any) -> str:
    given = [own for own in inspect.signature(function).parameters.values() if own.name != "self"]
    names = [own.name + "=" * (own.default is not own.empty) for own in given]
    if by_name := [position for position, own in enumerate(given) if own.kind is own.KEYWORD_ONLY]:
        names.insert(by_name[0], "*")
    return f"{name}({', '.join(names)})"


def members(cls: type, only: Iterable[str] = ()) -> str:
    """Those that are described."""
    found = {name: (name, note) for name, note in comments(cls).items()}
    for name, member in vars(cls).items():
        if (
            not name.startswith("_")
            and isinstance(member, FunctionType | property | cached_property)
            and member.__doc__
        ):
            found[name] = (call(name, member) if callable(member) else name, member.__doc__)
    return entries(found[name] for name in only or found)


def strategies() -> Iterator[str]:
    explained = {"targets", "lr", "weight_decay", "rank", "dropout", "protect"}  # by the page, once for all
    known: dict[str, Any] = dict(Registry().strategies)
    for name, strategy in sorted(known.items()):
        if strategy.__module__.startswith("clforget_plugins."):
            defaults = ", ".join(f"{field.name}={field.default!r}" for field in fields(strategy))
            yield f"### {name}\n\n`{name}({defaults})`: {inspect.getdoc(strategy)}"
            yield prose(inspect.getdoc(inspect.getmodule(strategy)) or "")
            yield entries((option, text) for option, text in options(strategy, "{}") if option not in explained)


def commands(group: Any, path: str, explained: set[tuple[str, str]]) -> Iterator[str]:
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, f"{path} {name}", explained)
            continue
        flags = [(own.opts[0], own.help) for own in command.params if own.param_type_name == "option"]
        arguments = "".join(f" {own.name.upper()}" for own in command.params if own.param_type_name == "argument")
        again = ", ".join(f"`{flag}`" for flag, text in flags if (flag, text) in explained)
        yield f"## {path} {name}{arguments}\n\n{command.help}" + f" It takes {again} as above." * bool(again)
        yield entries(flag for flag in flags if flag not in explained)
        explained.update(flags)


def functions() -> Iterator[str]:
    classes = ("ProbeCallback", "Protection", "Retention")
    for name in sorted(clforget.__all__, key=str.lower):
        if inspect.isfunction(item := getattr(clforget, name)) or name in classes:
            text = re.sub(r"\n {8}", " ", inspect.getdoc(item) or "")
            text = re.sub(r"^ {4}(\w+):", r"- `\1`:", text.replace("Args:\n", ""), flags=re.MULTILINE)
            text = re.sub(r"^(Returns|Raises):\n *(?:- )?", r"\1: ", text, flags=re.MULTILINE)
            yield f"## {name}\n\n`{call(name, item)}`\n\n{prose(text)}"


def parts() -> dict[str, str]:
    def joined(paragraphs: Iterable[str]) -> str:
        return "\n\n".join(filter(None, paragraphs))

    catalog = clforget.catalog()
    of_kinds = {
        f"keys-of-{name}": entries(pair for pair in options(kind, "{}") if pair[0] in kind.keys)
        for name, kind in KINDS.items()
        if kind.keys
    }
    hooks = ("parse_target", "labels_in", "encode_target", "losses", "predict", "log_likelihood", "sample")
    hooks_for_others = ("fisher_terms", "divergence", "configure_export", "answer_code", "served_code")
    described = (clforget.Strategy, clforget.Run, clforget.Step, clforget.Output, clforget.Example, clforget.Metric)
    blocks = (clforget.ReplayBuffer, clforget.Sampler, clforget.LayerWrapper, clforget.ModelFamily)
    return {
        "scenario": keys(Scenario),
        "model": keys(ModelConfig),
        "task": keys(TaskConfig, ProbeConfig),
        "data": keys(DataConfig),
        "train": entries(options(TrainSettings)),
        "generate": entries(options(Decoding)),
        "bundled": entries(
            (name, about["description"])
            for name, about in catalog["scenarios"].items()
            if not re.match("vefa-|coai-|olora-", name)
        ),
        "metrics": entries((name, about["description"]) for name, about in catalog["metrics"].items()),
        "strategies": joined(strategies()),
        "commands": joined(commands(typer.main.get_command(app), "clforget", set())),
        "functions": joined(functions()),
        "TaskKind": members(clforget.TaskKind, ("forms", *hooks, *hooks_for_others)),
        **{cls.__name__: members(cls) for cls in (StrategyHooks, RunResult, *described, *blocks)},
        **of_kinds,
    }


def generated(page: Path, parts: dict[str, str]) -> str:
    return MARKED.sub(lambda m: f"{m[1]}\n{parts[m[2]]}\n\n{m[3]}", page.read_text("utf-8"))


if __name__ == "__main__":
    found = parts()
    for page in PAGES:
        page.write_text(generated(page, found), "utf-8")

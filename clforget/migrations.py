"""What it takes to open, and resume from, the results of earlier releases."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

BUILT_IN = "built in"
BUILT_IN_PACKAGE = "clforget_plugins."

#: Options that built-in strategies have gained, with the values at which they do what they did before.
ADDED_OPTIONS: dict[str, dict[str, Any]] = {
    "coai": {"radius": None, "rise": 0.05},
    "lwf": {"ask_own_head": False},
    "nullspace": {"shared_head": False, "statistics_rank": None},
}
FORMAT_1_OPTIONS: dict[str, dict[str, Any]] = {
    **ADDED_OPTIONS,
    "coai": ADDED_OPTIONS["coai"] | {"epsilon": 0.1, "beta": 0.01, "gamma2": 0.3, "anchor": "pretrained"},
    "vefa": {"targets": None, "lr": 0.01},
}


@dataclass(frozen=True)
class Defaults:
    """How a release's defaults differed from today's. A results folder keeps those that it began with."""

    train: Mapping[str, Any] = field(default_factory=dict)
    #: By built-in strategy.
    options: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    #: Rows were held out one by one, so that equal inputs could fall on both sides.
    split_by_row: bool = False
    #: A plain module's head trained at `head_lr`, whatever `lr` was.
    plain_head_apart: bool = False
    #: The classifier that a model came with grew new outputs for numbered labels, and no reference protected it.
    pretrained_head_apart: bool = False
    #: A plugin's strategy went by the bytes of its files, and not by their syntax tree.
    plugins_by_bytes: bool = False
    #: A plain module's heads all started from the same rows, where their tasks number their classes alike.
    plain_heads_alike: bool = False
    #: A GPU without bf16 computed in fp32.
    no_fp16: bool = False
    #: A generative scenario without probes had none.
    no_default_probe: bool = False


DEFAULTS = {
    1: Defaults(
        {"max_length": 128},
        FORMAT_1_OPTIONS,
        split_by_row=True,
        plain_head_apart=True,
        pretrained_head_apart=True,
        plugins_by_bytes=True,
        plain_heads_alike=True,
        no_fp16=True,
        no_default_probe=True,
    ),
    2: Defaults(),
}
LATEST_DEFAULTS = max(DEFAULTS)

#: The keys of `train` and `generate` that format 1 had.
FORMAT_1_SETTINGS = {
    *("epochs", "updates", "patience", "batch_size", "accumulate", "max_length", "optimizer", "lr", "head_lr"),
    *("weight_decay", "head_weight_decay", "momentum", "schedule", "warmup", "clip", "label_smoothing", "chat"),
    *("gradient_checkpointing", "packing", "cuda_graphs"),
    *("max_new_tokens", "beams", "length_penalty", "no_repeat_ngram", "stop"),
}

#: Format 1 hashed a built-in strategy's source into its checkpoints' keys. These stand for that, at its version 1.
FORMAT_1_CODE = {
    "adapter": ["56b173f8ffb63186a8a69daf"],
    "agem": ["2259c718664e93d51db2b4f0", "6f3a6ec4e9196368d6e8893d"],
    "bitfit": ["1a208c03adbd3449fb49c88b"],
    "coai": ["1e4f69f6b780ce41af170338"],
    "ewc": ["859bcc6816e2de27119dcee4"],
    "freelb": ["607164c2736ad4fe4867f224"],
    "frozen": ["cb3deb07e3f93a6e04b241ea"],
    "isolated": ["eecdd63391c856bb1c143c4b"],
    "joint": ["2d18c3e2dcf17c3a08e933bc"],
    "l2sp": ["7381540db9b04fe94f31ee22"],
    "lora": ["72dc1af70e8ad11cccf10303"],
    "lorfa": ["34b41b35ff3faa8420f77757"],
    "lwf": ["6bd17e2cb85c8b3d87120e3e"],
    "mas": ["b49c9260bd74b21d1db3145a"],
    "naive": ["d7d5c7f73a2d58c32b861fb8"],
    "nullspace": ["84314637015fa83ad86c1d7f"],
    "olora": ["fad98e633d6f5761ff0f09cc"],
    "r3f": ["bfe1f02f2bdec7716165e9bc"],
    "ranpac": ["edf52865d57da2e8d281c87b"],
    "replay": ["c6e8ef1ed07787801f63c635", "6f3a6ec4e9196368d6e8893d"],
    "scl": ["2263ad0517c9d864fdfe268c"],
    "si": ["dcd13b83d3c4ea999b20a959"],
    "vefa": ["cc4401e209fc8d5931ccaeb0"],
    "vera": ["c8705b9777c7a1df0b44ed43"],
    "wise_ft": ["da3cd292d650951d60733d09"],
}
#: The same for the built-in metrics, which early stopping depends on.
FORMAT_1_METRICS = "ea915aa79dbab687b6ea8815"

#: Format 1 kept no list of the files that it wrote. They are known by how they begin.
FORMAT_1_BEGINNINGS = {
    "results.json": rb'\{\s*"format": \d+,\s*"scenario"',
    "audit.json": rb'\{\s*"format": 1,\s*"passed"',
    "report.html": rb"<!doctype html>.*img-src data:\">\s*<title>.*: report</title>",
    "audit.html": rb"<!doctype html>.*img-src data:\">\s*<title>.*: audit</title>",
    "samples.html": rb"<!doctype html>.*<title>.*: sample outputs</title>",
    "table.csv": rb"strategy,baseline,seeds,validation_average,",
    "table.tex": rb"% Needs \\usepackage\{booktabs\}\.\n",
}


def is_from_format_1(file: Path) -> bool:
    """A plot is known by the results or the audit that it was drawn for."""
    if file.suffix == ".png":
        folder = file.parent.parent if file.parent.name == "diagnostics" else file.parent
        listing = folder / ("results.json" if file.name == "retention.png" or folder != file.parent else "audit.json")
        return listing.is_file() and bool(re.match(rb'\{\s*"format": 1,', listing.read_bytes()))
    beginning = b"Traceback " if file.parent.name == "failures" else FORMAT_1_BEGINNINGS.get(file.name)
    with file.open("rb") as content:
        return bool(beginning and re.match(beginning, content.read(4096), re.DOTALL))


def migrated_checkpoint(about: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint's description, with all that today's has."""
    about = {
        "defaults": 1,
        "base_files": None,
        "new_head": False,
        "outputs": None,
        "transform": "",
        **facts_of_format_1(about.get("options", {})),
        **about,
    }
    about["task"] = {"kind_keys": {}, "white_levels": {}, **about["task"]}
    about["record"] = {"peak_bytes": 0, "learning_rates": {}, **about["record"]}
    added = {name: own for name, own in ADDED_OPTIONS.items() if about["origins"].get(name) == BUILT_IN}
    return {**about, "options": {name: added.get(name, {}) | own for name, own in about.get("options", {}).items()}}


def upgraded_run(run: Mapping[str, Any]) -> dict[str, Any]:
    """A run in `results.json`, with today's keys."""
    return {**facts_of_format_1(run["options"]), "is_upper_bound": "joint" in run["options"], **run}


def facts_of_format_1(options: Mapping[str, Any]) -> dict[str, Any]:
    """What later formats record of a run, as far as its strategies' names tell. No plugin could take a built-in's."""
    obstacles = {
        "adapter": "its adapters are not linear and cannot be merged",
        "ranpac": "it replaces the model's heads with its own",
    }
    names = [name for name in options if name != "train"]
    return {
        "keeps_examples": any(name in ("replay", "agem", "joint") for name in names),
        "export_obstacle": next((obstacles[name] for name in names if name in obstacles), None),
        "origins": {n: BUILT_IN if n in FORMAT_1_CODE else "a plugin" for n in names},
    }

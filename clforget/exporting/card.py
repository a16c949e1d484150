"""The model card: what the model is, how to call it, and what it retained."""

import re
from collections.abc import Mapping
from typing import Any

import yaml

from clforget.reporting.units import Units
from clforget.tracking.results import Results, RunResult

TEXT = '"Your text"'


def model_card(results: Results, run: RunResult, about: Mapping[str, Any]) -> str:
    """`about` is the content of `clforget.json`."""
    learnt = about["tasks"]
    front = {"library_name": "peft" if about["adapter"] else "transformers", "tags": ["clforget", "continual-learning"]}
    if re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", about["base"]["id"]):  # the hub refuses a folder here
        front["base_model"] = about["base"]["id"]
    rows = []
    for name, series in run.scores.items():
        if name in learnt or name not in run.order:
            scores = map(Units.of(results, f"score/{name}").number, series[: len(learnt) + 1])
            metric = results.score_metrics[name] + " (%)" * Units.of(results, f"score/{name}").percent
            rows.append([_escaped(name) + " (probe)" * (name not in learnt), _escaped(metric), *scores])
    headings = ["", "Score", "As it came", *(f"After {_escaped(name)}" for name in learnt)]
    table = [headings, ["---", "---", *["--:"] * (len(learnt) + 1)], *rows]
    parts = [
        f"---\n{yaml.safe_dump(front)}---",
        f"# {_escaped(about['scenario'])}: {_escaped(about['task'])}",
        f"This is {_escaped(results.model)}, trained with clforget on {_escaped(', then '.join(learnt))}, by the "
        f"strategy {_escaped(about['strategy'])} with seed {about['seed']}. It answers {_escaped(about['task'])}.",
        "## Use",
        "```python\n" + "\n".join([*_loading(about), "", *_calling(about)]) + "\n```",
        "## What it retained",
        "Scores on test rows, in this one run. Each task was scored with its own head, if it has one.",
        "\n".join(f"| {' | '.join(row)} |" for row in table),
    ]
    return "\n\n".join(parts) + "\n"


def _loading(about: Mapping[str, Any]) -> list[str]:
    auto_class, base = about["auto_class"], about["base"]
    readers = {"tokenizer": "AutoTokenizer"} if base["modality"] == "text" or about["class_prompts"] else {}
    readers |= {"processor": "AutoImageProcessor"} if base["modality"] == "image" else {}
    lines = ["from peft import PeftModel"] * about["adapter"] + ["from PIL import Image"] * ("processor" in readers)
    lines += [f"from transformers import {', '.join(sorted([auto_class, *readers.values()]))}", ""]
    lines.append('folder = "."  # where this file is')
    lines += [f"{name} = {reader}.from_pretrained(folder)" for name, reader in readers.items()]
    if not about["adapter"]:
        return [*lines, f"model = {auto_class}.from_pretrained(folder)"]
    options = {"revision": base["revision"], "dtype": "float32", "pad_token_id": about["pad_token_id"]}
    if about["labels"] and not about["class_prompts"]:
        options |= {"id2label": dict(enumerate(about["labels"])), "ignore_mismatched_sizes": True}
    written = "".join(f", {name}={value!r}" for name, value in options.items() if value is not None)
    lines.append(f"base = {auto_class}.from_pretrained({base['id']!r}{written})")
    return [*lines, "model = PeftModel.from_pretrained(base, folder)"]


def _calling(about: Mapping[str, Any]) -> list[str]:
    if about["base"]["modality"] == "image":
        flag = ", interpolate_pos_encoding=True" * about["interpolates"]
        lines = ['inputs = processor(Image.open("image.png").convert("RGB"), return_tensors="pt")']
        if not about["class_prompts"]:
            return [*lines, f"print(model.config.id2label[model(**inputs{flag}).logits.argmax().item()])"]
        padding = '"max_length", max_length=model.config.text_config.max_position_embeddings'
        return [
            *lines,
            f"labels = {about['labels']!r}",
            f'prompts = tokenizer({about["class_prompts"]!r}, padding={padding}, return_tensors="pt").input_ids',
            f"print(labels[model(input_ids=prompts, **inputs{flag}).logits_per_image.argmax()])",
        ]
    if about["generation"]:
        return _generating(about)
    lines = [f'inputs = tokenizer({TEXT}, truncation=True, return_tensors="pt")']
    if about["prompt"]:
        lines = [f"# A choice's score is its log-likelihood after {about['prompt']!r}."]
        return [*lines, "# The fields in braces stand for a row's cells."]
    if not about["labels"]:
        return [*lines, "print(model(**inputs).logits.shape)"]
    regression = about["labels"] == ["value"]
    answer = (
        "model(**inputs).logits.item()"
        if regression
        else "model.config.id2label[model(**inputs).logits.argmax().item()]"
    )
    return [f"{lines[0]}  # a pair is two arguments", f"print({answer})"]


def _generating(about: Mapping[str, Any]) -> list[str]:
    settings = "".join(f", {name}={value!r}" for name, value in about["generation"].items()) * about["adapter"]
    new = "[0]" if about["auto_class"] == "AutoModelForSeq2SeqLM" else "[0, inputs.input_ids.shape[1] :]"
    stop = f".partition({about['stop']!r})[0].strip()" if about["stop"] else ""
    return [
        f"prompt = {about['prompt']!r}  # put your text in the place of each {{field}}",
        f'inputs = tokenizer(prompt, add_special_tokens={about["add_special_tokens"]}, return_tensors="pt")',
        f"written = model.generate(input_ids=inputs.input_ids, attention_mask=inputs.attention_mask{settings})",
        f"print(tokenizer.decode(written{new}, skip_special_tokens=True).strip(){stop})",
    ]


def _escaped(text: str) -> str:
    """So that a name is neither Markdown nor HTML."""
    return re.sub(r"([\\`*_\[\]<>|&#~$])", r"\\\1", " ".join(text.split()))

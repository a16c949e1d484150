"""The files of an export, and what its card must know to use them."""

import json
import re
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import transformers

from clforget.commands.export.generation_config import asking_of, generation_of
from clforget.commands.export.hf_model import assemble, fit_positions
from clforget.commands.export.peft_adapter import save_adapter
from clforget.commands.export.tokenizer import tokenizer_for
from clforget.commands.export.usage_code import BASE_CONFIG
from clforget.errors import UserError
from clforget.models.head import Head
from clforget.models.hf.causal_lm import CausalModel
from clforget.models.hf.generation import GenerativeModel
from clforget.models.hf.vision import shapes_made
from clforget.models.quantized import QuantizedWeight
from clforget.models.shared_weights import fp32_copy
from clforget.models.text.base import TokenModel
from clforget.runner.merged_backbone import folded_backbone
from clforget.tasks.labels import number_of
from clforget.tasks.task import Task
from clforget.training.learner import Learner
from clforget.utils.extras import require


class Scored(NamedTuple):
    """A model as it answered one task."""

    learner: Learner
    task: Task
    source: dict[str, Any]
    processor: Any
    #: What the run kept of the task's prompt and decoding.
    asking: dict[str, Any] | None
    transform: str

    @property
    def sharing_its_head(self) -> list[Task]:
        """With the task itself last."""
        others = [task for task in self.learner.run.tasks if task.head == self.task.head and task is not self.task]
        return [*others, self.task]


def save_model(
    scored: Scored, origin: dict[str, Any], folder: Path, *, adapter: bool, trusted: bool
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the content of `clforget.json`, and the further details that go into the card's code."""
    task, pretrained, processor = scored.task, scored.learner.network.pretrained, scored.processor
    tokenizer, padding_id = tokenizer_for(pretrained, task) if pretrained.tokenizer is not None else (None, None)
    backbone, rounded = folded_backbone(scored.learner, task), None
    with scored.learner.scoring(task) as network:
        head = network.head(task.head)
        labels = _labels(scored, head)
        tuned = assemble(pretrained, backbone, task, head, labels, padding_id)
        if tuned.sentence_config:
            if adapter:
                raise UserError("a sentence encoder is exported whole. Export it without --adapter.")
            require("sentence")  # with which the export is checked
        if adapter:
            base = assemble(pretrained, fp32_copy(pretrained.backbone), task, head, labels, padding_id)
            base.model.config.to_json_file(folder / BASE_CONFIG)
            rounded = _quantized_layers(pretrained.backbone, base.model)
            save_adapter(base, tuned, network.backbone, folder, origin["base"])
    generation = None
    if isinstance(pretrained, GenerativeModel) and head is None:
        generation = generation_of(pretrained, scored.asking)
        tuned.model.generation_config = transformers.GenerationConfig(**generation)
    interpolates = processor is not None and fit_positions(tuned.model, shapes_made(processor), in_weights=not adapter)
    for part in (tokenizer, processor, tuned.model.generation_config if generation else None):
        if part is not None:
            part.save_pretrained(folder)
    if not adapter:
        tuned.save(folder)
    remove_paths(folder)
    asked, asking = asking_of(pretrained, task, scored.asking)
    about = {
        **origin,
        "adapter": adapter,
        "auto_class": tuned.auto_class,
        "labels": labels,
        "class_prompts": list(task.class_prompts),
        "interpolates": interpolates,
        "pad_token_id": padding_id if head and isinstance(pretrained, CausalModel) else None,
        "transform": scored.transform,
        "generation": generation,
        **asked,
    }
    details = {
        "card": "sentences" if tuned.sentence_config else task.kind.card,
        "answer_code": task.kind.answer_code(),
        "served_code": task.kind.served_code(),
        "asking": asking,
        "quantized_layers": rounded,
        "remote_code": trusted and any("auto_map" in file.read_text("utf-8") for file in folder.glob("*config.json")),
        # timm's is part of the model's config.json, which an adapter does not have.
        "base_processor": adapter and type(processor).__name__ == "TimmWrapperImageProcessor",
        "image_mode": getattr(processor, "image_mode", None),
        "white_levels": {mode: white for one in scored.sharing_its_head for mode, white in one.white_levels.items()},
    }
    if isinstance(pretrained, TokenModel):
        details |= {"limit": pretrained.token_limit(task), "positions": pretrained._most_tokens}
    if isinstance(pretrained, CausalModel):
        ids = (pretrained.tokenizer.bos_token_id, *pretrained.prompting.end_ids)
        details["begins"] = [token for token in ids if token is not None][:1]
    return about, details


def remove_paths(folder: Path) -> None:
    for file in folder.glob("*config.json"):
        settings = json.loads(file.read_bytes(), object_hook=_without_paths)
        file.write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")


def _quantized_layers(backbone: Any, base: Any) -> str:
    """A pattern for their paths in `base`, which may be of another class."""

    def within_base_model(model: Any) -> dict[str, tuple[str, Any]]:
        return {path.removeprefix(f"{model.base_model_prefix}."): (path, own) for path, own in model.named_modules()}

    layers = within_base_model(backbone)
    quantized = {name for name, (_, own) in layers.items() if isinstance(getattr(own, "weight", None), QuantizedWeight)}
    paths = [path for name, (path, _) in within_base_model(base).items() if name in quantized]
    patterns = dict.fromkeys(re.sub(r"\b\d+\b", r"\\d+", re.escape(path)) for path in paths)
    matched = [path for path, _ in base.named_modules() if any(re.fullmatch(own, path) for own in patterns)]
    return "|".join(patterns if matched == paths else map(re.escape, paths))


def _labels(scored: Scored, head: Head | None) -> list[str]:
    """As the tasks spell them. The head that a model came with may say LABEL_0, but its real names beat numbers."""
    if head is None:
        return list(scored.task.labels)
    outputs = (scored.learner.network.outputs(task) for task in scored.sharing_its_head)
    spellings = {
        output: label
        for known in outputs
        for label, output in known.items()
        if number_of(label) is None or number_of(head.labels[output]) is not None
    }
    return [spellings.get(output, label) for output, label in enumerate(head.labels)]


def _without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """transformers notes where it found a model and its files, and an export is made to be shared."""

    def is_path(key: str, value: Any) -> bool:
        absolute = isinstance(value, str) and (value.startswith("/") or PureWindowsPath(value).is_absolute())
        return key in ("name_or_path", "_name_or_path") or (absolute and key.endswith(("_file", "_path", "_dir")))

    return {key: value for key, value in settings.items() if not is_path(key, value)}

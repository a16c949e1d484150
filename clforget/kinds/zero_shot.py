"""Classifying images with no new head. A label's logit is the similarity of its prompt to the image."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from clforget.data.labels import all_labels
from clforget.data.templates import Template, fields_of_prompt
from clforget.errors import UserError, unknown
from clforget.kinds.classification import Classification
from clforget.options import option
from clforget.tasks.labels import match_labels
from clforget.tasks.task import CLASS_PROMPTS_HEAD, Example, Task

if TYPE_CHECKING:
    from clforget.data.rows import Splits
    from clforget.models.base import Pretrained
    from clforget.scenario.task_schema import TaskConfig


@dataclass(frozen=True, kw_only=True)
class ZeroShot(Classification):
    prompt: str = option("a photo of a {label}.", "the text that stands for a label")
    class_names: dict[str, str] | None = option(None, "what to call some labels in their prompts")  # noqa: RUF009

    def check(self, config: TaskConfig) -> None:
        super().check(config)
        if not set(fields_of_prompt(self.prompt)) <= {"", "label"}:
            raise UserError("a class prompt has one field, {label}.")

    def head_name(self, task: str, offered: str | None) -> str:
        return CLASS_PROMPTS_HEAD + task

    def class_prompts(self, splits: Splits, config: TaskConfig) -> dict[str, str]:
        labels, given = all_labels(splits), self.class_names or {}
        names, matches = {label: label.replace("_", " ") for label in labels}, match_labels(list(given), labels)
        for label, name in given.items():
            if label in matches:
                names[labels[matches[label]]] = name
            elif not (config.cut or config.where):  # which leave labels out on purpose
                raise UserError(f"class_names: {unknown('label', label, labels)}")
        template = Template.parse(self.prompt)
        return {label: template.fill({"": name, "label": name}) for label, name in names.items()}

    def encode(self, model: Pretrained, task: Task, inputs: Sequence[Any], targets: Sequence[Any]) -> Sequence[Any]:
        return model.encode_with_class_prompts(task, inputs)

    def for_pretrained_head(self, model: Pretrained, examples: Sequence[Example], like: Task) -> list[Example]:
        inputs = model.encode_with_class_prompts(like, [example.input.pixels for example in examples])
        return like.examples(inputs, [like.labels[0]] * len(examples), [example.id for example in examples])

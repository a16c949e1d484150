"""What the kinds share whose input is a prompt."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from clforget.data.chat_formats import PromptKeys
from clforget.data.prompts import blank_prompt
from clforget.data.table import Table
from clforget.data.templates import Template, fields_of_prompt
from clforget.errors import UserError
from clforget.kinds.base import TaskKind
from clforget.options import option
from clforget.tasks.prompt import Prompt
from clforget.tasks.task import Task

if TYPE_CHECKING:
    from clforget.models.base import Pretrained
    from clforget.scenario.task_schema import TaskConfig

#: Either of these takes the place of the other.
INPUT_KEYS = {"input", "prompt"}


@dataclass(frozen=True, kw_only=True)
class PromptedKind(TaskKind):
    prompt: str | None = option(None, "a template with {column} where a cell goes, in place of input")
    system: str | None = option(None, "a system message for the rows that have none")

    eval_batch_factor = 1  # logits over a vocabulary take as much memory as training does

    def keys_not_inherited(self, defaults: Mapping[str, Any], entry: Mapping[str, Any]) -> set[str]:
        return super().keys_not_inherited(defaults, entry) | (INPUT_KEYS if entry.keys() & INPUT_KEYS else set())

    def input_columns(self, config: TaskConfig) -> list[str]:
        return Template.parse(self.prompt).fields if self.prompt else super().input_columns(config)

    def target_columns(self, config: TaskConfig) -> list[str]:
        return [config.target]

    def check(self, config: TaskConfig) -> None:
        if self.prompt is not None and (unused := set(config.input or ()) - set(fields_of_prompt(self.prompt))):
            raise UserError(f"prompt takes the place of input, and leaves out {min(unused)}. Add it, or remove input.")
        self._check_needs_no_classes(config)

    def prompt_keys(self, config: TaskConfig) -> PromptKeys:
        named = bool(config.input or self.prompt), "target" in config.model_fields_set
        return PromptKeys(self.input_columns(config), config.target, *named, self.prompt, self.system)

    def identifying_parts(self, text: Prompt, table: Table) -> Sequence[str]:
        return [str(text)]

    def prompt_template(self, config: TaskConfig, table: Table) -> Prompt:
        return blank_prompt(self.prompt_keys(config), table)

    def encode(self, model: Pretrained, task: Task, inputs: Sequence[Any], targets: Sequence[Any]) -> Sequence[Any]:
        return model.encode_prompts(task, inputs, targets)

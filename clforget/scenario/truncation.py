"""How many of a task's texts a run would cut. That takes the model's configuration and tokenizer, and no weights."""

from typing import Any

from clforget.data.queries import Query
from clforget.errors import UserError, within
from clforget.scenario.prepare import Prepared, TaskData
from clforget.tasks.config import TrainSettings
from clforget.tasks.task import EMBEDDING_HEAD, TOKEN_HEAD


def cut_shares(prepared: Prepared) -> dict[str, tuple[float, int]]:
    """By name, the share that is cut and the length at which. Empty if there is no tokenizer to be had."""
    scenario = prepared.scenario
    if scenario.modality != "text":
        return {}
    from transformers import AutoConfig

    from clforget.models.loading.hub_files import from_pretrained, generation_config, loading
    from clforget.models.text.base import load_tokenizer

    try:
        with loading(scenario.model_source):
            config = from_pretrained(AutoConfig, scenario.model_source, scenario.model.revision)
            tokenizer = load_tokenizer(scenario.model_source, scenario.model.revision)
            generation = generation_config(scenario.model_source, scenario.model.revision)
    except UserError:
        return {}
    shares = {}
    for task in prepared.entries:
        with within(task.name):
            shares[task.name] = _share(
                task, TrainSettings(**{**scenario.train, **task.config.train}), config, tokenizer, generation
            )
    return shares


def _share(task: TaskData, settings: TrainSettings, config: Any, tokenizer: Any, generation: Any) -> tuple[float, int]:
    from clforget.models.hf.architectures import is_causal, is_seq2seq
    from clforget.models.text.causal_prompting import CausalPrompting
    from clforget.models.text.max_length import limit_for, positions, tokenized
    from clforget.models.text.seq2seq_prompting import Seq2SeqPrompting

    limit = limit_for(settings.max_length, positions(config), tokenizer)
    is_encoder, splits = not (is_seq2seq(config) or is_causal(config)), task.splits.values()
    has_prompts = any(row.prompt for split in splits for row in split.rows)
    family = Seq2SeqPrompting if is_seq2seq(config) else CausalPrompting
    prompting = family(config, tokenizer, generation) if has_prompts and not is_encoder else None
    if not task.config.task_kind.has_targets:
        asked = [row.prompt for split in splits for row in split.rows if row.prompt]
        cut = [len(prompting.prompt_ids(settings, prompt)) > limit for prompt in asked] if prompting else []
    elif prompting:
        encoded = (prompting.encode(settings, [row.prompt for row in s.rows if row.prompt], s.targets) for s in splits)
        cut = [example.lost_tokens for examples in encoded for example in examples]
    else:
        texts = [str(text) if has_prompts else text for split in splits for text in split.texts()]
        if task.config.head_name == EMBEDDING_HEAD:  # each text is read alone
            rows_of: Any = ([str(text), *text.documents] if isinstance(text, Query) else text for text in texts)
            texts = [text for row in rows_of for text in row]
        rows = tokenized(tokenizer, texts, limit, add_special_tokens=is_encoder or task.config.head_name != TOKEN_HEAD)
        cut = [row["cut"] for row in rows]
    return sum(cut) / max(len(cut), 1), limit

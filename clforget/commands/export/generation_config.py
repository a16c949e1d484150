"""How a generative model was prompted and decoded, in terms that plain transformers has."""

from dataclasses import asdict, replace
from typing import Any

from clforget.data.templates import Template
from clforget.models.base import Pretrained
from clforget.models.hf.causal_lm import CausalModel
from clforget.models.hf.generation import GenerativeModel
from clforget.models.text.chat_format import shared_start
from clforget.models.text.chat_template import with_fixed_date
from clforget.tasks.config import Decoding
from clforget.tasks.prompt import ASSISTANT, SYSTEM, USER, Prompt, Turn
from clforget.tasks.task import Task
from clforget.utils.option_validation import checked_options

#: Stands for the user's text, to see what a format writes around it.
MARK = "\ue000"
PROMPTED_CARDS = ("prompts", "choices")
#: A reply ends with the model's positions. Where those are many or have no limit, one that loops ends here.
LONGEST_REPLY, LONGEST_SEQ2SEQ_REPLY = 4096, 512


def prompt_of(kept: dict[str, Any] | None) -> Prompt:
    """With its columns' names in braces."""
    return Prompt.from_json(kept["prompt"]) if kept else Prompt((Turn(USER, "{text}"),))


def decoding_of(kept: dict[str, Any] | None) -> Decoding:
    """With no number of tokens but the user's own. The one that scoring chose only goes by the references."""
    if not kept or not kept["decoding"]:
        return Decoding()
    decoding = Decoding(**checked_options(Decoding, kept["decoding"], "generate setting"))  # they go into code
    return decoding if kept.get("limited") else replace(decoding, max_new_tokens=None)


def saying(prompt: Prompt, text: str) -> Prompt:
    """With `text` as the user's turn."""
    return replace(prompt, turns=(*prompt.turns[:-1], Turn(USER, text)))


def generation_of(model: GenerativeModel, kept: dict[str, Any] | None) -> dict[str, Any]:
    """The content of `generation_config.json`."""
    decoding, causal, own = decoding_of(kept), isinstance(model, CausalModel), model.backbone.generation_config
    length = {"max_new_tokens": decoding.max_new_tokens or (LONGEST_REPLY if causal else LONGEST_SEQ2SEQ_REPLY)}
    if not decoding.max_new_tokens and model._most_tokens < 2 * LONGEST_REPLY:
        length = {"max_length": model._most_tokens}
    ends = ("eos_token_id", "pad_token_id", "decoder_start_token_id", "forced_bos_token_id", "stop_strings")
    settings = {
        **{name: getattr(own, name) for name in ends},
        **length,
        "do_sample": False,
        "num_beams": decoding.beams,
        "length_penalty": decoding.length_penalty if decoding.beams > 1 else None,
        # In a causal model the standard rule counts the prompt too, so there the card has ours.
        "no_repeat_ngram_size": None if causal else decoding.no_repeat_ngram or None,
    }
    return {name: value for name, value in settings.items() if value is not None}


def asking_of(
    model: Pretrained, task: Task, kept: dict[str, Any] | None
) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """What `clforget.json` says of it, and what the card's code needs."""
    if task.kind.card not in PROMPTED_CARDS or not isinstance(model, GenerativeModel):
        return dict.fromkeys(["prompt", "add_special_tokens", "stop"]), None
    prompt, decoding, causal = prompt_of(kept), decoding_of(kept), isinstance(model, CausalModel)
    text, special = model.asked(task, prompt)
    template, marked = prompt.turns[-1].content, saying(prompt, MARK)
    fields = Template.parse(template).fields if prompt.templated else [name[1:-1] for name in template.split("\n")]
    messages, limit = model.chat_messages(task, marked), model.token_limit(task)
    chat_template = model.tokenizer.get_chat_template() if messages else ""
    scored_length = ((kept or {}).get("decoding") or {}).get("max_new_tokens") or limit
    leading = []
    if isinstance(model, CausalModel) and not special:  # a tokenizer that also ends a text may not add its own
        leading = model.prompting._before(task.settings, _written(model, task, prompt))
    asking = {
        "template": template,
        "fields": fields,
        "templated": prompt.templated,
        # A column of prompts that are complete as they stand.
        "verbatim": prompt.templated and [template] == [f"{{{field}}}" for field in fields],
        "system": prompt.turns[0].content if len(prompt.turns) > 1 else None,
        "messages": messages,
        "has_system_role": len(model.chat_messages(task, Prompt((Turn(SYSTEM, "?"), Turn(USER, "?")))) or ()) == 2,
        "listed": _listed(model, task) if messages else [],
        "dated_template": with_fixed_date(chat_template) if "strftime_now" in chat_template else None,
        "text": _written(model, task, marked),
        "leading": leading,
        "trims": _written(model, task, marked) == _written(model, task, saying(prompt, f"{MARK} ")),
        "dialogue": _dialogue(model, task) if not messages and not prompt.templated and len(fields) == 1 else None,
        "causal": causal,
        # Without max_length, a causal model's prompt has what its answer leaves, and `room` is kept for that.
        "prompt_limit": limit if not causal else task.settings.max_length and min(limit, model._most_tokens // 2),
        "room": min(scored_length, limit // 2),
        "decoding": asdict(decoding),
        "output": asdict(model.output_format),
    }
    if isinstance(model, CausalModel) and task.kind.card == "choices":
        asking |= _before_a_choice(model, task, prompt)
    return {"prompt": text, "add_special_tokens": special, "stop": decoding.stop}, asking


def _listed(model: GenerativeModel, task: Task) -> list[str]:
    """What the chat template has no format for, and so is written into the messages."""
    question = Prompt((Turn(USER, "?"),))
    given = {"tools": replace(question, tools="[{}]"), "documents": replace(question, documents="[{}]")}
    plain = model.chat_messages(task, question)
    return [name for name, prompt in given.items() if model.chat_messages(task, prompt) != plain]


def _written(model: GenerativeModel, task: Task, prompt: Prompt) -> str:
    """The prompt's text, without the tokens that go before any text."""
    return model.prompting._format(task.settings).ask(prompt) if isinstance(model, CausalModel) else str(prompt)


def _dialogue(model: GenerativeModel, task: Task) -> dict[str, str]:
    """What a model without a chat template reads around a conversation, and after each reply in it."""
    turns = tuple(Turn(role, MARK) for role in (USER, ASSISTANT, USER))
    opening, _, between, closing = _written(model, task, Prompt(turns)).split(MARK)
    return {"text": opening.removesuffix(f"{USER}: ") + MARK + closing, "end": between.removesuffix(f"\n{USER}: ")}


def _before_a_choice(model: CausalModel, task: Task, prompt: Prompt) -> dict[str, Any]:
    """The end of the prompt that gives way to a choice, and what is written in its place."""
    form = model.prompting._format(task.settings)
    asked, offered = form.ask(prompt), form.offer(replace(prompt, choices=("?",)))[0].text.removesuffix("?")
    shared = shared_start(asked, offered)
    return {"cue": asked[shared:], "gap": offered[shared:], "has_offsets": model.tokenizer.is_fast}

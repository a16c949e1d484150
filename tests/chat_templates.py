"""Chat templates of each kind that is in use, and a tokenizer for them. « and » enclose what a model should learn."""

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

CUE = "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
CALLS = (
    "{% for call in m.tool_calls or [] %}{{ '\n' if m.content or not loop.first }}"
    "<call>{{ call.function.name }} {{ call.function.arguments | tojson }}</call>{% endfor %}"
)
TOOLS = "{% if tools %}<turn>tools\n{{ tools | tojson }}</turn>\n{% endif %}"
THOUGHT = (
    "{% set last = namespace(user=-1) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set last.user = loop.index0 %}{% endif %}{% endfor %}"
    "{% for m in messages %}<turn>{{ m.role }}\n{% if m.role == 'assistant' %}"
    "{% set parts = (m.content or '').split('</think>') %}"
    "{% set thought = (m.reasoning_content or (parts[0].split('<think>')[-1] if parts[1:] else '')).strip() %}"
    "BLOCK{{ parts[-1].lstrip() }}"
    + CALLS
    + "</turn>»{% else %}{{ m.content }}</turn>{% endif %}{{ '\n' }}{% endfor %}"
)


def turns(content, reply=None, role="{{ m.role }}"):
    return (
        f"{{% for m in messages %}}<turn>{role}\n{{% if m.role == 'assistant' %}}«{reply or content}</turn>»"
        f"{{% else %}}{content}</turn>{{% endif %}}{{{{ '\n' }}}}{{% endfor %}}{CUE}"
    )


#: By name: the template, and what it can write besides plain turns.
TEMPLATES = {
    "chatml": (turns("{{ m.content }}"), {"system"}),
    "first token": ("{{ bos_token }}" + turns("{{ m.content | trim }}"), {"system"}),
    "instructions": (
        "{% for m in messages %}{% if m.role == 'user' %}{{ bos_token }}[INST] "
        "{% if loop.index0 == 1 and messages[0].role == 'system' %}<<SYS>>{{ messages[0].content }}<</SYS>>{% endif %}"
        "{{ m.content.strip() }} [/INST]{% elif m.role == 'assistant' %}« {{ m.content.strip() }} {{ eos_token }}»"
        "{% endif %}{% endfor %}",
        {"system"},
    ),
    "no system": (
        "{% if messages[0].role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
        + turns("{{ m.content | trim }}"),
        set(),
    ),
    "parts": (turns("{% for part in m.content %}{{ part.text }}{% endfor %}"), {"system", "parts"}),
    "tools": (TOOLS + turns("{{ m.content }}", "{{ m.content or '' }}" + CALLS), {"system", "tools"}),
    "calls alone": (
        "{% for m in messages %}{% if m.role == 'user' %}"
        "{% if tools and not messages[loop.index :] | selectattr('role', 'eq', 'user') | list %}"
        "[TOOLS]{{ tools | tojson }}{% endif %}[INST]{{ m.content }}[/INST]"
        "{% elif m.tool_calls %}«[CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson }}</s>»"
        "{% elif m.role == 'assistant' %}«{{ m.content }}</s>»"
        "{% else %}[{{ m.role }}]{{ m.content }}[/{{ m.role }}]{% endif %}{% endfor %}",
        {"system", "tools"},
    ),
    "reasoning": (
        TOOLS
        + THOUGHT.replace(
            "BLOCK",
            "«{% if loop.index0 > last.user and (loop.last or thought) %}"
            "<think>\n{{ thought }}\n</think>\n\n{% endif %}",
        )
        + CUE,
        {"system", "tools", "reasoning"},
    ),
    "opened thought": (
        THOUGHT.replace(
            "BLOCK",
            "{% if loop.index0 > last.user and thought %}<think>\n«{{ thought }}\n</think>"
            "{% else %}<think></think>«{% endif %}",
        )
        + "{% if add_generation_prompt %}<turn>assistant\n<think>\n{% endif %}",
        {"system", "tools", "reasoning"},
    ),
}


def unmarked(name):
    return TEMPLATES[name][0].replace("«", "{{ '' }}").replace("»", "{{ '' }}")


def byte_tokenizer(template=None, *, merges=(), extra=(), around="<s> $A"):
    """A token for each byte, and for each of `merges`. It puts <s> before a text."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    core = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, list(merges)))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<pad>", "<s>", "</s>", "<turn>", "</turn>", *extra])
    added = [(token, core.token_to_id(token)) for token in ("<s>", "</s>")]
    core.post_processor = processors.TemplateProcessing(single=around, special_tokens=added)
    names = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **names)


def config_for(tokenizer, **settings):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    return transformers.LlamaConfig(**{"vocab_size": len(tokenizer), **sizes, **ids, **settings})

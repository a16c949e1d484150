"""What a chat model reads and learns, against `apply_chat_template`."""

import json
import random
import re

import pytest
import transformers
from chat_templates import CALLS, TEMPLATES, byte_tokenizer, config_for, turns, unmarked

from clforget import UserError
from clforget.data.prompts import read_answered
from clforget.data.table import Table
from clforget.models.text.causal_prompting import CausalPrompting
from clforget.scenario.loader import load_scenario
from clforget.tasks.config import TrainSettings

WORDS = ["oak", "élan", "42", " ", "\n", "    ", '"', "</turn>", "</s>", "<turn>assistant\n", "[/INST]", "<", "<th"]
TOOL = {"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}
CALL = {"type": "function", "function": {"name": "look", "arguments": {"for": "oak"}}}


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def encoded(tokenizer, rows, settings=None, **keys):
    task = {"kind": "text-generation", "data": {"train": "any.jsonl"}, **keys}
    config = load_scenario({"model": "any", "tasks": [task]}).tasks[0]
    table = Table("rows", {name: [row.get(name) for row in rows] for name in rows[0]}, range(len(rows)))
    prompting = CausalPrompting(config_for(tokenizer), tokenizer)
    return prompting.encode(settings or TrainSettings(), *read_answered(table, config.task_kind.prompt_keys(config)))


def read_and_taught(template, messages, **columns):
    tokenizer = byte_tokenizer(template) if template is None or isinstance(template, str | dict) else template
    ((sequence,),) = (example.sequences for example in encoded(tokenizer, [{"messages": messages, **columns}]))
    return tokenizer.decode([*sequence.ids, sequence.targets[-1]]), tokenizer.decode(sequence.targets)


def random_conversation(draw, can):
    def text():
        return "".join(draw.choices(WORDS, k=draw.randint(1, 4)))

    def content():
        texts = [text() + "x" for _ in range(draw.randint(1, 2))]
        return [{"type": "text", "text": part} for part in texts] if "parts" in can else draw.choice(texts) + text()

    def reply(**calls):
        message = assistant(draw.choice([None, "", content()]) if calls else content(), **calls)
        if "reasoning" in can and (way := draw.randrange(3)):
            inline = {"content": f"<think>{text()}</think>{message['content']}"}
            message |= inline if way == 1 and message["content"] else {"reasoning_content": text()}
        return message | ({"weight": draw.randint(0, 1)} if draw.random() < 0.4 else {})

    messages = [{"role": "system", "content": content()}] * ("system" in can and draw.random() < 0.5)
    for _ in range(draw.randint(1, 3)):
        messages.append(user(content()))
        for _ in range(draw.randint(0, 2) * ("tools" in can)):
            calls = [
                CALL | {"function": {"name": "look", "arguments": {"for": text()}}} for _ in range(draw.randint(1, 2))
            ]
            messages += [reply(tool_calls=calls), *({"role": "tool", "content": text()} for _ in calls)]
        messages.append(reply())
    last = draw.choice([number for number, message in enumerate(messages) if message["role"] == "assistant"])
    messages = [*messages[:last], messages[last] | {"weight": 1}]
    return {"messages": messages, "tools": [TOOL] if "tools" in can and draw.random() < 0.7 else None}


@pytest.mark.parametrize("name", TEMPLATES)
def test_random_conversations_are_the_templates_tokens_with_the_loss_on_the_assistants(name):
    (marked, can), tokenizer, draw = TEMPLATES[name], byte_tokenizer(unmarked(name)), random.Random(name)
    rows = [random_conversation(draw, can) for _ in range(60)]
    for row, example in zip(rows, encoded(tokenizer, rows), strict=True):
        messages, tools = row.values()
        pieces = re.split("[«»]", tokenizer.apply_chat_template(messages, tools, chat_template=marked, tokenize=False))
        weights = [message.get("weight", 1) for message in messages if message["role"] == "assistant"]
        lengths = map(len, tokenizer(pieces[:-1], add_special_tokens=False).input_ids)
        mask = [n % 2 and weights[n // 2] for n, length in enumerate(lengths) for _ in range(length)]
        ids = tokenizer.apply_chat_template(messages, tools).input_ids[: len(mask)]
        (sequence,) = example.sequences
        assert sequence.ids.tolist() == ids[:-1], row
        assert tokenizer.decode(sequence.targets) == tokenizer.decode(
            [i for i, m in zip(ids, mask, strict=True) if m]
        ), row
        assert sequence.reads.tolist() == [place - 1 for place, taught in enumerate(mask) if taught], row
        asked = tokenizer.apply_chat_template(messages[:-1], tools, add_generation_prompt=True).input_ids
        assert example.prompt.tolist() == asked, row


@pytest.mark.parametrize(
    ("name", "given", "meant"),
    [
        ("no system", [{"role": "system", "content": "Be brief."}, user("Hi")], [user("Be brief.\n\nHi")]),
        ("chatml", [{"role": "developer", "content": "a"}, user("b")], [{"role": "system", "content": "a"}, user("b")]),
        ("chatml", [user([{"type": "text", "text": "a "}, {"type": "input_text", "text": "b"}])], [user("a b")]),
        (
            "instructions",
            [user("a"), assistant(None, tool_calls=[CALL]), *({"role": "tool", "content": n} for n in "12")],
            [user("a"), assistant('{"name": "look", "arguments": {"for": "oak"}}'), user("1\n\n2")],
        ),
        (
            "tools",
            [user("a"), assistant(None, function_call={"name": "look", "arguments": '{"for":"oak"}'}), user("b")],
            [user("a"), assistant(None, tool_calls=[CALL]), user("b")],
        ),
        ("chatml", [assistant("Hello"), user("b")], [assistant("Hello"), user("b")]),
        ("reasoning", [user("a"), assistant("b")], [user("a"), assistant("b")]),
    ],
)
def test_messages_take_the_nearest_form_that_the_template_has(name, given, meant):
    expected = byte_tokenizer(unmarked(name)).apply_chat_template([*meant, assistant("ok")], tokenize=False)
    assert read_and_taught(unmarked(name), [*given, assistant("ok")])[0] == expected.removesuffix("\n")


def test_plain_text_goes_to_a_template_that_wants_parts():
    read, taught = read_and_taught(unmarked("parts"), [user("a"), assistant("b")])
    assert (read, taught) == ("<turn>user\na</turn>\n<turn>assistant\nb</turn>", "b</turn>")


def test_a_template_that_wants_arguments_as_text_gets_them_so():
    template = turns("{{ m.content }}", "{{ m.content }}" + CALLS.replace("arguments | tojson", "arguments + ';'"))
    messages = [user("a"), assistant(None, tool_calls=[CALL])]
    assert (
        '<call>look {"for": "oak"};</call>' in read_and_taught(template.replace("«", "").replace("»", ""), messages)[1]
    )


def test_a_sharegpt_row_is_the_same_conversation():
    said = [("human", "a"), ("function_call", json.dumps(CALL["function"])), ("observation", "7"), ("gpt", "b")]
    row = {"conversations": [{"from": who, "value": text} for who, text in said], "system": "s"}
    messages = [user("a"), assistant("", tool_calls=[CALL]), {"role": "tool", "content": "7"}, assistant("b")]
    tokenizer = byte_tokenizer(unmarked("tools"))
    (example,) = encoded(tokenizer, [row | {"tools": json.dumps([TOOL["function"]])}])
    expected = tokenizer.apply_chat_template([{"role": "system", "content": "s"}, *messages], [TOOL]).input_ids
    assert example.sequences[0].ids.tolist() == expected[:-2]


def test_calls_get_ids_where_the_template_demands_them():
    calls = CALLS.replace("</call>", "{{ ' ' + call.id }}</call>")
    template = turns("{{ m.content }}{{ m.tool_call_id }}", calls).replace("«", "").replace("»", "")
    messages = [user("a"), assistant("", tool_calls=[CALL]), {"role": "tool", "content": "7 "}]
    read, _ = read_and_taught(template, [*messages, assistant("", tool_calls=[CALL])])
    assert re.findall(r"\S+ call\d+", read) == ['"oak"} call00001', "7 call00001", '"oak"} call00002']


def test_tools_choose_a_tokenizers_own_template_for_them():
    templates = {"default": unmarked("chatml"), "tool_use": unmarked("tools")}
    messages = [user("a"), assistant(None, tool_calls=[CALL])]
    expected = byte_tokenizer(templates).apply_chat_template(messages, [TOOL], tokenize=False)
    assert read_and_taught(templates, messages, tools=[TOOL])[0] + "\n" == expected


@pytest.mark.parametrize("template", [unmarked("chatml"), None])
def test_a_model_with_no_format_for_tools_reads_them_as_json(template):
    messages = [user("a"), assistant(None, tool_calls=[CALL]), {"role": "tool", "content": "7"}]
    read, taught = read_and_taught(
        template, [*messages, assistant("b", weight=0), user("c"), assistant("d")], tools=[TOOL]
    )
    assert f"Tools: {json.dumps([TOOL])}" in read
    call = json.dumps(CALL["function"])
    assert taught == (f"{call}</turn>d</turn>" if template else f" {call}</s> d</s>")


def test_a_system_turn_that_the_template_writes_only_in_a_prompt_is_learnt_from():
    template = (
        "{% for m in messages %}{% if m.role == 'user' %}["
        "{{ messages[0].content + ' ' if loop.last and messages[0].role == 'system' }}{{ m.content }}]"
        "{% elif m.role == 'assistant' %} {{ m.content }}</s>{% endif %}{% endfor %}"
    )
    messages = [{"role": "system", "content": "Be brief."}, user("a"), assistant("b"), user("c"), assistant("d")]
    assert read_and_taught(template, messages) == ("[a] b</s>[Be brief. c] d</s>", " b</s> d</s>")


@pytest.mark.parametrize(
    ("reply", "reference"),
    [
        (assistant("<think>\nthree and four\n</think>\n\n7"), "7"),
        (assistant("7", reasoning_content="three and four"), "7"),
        (assistant([{"type": "thinking", "thinking": "three and four"}, {"type": "text", "text": "7"}]), "7"),
        (assistant(None, reasoning_content="three and four", tool_calls=[CALL]), '<call>look {"for": "oak"}</call>'),
    ],
)
def test_reasoning_is_learnt_and_what_follows_it_is_scored(reply, reference):
    tokenizer = byte_tokenizer(unmarked("reasoning"))
    (example,) = encoded(tokenizer, [{"messages": [user("a"), reply]}])
    assert tokenizer.decode(example.sequences[0].targets) == f"<think>\nthree and four\n</think>\n\n{reference}</turn>"
    assert example.references == (reference,)


@pytest.mark.parametrize("template", [unmarked("chatml"), None])
def test_an_indented_first_line_is_read_and_learnt(template):
    tokenizer = byte_tokenizer(template)
    (example,) = encoded(tokenizer, [{"text": "  if a:\n    b", "label": "\n    return x\n"}])
    assert "  if a:\n    b" in tokenizer.decode(example.prompt)
    assert tokenizer.decode(example.sequences[0].targets[:-1]) == "    return x"


@pytest.mark.parametrize(
    ("template", "prompt", "answer"), [(None, "{text}\n\n", "Fine"), (unmarked("chatml"), "{text}", "  Fine")]
)
def test_the_answer_is_taught_after_the_tokens_of_the_prompt_alone(template, prompt, answer):
    tokenizer = byte_tokenizer(template, merges=[("Ċ", "F"), ("Ċ", "Ġ"), ("Ċ", "Ċ")])
    (example,) = encoded(tokenizer, [{"text": "How?", "label": answer}], prompt=prompt)
    asked = (
        tokenizer.apply_chat_template([user("How?")], add_generation_prompt=True) if template else tokenizer("How?\n\n")
    )
    (sequence,) = example.sequences
    assert example.prompt.tolist() == asked.input_ids == sequence.ids[: sequence.reads[0] + 1].tolist()
    assert tokenizer.decode(sequence.targets[:-1]) == answer


@pytest.mark.parametrize("around", ["<s> $A", "<s> $A </s>"])
@pytest.mark.parametrize(("prompt", "answer"), [("{text}:", "b"), ("<s>{text}:", "b</s>")])
def test_a_plain_prompt_has_each_special_token_once(around, prompt, answer):
    tokenizer = byte_tokenizer(around=around)
    (example,) = encoded(tokenizer, [{"text": "a", "label": answer}], prompt=prompt)
    assert tokenizer.decode([*example.prompt, *example.sequences[0].targets]) == "<s>a: b</s>"
    assert example.references == ("b",)
    text, special = CausalPrompting(config_for(tokenizer), tokenizer).asked(TrainSettings(), example.original)
    assert tokenizer(text, add_special_tokens=special).input_ids == example.prompt.tolist()


def test_a_tokenizer_without_offsets_gives_the_same_loss():
    read, taught = read_and_taught(transformers.ByT5Tokenizer(), [user("a"), assistant("é"), user("c"), assistant("d")])
    assert (read, taught) == ("user: a\nassistant: é</s>user: c\nassistant: d</s>", " é</s> d</s>")


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (user([{"type": "image_url", "image_url": {"url": "a.png"}}]), "part of type 'image_url'"),
        (assistant("a", weight=0.5), "weight is 1 to learn it, or 0"),
        ({"from": "function_call", "value": "look(oak)"}, "a tool call must be JSON"),
        ({"role": "asistant", "content": "a"}, "Did you mean 'assistant'"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_row(message, cause):
    with pytest.raises(UserError, match=f"row 0: .*{cause}"):
        read_and_taught(unmarked("chatml"), [user("a"), message, assistant("b")])


def test_each_row_gives_the_template_its_own_variables_and_documents():
    template = (
        "{% for d in documents or [] %}[{{ d.title }}: {{ d.text }}]{% endfor %}"
        "{% set cue = '<turn>assistant\\n' + ('' if enable_thinking is not false else '(no thought at all) ') %}"
        "{% for m in messages %}{{ cue if m.role == 'assistant' else '<turn>' }}{{ m.content }}</turn>{% endfor %}"
        "{{ cue if add_generation_prompt }}"
    )
    tokenizer, messages = byte_tokenizer(template), [user("a"), assistant("b"), user("c"), assistant("d")]
    given = [({"enable_thinking": False}, None), (None, [{"title": "Oak", "text": "A tree."}]), ({}, [])]
    rows = [{"messages": messages, "chat_template_kwargs": own, "documents": documents} for own, documents in given]
    for (own, documents), example in zip(given, encoded(tokenizer, rows), strict=True):
        options, (sequence,) = {"documents": documents, **(own or {})}, example.sequences
        asked = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, **options)
        assert example.prompt.tolist() == asked.input_ids
        assert sequence.ids.tolist() == tokenizer.apply_chat_template(messages, **options).input_ids[:-1]
        assert tokenizer.decode(sequence.targets) == "b</turn>d</turn>"


@pytest.mark.parametrize("template", [unmarked("chatml"), None])
def test_a_model_with_no_format_for_documents_reads_them_as_json(template):
    read, _ = read_and_taught(template, [user("a"), assistant("b")], documents=["A tree."])
    assert 'Documents: [{"text": "A tree."}]' in read


@pytest.mark.parametrize(
    "keys", [{"input": "chat"}, {"input": "ask", "target": "say"}, {"input": "ask", "target": "b"}]
)
def test_a_conversation_in_json_text_is_the_same_under_any_columns_name(keys):
    messages, tokenizer = [user("a"), assistant("b")], byte_tokenizer(unmarked("chatml"))
    row = {"chat": json.dumps(messages), "ask": json.dumps(messages[:1]), "say": json.dumps(messages[1:]), "b": "b"}
    (example,) = encoded(tokenizer, [row], **keys)
    assert example.sequences[0].ids.tolist() == tokenizer.apply_chat_template(messages).input_ids[:-2]

import json
from pathlib import Path

import pytest
import tiny

import clforget
from clforget import UserError
from clforget.scenario.loader import load_scenario
from clforget.scenario.prepare import prepare
from clforget.tasks.prompt import Turn

NESTED = {
    "question": "Who?",
    "answers": {"text": ["Ann", " Ann Lee "]},
    "triples": [["Ann", "born", "1950"], ["Ann", "is", "tall"]],
    "people": [{"name": "Ann"}, {"name": "Bo"}],
    "a.b": "dotted",
}


def read(rows, kind="text-generation", split="test", **keys):
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {"kind": kind, "data": {"train": "rows.jsonl", "test": "rows.jsonl"}, **keys}
    splits = prepare(load_scenario({"model": "any", "tasks": [task]}), None).tasks[0].splits
    rows = splits["leaked" if split == "test" else split]
    return list(zip(rows.texts(), rows.targets, strict=True))


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"input": "question"}, "Who?"),
        ({"input": ["Question", "people.0.name", "a.b"]}, "Who?\nAnn\ndotted"),
        ({"input": "triples"}, "Ann, born, 1950; Ann, is, tall"),
        ({"prompt": "{{q}} {question} {people.name: or }"}, "{q} Who? Ann or Bo"),
    ],
)
def test_prompts_reach_nested_fields_and_lists(keys, expected):
    ((prompt, references),) = read([NESTED], target="answers.text", **keys)
    assert (str(prompt), references) == (expected, ("Ann", "Ann Lee"))


def test_a_cell_is_never_taken_for_a_template():
    ((prompt, _),) = read([{"text": "{label} {", "label": "secret"}], prompt="say {text}")
    assert str(prompt) == "say {label} {"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"prompt": "{questoin}"}, "Did you mean 'question'"),
        ({"prompt": "{answers.txt}"}, "Did you mean 'text'"),
        ({"prompt": "{question.__class__}"}, "unknown field '__class__'"),
        ({"prompt": "{question"}, "a brace is not matched"),
        ({"prompt": "the same for all"}, "names no column"),
        ({"input": "answers"}, "has the fields text"),
        ({"input": "people"}, "needs a role and a content"),
        ({"input": "question", "metrics": ["accuracy"]}, "These can: exact_match"),
        ({"input": "question", "generate": {"beam": 2}}, "Did you mean 'beams'"),
        ({"input": "question", "letters": True}, "letters is for kind: multiple-choice"),
    ],
)
def test_mistakes_are_named(keys, message):
    with pytest.raises(UserError, match=message):
        read([NESTED], target="answers.text", **keys)


def test_rows_with_one_prompt_merge_for_scoring_and_each_reference_trains():
    rows = [{"text": text, "label": label} for text, label in ["a1", "b2", "a3", "a1"]]
    found = {
        split: [(str(prompt), target) for prompt, target in read(rows, split=split, merge_references=True)]
        for split in ("train", "test")
    }
    assert found["test"] == [("a", ("1", "3", "1")), ("b", ("2",))]
    assert found["train"] == [("a", ("1",)), ("a", ("3",)), ("b", ("2",))]


def test_a_conversation_is_scored_on_its_last_reply():
    said = [("User", "hi"), ("assistant", "hello"), ("user", "2+2?"), ("assistant", "4"), ("user", "thanks")]
    messages = [{"role": role, "content": content} for role, content in said]
    ((prompt, references),) = read([{"messages": messages}, {"messages": messages[:1]}], system="Be brief.")
    assert prompt.turns == (Turn("system", "Be brief."), *(Turn(role.lower(), text) for role, text in said[:3]))
    assert references == ("4",)


@pytest.mark.parametrize("answers", [[0, 2], ["0", "2"], [1, 3], ["A", "c"], ["Red", "blue"]])
def test_the_right_choice_is_given_by_its_text_letter_or_number(answers):
    rows = [{"text": "?", "choices": ["red", "green", "blue"], "label": answer} for answer in answers]
    assert [target for _, target in read(rows, "multiple-choice")] == ["red", "blue"]


def test_choices_come_from_columns_and_can_be_lettered_as_in_mmlu():
    rows = [{"text": "Sky?", "a": "red", "b": "blue", "c": None, "label": "B"}]
    ((prompt, target),) = read(rows, "multiple-choice", choices=["a", "b", "c"], letters=True)
    assert (str(prompt), prompt.choices, target) == ("Sky?\nA. red\nB. blue\nAnswer:", ("A", "B"), "B")


def test_without_choices_the_labels_are_ranked():
    rows = [{"text": "?", "label": label} for label in ("spam", "ham", "Spam", "spam")]
    assert {(p.choices, target) for p, target in read(rows, "multiple-choice")} == {
        (("ham", "spam"), "spam"),
        (("ham", "spam"), "ham"),
    }


def test_an_answer_that_is_no_choice_names_its_row():
    rows = [{"text": "?", "choices": ["red", "green"], "label": answer} for answer in ("red", "green", "blue")]
    with pytest.raises(UserError, match="row 3: 'blue' is none of its choices"):
        read(rows, "multiple-choice")


@pytest.mark.parametrize("header", ["", "Text\r\n"])
def test_running_text_is_read_a_line_at_a_time(header):
    Path("general.txt").write_text(header + 'One, two; "three\r\n\r\nFour\tfive\r\n')
    task = {"kind": "language-modeling", "data": {"train": "general.txt"}}
    data = prepare(load_scenario({"model": "any", "tasks": [task], "references": [task]}), None)
    assert data.references[0].splits["train"].texts() == ['One, two; "three', "Four\tfive"]


def test_shots_are_taken_of_each_label_and_fewer_are_among_more():
    tiny.write_csv(Path("rows.csv"), tiny.text_rows(20, ["a", "a", "a", "b"]))
    tasks = [{"data": {"train": "rows.csv", "test": "rows.csv"}, "limit": {"shots": shots}} for shots in (2, 4)]
    few, more = (task.splits["train"] for task in prepare(load_scenario({"model": "any", "tasks": tasks}), None).tasks)
    assert sorted(few.targets) == ["a", "a", "b", "b"]
    assert set(few.ids) < set(more.ids)


def test_every_label_has_a_class_prompt_even_if_it_is_not_sampled():
    keys = {"prompt": "the digit {}", "class_names": {0: "zero"}, "limit": {"train": 2, "test": 3}}
    task = {"kind": "zero-shot-classification", "data": {"builtin": "digits"}, **keys}
    prompts = prepare(load_scenario({"model": "any", "tasks": [task]}), None).tasks[0].class_prompts
    assert list(prompts.values()) == ["the digit zero", *(f"the digit {digit}" for digit in range(1, 10))]


ASKED = [{"role": "user", "content": "2+2?"}]
REPLIED = [{"role": "assistant", "content": "4"}]
SHAREGPT = [{"from": "human", "value": "2+2?"}, {"from": "gpt", "value": "4"}]


@pytest.mark.parametrize(
    ("row", "keys", "expected"),
    [
        ({"instruction": "2+2?", "input": "", "output": "4"}, {}, "2+2?"),
        ({"instruction": "Add.", "input": "2+2", "output": "4", "text": "Add. 2+2 4"}, {}, "Add.\n2+2"),
        ({"instruction": "Add.", "context": "2+2", "response": "4"}, {}, "Add.\n2+2"),
        (
            {"instruction": "2+2?", "output": "4", "system": "Add.", "history": [["1+1?", "2"]]},
            {},
            "system: Add.\nuser: 1+1?\nassistant: 2\nuser: 2+2?",
        ),
        ({"prompt": "2+2 is\n", "completion": " 4"}, {}, "2+2 is\n"),
        ({"prompt": ASKED, "completion": REPLIED}, {}, "2+2?"),
        ({"prompt": ASKED, "completion": "4"}, {}, "2+2?"),
        ({"prompt": "2+2?", "chosen": ASKED + REPLIED}, {"input": "prompt", "target": "chosen"}, "2+2?"),
        ({"messages": json.dumps(ASKED + REPLIED)}, {}, "2+2?"),
        ({"messages": ASKED + REPLIED, "label": "sums"}, {}, "2+2?"),
        ({"messages": [*ASKED, *REPLIED, *ASKED, {"role": "assistant", "content": "5", "weight": 0}]}, {}, "2+2?"),
        ({"conversations": SHAREGPT}, {}, "2+2?"),
        ({"conversations": SHAREGPT}, {"input": "conversations.value"}, "2+2?"),
        ({"conversations": SHAREGPT, "label": "4"}, {"input": "conversations.value"}, "2+2?"),
        ({"conversations": SHAREGPT * 2}, {"input": "conversations.value", "target": "conversations.1.value"}, "2+2?"),
        ({"conversations": SHAREGPT}, {"input": "conversations.0.value", "target": "conversations.1.value"}, "2+2?"),
    ],
)
def test_well_known_layouts_are_read_with_the_answer_kept_out_of_the_prompt(row, keys, expected):
    ((prompt, references),) = read([row], **keys)
    assert (str(prompt), references) == (expected, ("4",))


def test_a_whole_conversation_is_a_prompt_only_where_the_target_is_none_of_its_turns():
    row, prompt = {"conversations": SHAREGPT, "topic": "sums", "answer": "4"}, "Of what? {conversations.value}"
    assert str(read([row], prompt=prompt, target="topic")[0][0]) == "Of what? 2+2?, 4"
    with pytest.raises(UserError, match="holds every turn, and so the answer"):
        read([row], prompt=prompt, target="answer")


def test_an_alpaca_table_of_text_needs_no_keys():
    tiny.write_csv(
        Path("rows.csv"), [("Add.", f"{n}+1", f"    return {n}") for n in range(5)], ("instruction", "input", "output")
    )
    task = {"kind": "text-generation", "data": {"train": "rows.csv"}}
    example = checked(tasks=[task])["tasks"][0]["example"]
    assert example == {"prompt": f"Add.\n{example['prompt'][5]}+1", "target": (f"    return {example['prompt'][5]}",)}


def checked(**keys):
    return clforget.check({"model": "any", **keys})


def test_a_target_takes_the_place_of_a_conversations_last_reply():
    messages = [{"role": "user", "content": "2+2?"}, {"role": "assistant", "content": "4"}]
    ((prompt, references),) = read([{"messages": messages, "answer": "four"}], target="answer")
    assert (str(prompt), references) == ("2+2?", ("four",))


def test_all_splits_count_their_answers_from_the_same_number():
    for split, answers in {"train": "123", "test": "12"}.items():
        tiny.write_csv(Path(f"{split}.csv"), [(split, *"xyz", a) for a in answers], ("text", *"abc", "label"))
    task = {"kind": "multiple-choice", "choices": list("abc"), "data": {"train": "train.csv", "test": "test.csv"}}
    assert prepare(load_scenario({"model": "any", "tasks": [task]}), None).tasks[0].splits["test"].targets == ["x", "y"]


def test_references_merge_only_within_a_cut():
    rows = [{"text": "a", "label": f"{language}-a", "language": language} for language in ("de", "fr")]
    assert read(rows, merge_references=True, cut={"column": "language"})[0][1] == ("de-a",)


def test_zero_shot_tasks_do_not_pretend_to_share_a_head():
    task = {"kind": "zero-shot-classification", "data": {"builtin": "digits"}, "cut": {"column": "label"}}
    with pytest.raises(UserError, match="cannot share a head"):
        checked(heads="shared", tasks=[task])


def test_an_entry_takes_only_the_defaults_that_fit_it():
    defaults = {"data": {"train": "any.csv"}, "metrics": ["bleu"], "prompt": "say {text}"}
    tasks = [{"kind": "text-generation"}, {"kind": "text-generation", "input": "other"}, {"kind": "language-modeling"}]
    found = load_scenario({"model": "any", "defaults": defaults, "tasks": tasks}).tasks
    assert [(task.kind_keys.get("prompt"), task.metrics) for task in found] == [
        ("say {text}", ["bleu"]),
        (None, ["bleu"]),
        (None, []),
    ]

"""Entities: reading them, their loss and score, and the exported tagger."""

import json
import random
from pathlib import Path

import datasets
import exports
import mlflow
import pandas
import pytest
import tiny
import torch
import transformers

import clforget
from clforget import UserError
from clforget.data.entity_tags import as_iob2
from clforget.kinds import KINDS
from clforget.scenario.loader import load_scenario
from clforget.scenario.prepare import prepare
from clforget.tasks.config import TrainSettings
from clforget.tasks.metrics.scores import METRICS
from clforget.tasks.task import Task

KIND = KINDS["token-classification"]
TYPES = {"w0": "PER", "w1": "PER", "w2": "LOC", "w3": "LOC", "w4": "ORG", "w5": "ORG"}
WORDS = [["Ann", "Lee", "left", "#"], ["Rome", "Oslo"]]
TAGS = [["B-PER", "I-PER", "O", "O"], ["B-LOC", "B-LOC"]]


def sentences(count, seed, types=("PER", "LOC", "ORG")):
    """Each word has one type, which is marked only if it is among `types`."""
    generator = random.Random(seed)
    rows = [generator.choices(tiny.WORDS[:12], k=generator.randint(4, 8)) for _ in range(count)]
    return [(words, [f"B-{TYPES[w]}" if TYPES.get(w) in types else "O" for w in words]) for words in rows]


def write(name, rows):
    Path(name).write_text("\n".join("".join(f"{w} {t}\n" for w, t in zip(*row, strict=True)) for row in rows))
    return str(Path(name).resolve())


def entry(name, types=("PER", "LOC", "ORG"), count=16, **keys):
    data = {split: write(f"{name}-{split}.conll", sentences(count, name + split, types)) for split in ("train", "test")}
    return {"name": name, "kind": KIND.name, "data": data, **keys}


def read(file, **keys):
    task = {"kind": KIND.name, **keys, "data": {"train": file, "test": file, **keys.get("data", {})}}
    rows = prepare(load_scenario({"model": "none", "tasks": [task]}), None).tasks[0].splits["train"]
    return [text.split() for text in rows.texts()], list(map(list, rows.targets))


def task_of(model, name, rows):
    texts, targets = [" ".join(words) for words, _ in rows], [tuple(tags) for _, tags in rows]
    labels = tuple(sorted({label for target in targets for label in KIND.labels_in(target)}))
    task = Task(name, KIND, "shared", labels, TrainSettings(batch_size=4, lr=1e-2), (METRICS["entity_f1"],))
    task.train = task.test = task.examples(KIND.encode(model, task, texts, targets), targets, texts)
    return task


@pytest.mark.parametrize(
    "tags",
    [
        "B-PER I-PER O B-LOC B-LOC",
        "I-PER I-PER O I-LOC B-LOC",
        "B-PER E-PER O S-LOC S-LOC",
        "b_PER l_PER o u_LOC u_LOC",
        "PER PER O LOC B-LOC",
        "B-PER M-PER O S-LOC S-LOC",
    ],
)
def test_every_scheme_becomes_iob2(tags):
    assert as_iob2(tags.split()) == ["B-PER", "I-PER", "O", "B-LOC", "B-LOC"]


@pytest.mark.parametrize("name", ["rows.conll", "rows.txt", "rows.tsv"])
@pytest.mark.parametrize(("between", "ending"), [(" ", "\n"), ("\t", "\r\n"), (" NNP B-NP ", "\n")])
def test_conll_files_are_read_however_they_are_written(name, between, ending):
    blocks = [[between.join(pair) for pair in zip(*row, strict=True)] for row in zip(WORDS, TAGS, strict=True)]
    lines = ["-DOCSTART- -X- -X- O", "", "# sent_id = 1", *blocks[0], "", " ", *blocks[1]]
    Path(name).write_bytes(ending.join(lines).encode("utf-8-sig"))
    assert read(name) == (WORDS, TAGS)


@pytest.mark.parametrize(
    ("name", "header", "line"),
    [
        ("universal.iob2", "# newdoc\n# text: Ann left\n", "{n}\t{word}\t{tag}\t-\t-"),
        ("tag-first.bio", "", "{tag}\t{word}"),
        ("header.conll", "word\ttag\n", "{word}\t{tag}"),
        ("header.tsv", "tokens\tlabel\n", "{word}\t{tag}"),
    ],
)
def test_the_words_and_tags_are_found_in_other_layouts(name, header, line):
    words = [["Ann", "Lee", "left", "now"], WORDS[1]]
    rows = (enumerate(zip(*row, strict=True), 1) for row in zip(words, TAGS, strict=True))
    Path(name).write_text(
        header + "\n\n".join("\n".join(line.format(n=n, word=w, tag=t) for n, (w, t) in row) for row in rows)
    )
    assert read(name) == (words, TAGS)


def test_bare_types_and_a_table_without_a_header_are_read():
    Path("io.txt").write_text("Ann PER\nLee PER\nleft O\n")
    assert read("io.txt", labels={"PER": "name"})[1] == [["B-name", "I-name", "O"]]
    Path("rows.tsv").write_text("".join(f"{' '.join(w)}\t{' '.join(t)}\n" for w, t in zip(WORDS, TAGS, strict=True)))
    assert read("rows.tsv", data={"columns": ["tokens", "label"]}) == (WORDS, TAGS)


@pytest.mark.parametrize(
    ("name", "text", "data", "message"),
    [
        ("a.conll", "Ann NNP B-PER\nleft VBD O", {"columns": ["tokens", "label"]}, "data.columns names 2"),
        ("a.conll", "Ann NNP\nleft VBD", {}, "has the tag 'NNP'"),
        ("a.conll", "in O\nto O\nNew York B-LOC", {}, "line 3 has 3 fields"),
        ("a.csv", "tokens,label\nAnn,B-PER\nLee,I-PER", {}, "each row has one word"),
    ],
)
def test_what_would_be_misread_is_refused(name, text, data, message):
    Path(name).write_text(text)
    with pytest.raises(UserError, match=message):
        read(name, data=data)


def test_a_head_in_another_scheme_is_scored_by_its_entities(bert_folder):
    labels = ["O", "B-PER", "I-PER", "L-PER", "U-PER"]
    model = transformers.AutoModelForTokenClassification.from_pretrained(bert_folder, id2label=dict(enumerate(labels)))
    model.classifier.bias.data[4] = 100
    model.save_pretrained("bilou")
    transformers.AutoTokenizer.from_pretrained(bert_folder).save_pretrained("bilou")
    task = {"kind": KIND.name, "data": {"test": write("all.conll", [(["w0", "w1", "w0"], ["U-PER"] * 3)])}}
    assert clforget.audit({"model": "bilou", "tasks": [task]}, tuned="bilou").findings[0].tuned == 1


def test_a_checkpoints_head_is_not_shared_with_another_kind(scenario):
    clforget.run(scenario | {"heads": "shared", "probes": []}, strategies=["frozen"], out="first")
    with pytest.raises(UserError, match="cannot share a head"):
        clforget.run(scenario | {"heads": "shared", "probes": [], "tasks": [entry("new")]}, start="first")


def test_columns_of_words_and_tags_are_read_from_every_format():
    frame = pandas.DataFrame({"tokens": WORDS, "label": TAGS})
    frame.to_json("lists.jsonl", orient="records", lines=True)
    frame.to_csv("pandas.csv", index=False)
    frame.map(" ".join).to_csv("spaces.csv", index=False)
    datasets.Dataset.from_pandas(frame).to_csv("numpy.csv")
    names = ["O", "B-PER", "I-PER", "B-LOC"]
    numbers = {"tokens": WORDS, "label": [[names.index(tag) for tag in tags] for tags in TAGS]}
    features = {
        "tokens": datasets.List(datasets.Value("string")),
        "label": datasets.List(datasets.ClassLabel(names=names)),
    }
    datasets.Dataset.from_dict(numbers, datasets.Features(features)).to_parquet("named.parquet")
    for file in ("lists.jsonl", "pandas.csv", "spaces.csv", "numpy.csv", "named.parquet"):
        assert read(file) == (WORDS, TAGS), file
    pandas.DataFrame(numbers).to_parquet("numbers.parquet")
    assert read("numbers.parquet", labels=dict(enumerate(names))) == (WORDS, TAGS)
    with pytest.raises(UserError, match="has the tag 1. Say what the numbers stand for"):
        read("numbers.parquet")


def test_types_are_renamed_or_dropped():
    file = write("rows.conll", zip(WORDS, TAGS, strict=True))
    assert read(file, labels={"per": "person", "LOC": "O"})[1] == [["B-person", "I-person", "O", "O"], ["O", "O"]]
    with pytest.raises(UserError, match="labels: unknown label 'MISC'"):
        read(file, labels={"MISC": "other"})


def test_bad_rows_are_refused_by_their_place():
    Path("short.jsonl").write_text(json.dumps({"tokens": ["a", "b"], "label": ["O"]}))
    with pytest.raises(UserError, match="row 1 has 2 words and 1 tags"):
        read("short.jsonl")
    Path("bare.conll").write_text("a O\nb\n")
    with pytest.raises(UserError, match="line 2 has 1 fields"):
        read("bare.conll")


def test_entity_scores_are_those_worked_by_hand():
    right = [("B-PER", "I-PER", "O", "B-LOC"), ("B-LOC", "B-LOC", "O", "O")]
    given = [["B-PER", "O", "O", "B-LOC"], ["I-LOC", "B-LOC", "B-PER", "B-PER"]]
    scores = {name: METRICS[f"entity_{name}"](right, given, ()) for name in ("precision", "recall", "f1", "f1_macro")}
    assert scores == pytest.approx({"precision": 3 / 6, "recall": 3 / 4, "f1": 0.6, "f1_macro": 0.5})


def test_the_loss_is_transformers_own_with_every_token_of_a_word_labelled(steady_bert):
    learner, task = (
        tiny.learner_for(steady_bert),
        task_of(steady_bert, "a", [(["w0-w1", "w7"], ["B-PER", "O"]), (["w2"], ["B-LOC"])]),
    )
    learner.add_task(task)
    network = learner.network
    standard = transformers.BertForTokenClassification(
        transformers.BertConfig(
            **network.backbone.config.to_dict() | {"id2label": dict(enumerate(task.labels)), "label2id": None}
        )
    ).eval()
    standard.bert.load_state_dict(network.backbone.state_dict())
    standard.classifier.load_state_dict(network.head("shared").blocks[0].state_dict())
    tags = [[None, "B-PER", "I-PER", "I-PER", "O", None], [None, "B-LOC", *[None] * 4]]
    labels = torch.tensor([[task.labels.index(tag) if tag else -100 for tag in row] for row in tags])
    inputs = steady_bert.tokenizer(["w0-w1 w7", "w2"], padding=True, return_tensors="pt")
    torch.testing.assert_close(network(network.collate(task.train)).loss, standard(**inputs, labels=labels).loss)


def test_an_o_may_be_an_entity_of_a_type_that_its_task_does_not_mark(steady_bert):
    learner = tiny.learner_for(steady_bert)
    learner.add_task(task_of(steady_bert, "old", [(["w0"], ["B-PER"])]))
    learner.add_task(new := task_of(steady_bert, "new", [(["w0", "w2"], ["O", "B-LOC"])]))
    output = learner.network(learner.network.collate(new.train))
    first, second = (dict(zip(learner.run.head(new).labels, row, strict=True)) for row in output.logits.softmax(1))
    expected = -((first["O"] + first["B-PER"] + first["I-PER"]).log() + second["B-LOC"].log()) / 2
    torch.testing.assert_close(output.loss, expected)


def test_extendner_distils_where_the_tag_is_o(steady_bert):
    learner = tiny.learner_for(steady_bert, "extendner(temperature=2)")
    learner.learn(task_of(steady_bert, "old", [(["w0", "w7"], ["B-PER", "O"])]))
    learner.begin_task(new := task_of(steady_bert, "new", [(["w0", "w2", "w8"], ["O", "B-LOC", "O"])]))
    batch = learner.network.collate(new.train)
    teacher = (learner.network(batch).logits[:, :3].detach() / 2).softmax(1)
    for weight in learner.run.trainable().values():
        weight.data += 0.1 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    step = learner.make_step(learner.network(batch), 1.0, terms := {})
    divergences = (teacher * (teacher.log() - (step.logits / 2).log_softmax(1)[:, :3])).sum(1)
    torch.testing.assert_close(terms["extendner"], 4 * (divergences[0] + divergences[2]) / 3)
    torch.testing.assert_close(terms["task"], -step.logits[1].log_softmax(0)[3] / 3)


def test_a_cut_deals_out_the_training_rows_and_marks_each_tasks_types_alone():
    task = entry("all", count=30, cut={"classes": [["per"], ["LOC", "ORG"]]})
    first, second = prepare(load_scenario({"model": "none", "tasks": [task]}), None).tasks
    assert (first.labels, len(second.labels)) == (["B-PER", "I-PER", "O"], 5)
    assert len({*first.splits["train"].ids, *second.splits["train"].ids}) == 30 == 2 * len(first.splits["train"])
    assert list(map(list, first.splits["test"].targets)) == [tags for _, tags in sentences(30, "alltest", ["PER"])]


@pytest.mark.parametrize("family", ["bert", "modernbert", "gpt2"])
def test_the_export_tags_as_it_was_scored(family):
    special = dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 0)
    model = tiny.save_text_model("base", family, **special) if family == "modernbert" else exports.text_model(family)
    scenario = {"model": model, "heads": "shared", "train": exports.TRAIN | {"max_length": 32}}
    results = clforget.run(scenario | {"tasks": [entry("people", ["PER"]), entry("all")]}, strategies=["lora"])
    scored, rows = exports.predictions(results, "all"), [words for words, _ in sentences(16, "alltest")]
    assert len({tag for tags in scored for tag in tags}) > 1
    for adapter in (family == "bert", False):
        folder = clforget.export(results, to=f"export-{adapter}", adapter=adapter, overwrite=True)
        assert list(map(exports.from_card(folder)["answer"], rows)) == scored
    if family != "gpt2":  # each of whose words has several tokens
        tagger = transformers.pipeline("token-classification", str(folder), ignore_labels=[])
        assert [[token["entity"] for token in tagger(" ".join(words))] for words in rows] == scored


def test_a_deployed_tagger_is_extended_probed_protected_and_audited(bert_folder):
    scenario = {
        "model": bert_folder,
        "heads": "shared",
        "train": {"epochs": 12, "batch_size": 8, "lr": 1e-2, "head_lr": 3e-2},
    }
    first = clforget.run(scenario | {"tasks": [entry("people", ["PER"], 32)], "probes": [entry("fresh", count=32)]})
    assert first.runs[0].scores["people"][-1] > 0.9 and first.runs[0].scores["fresh"][0] > 0.2
    deployed = clforget.export(first, to="deployed", register="tagger")
    served = mlflow.pyfunc.load_model("models:/tagger/1")
    assert served.predict(["w0 w9", ["w9", "w1"]]) == [["B-PER", "O"], ["O", "B-PER"]]
    scenario |= {"model": str(deployed), "tasks": [entry("places", ["LOC"], 32)], "references": [entry("old", ["PER"])]}
    scenario["probes"] = [entry("golden", ["PER"], head="model")]
    strategies = ["extendner", "lwf(protect='old')", "ewc(protect='old')", "replay(protect='old')"]
    results = clforget.run(scenario, strategies=strategies, out="second")
    for run in results.runs:
        assert run.scores["golden"][0] > 0.9 and run.scores["golden"][1] > 0.7, run.strategy
    tuned = clforget.export(results, strategy="extendner", to="tuned")
    found = clforget.audit(
        {"model": str(deployed), "tasks": [entry("both", ["PER", "LOC"])]}, tuned=tuned, max_drop=0.2
    )
    whole, old = found.findings
    assert found.passed and whole.tuned > whole.base and old.base > 0.9 and "base model's classes" in old.name


def test_a_word_past_the_length_limit_is_a_miss(bert_folder):
    task = entry("long", train={"max_length": 4})
    results = clforget.run({"model": bert_folder, "tasks": [task]}, strategies=["frozen"])
    for tags, (words, _) in zip(exports.predictions(results, "long"), sentences(16, "longtest"), strict=True):
        assert tags[2:] == ["O"] * (len(words) - 2)


def test_an_encoder_decoder_is_refused():
    with pytest.raises(UserError, match="cannot label tokens"):
        clforget.run({"model": exports.text_model("t5"), "tasks": [entry("a")]})

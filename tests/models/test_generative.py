"""Losses and outputs of generative models, against the stock model given one example at a time."""

from dataclasses import replace

import pytest
import tiny
import torch
import transformers
from tiny import PACKED_CAUSAL_FAMILIES, SEQ2SEQ_FAMILIES
from torch.nn import functional

from clforget import UserError
from clforget.evaluation import inference
from clforget.evaluation.scoring import predict, score
from clforget.models.hf.causal_lm import CausalModel
from clforget.models.layers.target_modules import find_targets
from clforget.tasks.config import Decoding
from clforget.tasks.prompt import Prompt, Turn

ANSWERS = ("yes", "no at all", "x")
GENERATION = {"kind": "text-generation", "labels": ANSWERS, "max_length": 100}
PACKED = [*PACKED_CAUSAL_FAMILIES, *SEQ2SEQ_FAMILIES]


def hf_arguments(folder, family, text, answer, *, ended=True):
    """One example, written out by hand, with the labels that the stock model computes its loss from."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if family in SEQ2SEQ_FAMILIES:
        labels = tokenizer(answer, add_special_tokens=ended, return_tensors="pt").input_ids
        return {"input_ids": tokenizer(text, return_tensors="pt").input_ids, "labels": labels}
    if family == "llama":
        asked, written = f"<turn>user\n{text}</turn>\n<turn>assistant\n", answer + "</turn>" * ended
    else:
        asked, written = f"{text}\nAnswer:", f" {answer}" + "</s>" * ended
    asked, written = tokenizer(asked).input_ids, tokenizer(written).input_ids
    return {"input_ids": torch.tensor([asked + written]), "labels": torch.tensor([[-100] * len(asked) + written])}


def stock_nll(stock, arguments):
    count = (arguments["labels"] >= 0).sum()
    return stock(**arguments).loss * count, count


@pytest.mark.parametrize("family", [*PACKED, "opt"])
@pytest.mark.parametrize("packing", [True, False])
def test_loss_and_gradient_are_the_stock_models_on_the_target_alone(tmp_path, family, packing):
    model = tiny.load(tmp_path, family)
    task = tiny.task_for(model, count=24, packing=packing, **GENERATION)
    network = tiny.learner_for(model).network
    batch = network.collate(task.train)
    assert (len(batch.inputs["input_ids"]) < 24) == (packing and family != "opt")
    found = network(batch).loss

    stock = tiny.hf_class(family).from_pretrained(tmp_path)
    sums = [stock_nll(stock, hf_arguments(tmp_path, family, *row)) for row in tiny.text_rows(24, ANSWERS)]
    expected = sum(nll for nll, _ in sums) / sum(count for _, count in sums)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)
    ours = torch.autograd.grad(found, list(network.parameters()))
    torch.testing.assert_close(ours, torch.autograd.grad(expected, list(stock.parameters())), atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_packing_into_few_shapes_changes_no_loss(tmp_path, family, attention):
    model = tiny.load(tmp_path, family)
    model.backbone = tiny.hf_class(family).from_pretrained(tmp_path, attn_implementation=attention)
    inputs = [example.input for example in tiny.task_for(model, **GENERATION).train]
    packed, padded = (model.collate(inputs, pack=pack, few_shapes=True) for pack in (True, False))
    torch.testing.assert_close(*(tuple(model.run_backbone(model.backbone, batch)) for batch in (packed, padded)))


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
@pytest.mark.parametrize("beams", [1, 3])
def test_batched_generation_equals_the_stock_models_one_at_a_time(tmp_path, family, beams):
    model = tiny.load(tmp_path, family)
    task = tiny.task_for(model, count=9, epochs=6, **GENERATION)
    task.decoding = Decoding(max_new_tokens=12, beams=beams)
    learner = tiny.learner_for(model)
    learner.learn(task)  # a little, so that some outputs end and others run on
    found = inference.texts(learner, task, task.test)

    stock, tokenizer = learner.run.backbone, transformers.AutoTokenizer.from_pretrained(tmp_path)
    expected = []
    for text, answer in tiny.text_rows(9, ANSWERS):
        ids, labels = hf_arguments(tmp_path, family, text, answer).values()
        ids = ids if family == "t5" else ids[labels < 0][None]
        written = stock.generate(ids, max_new_tokens=12, num_beams=beams)[0, 0 if family == "t5" else ids.shape[1] :]
        expected.append(tokenizer.decode(written, skip_special_tokens=True).strip())
    assert found == expected
    assert len(set(found)) > 1


def test_the_models_own_sampling_settings_do_not_reach_a_score(tmp_path):
    model = tiny.load(tmp_path, "gpt2")
    task = tiny.task_for(model, **GENERATION)
    greedy = inference.texts(tiny.learner_for(model), task, task.test)
    transformers.GenerationConfig(do_sample=True, repetition_penalty=9.0).save_pretrained(tmp_path)
    assert inference.texts(tiny.learner_for(CausalModel.load(str(tmp_path))), task, task.test) == greedy


@pytest.mark.parametrize(
    ("family", "taught"),
    [("llama", "yes</turn>no</turn>x</turn>"), ("gpt2", " yes</s> no</s> x</s>"), ("t5", "x</s>")],
)
def test_every_turn_of_the_assistants_is_taught_and_nothing_else(tmp_path, family, taught):
    model = tiny.load(tmp_path, family)
    said = [("system", "no"), ("user", "yes"), ("assistant", "yes"), ("user", "no"), ("assistant", "no"), ("user", "x")]
    task = tiny.task_for(model, **GENERATION)
    (encoded,) = tiny.encoded(model, task, [Prompt(tuple(Turn(*turn) for turn in said))], [("x",)])
    decode = transformers.AutoTokenizer.from_pretrained(tmp_path).decode
    assert decode(encoded.sequences[0].targets) == taught
    assert decode(encoded.prompt).endswith(
        {"llama": "<turn>assistant\n", "gpt2": "\nassistant:", "t5": "x</s>"}[family]
    )


def test_a_long_prompt_keeps_its_start_its_cue_and_its_whole_answer(tmp_path, caplog):
    model = tiny.load(tmp_path, "gpt2")
    task = tiny.task_for(model, kind="text-generation", max_length=16)
    (encoded,) = tiny.encoded(model, task, [Prompt((Turn("user", "yes" + " x" * 900),))], [("no no",)])
    decode = transformers.AutoTokenizer.from_pretrained(tmp_path).decode
    assert len(encoded.prompt) == 16
    assert decode(encoded.prompt).startswith("yes x")
    assert decode(encoded.prompt).endswith("x\nAnswer:")
    assert decode(encoded.sequences[0].targets) == " no no</s>"
    assert "1 of 1 prompts or answers lose tokens" in caplog.text


@pytest.mark.parametrize("answer", ["no", "5"])
def test_the_prompt_is_the_templates_own_whatever_the_answer_or_the_day(tmp_path, answer):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.save_generative_model(tmp_path, "llama"))
    # Like Mistral's, it writes some text only while a turn is the last, and a space before a reply.
    tokenizer.chat_template = (
        "{% for m in messages %}{% if m.role == 'user' %}[{% if loop.last %}{{ strftime_now('%Y') }} {% endif %}"
        "{{ m.content }}]{% else %} {{ m.content }}</s>{% endif %}{% endfor %}"
    )
    tokenizer.save_pretrained(tmp_path)
    model = CausalModel.load(str(tmp_path))
    (encoded,) = tiny.encoded(
        model, tiny.task_for(model, **GENERATION), [Prompt((Turn("user", "yes or no?"),))], [(answer,)]
    )
    assert tokenizer.decode(encoded.prompt) == "[2025 yes or no?]"
    assert tokenizer.decode(encoded.sequences[0].targets).strip() == f"{answer}</s>"


def test_a_ban_on_repeats_still_lets_the_model_copy_from_its_prompt(tmp_path):
    model = tiny.load(tmp_path, "gpt2")
    task, learner = tiny.task_for(model, count=4, epochs=40, **GENERATION), tiny.learner_for(model)
    prompts, answers = [Prompt((Turn("user", "a x y z"),)), Prompt((Turn("user", "?"),))], [("x y z",), ("x x x x",)]
    task.train = task.examples(tiny.encoded(model, task, prompts, answers), answers, "ab")
    learner.learn(task)
    assert inference.texts(learner, task, task.train) == ["x y z", "x x x x"]
    task.decoding = Decoding(no_repeat_ngram=2)
    copied, repeated = inference.texts(learner, task, task.train)
    assert copied == "x y z"
    assert "x x x" not in repeated


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
def test_choices_are_ranked_by_the_stock_models_likelihood(tmp_path, family):
    model = tiny.load(tmp_path, family)
    task = tiny.task_for(model, kind="multiple-choice", max_length=100)
    offered = [("A", "B", "C"), ("yes", "no at all"), ("x", "yes", "y", "no no")]
    prompts = [Prompt((Turn("user", f"w{n} " * n + "?"),), choices) for n, choices in enumerate(offered)]
    examples = task.examples(tiny.encoded(model, task, prompts, ["B", "yes", "y"]), ["B", "yes", "y"], "abc")
    learner = tiny.learner_for(model)

    stock = tiny.hf_class(family).from_pretrained(tmp_path)
    expected = [
        torch.stack([-stock_nll(stock, hf_arguments(tmp_path, family, str(p), c, ended=False))[0] for c in p.choices])
        for p in prompts
    ]
    for found, own in zip(inference.logits(learner, task, examples), expected, strict=True):
        torch.testing.assert_close(found[: len(own)], own.detach(), atol=1e-4, rtol=1e-5)
    best = [choices[own.argmax()] for choices, own in zip(offered, expected, strict=True)]
    assert predict(learner, task, examples, probe=True) == {"label": best}

    task.settings = replace(task.settings, label_smoothing=0.2)
    losses = [
        functional.cross_entropy(own, torch.tensor(right), label_smoothing=0.2)
        for own, right in zip(expected, [1, 0, 2], strict=True)
    ]
    torch.testing.assert_close(learner.network(learner.network.collate(examples)).losses, torch.stack(losses))


def test_causal_perplexity_is_over_all_tokens_and_not_a_mean_of_texts(tmp_path):
    model = tiny.load(tmp_path, "gpt2")
    task = tiny.task_for(model, kind="language-modeling", max_length=100)
    stock, tokenizer = (c.from_pretrained(tmp_path) for c in (tiny.hf_class("gpt2"), transformers.AutoTokenizer))
    rows = [tokenizer("</s>" + text, return_tensors="pt").input_ids for text, _ in tiny.text_rows(12, "xyz")]
    total = sum(stock(ids, labels=ids).loss * (ids.numel() - 1) for ids in rows)
    expected = (total / sum(ids.numel() - 1 for ids in rows)).exp().item()
    found = score(task, task.test, predict(tiny.learner_for(model), task, task.test, probe=True))
    assert found == {"perplexity": pytest.approx(expected, rel=1e-5)}


@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert", "deberta-v2"])
def test_masked_loss_is_the_stock_models_on_the_same_masks(tmp_path, family):
    model = tiny.load(tmp_path, f"masked {family}")
    task = tiny.task_for(model, kind="language-modeling")
    stock = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    expected = []
    for (text, _), example in zip(tiny.text_rows(12, "xyz"), task.test, strict=True):
        whole, ids = (
            tokenizer(text, return_tensors="pt").input_ids,
            torch.tensor(example.input.sequences[0].ids)[None],
        )
        assert (ids != whole).sum() == max(1, round(0.15 * len(text.split())))
        expected.append(-stock_nll(stock, {"input_ids": ids, "labels": whole.where(ids != whole, -100)})[0])
    found = inference.log_likelihoods(tiny.learner_for(model), task, task.test)
    torch.testing.assert_close(found, torch.stack(expected).detach(), atol=1e-4, rtol=1e-5)
    assert all(".layer." in path for path in find_targets(model.backbone, "all", model.head_paths))


@pytest.mark.parametrize("kind", ["text-generation", "text-classification"])
def test_label_smoothing_is_torchs(tmp_path, kind):
    model = tiny.load(tmp_path, "gpt2")
    task, learner = tiny.task_for(model, kind=kind, labels=ANSWERS, label_smoothing=0.1), tiny.learner_for(model)
    learner.add_task(task)
    output = learner.network(learner.network.collate(task.train))
    expected = functional.cross_entropy(output.logits, output.targets.long(), label_smoothing=0.1)
    torch.testing.assert_close(output.loss, expected)


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
def test_a_classification_head_is_the_stock_classifiers(tmp_path, family):
    model = tiny.load(tmp_path, family)
    task, learner = tiny.task_for(model, max_length=100), tiny.learner_for(model)
    learner.add_task(task)
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path, num_labels=3)
    head = stock.classification_head if family == "t5" else stock.score
    for theirs, ours in zip(head.parameters(), learner.network.heads.parameters(), strict=True):
        theirs.data = ours.data
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    expected = [stock(**tokenizer(text, return_tensors="pt")).logits[0] for text, _ in tiny.text_rows(12, "xyz")]
    torch.testing.assert_close(inference.logits(learner, task, task.test), torch.stack(expected).detach())


def test_a_causal_classifier_brings_its_head(tmp_path):
    classifier = transformers.AutoModelForSequenceClassification
    model = tiny.load(tmp_path, "llama", auto_class=classifier, id2label={0: "ham", 1: "spam"})
    assert model.pretrained_head.labels == ["ham", "spam"]
    with pytest.raises(UserError, match="came without lm_head"):
        tiny.task_for(model, **GENERATION)


def test_kinds_that_a_model_cannot_run_are_refused(tmp_path, bert):
    with pytest.raises(UserError, match="is an encoder, and cannot run text-generation"):
        tiny.task_for(bert, **GENERATION)
    with pytest.raises(UserError, match="without its head for masked tokens"):
        tiny.task_for(bert, kind="language-modeling")
    with pytest.raises(UserError, match="Use text-generation"):
        tiny.task_for(tiny.load(tmp_path, "t5"), kind="language-modeling")

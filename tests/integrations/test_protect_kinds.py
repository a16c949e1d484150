"""Each kind of model under `protect`: a strategy sees the loss that transformers computes, and can act on it."""

import pytest
import tiny
import torch
import trainers
import transformers
from datasets import Dataset, DatasetDict
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer import losses

import clforget
from clforget import Strategy, UserError, hookimpl

TEXTS = [text for text, _ in tiny.text_rows(16, "xyz")]
TAGS = ("O", "B-A", "I-A", "B-B")
SEEN = []


class Losses(Strategy):
    """The batch's loss from the user's own states, and from a pass of ours."""

    name = "losses"

    @hookimpl
    def extra_loss(self, step):
        SEEN.append((step.loss.item(), step.forward().loss.item()))


def classifier(folder, month, family="bert", **options):
    if not month:
        dropout = {"classifier_dropout": 0.0, "attention_dropout": 0.0, "dropout": 0.0, "seq_classif_dropout": 0.0}
        tiny.save_text_model(folder, family, **tiny.NO_DROPOUT, **dropout)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, **options)
    return model, tokenizer, [dict(tokenizer(text, TEXTS[0])) for text in TEXTS[month::2]]


def labelled(family):
    def make(folder, month):
        model, tokenizer, rows = classifier(folder, month, family, num_labels=3)
        return (
            model,
            transformers.DataCollatorWithPadding(tokenizer),
            [r | {"label": n % 3} for n, r in enumerate(rows)],
        )

    return make


def regression(folder, month):
    model, tokenizer, rows = classifier(folder, month, num_labels=1)
    return model, transformers.DataCollatorWithPadding(tokenizer), [r | {"label": n / 4} for n, r in enumerate(rows)]


def multi_label(folder, month):
    model, tokenizer, rows = classifier(folder, month, num_labels=3)
    rows = [row | {"label": [float(n % 2), float(n % 3 == 0), 0.0]} for n, row in enumerate(rows)]
    return model, transformers.DataCollatorWithPadding(tokenizer), rows


def tagger(folder, month):
    _, tokenizer, rows = classifier(folder, month)
    names = {"id2label": dict(enumerate(TAGS)), "ignore_mismatched_sizes": True}
    model = transformers.AutoModelForTokenClassification.from_pretrained(folder, **names)
    rows = [row | {"labels": [-100, *(token % 4 for token in row["input_ids"][1:])]} for row in rows]
    return model, transformers.DataCollatorForTokenClassification(tokenizer), rows


def masked(folder, month):
    _, tokenizer, rows = classifier(folder, month)
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5)
    return transformers.AutoModelForMaskedLM.from_pretrained(folder), collator, rows


def causal_classifier(folder, month):
    if not month:
        tiny.save_generative_model(folder, "llama")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    rows = [dict(tokenizer(text)) | {"label": n % 2} for n, text in enumerate(TEXTS[month::2])]
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    return model, transformers.DataCollatorWithPadding(tokenizer), rows


def images(family):
    def make(folder, month):
        if not month:
            tiny.save_image_model(folder, family, labels="xyz")
        pixels = torch.randn(8, 3, 28, 28, generator=torch.Generator().manual_seed(month))
        rows = [{"pixel_values": image, "label": n % 3} for n, image in enumerate(pixels)]
        return transformers.AutoModelForImageClassification.from_pretrained(folder), None, rows

    return make


KINDS = {
    **{family: labelled(family) for family in ("roberta", "distilbert", "electra")},
    **{family: images(family) for family in ("vit", "resnet")},
    **{make.__name__: make for make in (regression, multi_label, tagger, masked, causal_classifier)},
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_strategy_sees_the_loss_of_transformers_and_protects_the_next_task(kind):
    SEEN.clear()
    histories, further = [], "+extendner" * (kind == "tagger")
    for month, strategy in enumerate(["ewc+replay+lwf+losses", f"ewc+replay+lwf{further}"]):
        model, collator, rows = KINDS[kind]("model", month)
        trainer = transformers.Trainer(model, trainers.arguments(logging_steps=1), collator, rows)
        clforget.protect(trainer, strategy, "state", plugins=[Losses]).train()
        trainer.save_model("model")
        histories.append(trainer.state.log_history[:2])
    for entry, ours in zip(histories[0], SEEN, strict=True):
        assert ours == pytest.approx([entry["loss"]] * 2, rel=1e-4)
    assert histories[1][1]["loss_ewc"] > 0
    assert histories[1][1]["loss_lwf"] > 0
    assert ("loss_extendner" in histories[1][1]) == bool(further)


def test_a_stream_is_sampled():
    model, collator, rows = labelled("bert")("model", 0)
    stream = Dataset.from_list(rows).to_iterable_dataset()
    trainer = transformers.Trainer(model, trainers.arguments(max_steps=2, logging_steps=1), collator, stream)
    clforget.protect(trainer, "replay").train()
    trainer.train()
    assert trainer.state.log_history[0]["loss_replayed"] > 0


def test_any_other_model_takes_the_strategies_that_read_no_example():
    _, tokenizer, rows = classifier("model", 0)
    rows = [row | {"start_positions": 1, "end_positions": 2} for row in rows]

    seeds = iter(range(9))

    def trainer_for():
        torch.manual_seed(next(seeds))  # as in a new script, the head starts from other values
        model = transformers.AutoModelForQuestionAnswering.from_pretrained("model")
        arguments = trainers.arguments(logging_steps=1, save_strategy="steps", save_steps=1)
        return transformers.Trainer(model, arguments, None, rows, processing_class=tokenizer)

    with pytest.raises(UserError, match="ewc reads examples, and a BertForQuestionAnswering is none of the models"):
        clforget.protect(trainer_for(), "ewc").train()
    trainer = clforget.protect(trainer_for(), "vefa+l2sp", "state")
    head = trainer.model.qa_outputs.weight.clone()
    trainer.train()
    assert trainer.state.log_history[1]["loss_l2sp"] > 0
    assert not torch.equal(trainer.model.qa_outputs.weight, head)
    resumed = clforget.protect(trainer_for(), "vefa+l2sp", "state")
    resumed.train("work/checkpoint-1")
    torch.testing.assert_close(resumed.model.state_dict(), trainer.model.state_dict())


def test_a_stream_that_would_lose_rows_or_classes_is_refused(monkeypatch):
    model, collator, rows = labelled("bert")("model", 0)

    class Once(torch.utils.data.IterableDataset):
        def __init__(self):
            self.rows = iter(rows)

        def __iter__(self):
            yield from self.rows

    def train(strategy, stream):
        clforget.protect(
            transformers.Trainer(model, trainers.arguments(max_steps=1), collator, stream), strategy
        ).train()

    train("l2sp", Once())
    with pytest.raises(UserError, match="can be read only once"):
        train("ewc", Once())
    for module in ("datasets", "training"):
        monkeypatch.setattr(f"clforget.integrations.protection.{module}.MOST_STREAMED", 2)
    with pytest.raises(UserError, match="first 2 have no 'LABEL_2'"):
        train("analytic", Dataset.from_list(rows).to_iterable_dataset())


def test_an_encoder_decoder_that_does_not_shift_its_labels_for_us():
    sizes = {
        f"{half}_{name}": 2 for half in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")
    }
    dropout = dict.fromkeys(["dropout", "attention_dropout", "encoder_layerdrop", "decoder_layerdrop"], 0.0)
    model = transformers.M2M100ForConditionalGeneration(
        transformers.M2M100Config(vocab_size=20, d_model=8, **sizes, **dropout)
    )
    trainer = transformers.Trainer(
        model, trainers.arguments(logging_steps=1), None, [{"input_ids": [4, 5], "labels": [7, 2, -100]}]
    )
    SEEN.clear()
    clforget.protect(trainer, "ewc+losses", plugins=[Losses]).train()
    assert SEEN[0] == pytest.approx([trainer.state.log_history[0]["loss"]] * 2, rel=1e-4)


def sentence_trainer(folder, month, loss=losses.MultipleNegativesRankingLoss, columns=None, **changes):
    if not month:
        tiny.save_text_model(folder, **tiny.NO_DROPOUT)
    model = SentenceTransformer(folder, device="cpu")
    pairs = Dataset.from_dict({"anchor": TEXTS[month::2], "positive": TEXTS[1 - month :: 2], **(columns or {})})
    arguments = trainers.arguments(SentenceTransformerTrainingArguments, logging_steps=1, **changes)
    data = DatasetDict(one=pairs.select(range(4)), other=pairs.select(range(4, 8))) if month else pairs
    return SentenceTransformerTrainer(model, arguments, data, loss=loss(model))


@pytest.mark.parametrize(
    ("loss", "columns"),
    [
        (losses.MultipleNegativesRankingLoss, None),
        (losses.CachedMultipleNegativesRankingLoss, None),
        (losses.CoSENTLoss, {"score": [n / 8 for n in range(8)]}),
    ],
)
def test_a_sentence_transformer_keeps_its_loss_and_gains_the_strategies_terms(loss, columns):
    SEEN.clear()
    first = clforget.protect(
        sentence_trainer("model", 0, loss, columns), "ewc+replay+losses", "state", plugins=[Losses]
    )
    first.train()
    first.save_model("model")
    for entry, ours in zip(first.state.log_history[:2], SEEN, strict=True):
        assert ours == pytest.approx([entry["loss"]] * 2, rel=1e-4)
    second = sentence_trainer("model", 1, loss, columns)
    strategy = "ewc+replay+lwf+zscl(protect='general')"
    clforget.protect(second, strategy, "state", references={"general": TEXTS}).train()
    assert all(second.state.log_history[1][f"loss_{name}"] > 0 for name in ("ewc", "replayed", "lwf", "zscl"))


def test_a_sentence_transformer_at_a_strength_of_0_and_resumed_with_an_adapter():
    def weights(strategy, resumed=None):
        changes = {"optim": "adamw_torch", "weight_decay": 0.1, "save_strategy": "steps", "save_steps": 1}
        trainer = sentence_trainer("model", 0, **changes)
        (clforget.protect(trainer, strategy) if strategy else trainer).train(resumed)
        return trainer.model.state_dict()

    torch.testing.assert_close(weights("l2sp(strength=0)+zscl(strength=0)"), weights(None), atol=0, rtol=0)
    unbroken = weights("vefa+zscl")
    torch.testing.assert_close(SentenceTransformer("work/checkpoint-2").state_dict(), unbroken)
    torch.testing.assert_close(weights("vefa+zscl", "work/checkpoint-1"), unbroken)
    with pytest.raises(UserError, match="eaft changes the task's loss"):
        weights("eaft")

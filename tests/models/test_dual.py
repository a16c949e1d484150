import pytest
import tiny
import torch
import transformers

from clforget import UserError
from clforget.evaluation import inference

ZERO_SHOT = {"kind": "zero-shot-classification", "labels": ("x", "a yes", "no no no")}


@pytest.mark.parametrize(("family", "padding"), [("clip", "longest"), ("siglip", "max_length")])
def test_zero_shot_probabilities_are_the_stock_models(tmp_path, family, padding):
    model = tiny.load(tmp_path, family)
    task = tiny.task_for(model, **ZERO_SHOT)
    texts = transformers.AutoTokenizer.from_pretrained(tmp_path)(
        list(task.class_prompts), padding=padding, max_length=24, return_tensors="pt"
    )
    if family == "siglip":
        del texts["attention_mask"]
    pixels = torch.stack([example.input.pixels for example in task.test])
    expected = transformers.AutoModel.from_pretrained(tmp_path)(**texts, pixel_values=pixels).logits_per_image
    found = inference.logits(tiny.learner_for(model), task, task.test)
    torch.testing.assert_close(found.log_softmax(1), expected.log_softmax(1).detach())


@pytest.mark.parametrize("family", ["clip", "siglip"])
def test_a_classification_head_is_the_stock_classifiers(tmp_path, family):
    model = tiny.load(tmp_path, family)
    task, learner = tiny.task_for(model), tiny.learner_for(model)
    learner.add_task(task)
    stock = transformers.AutoModelForImageClassification.from_pretrained(tmp_path, num_labels=3)
    stock.classifier = learner.network.head("a")
    expected = stock(torch.stack([example.input.pixels for example in task.test])).logits
    torch.testing.assert_close(inference.logits(learner, task, task.test), expected.detach())


@pytest.mark.parametrize("family", ["clip", "siglip"])
@pytest.mark.parametrize("strategy", ["vefa", "lora(targets='all')"])
def test_adapters_train_in_both_towers_and_not_after_them(tmp_path, family, strategy):
    model = tiny.load(tmp_path, family)
    learner = tiny.learner_for(model, strategy)
    learner.learn(tiny.task_for(model, **ZERO_SHOT))
    parts = {tuple(name.split(".")[1:3]) for name in learner.changed_weights()}
    assert parts == {("vision_model", "encoder"), ("text_model", "encoder")}


def test_a_plain_image_model_is_refused(tmp_path):
    with pytest.raises(UserError, match="needs a model such as CLIP"):
        tiny.task_for(tiny.load(tmp_path, "vit"), **ZERO_SHOT)

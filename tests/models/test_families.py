import pytest
import tiny
import torch
import transformers

from clforget import UserError
from clforget.evaluation import inference
from clforget.models.hf.architectures import IMAGE_HEADS, TEXT_HEADS
from clforget.models.hf.encoder import load_encoder
from clforget.models.hf.vision import ImageModel, load_processor
from clforget.models.layers.target_modules import find_targets

LABELS = ("x", "y", "z")
FAMILIES = [*TEXT_HEADS, *IMAGE_HEADS]


@pytest.mark.parametrize("family", FAMILIES)
def test_backbone_and_head_give_the_stock_classifiers_logits(tmp_path, family):
    model = tiny.load(tmp_path, family, labels=LABELS)
    task = tiny.task_for(model, head="shared")
    logits = inference.logits(tiny.learner_for(model), task, task.test)

    if family in TEXT_HEADS:
        stock = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
        texts = [text for text, _ in tiny.text_rows(12, LABELS)]
        inputs = transformers.AutoTokenizer.from_pretrained(tmp_path)(texts, padding=True, return_tensors="pt")
    else:
        stock = transformers.AutoModelForImageClassification.from_pretrained(tmp_path)
        inputs = {"pixel_values": torch.stack([example.input for example in task.test])}
    torch.testing.assert_close(logits, stock(**inputs).logits, atol=1e-5, rtol=1e-4)
    assert model.pretrained_head.labels == list(LABELS)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("strategy", ["lora+ewc", "vefa+coai"])
def test_adapters_train_and_leave_the_models_own_weights(tmp_path, family, strategy):
    model = tiny.load(tmp_path, family)
    assert model.pretrained_head is None
    learner = tiny.learner_for(model, strategy)
    adapters = set(learner.run.trainable())
    for name in "ab":
        learner.learn(tiny.task_for(model, name, count=8))

    changed = {name for name in learner.changed_weights() if name.startswith("backbone")}
    assert changed == adapters  # BatchNorm's statistics are in neither
    assert adapters


@pytest.mark.parametrize("family", [name for name in FAMILIES if name not in ("resnet", "deberta")])
def test_default_targets_are_a_query_and_a_value_in_each_layer(tmp_path, family):
    names = [path.split(".")[-1] for path in find_targets(tiny.load(tmp_path, family).backbone, None)]
    assert sorted(name[0] for name in names) == ["q", "q", "v", "v"]


def test_all_targets_are_the_linear_layers_without_the_pooler(bert):
    found = find_targets(bert.backbone, "all")
    assert len(found) == 2 * 6
    assert not any("pooler" in path for path in found)


def test_tied_weights_are_no_target():
    layers = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(3)))
    layers[2].weight = layers[0].weight
    assert list(find_targets(layers, "all")) == ["1"]


def test_a_misspelt_target_gets_the_nearest(bert):
    with pytest.raises(UserError, match="Did you mean 'query'"):
        find_targets(bert.backbone, ["qurey"])


def test_a_bf16_checkpoint_loads_in_fp32_unless_asked(tmp_path):
    folder = tiny.save_text_model(tmp_path)
    transformers.AutoModel.from_pretrained(folder).bfloat16().save_pretrained(folder)
    assert load_encoder(folder).backbone.dtype == torch.float32

    model = load_encoder(folder, dtype="bfloat16")
    learner = tiny.learner_for(model, "vefa+ewc")
    learner.learn(tiny.task_for(model))
    assert {(w.requires_grad, w.dtype) for name, w in learner.network.named_parameters() if "Norm" not in name} == {
        (True, torch.float32),
        (False, torch.bfloat16),
    }


def test_a_model_of_the_other_modality_is_refused(bert_folder):
    with pytest.raises(UserError, match="'bert' model cannot run image tasks"):
        ImageModel.load(bert_folder)


@pytest.mark.parametrize("processor", ["BitImageProcessor", "ConvNextImageProcessor", "ViTImageProcessor"])
def test_image_size_gives_squares_of_that_size(tmp_path, processor):
    getattr(transformers, processor)().save_pretrained(tmp_path)
    image = torch.zeros(3, 20, 50, dtype=torch.uint8)
    assert load_processor(str(tmp_path), None, 42)(image, return_tensors="pt").pixel_values.shape == (1, 3, 42, 42)


def test_a_folder_without_a_tokenizer_is_refused(tmp_path, bert_folder):
    transformers.AutoModel.from_pretrained(bert_folder).save_pretrained(tmp_path / "bare")
    with pytest.raises(UserError, match="has no tokenizer"):
        load_encoder(str(tmp_path / "bare"))


@pytest.mark.parametrize("strategy", ["naive", "vefa"])
def test_batch_norm_copes_with_bf16_and_a_batch_of_one(tmp_path, strategy):
    model = ImageModel.load(tiny.save_image_model(tmp_path, "resnet"), dtype="bfloat16")
    task = tiny.task_for(model, count=5)
    task.train = task.examples(torch.randn(5, 3, 8, 8), ["x"] * 5, "abcde")  # the last feature map is 1×1
    assert tiny.learner_for(model, strategy).learn(task).examples_seen == 5


def test_images_smaller_than_a_patch_are_refused(dinov2_folder):
    with pytest.raises(UserError, match="at least 14 pixels"):
        ImageModel.load(dinov2_folder).encode(None, [torch.zeros(3, 8, 8)])

"""Image models whose configurations name other inputs than a square of three channels."""

from pathlib import Path

import exports
import pytest
import tiny
import torch
import transformers
from exports import TRAIN, from_card, image_task
from PIL import Image

import clforget
from clforget import UserError
from clforget.models.hf.vision import ImageModel, load_processor

scored_logits = exports.scored_logits


def save(family, size, **settings):
    folder = tiny.save_image_model(Path("base").resolve(), family, labels="xy")
    config = transformers.AutoConfig.from_pretrained(folder, **settings)
    stock = transformers.AutoModelForImageClassification.from_config(config).eval()
    stock.save_pretrained(folder)
    transformers.ViTImageProcessor(size=dict(zip(("height", "width"), size, strict=True))).save_pretrained(folder)
    return folder, stock


@pytest.mark.parametrize(
    ("family", "size", "settings"),
    [
        ("vit", (8, 32), {"image_size": [8, 32], "patch_size": 4}),
        ("vit", (16, 32), {"image_size": [16, 32], "patch_size": [4, 16]}),
        ("dinov2", (28, 28), {"patch_size": [7, 14]}),
        ("vit", (28, 28), {"num_channels": 1}),
        ("resnet", (20, 30), {"num_channels": 1}),
    ],
)
def test_a_classifier_is_scored_and_exported_with_the_stock_models_outputs(family, size, settings, scored_logits):
    folder, stock = save(family, size, **settings)
    task, files = image_task()
    scenario = {"model": folder, "heads": "shared", "train": TRAIN | {"head_lr": 0}, "tasks": [task]}
    results = clforget.run(scenario, strategies="frozen")
    scored, names = scored_logits["seen"], from_card(clforget.export(results, to="model"))
    pixels = torch.cat([names["prepare"](file).pixel_values for file in files])
    assert pixels.shape[1:] == (stock.config.num_channels, *size)
    torch.testing.assert_close(scored, stock(pixels).logits, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(scored, names["model"](pixels).logits, atol=1e-4, rtol=1e-4)


def test_an_oblong_models_positions_are_resampled_by_rows_and_columns():
    folder, _ = save("vit", (8, 32), image_size=[8, 32], patch_size=4)
    embeddings = ImageModel.load(folder).backbone.embeddings
    embeddings.position_embeddings.data[0, 1:] = torch.tensor([0.0] * 8 + [1.0] * 8)[:, None]
    rows = embeddings.interpolate_pos_encoding(None, 8, 16)[0, 1:, 0]
    torch.testing.assert_close(rows, torch.tensor([0.0] * 4 + [1.0] * 4))


def test_image_size_makes_squares_with_a_processor_that_keeps_proportions():
    folder, _ = save("vit", (28, 28))
    transformers.ViTImageProcessor(size={"shortest_edge": 28}).save_pretrained(folder)
    with pytest.raises(UserError, match=r"several shapes.*model\.image_size"):
        clforget.run({"model": folder, "train": TRAIN, "tasks": [image_task()[0]]})
    pixels = load_processor(folder, None, 42)(Image.new("RGB", (20, 50)), return_tensors="pt").pixel_values
    assert pixels.shape == (1, 3, 42, 42)


def test_channels_that_no_image_file_has_are_refused():
    with pytest.raises(UserError, match="reads 5 channels"):
        load_processor(save("vit", (28, 28), num_channels=5)[0], None, None)

import pytest
import tiny
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from clforget.models.hf.encoder import load_encoder
from clforget.models.text.packing import WIDTH_BUCKET, packed


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 200), min_size=1, max_size=40), st.booleans())
def test_every_text_lies_whole_in_one_row_and_overlaps_none(lengths, few_shapes):
    layout = packed(lengths, few_shapes=few_shapes)
    spans = [range(start, start + length) for start, length in zip(layout.starts, lengths, strict=True)]
    assert len({place for span in spans for place in span}) == sum(lengths)
    assert all(span[0] // layout.width == span[-1] // layout.width < layout.rows for span in spans)
    if few_shapes:
        assert (layout.width % WIDTH_BUCKET, layout.rows % 2) == (0, len(lengths) == 1)


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta", "camembert", "distilbert"])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("few_shapes", [False, True])
def test_packed_outputs_and_gradients_equal_the_stock_padded_ones(tmp_path, family, attention, few_shapes):
    model = tiny.load(tmp_path, family)
    model.backbone.set_attn_implementation(attention)
    texts = [text for text, _ in tiny.text_rows(18, "ab")]
    pairs = list(zip(texts[:9], texts[9:], strict=True))
    inputs = model.collate(tiny.encode(model, pairs, 32), pack=True, few_shapes=few_shapes)
    assert len(inputs["input_ids"]) < len(pairs)

    padded = transformers.AutoTokenizer.from_pretrained(tmp_path)(pairs, padding=True, return_tensors="pt")
    found, expected = (
        model.run_backbone(model.backbone, inputs).representation,
        model.backbone(**padded).last_hidden_state[:, 0],
    )
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
    weights = list(model.backbone.parameters())
    gradients = [torch.autograd.grad(output.sin().sum(), weights) for output in (found, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_training_packed_ends_where_training_padded_does(steady_bert):
    ends = []
    for packing in (True, False):
        learner = tiny.learner_for(steady_bert)
        learner.learn(tiny.task_for(steady_bert, count=24, batch_size=8, optimizer="sgd", packing=packing))
        ends.append(tiny.weights_of(learner))
    torch.testing.assert_close(*ends, atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize(("family", "settings"), [("deberta-v2", {}), ("bert", {"is_decoder": True})])
def test_a_model_for_which_packing_is_not_exact_is_padded(tmp_path, family, settings):
    model = load_encoder(tiny.save_text_model(tmp_path, family, **settings))
    texts = tiny.encode(model, ["w1", "w2", "w1 w2 w3 w4 w5 w6"], 32)
    assert model.collate(texts, pack=True, few_shapes=False)["input_ids"].shape == (3, 8)


def test_texts_are_cut_at_the_models_last_position(bert):
    assert tiny.encode(bert, ["w1 " * 500], 512)[0].sequences[0].ids.shape == (64,)

import pytest
import tiny
import torch

import clforget
from clforget.training.augmentation import augmented


@pytest.fixture(scope="module", params=["dinov2", "clip"])
def model(request, tmp_path_factory):
    return tiny.load(tmp_path_factory.mktemp("images"), request.param)


def trained(model, seed=0, strategy="naive", **settings):
    learner = tiny.learner_for(model, strategy, seed=seed)
    learner.learn(tiny.task_for(model, **settings))
    return tiny.joined(learner.changed_weights())


@pytest.mark.parametrize("strategy", ["naive", "frozen"])
def test_it_changes_training_and_repeats_under_a_seed(model, strategy):
    first, again, plain = (trained(model, strategy=strategy, augment=on) for on in (True, True, False))
    assert torch.equal(first, again) and not torch.allclose(first, plain)


def test_flip_mirrors_about_half_and_crop_keeps_the_size(model):
    def pixels(how):
        rows = tiny.task_for(model, count=40, augment=how).train
        torch.manual_seed(0)
        pairs = zip(rows, augmented(model, rows), strict=True)
        return [[getattr(row.input, "pixels", row.input) for row in pair] for pair in pairs]

    assert all(torch.equal(old, new) or torch.equal(old.flip(-1), new) for old, new in pixels("flip"))
    assert 10 < sum(torch.equal(old, new) for old, new in pixels("flip")) < 30
    assert all(old.shape == new.shape for old, new in pixels("crop"))
    assert sum(torch.equal(old, new) for old, new in pixels("crop")) < 5


def test_texts_are_refused(scenario):
    with pytest.raises(clforget.UserError, match="augment crops and mirrors images"):
        clforget.check(scenario | {"train": {"augment": True}})

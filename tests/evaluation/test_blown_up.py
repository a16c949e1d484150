import math

import pytest
import tiny
import torch

from clforget.errors import Diverged
from clforget.evaluation.scoring import predict
from clforget.tasks.config import Decoding
from clforget.tasks.metrics.scores import METRICS


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.load(tmp_path_factory.mktemp("gpt2"), "gpt2")


@pytest.mark.parametrize("metric", ["rouge_l", "perplexity"])
@pytest.mark.parametrize("factor", [math.nan, 1e3, 1e30])
def test_a_model_that_has_blown_up_gets_no_score(model, metric, factor):
    task, learner = tiny.task_for(model, kind="text-generation", count=4), tiny.learner_for(model)
    task.metrics = (METRICS[metric],)
    assert predict(learner, task, task.test, probe=True)
    with torch.no_grad():
        learner.network.backbone.transformer.ln_f.weight.mul_(factor)
    with pytest.raises(Diverged):
        predict(learner, task, task.test, probe=True)


def test_outputs_that_turn_to_nan_only_beyond_the_references(model):
    task, learner = tiny.task_for(model, kind="text-generation", count=1), tiny.learner_for(model)
    with torch.no_grad():
        learner.network.backbone.transformer.wpe.weight[48:] = math.nan
    assert predict(learner, task, task.test, probe=True)
    task.decoding = Decoding(max_new_tokens=60)
    with pytest.raises(Diverged):
        predict(learner, task, task.test, probe=True)

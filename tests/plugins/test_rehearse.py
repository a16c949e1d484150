"""`rehearse`, and the samples that it trains on."""

import copy
import json
from pathlib import Path

import chats
import pytest
import tiny
import torch
from huggingface_hub import constants
from torch.nn.utils import parameters_to_vector

import clforget
from clforget import Sampler, Strategy, UserError, hookimpl
from clforget.models.hf.generation import GenerativeModel, _Sampling
from clforget.models.output import with_rest
from clforget.training import sample_cache
from clforget_plugins import _prompt_model

#: A tiny random model can hardly tell a task's prompts from others, so it is held back harder than a real one.
HARD = "rehearse(share=2, every=1, strength=10)"
GENERATION = {"kind": "text-generation", "labels": ("yes", "no at all")}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {family: tiny.load(tmp_path_factory.mktemp("model"), family) for family in ("llama", "gpt2", "t5")}


def sampler_for(model):
    return Sampler(tiny.learner_for(model).run, tiny.task_for(model, **GENERATION))


def log_probabilities(backbone, example):
    (own,) = example.input.sequences
    ids, source = (torch.tensor(part)[None].long() for part in (own.ids, own.source))
    inputs = {"input_ids": source, "decoder_input_ids": ids} if len(own.source) else {"input_ids": ids}
    return backbone(**inputs).logits[0, own.reads.tolist()].log_softmax(1)


def by_hand(base, tuned, example):
    """Over the base model's 64 likeliest tokens, and one bucket for the rest."""
    total = 0
    before, after = log_probabilities(base, example).detach().exp(), log_probabilities(tuned, example).exp()
    for p, q in zip(before, after, strict=True):
        top = p.topk(64).indices
        p_rest, q_rest = 1 - p[top].sum(), 1 - q[top].sum()
        total = total + (p[top] * (p[top] / q[top]).log()).sum() + p_rest * (p_rest / q_rest).log()
    return total / len(before)


class Spy(Strategy):
    name = "spy"

    @hookimpl
    def before_update(self, step):
        if (batch := step.brought("rehearse")) is not None:
            self.weights, self.examples = copy.deepcopy(step.run.backbone.state_dict()), step.examples
            self.rehearsed = batch._examples
            self.gradients = [weight.grad.clone() for weight in step.run.backbone.parameters()]


@pytest.mark.parametrize("family", ["llama", "gpt2", "t5"])
def test_the_gradient_is_that_of_the_formula(models, family):
    model, spy = models[family], Spy()
    task = tiny.task_for(model, count=8, **GENERATION)
    tiny.learner_for(model, "rehearse(strength=3, share=2, every=2)", spy).learn(task)
    tuned = copy.deepcopy(model.backbone)
    tuned.load_state_dict(spy.weights)
    likelihoods = [
        log_probabilities(tuned, e).gather(1, torch.tensor(e.input.sequences[0].targets).long()[:, None])
        for e in spy.examples
    ]
    drift = torch.stack([by_hand(model.backbone, tuned, example) for example in spy.rehearsed]).mean()
    assert drift > 1e-3 and len(spy.rehearsed) > 1
    expected = torch.autograd.grad(-torch.cat(likelihoods).mean() + 3 * 2 * drift, list(tuned.parameters()))
    tiny.assert_near(*map(parameters_to_vector, (spy.gradients, expected)), 1e-3)


def test_the_rest_is_exact_however_small():
    logits = torch.tensor([[40.0, 0.0, 0.0, -torch.inf]])
    assert with_rest(logits, torch.tensor([[0]])).tolist() == [[40.0, pytest.approx(0.693147)]]


def test_tokens_are_drawn_by_their_probabilities():
    torch.manual_seed(0)
    wanted = torch.tensor([0.6, 0.3, 0.1])
    drawn = _Sampling()(None, wanted.log().repeat(4000, 1)).argmax(1)
    torch.testing.assert_close(drawn.bincount() / 4000, wanted, atol=0.025, rtol=0)


def test_a_chat_model_writes_the_users_turn(models):
    model = models["llama"]
    settings = tiny.task_for(model, **GENERATION).settings
    asked = model.tokenizer.apply_chat_template([{"role": "user", "content": "What|"}], tokenize=False)
    assert model.tokenizer.decode(model.prompting.invitation(settings, "What")) == asked.partition("|")[0]
    written = model.tokenizer(" is x</turn> yes", add_special_tokens=False).input_ids
    assert model.prompting.own_prompt(settings, "What", written) == "What is x"


def test_a_plain_model_starts_from_its_first_token(models):
    sampler = sampler_for(models["gpt2"])
    running_text, question = map(sampler.prompt_tokens, sampler.self_written(2))
    assert running_text == [3]
    assert len(question) > 1


def test_samples_are_written_once_for_a_base_model(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    model = tiny.load(tmp_path / "model", "llama")

    def written(count):
        sample_cache._kept.clear()
        return [
            (e.input.sequences[0].ids.tolist(), e.input.teacher.logits.tolist())
            for e in sampler_for(model).self_written(count)
        ]

    first = written(130)
    with monkeypatch.context() as patch:
        patch.delattr(GenerativeModel, "_generated")
        assert written(3) == first[:3]
    files = sorted((tmp_path / "assets/clforget").iterdir())
    assert len(files) == 2
    for file in files:
        file.write_bytes(file.read_bytes()[:100])
    assert written(3) == first[:3]
    assert first[0] != first[128]


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "file"))
    assert len(sampler_for(tiny.load(tmp_path / "model", "gpt2")).self_written(2)) == 2
    assert "cannot be cached" in caplog.text


@pytest.mark.parametrize(("family", "strategy"), [("llama", "naive"), ("t5", "lora(targets='all', lr=3e-2)")])
def test_it_keeps_the_model_near_the_base_on_prompts_that_it_never_saw(family, strategy):
    scenario = chats.scenario(family, probes=[chats.PROBE], train={"epochs": 10, "batch_size": 8, "lr": 1e-2})
    plain, kept = clforget.run(scenario, strategies=[strategy, f"{strategy}+{HARD}"], quiet=True).runs
    assert kept.scores["drift"][-1] < plain.scores["drift"][-1] / 3
    assert kept.scores["labels"][-1] < kept.scores["labels"][0]
    assert not kept.keeps_examples


def test_it_rehearses_a_file_of_prompts_and_caches_none_of_them(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    mine = {"name": "mine", "kind": "prompts", "data": {"train": "questions.txt"}, "answer_tokens": 6}
    scenario = chats.scenario(probes=[], references=[mine], train={"epochs": 6, "batch_size": 8, "lr": 1e-2})
    drifts = {}
    for name, strategy in {"own": "rehearse(share=1)", "mine": "rehearse(share=1, protect='mine')"}.items():
        results = clforget.run(scenario, strategies=[strategy], quiet=True)
        drifts[name], _ = chats.drift("base", clforget.export(results, to=name))
    assert drifts["mine"] < drifts["own"]
    assert len(list(Path("assets/clforget").iterdir())) == 1
    with pytest.raises(UserError, match="give mine the kind prompts"):
        clforget.run(
            scenario,
            strategies=[strategy],
            overrides={"references": [mine | {"kind": "language-modeling", "answer_tokens": None}]},
        )


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_it_keeps_an_earlier_task_without_its_rows(models, family):
    model, losses = models[family], {}
    for kept in (True, False):
        learner = tiny.learner_for(model, "rehearse(share=1, every=1, strength=5, samples=0)")
        first = tiny.task_for(model, "first", kind="text-generation", labels=("yes",), count=24, epochs=5)
        learner.learn(first)
        assert not learner.keeps_examples()
        if not kept:
            learner.strategies[0].state.clear()
        learner.learn(tiny.task_for(model, "second", kind="text-generation", labels=("no",), seed=1, epochs=4))
        losses[kept] = learner.network(learner.network.collate(first.train)).loss.item()
    assert losses[True] < 0.7 * losses[False]


def test_what_one_row_alone_has_is_not_kept():
    prompts = [[1, 2, 10, 11, 12, 100 + row, 3] for row in range(4)] + [[1, 2, 20, 21, 104, 3]] * 5
    known = _prompt_model.fit(prompts)
    assert (known["start"].tolist(), known["end"].tolist()) == ([1, 2], [3])
    assert set(known["trigrams"][:, :3].flatten().tolist()) == {_prompt_model.EDGE, 10, 11, 12}
    assert all(prompt[:5] == [1, 2, 10, 11, 12] and prompt[-1] == 3 for prompt in _prompt_model.sample(known, 5))
    assert _prompt_model.sample(_prompt_model.fit(prompts[:2]), 1) == [[1]]


@pytest.mark.parametrize("strategy", ["ewc(strength=100, samples=16, ", "replay(", "nullspace(", "lwf("])
def test_self_written_examples_are_a_reference(strategy):
    scenario = chats.scenario(probes=[chats.PROBE], train={"epochs": 4, "batch_size": 8, "lr": 1e-2})
    plain, kept = clforget.run(scenario, strategies=[f"{strategy})", f"{strategy}protect='self')"], quiet=True).runs
    assert kept.protected
    assert kept.scores["drift"][-1] < plain.scores["drift"][-1]


def test_it_trains_in_4_bits_and_has_an_estimate(tmp_path, monkeypatch, cli):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    scenario = chats.scenario(probes=[chats.PROBE], train={"epochs": 5, "batch_size": 8})
    scenario["model"] = {"id": scenario["model"], "quantize": "4bit"}
    lora = "lora(targets='all', lr=3e-2)"
    plain, kept = clforget.run(scenario, strategies=[lora, f"{lora}+{HARD}"], quiet=True).runs
    assert kept.scores["drift"][-1] < plain.scores["drift"][-1] / 2
    Path("chat.yaml").write_text(json.dumps(scenario))
    (estimate,) = json.loads(cli("check", "chat.yaml", "-s", f"{lora}+rehearse", "--json").out)["estimates"].values()
    assert estimate["memory"] > 0


def test_an_encoder_is_refused_before_anything_trains(scenario):
    with pytest.raises(UserError, match="cannot write examples of its own"):
        clforget.run(scenario, strategies=["rehearse"])


def test_confidential_rows_leave_no_phrase_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    scenario = chats.scenario(probes=[], examples="none")
    with pytest.raises(UserError, match="keep_tasks=False"):
        clforget.run(scenario, strategies=["rehearse"])
    (run,) = clforget.run(scenario, strategies=["rehearse(keep_tasks=False)"], quiet=True).runs
    assert run.state_bytes == 0 and not Path("assets").exists()


def test_a_strategy_that_grows_is_exported_with_it():
    scenario = chats.scenario(probes=[], train={"updates": 2})
    scenario["tasks"].append(scenario["tasks"][0] | {"name": "again"})
    clforget.export(clforget.run(scenario, strategies=["olora+rehearse"], quiet=True), to="tuned")
    assert chats.drift("base", "tuned")[0] > 0

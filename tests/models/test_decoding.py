"""Where generation ends, what of it is scored, and where long texts are cut."""

import json
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from chat_templates import byte_tokenizer, config_for, unmarked
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

import clforget
from clforget import UserError
from clforget.evaluation import inference
from clforget.evaluation.scoring import predict, score
from clforget.models.hf.causal_lm import CausalModel
from clforget.models.text.causal_prompting import CausalPrompting
from clforget.models.text.seq2seq_prompting import Seq2SeqPrompting
from clforget.runner.model_loading import load_model
from clforget.scenario.avalanche.from_benchmark import BenchmarkReader
from clforget.scenario.avalanche.to_benchmark import build_benchmarks
from clforget.scenario.loader import load_scenario
from clforget.scenario.prepare import prepare
from clforget.tasks.config import Decoding, TrainSettings
from clforget.tasks.prompt import Prompt, Turn
from clforget.training import no_grad_passes


def asking(text):
    return Prompt((Turn("user", text),))


def reciting(folder, tokenizer, script, generation=None, **settings):
    """A model whose next token depends on the last alone, and which so writes `script`, in which none repeats."""
    config = config_for(tokenizer, hidden_size=32, **settings)
    stock, ids = transformers.LlamaForCausalLM(config), tokenizer(script, add_special_tokens=False).input_ids
    with torch.no_grad():
        for name, weight in stock.named_parameters():
            weight.fill_("norm" in name)
        stock.model.embed_tokens.weight[ids[:-1]] = stock.lm_head.weight[ids[1:]] = torch.eye(32)[: len(ids) - 1]
    stock.generation_config.update(**generation or {})
    stock.save_pretrained(folder), tokenizer.save_pretrained(folder)
    return CausalModel.load(str(folder))


def as_a_run_reads(scenario):
    (benchmark,) = build_benchmarks(prepare(load_scenario(scenario), None)).values()
    model, _ = load_model(benchmark, None, None)
    return model, BenchmarkReader(benchmark, model, {}, shared_head=False).task_sequence()


def outputs(model, answer="x", **decoding):
    task = tiny.task_for(model, kind="text-generation", max_length=None)
    task.decoding = Decoding(**decoding)
    examples = task.examples(tiny.encoded(model, task, [asking("?")], [(answer,)]), [(answer,)], "a")
    return inference.texts(tiny.learner_for(model), task, examples)


@pytest.mark.parametrize("place", ["config", "generation_config", "stop_strings", None])
def test_generation_ends_where_the_models_configuration_ends_it(tmp_path, place):
    tokenizer = byte_tokenizer(extra=["<ship>", "<done>"])
    ends = {"eos_token_id": [tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids("<done>")]}
    generation = {"generation_config": ends, "stop_strings": {"stop_strings": ["<done>b"]}}.get(place)
    generation = generation or {"eos_token_id": tokenizer.eos_token_id}
    model = reciting(tmp_path, tokenizer, ":<ship>a<done>bc</s>", generation, **(ends if place == "config" else {}))
    assert outputs(model, max_new_tokens=9) == ["<ship>a" if place else "<ship>a<done>bc"]


def test_a_model_gets_room_to_reason_and_its_answer_is_scored(tmp_path):
    tokenizer = byte_tokenizer(unmarked("reasoning").replace("<turn>assistant\n", "<turn>assistant:"))
    tokenizer.chat_template = tokenizer.chat_template.replace("{{ m.role }}\n", "{{ m.role }}:")
    tokenizer.add_tokens(["<think>", "</think>"])
    model = reciting(tmp_path, tokenizer, ":<think>ABCDEFGHIJKLMNOPQRSTUVWX</think>7</turn>")
    assert outputs(model, "7") == ["7"]
    assert outputs(model, "7", max_new_tokens=3) == ["<think>AB"]


def test_a_tool_call_is_scored_against_the_templates_text_for_it(tmp_path):
    tokenizer = byte_tokenizer(unmarked("tools"))
    tokenizer.add_tokens(['<call>look {"for": 1}</call>'])
    reciting(tmp_path / "model", tokenizer, '\n<call>look {"for": 1}</call></turn>')
    made = [[{"function": {"name": "look", "arguments": json.dumps({"for": n})}}] for n in (1, 2)]
    rows = [[{"role": "user", "content": str(c)}, {"role": "assistant", "tool_calls": c}] for c in made]
    Path("rows.jsonl").write_text("\n".join(json.dumps({"messages": row}) for row in rows))
    probe = {"name": "calls", "kind": "text-generation", "metrics": ["exact_match"], "data": {"test": "rows.jsonl"}}
    task = {"data": {"train": tiny.write_csv(Path("rows.csv"), tiny.text_rows(6, "ab"))}}
    model, sequence = as_a_run_reads({"model": str(tmp_path / "model"), "tasks": [task], "probes": [probe]})
    (calls,) = sequence.probes
    predictions = predict(tiny.learner_for(model), calls, calls.test, probe=True)
    assert score(calls, calls.test, predictions) == {"exact_match": 0.5}


def test_a_long_prompt_leaves_the_others_their_room(tmp_path):
    model = reciting(tmp_path, byte_tokenizer(), ":abcdefgh</s>", max_position_embeddings=32)
    task = tiny.task_for(model, kind="text-generation", max_length=None)
    answers = [("abcdefgh",), ("a",)]
    examples = task.examples(tiny.encoded(model, task, [asking("?"), asking("?" * 20)], answers), answers, "ab")
    assert inference.texts(tiny.learner_for(model), task, examples) == ["abcdefgh", "abc"]


@pytest.mark.parametrize(
    ("lengths", "max_length", "kept"),
    [
        ((80, 20), None, (80, 20)),
        ((20, 80), None, (20, 80)),
        ((95, 20), None, (80, 20)),
        ((90, 90), None, (50, 50)),
        ((80, 20), 999, (50, 20)),
    ],
)
def test_a_prompt_and_its_answer_share_a_causal_models_positions(lengths, max_length, kept):
    tokenizer = byte_tokenizer(around="$A")
    tokenizer.model_max_length = 16
    prompting = CausalPrompting(config_for(tokenizer, max_position_embeddings=100), tokenizer)
    prompt, answer = Prompt((Turn("user", "p" * lengths[0]),), templated=True), "a" * (lengths[1] - 2)
    (example,) = prompting.encode(TrainSettings(max_length=max_length), [prompt], [(answer,)])
    assert (len(example.prompt), len(example.sequences[0].targets)) == kept
    assert example.lost_tokens == (kept != lengths)


def letters_for_t5(**settings):
    pieces = [(piece, -1.0) for piece in ["<pad>", "</s>", "<unk>", *"▁abg9>"]]
    core = Tokenizer(models.Unigram(pieces, unk_id=2))
    core.normalizer = normalizers.Replace("\n", " ")
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    names = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, **names, **settings)
    return Seq2SeqPrompting(transformers.T5Config(decoder_start_token_id=0), tokenizer)


def test_the_tokenizer_states_the_limit_of_a_model_without_positions():
    for max_length, kept in [(None, 8), (12, 12)]:
        (example,) = letters_for_t5(model_max_length=8).encode(
            TrainSettings(max_length=max_length), [asking("a" * 30)], [("b",)]
        )
        assert len(example.prompt) == kept


@pytest.mark.parametrize("ranked", [False, True])
def test_answers_that_the_model_cannot_write_are_refused_by_their_characters(ranked):
    prompt = Prompt((Turn("user", "a"),), ("a > 9", "a < {9") * ranked)
    with pytest.raises(UserError, match=r"cannot write.*: < \{\. Spell"):
        letters_for_t5().encode(TrainSettings(), [prompt] * 2, [("a > 9",), ("a < {9",)])


def test_a_long_tail_of_unknown_characters_counts_as_errors_and_a_common_one_is_refused():
    def references(odd):
        answers = [(f"a{character}",) for character in odd.ljust(100, "b")]
        encoded = letters_for_t5().encode(TrainSettings(), [asking("a")] * 100, answers)
        return [example.references for example in encoded[:4]]

    assert references("ñōëë") == [("añ",), ("aō",), ("aë",), ("aë",)]
    with pytest.raises(UserError, match=r"4 of 100 answers .*: < ñ\."):
        references("ñ<<<")


def test_a_line_break_that_the_tokenizer_reads_as_a_space_is_scored_as_one():
    assert letters_for_t5().encode(TrainSettings(), [asking("a")], [("a\nb",)])[0].references == ("a b",)


@pytest.mark.parametrize(
    ("family", "kind", "train", "longest"),
    [
        # A word is a token to the encoders, which add two. The others read a byte a token.
        ("bert", "text-classification", {}, 62),
        ("roberta", "text-classification", {}, 60),
        ("gpt2", "language-modeling", {}, 256),
        ("gpt2", "text-classification", {"max_length": 40}, 40),
        ("t5", "text-classification", {"max_length": 40}, 39),
        ("t5", "text-generation", {"max_length": 40}, 39),
        # The answer is two tokens with its end. The template's tokens are taken off below.
        ("llama", "text-generation", {}, 256 - 2),
        ("llama", "text-generation", {"max_length": 40}, 40),
    ],
)
def test_check_and_a_run_cut_the_same_texts(tmp_path, family, kind, train, longest):
    is_encoder = family.endswith(("bert", "berta"))
    folder = (tiny.save_text_model if is_encoder else tiny.save_generative_model)(tmp_path / "model", family)
    if family == "llama":
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        asked = tokenizer.apply_chat_template([{"role": "user", "content": ""}], add_generation_prompt=True)
        longest -= len(asked.input_ids)
    texts = [("w1 " if is_encoder else "7") * (longest + more) for more in (-2, -1, 0, 1)]
    data = {
        split: tiny.write_csv(Path(f"{split}.csv"), zip(texts[n::2], "12", strict=True))
        for n, split in enumerate(["train", "test"])
    }
    scenario = {"model": folder, "train": train, "tasks": [{"kind": kind, "data": data}]}
    model, sequence = as_a_run_reads(scenario)
    (task,) = sequence.tasks
    assert [model.was_truncated(example) for example in [*task.train, *task.test]] == [False, False, False, True]
    assert clforget.check(scenario)["tasks"][0]["cut"] == 0.25


def test_long_texts_are_scored_in_batches_no_larger_than_trainings(tmp_path):
    model = tiny.load(tmp_path, "gpt2", max_position_embeddings=1024)
    task, texts = tiny.task_for(model, batch_size=2, max_length=None), ["7" * 100] * 8 + ["7" * 600] * 6
    examples = task.examples(tiny.encoded(model, task, texts, "x" * 14), "x" * 14, texts)
    network, sizes = tiny.learner_for(model).network, []
    no_grad_passes.outputs(
        network, examples, lambda out: sizes.append(len(out.representation)) or out.representation, heads=False
    )
    assert sizes == [2, 2, 2, 8]


def test_a_model_that_ignores_the_attention_mask_generates_as_it_does_alone(tmp_path):
    tokenizer = byte_tokenizer()
    torch.manual_seed(0)
    stock = transformers.RwkvForCausalLM(
        transformers.RwkvConfig(vocab_size=len(tokenizer), hidden_size=16, num_hidden_layers=2)
    ).eval()
    for weight in stock.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    stock.save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path)
    model = CausalModel.load(str(tmp_path))
    inputs = tiny.encoded(
        model, tiny.task_for(model, kind="text-generation"), [asking("a"), asking("c"), asking("b" * 20)], [("x",)] * 3
    )
    alone = [model.generate(model.backbone, [one], Decoding(max_new_tokens=8))[0] for one in inputs]
    assert model.generate(model.backbone, inputs, Decoding(max_new_tokens=8)) == alone

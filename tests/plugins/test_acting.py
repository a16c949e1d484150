"""A strategy's name stands only over results in which it acted, or could have."""

import pytest
import tiny
import transformers

import clforget
from clforget import UserError
from clforget.models.hf.causal_lm import CausalModel
from clforget.plugin_system.registry import Registry
from clforget.plugin_system.strategy_spec import StrategySpec
from clforget.runner.check_strategy import check_plan, protected
from clforget.scenario.avalanche.from_benchmark import TaskSequence

KNOWN = Registry().strategies
#: The kinds of the tasks, and the head that classifications have.
SEQUENCES = {
    "generation": (["text-generation", "multiple-choice"], None),
    "mixed": (["text-generation", "text-classification"], None),
    "per-task": (["text-classification"] * 2, None),
    "shared": (["text-classification"] * 2, "shared"),
}


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return tiny.load(tmp_path_factory.mktemp("gpt2"), "gpt2")


def plan(model, text, sequence):
    kinds, head = SEQUENCES[sequence]
    tasks = [tiny.task_for(model, str(number), kind=kind, head=head, count=3) for number, kind in enumerate(kinds)]
    return model, StrategySpec.parse(text, KNOWN), TaskSequence(tasks)


@pytest.mark.parametrize(
    ("text", "sequence", "cause"),
    [
        ("scl", "generation", "text-generation has none"),
        ("frozen", "generation", "nothing would train"),
        ("frozen+replay", "generation", "nothing would train"),
        *[(f"frozen+{name}", "per-task", "weights that tasks share") for name in ("ewc", "si", "mas", "agem", "lwf")],
        *[(f"frozen+{name}", "shared", "the backbone's weights") for name in ("l2sp", "coai", "scl")],
        ("frozen+wise_ft", "shared", "none of those train"),
        ("ranpac(features=8)+replay", "shared", "under ranpac none does"),
    ],
)
def test_one_that_could_never_act_is_refused(gpt2, text, sequence, cause):
    with pytest.raises(UserError, match=cause):
        check_plan(*plan(gpt2, text, sequence))


@pytest.mark.parametrize(
    ("text", "sequence"),
    [("scl", "mixed"), ("frozen", "mixed"), ("frozen+ewc", "shared"), ("vefa+l2sp", "generation")],
)
def test_one_that_acts_in_some_task_changes_the_weights(gpt2, text, sequence):
    _, _, planned = arguments = plan(gpt2, text, sequence)
    check_plan(*arguments)
    ends = []
    for strategy in (text, text.partition("+")[0] if "+" in text else "naive"):
        learner = tiny.learner_for(gpt2, strategy)
        for number, task in enumerate(planned.tasks):
            learner.learn(tiny.task_for(gpt2, task.name, kind=task.kind.name, head=task.head, seed=number))
        ends.append(tiny.joined(tiny.weights_of(learner)))
    assert not ends[0].equal(ends[1])


def test_biases_that_only_an_image_would_reach_do_not_count(tmp_path):
    sizes = {**tiny.SIZES, "intermediate_size": 32}
    text = {**sizes, "vocab_size": tiny.save_tokenizer(tmp_path), "num_key_value_heads": 2, "head_dim": 8}
    vision = {**sizes, "image_size": 28, "patch_size": 14}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    with pytest.raises(UserError, match="reach none of the weights that bitfit trains"):
        check_plan(*plan(CausalModel.load(str(tmp_path)), "bitfit", "per-task"))


def test_the_refusal_comes_before_any_strategy_trains(scenario, tmp_path):
    with pytest.raises(UserError, match=r"'frozen\+ewc'.*leave ewc out"):
        clforget.run(scenario, strategies=["naive", "frozen+ewc"], out="out")
    assert not list(tmp_path.glob("out/checkpoints/*"))


@pytest.mark.parametrize(
    ("text", "tasks", "expected"),
    [
        *[(name, 1, False) for name in ("ewc", "lwf", "replay", "agem", "si", "mas", "nullspace", "lora+ewc")],
        ("ewc", 2, True),
        ("replay(protect='general')", 1, True),
        ("lora+l2sp", 1, None),
        ("naive", 2, None),
    ],
)
def test_one_task_protects_nothing_without_a_reference(gpt2, text, tasks, expected):
    spec, sequence = StrategySpec.parse(text, KNOWN, ["general"]), TaskSequence([tiny.task_for(gpt2, count=3)] * tasks)
    check_plan(gpt2, spec, sequence)
    assert protected(spec, sequence) is expected

"""Nothing is stored twice, and `clean` frees what it says."""

import shutil
from pathlib import Path

import pytest
import torch
from exports import text_model, text_task
from safetensors.torch import load_file

import clforget
from clforget import UserError
from clforget.errors import Damaged
from clforget.tracking.checkpoints.serialization import SMALLEST_SHARED, WEIGHTS, Bundle
from clforget.tracking.checkpoints.store import Checkpoint

CPU = torch.device("cpu")


def distinct_files(out="out"):
    return list({file.stat().st_ino: file for file in Path(out).rglob("*.safetensors")}.values())


def size(out="out"):
    return sum(file.stat().st_size for file in distinct_files(out))


@pytest.fixture
def four_tasks(scenario):
    """Their heads are large enough to be shared."""
    return scenario | {
        "train": {"epochs": 1},
        "tasks": [text_task(name, list("wxyz"))[0] for name in "abcd"],
        "probes": [],
    }


def run(scenario, strategies, tasks=3, out="out", **options):
    return clforget.run(scenario | {"tasks": scenario["tasks"][:tasks]}, strategies=strategies, out=out, **options)


def test_a_repeated_tensor_comes_back_as_its_own_copy_and_is_checked():
    x, y = torch.randn(2, 20, 20)
    first, second, third = (Bundle(Path(name)) for name in "abc")
    first.write({"x": x}, {"anchor": x.clone(), "other shape": x.flatten()}, {})
    second.write({"x": x, "y": y}, [y], {}, previous=first)
    third.write({"y": y}, [x, x], {}, previous=second)
    assert [len(load_file(file)) for file in sorted(Path().glob("?/*.safetensors"))] == [1, 1, 0, 1, 0, 0]
    weights, state = third.load(CPU)
    state[0].zero_()
    assert (torch.equal(weights["y"], y), torch.equal(state[1], x)) == (True, True)
    content = Path("a", WEIGHTS).read_bytes()
    Path("a", WEIGHTS).write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(Damaged, match=r"a.weights.safetensors is damaged"):
        third.load(CPU)
    assert not second.is_whole()


@pytest.mark.parametrize("strategies", [["naive", "ewc"], ["olora"], ["isolated"]], ids=str)
def test_no_tensor_is_written_twice(four_tasks, strategies):
    run(four_tasks, strategies)
    tensors = [
        own
        for file in distinct_files()
        for own in load_file(file).values()
        if own.nbytes >= SMALLEST_SHARED and own.any()
    ]
    assert len({own.numpy().tobytes() for own in tensors}) == len(tensors) > 0


def test_a_task_whose_head_is_yet_to_come_has_no_file_of_predictions(four_tasks):
    results = run(four_tasks, "lora")
    assert len(list(Path("out").glob("checkpoints/*/predictions-*"))) == 1 + 2 + 3
    assert results.runs[0].scores["c"][:3] == [None] * 3


@pytest.mark.parametrize("strategy", ["ewc", "olora", "nullspace(rank=1)"])
def test_a_cleaned_run_reports_exports_and_resumes_as_before(four_tasks, cli, strategy):
    before = run(four_tasks, ["naive", strategy])
    shutil.copytree("out", "whole")
    taken, savings = size(), clforget.clean("out", keep=strategy)
    shown = cli("clean", "out", "--keep", strategy)
    assert (shown.status, size()) == (0, taken)
    assert "the final weights of naive. Without them you cannot export" in shown.out
    assert "Freed" in cli("clean", "out", "--keep", strategy, "--delete").out
    assert taken - size() == pytest.approx(sum(saving.bytes for saving in savings), rel=0.05)
    assert clforget.clean("out", keep=strategy) == []
    again = run(four_tasks, ["naive", strategy])
    assert [(own.scores, own.trained_tasks) for own in again.runs] == [(own.scores, []) for own in before.runs]
    assert "-s naive" not in clforget.report("out").read_text()
    exported = [
        clforget.export(out, strategy=strategy, to=f"{out}-model") / "model.safetensors" for out in ("out", "whole")
    ]
    assert exported[0].read_bytes() == exported[1].read_bytes()
    with pytest.raises(UserError, match="the end of c, which clforget clean deleted"):
        clforget.export("out", strategy="naive", to="naive")
    ends = [
        run(four_tasks, strategy, 4, **own).runs[0] for own in ({"out": "next", "start": "out"}, {}, {"out": "whole"})
    ]
    assert [(end.trained_tasks, end.scores["d"][-1]) for end in ends] == [(["d"], ends[2].scores["d"][-1])] * 3
    weights = [
        Checkpoint(Path(out), end.checkpoints[-1]).load(CPU)[0]
        for out, end in zip(("next", "out", "whole"), ends, strict=True)
    ]
    torch.testing.assert_close(weights[:2], [weights[2]] * 2, rtol=0, atol=0)


@pytest.mark.parametrize(
    "keys", [{"heads": "shared", "diagnostics": ["layers", "geometry"]}, {}, {"examples": "none"}], ids=str
)
def test_a_task_that_earlier_weights_could_answer_is_added_after_cleaning(four_tasks, keys):
    scenario = four_tasks | keys
    if "heads" not in keys:
        scenario |= {
            "model": text_model("llama"),
            "defaults": {"kind": "text-generation", "generate": {"max_new_tokens": 2}},
        }
    before = run(scenario, "lora", 2).runs[0]
    clforget.clean("out", delete=True)
    for options in ({"out": "next", "start": "out"}, {}):
        after = run(scenario, "lora", **options).runs[0]
        assert (after.trained_tasks, after.scores["a"][:3]) == (["c"], before.scores["a"])
        assert (after.scores["c"][1] is None, after.scores["c"][3] is None) == ("examples" not in keys, False)


def test_a_cleaned_run_is_copied_into_a_folder_that_has_its_beginning(four_tasks):
    run(four_tasks, "lora", 2)
    run(four_tasks, "lora", 2, out="copy", start="out")
    for key in clforget.Results.load("out").runs[0].checkpoints:
        assert Checkpoint(Path("copy"), key).is_whole()
    clforget.clean("out", delete=True)
    run(four_tasks, "lora", 3)
    assert run(four_tasks, "lora", 4, out="copy", start="out").runs[0].trained_tasks == ["d"]


def test_clean_keeps_pretraining_superseded_runs_and_other_files(four_tasks):
    scenario = four_tasks | {"pretraining": four_tasks["tasks"][2:], "tasks": four_tasks["tasks"][:2]}
    replaced = run(scenario, "vefa").runs[0]
    run(scenario, "lora", overwrite=True)
    run(scenario, "lora", overrides={"tasks.1.train.epochs": 2})
    Path("out/checkpoints/mine").mkdir()
    Path("out/checkpoints/mine/weights.safetensors").write_text("mine")
    clforget.clean("out", delete=True)
    listed = [own for file in Path("out").glob("results*.json") for own in clforget.Results.load(file).runs]
    assert all(Checkpoint(Path("out"), own.checkpoints[-1]).is_whole() for own in listed)
    assert Checkpoint(Path("out"), replaced.checkpoints[-1]).exists() == any(own.strategy == "vefa" for own in listed)
    assert Path("out/checkpoints/mine/weights.safetensors").exists()
    clforget.export("out/results-1.json", to="model")


def test_clean_deletes_nothing_if_a_name_or_a_list_is_wrong(four_tasks):
    run(four_tasks, "lora", 2)
    taken = size()
    with pytest.raises(UserError, match="lora"):
        clforget.clean("out", keep="lroa", delete=True)
    Path("out/results-1.json").write_text("{")
    with pytest.raises(UserError, match=r"results-1\.json"):
        clforget.clean("out", delete=True)
    assert size() == taken

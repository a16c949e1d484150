import json
import sys
from collections import deque
from pathlib import Path

import pytest
import torch
from outcomes import final_weights, scores
from safetensors.torch import load_file

import clforget
from clforget import Strategy, UserError, hookimpl


class Breaking(Strategy):
    name = "breaking"
    updates = 0
    at = None

    @hookimpl
    def after_update(self):
        Breaking.updates += 1
        if Breaking.updates == Breaking.at:
            raise KeyboardInterrupt


class Averaging(Strategy):
    """It keeps things in plain attributes, some of them made at its first step."""

    name = "averaging"

    @hookimpl
    def before_task(self, run):
        self.steps, self.head = 0, torch.nn.Linear(2, 2)
        self.weights = self.means = None

    @hookimpl
    def after_update(self, step):
        if self.weights is None:
            self.weights = [weight.detach() for weight in step.run.trainable().values()]
            self.means = self.state["means"] = {n: weight.clone() for n, weight in enumerate(self.weights)}
        self.steps += 1
        self.head.bias.data += torch.rand(2)
        for number, weight in enumerate(self.weights):
            self.means[number] = self.means[number].lerp(weight, 1 / self.steps)
            weight.lerp_(self.state["means"][number], self.head.bias.detach().sum().sigmoid())

    @hookimpl
    def after_task(self):
        self.state.clear()


class Queueing(Strategy):
    name = "queueing"

    @hookimpl
    def before_task(self):
        self.losses = deque(maxlen=3)

    @hookimpl
    def extra_loss(self, step):
        self.losses.append(step.loss.item())
        return {"queued": sum(self.losses) * step.loss}


def broken_and_resumed(scenario, monkeypatch, strategy, between=lambda: None):
    """Breaks off in the fourth update of six, in the second task. Returns how many the second command made."""
    options = {"strategies": f"{strategy}+breaking", "plugins": [Breaking, Averaging, Queueing]}
    unbroken = clforget.run(scenario, out="unbroken", **options)
    monkeypatch.setattr(Breaking, "updates", 0)
    monkeypatch.setattr(Breaking, "at", 10)
    with pytest.raises(KeyboardInterrupt):
        clforget.run(scenario, out="out", checkpoint_minutes=0, **options)
    between()
    resumed = clforget.run(scenario, out="out", **options)
    assert scores(resumed) == scores(unbroken)
    torch.testing.assert_close(final_weights(resumed), final_weights(unbroken), atol=0, rtol=0)
    assert inside() == []
    return Breaking.updates - 10


def inside():
    return list(Path("out").glob("checkpoints/*/inside-*"))


def test_a_task_goes_on_from_its_last_update_and_keeps_one_small_checkpoint(scenario, monkeypatch):
    def look():
        (folder,) = inside()
        assert sorted(file.suffix for file in folder.iterdir()) == [".json", ".safetensors", ".safetensors"]
        assert json.loads((folder / "checkpoint.json").read_text())["format"] == 2
        assert all(name.endswith(".k") or "heads." in name for name in load_file(folder / "weights.safetensors"))

    assert broken_and_resumed(scenario, monkeypatch, "vefa+si", look) == 3


def test_a_plugins_attributes_come_back_with_their_ties(scenario, monkeypatch):
    assert broken_and_resumed(scenario, monkeypatch, "averaging") == 3


def test_what_cannot_be_saved_costs_the_task_and_never_the_truth(scenario, monkeypatch, caplog):
    assert broken_and_resumed(scenario, monkeypatch, "queueing") == 6
    assert "queueing.losses holds a deque, which cannot be saved" in caplog.text


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[-3] ^= 1
    file.write_bytes(content)


def test_a_damaged_checkpoint_inside_a_task_is_passed_over(scenario, monkeypatch):
    assert (
        broken_and_resumed(scenario, monkeypatch, "naive", lambda: flip_a_bit(inside()[0] / "state.safetensors")) == 6
    )


def test_whatever_is_damaged_is_noticed_and_redone(scenario, caplog):
    first = clforget.run(scenario, strategies="ewc", out="out")
    (run,), weights = first.runs, final_weights(first)
    weights = [{name: weight.clone() for name, weight in weights[0].items()}]
    one, two = (Path("out/checkpoints", key) for key in run.checkpoints)

    def edit(file, old, new):
        assert old in file.read_text()
        file.write_text(file.read_text().replace(old, new, 1))

    def change_an_answer():
        (file,) = [file for file in two.glob("predictions-*") if '"first"' in file.read_text()]
        edit(file, '"label": ["', '"label": ["x')

    for damage, trained in [
        (lambda: flip_a_bit(one / "state.safetensors"), ["first"]),
        (lambda: (two / "weights.safetensors").write_bytes(b""), ["second"]),
        (lambda: edit(two / "checkpoint.json", '"examples_seen": 48', '"examples_seen": 49'), ["second"]),
        (change_an_answer, []),
    ]:
        caplog.clear()
        damage()
        Path("out/results.json").write_text("[")
        again = clforget.run(scenario, strategies="ewc", out="out")
        assert (again.runs[0].trained_tasks, scores(again)) == (trained, scores(first))
        assert "is damaged" in caplog.text
        torch.testing.assert_close(final_weights(again), weights, atol=0, rtol=0)

    flip_a_bit(two / "weights.safetensors")
    with pytest.raises(UserError, match="weights.safetensors is damaged"):
        clforget.export("out", to="model")
    with pytest.raises(UserError, match="weights.safetensors is damaged"):
        clforget.run(scenario, start="out", out="later")


def test_a_change_to_a_module_that_a_plugin_file_imports_retrains(scenario, monkeypatch):
    monkeypatch.setattr("sys.path", sys.path[:])
    Path("mine.py").write_text(
        "from clforget import Strategy, hookimpl\nfrom my_settings import FACTOR\n"
        "class Mine(Strategy):\n    name = 'mine'\n"
        "    @hookimpl\n    def extra_loss(self, step): return {'mine': FACTOR * step.loss}\n"
        "@hookimpl\ndef register_strategies(register): register(Mine)\n"
    )
    ends = []
    for factor in (1, -10):
        Path("my_settings.py").write_text(f"FACTOR = {factor}")
        results = clforget.run(scenario, strategies="mine", plugins=["mine.py"])
        assert results.runs[0].trained_tasks == ["first", "second"]
        ends.append(final_weights(results)[0]["heads.0.blocks.0.bias"])
    assert not torch.equal(*ends)

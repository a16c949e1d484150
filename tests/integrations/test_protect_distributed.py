"""`protect` on two `gloo` processes, under DDP and FSDP2, against our own loop on one."""

import os
import sys
from pathlib import Path

import pytest
import tiny
import torch
import trainers
import transformers
from processes import Command, free_port

from clforget.utils.sharding import is_sharded, local_shard

REHEARSE = "rehearse(samples=8, every=1)"
SHARDABLE = {"bert": ["ewc(strength=50, fisher='empirical')+l2sp(strength=5)+replay(per_batch=3)+mas"]}
SHARDABLE["llama"] = [f"{REHEARSE}+l2sp(strength=5)+ewc(strength=5, fisher='empirical')"]
CASES = {
    "fsdp": SHARDABLE,
    "ddp": {
        "bert": [*SHARDABLE["bert"], "ewc(strength=50)", "coai+agem", "nullspace(rank=4, refit=3)", "derpp+lwf"],
        "llama": [*SHARDABLE["llama"], "lora+asft"],
    },
}
HALVES = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "ddp_backend": "gloo"}


class ShardedStatistics(transformers.TrainerCallback):
    def __init__(self, trainer):
        self.trainer = trainer

    def on_step_end(self, *_, **__):
        parts = {part.name: part for part in self.trainer._protector.training.strategies}
        (penalty,) = parts["ewc"].state["penalties"]
        for tensor in [*penalty["fisher"].values(), *penalty["anchor"].values(), *parts["l2sp"].theta_pre.values()]:
            assert len(local_shard(tensor)) <= (len(tensor) + 1) // 2


def allow_fsdp_on_cpus():
    """Accelerate turns FSDP on only for accelerators. Nothing in it but that choice needs one."""
    from accelerate import DistributedType, PartialState
    from accelerate.state import AcceleratorState

    plain = AcceleratorState.__init__

    def init(self, *arguments, fsdp_plugin=None, **options):
        plain(self, *arguments, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin is not None:
            self.distributed_type = PartialState().distributed_type = DistributedType.FSDP
            self.fsdp_plugin = fsdp_plugin

    AcceleratorState.__init__ = init


def main():
    way, found = sys.argv[1], {}
    changes = HALVES | {"optim_args": "momentum=0.5", "save_strategy": "steps", "save_steps": 1}
    if way == "fsdp":
        allow_fsdp_on_cpus()
    root, usual = Path.cwd(), changes
    for family, strategies in CASES[way].items():
        for number, strategy in enumerate(strategies):
            (folder := root / f"{family}-{number}").mkdir(exist_ok=True)
            os.chdir(folder)
            summed = {"averages": False, "learning_rate": trainers.RATE / 4, "max_grad_norm": 4}
            changes = usual | (summed if (family, number) == ("bert", 0) else {})
            if way == "fsdp":  # Accelerate would shard the word embeddings of a BERT twice
                blocks = {"bert": "BertLayer", "llama": "LlamaDecoderLayer"}[family]
                changes |= {"fsdp": True, "fsdp_config": {"version": 2, "transformer_layer_cls_to_wrap": [blocks]}}
            found[family, strategy] = trainers.in_two_scripts(str(root / family), strategy, **changes)
            model, tokenizer = trainers.load("month-0")
            trainer = trainers.trainer_for(model, tokenizer, trainers.rows_for(model, tokenizer, 1), **changes)
            trainer.add_callback(ShardedStatistics(trainer) if way == "fsdp" else transformers.TrainerCallback())
            trainers.watched(trainer, strategy).train("work/checkpoint-1")
            found[family, strategy] += trainers.seen()
            assert all(map(is_sharded, trainer.model.parameters())) == (way == "fsdp")
    if way == "ddp":  # it has wrapped the model before the second training's adapter is there
        model, tokenizer = trainers.load(str(root / "bert"))
        trainer = trainers.trainer_for(model, tokenizer, trainers.rows_for(model, tokenizer), **HALVES)
        trainers.watched(trainer, "lora", None).train()
        trainer.train()
        own = tiny.joined(trainers.seen()[-1])
        assert torch.equal(*trainer.accelerator.gather(own[None]))
    torch.save(found, root / f"found-{os.environ['RANK']}.pt")


@pytest.mark.parametrize("way", CASES)
def test_two_processes_have_the_gradients_of_our_loop_also_after_a_resume(way):
    for family in CASES[way]:
        trainers.save_model(family, family)
    shared = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    shared |= {"GLOO_SOCKET_IFNAME": "lo", "main": f"{__name__}:main"}
    with (
        Command(way, RANK="0", LOCAL_RANK="0", **shared) as first,
        Command(way, RANK="1", LOCAL_RANK="1", **shared) as second,
    ):
        assert [first.wait(600), second.wait(60)] == [0, 0], first.output + second.output
    trainers.seen()
    by_rank = [torch.load(f"found-{rank}.pt") for rank in (0, 1)]
    for family, strategy in by_rank[0]:
        expected = trainers.in_our_loop(family, strategy, batch_size=2, accumulate=2, momentum=0.5)
        for found in by_rank:
            trainers.assert_same_gradients(found[family, strategy], [*expected, expected[-1]])

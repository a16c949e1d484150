"""The repair that trains: a short run of `rehearse`, in which the tuned model's own answers stand for the task."""

from dataclasses import replace

from torch import Tensor

from clforget.evaluation.inference import decoding_for
from clforget.integrations.external_models.evaluator import Evaluator
from clforget.kinds import Generation
from clforget.models.hf.generation import GenerativeModel
from clforget.plugin_system.registry import Registry
from clforget.plugin_system.strategy_spec import StrategySpec
from clforget.runner.diagnostics import spread
from clforget.runner.merged_backbone import folded_backbone
from clforget.tasks.config import TrainSettings
from clforget.training.learner import Learner
from clforget.training.sampler import Sampler

STRATEGY = "lora(rank=16, alpha=16, targets='all-linear')+rehearse(share=1, every=1)"
UPDATES, BATCH_SIZE, ROWS = 40, 8, 160


def distilled(tuned: Evaluator) -> dict[str, Tensor] | None:
    """The backbone's weights afterwards. None unless each task is one of generation, and has training rows."""
    model, tasks = tuned.model, tuned.tasks
    if not isinstance(model, GenerativeModel) or not all(isinstance(t.kind, Generation) and t.train for t in tasks):
        return None
    strategies = StrategySpec.parse(STRATEGY, Registry().strategies).instantiate()
    learner, own = Learner(model, strategies, 0, tuned.learner.run.device), tasks[0].settings
    size = min(own.batch_size, BATCH_SIZE)
    settings = TrainSettings(
        updates=UPDATES,
        batch_size=size,
        accumulate=BATCH_SIZE // size,
        max_length=own.max_length,
        chat=own.chat,
        gradient_checkpointing=own.gradient_checkpointing,
    )
    lesson = replace(tasks[0], settings=settings, train=[], mean_target_tokens=None)
    sampler = Sampler(learner.run, lesson)
    for task in tasks:
        rows = spread(task.train, max(1, ROWS // len(tasks)))
        most = decoding_for(model, task, rows).max_new_tokens or 1
        answered = sampler.answer([row.input.prompt for row in rows], most, sample=False)
        lesson.train += [replace(example, task=lesson) for example in answered]
    learner.learn(lesson)
    learner.network.compute_in_fp32()
    return folded_backbone(learner, lesson).state_dict()

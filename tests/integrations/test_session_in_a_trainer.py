"""Strategies, unchanged, in a loop that is not ours: transformers' `Trainer` as the host of a `Session`."""

import pytest
import tiny
import torch
import transformers

from clforget import Classification, Strategy, Task, UserError, hookimpl
from clforget.hookspecs import STRATEGY_HOOKS
from clforget.models.external import ExternalModel
from clforget.models.network import Network
from clforget.plugin_system.registry import Registry
from clforget.plugin_system.strategy_spec import StrategySpec
from clforget.tasks.task import LOGITS_HEAD
from clforget.training.loop_backend import LoopBackend
from clforget.training.session import Session

LABELS = ("x", "y", "z")
ROWS, BATCH, RATE = 16, 4, 0.05


class TrainerBackend(LoopBackend):
    name = "a Trainer"
    hooks = frozenset(STRATEGY_HOOKS) - {"eval_weights"}
    accelerator = None

    def backward(self, loss):
        self.accelerator.backward(loss)


class HostingTrainer(transformers.Trainer):
    """Its optimiser, schedule, clipping, sampler and accumulation are the usual ones."""

    def __init__(self, session, task, arguments):
        examples = session.begin_task(task)
        super().__init__(session.network.backbone, arguments, train_dataset=examples, data_collator=lambda rows: rows)
        self.session, session.backend.accelerator = session, self.accelerator
        self.add_callback(SessionCallback(self))

    def get_batch_samples(self, epoch_iterator, num_batches, device):
        micro_batches, _ = super().get_batch_samples(epoch_iterator, num_batches, device)
        batches = [self.session.network.collate(self.session.examples(rows)[0]) for rows in micro_batches]
        self.terms = {}
        return [{"batch": batch, "share": len(batch) / sum(map(len, batches))} for batch in batches], None

    def training_step(self, model, inputs, num_items_in_batch=None):
        model.train()
        self.step = self.session.make_step(self.session.network(inputs["batch"]), inputs["share"], self.terms)
        self.session.backward(self.step)
        if self.accelerator.sync_gradients:  # the trainer clips next
            self.session.before_update(self.step)
        return self.step.loss.detach() * inputs["share"]


class SessionCallback(transformers.TrainerCallback):
    def __init__(self, trainer):
        self.trainer = trainer

    def on_optimizer_step(self, *arguments, **parts):
        self.trainer.session.after_update(self.trainer.step)

    def on_train_end(self, *arguments, **parts):
        self.trainer.session.end_task()


class Recorder(Strategy):
    name = "recorder"

    @hookimpl
    def batch_examples(self, examples):
        self.state.setdefault("ids", []).append([example.id for example in examples])

    @hookimpl
    def before_update(self, step):
        gradient = torch.cat([weight.grad.flatten() for weight in step.run.trainable().values()])
        self.state.setdefault("gradients", []).append(gradient)


class SameOrder(Strategy):
    """Our loop and the trainer shuffle differently, so this gives ours the trainer's batches."""

    name = "same_order"
    batches: list

    @hookimpl
    def batch_examples(self, run):
        by_id = {example.id: example for example in run.tasks[-1].train}
        return [by_id[id_] for id_ in self.batches.pop(0) if id_ in by_id]


@pytest.fixture
def folder(tmp_path):
    return tiny.save_text_model(tmp_path / "base", labels=LABELS, **tiny.NO_DROPOUT)


def strategies(text):
    return [*StrategySpec.parse(text, Registry().strategies).instantiate(), Recorder()]


def in_a_trainer(folder, parts, accumulate=1):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    external = ExternalModel(model, collator=transformers.DataCollatorWithPadding(tokenizer))
    session = Session(Network(external, tiny.CPU, in_place=True), parts, TrainerBackend(), seed=0)
    for seed, name in enumerate("ab"):
        texts, targets = zip(*tiny.text_rows(ROWS, LABELS, seed), strict=True)
        task = Task(name, Classification("text-classification", "text"), LOGITS_HEAD, LABELS)
        task.train = task.examples(list(map(tokenizer, texts)), targets, [f"{name}:{row}" for row in range(ROWS)])
        arguments = transformers.TrainingArguments(
            "work",
            per_device_train_batch_size=BATCH,
            gradient_accumulation_steps=accumulate,
            num_train_epochs=1,
            optim="sgd",
            learning_rate=RATE,
            lr_scheduler_type="constant",
            remove_unused_columns=False,
            save_strategy="no",
            report_to=[],
            use_cpu=True,
            disable_tqdm=True,
        )
        HostingTrainer(session, task, arguments).train()
    return session


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize(
    "text", ["ewc(strength=50, fisher='exact')", "replay(per_batch=3)", "replay+ewc(fisher='empirical', strength=50)"]
)
def test_every_update_has_the_gradient_that_it_has_in_our_loop(folder, text, accumulate):
    theirs = in_a_trainer(folder, strategies(text), accumulate).strategies[-1].state

    model, parts = tiny.load_encoder(folder), strategies(text)
    learner = tiny.Learner(model, [SameOrder(batches=list(theirs["ids"])), *parts], 0, tiny.CPU)
    settings = {"optimizer": "sgd", "lr": RATE, "head_lr": RATE, "schedule": "constant", "warmup": 0}
    for seed, name in enumerate("ab"):
        learner.learn(
            tiny.task_for(model, name, count=ROWS, head="shared", seed=seed, accumulate=accumulate, **settings)
        )
    assert parts[-1].state["ids"] == theirs["ids"]
    assert len(theirs["gradients"]) == 2 * ROWS // (BATCH * accumulate)
    torch.testing.assert_close(parts[-1].state["gradients"], theirs["gradients"], atol=1e-4, rtol=1e-3)

    plain = in_a_trainer(folder, strategies("naive"), accumulate).strategies[-1].state
    assert not torch.allclose(plain["gradients"][-1], theirs["gradients"][-1], atol=1e-2)


def test_its_state_goes_on_in_another_session(folder):
    first = in_a_trainer(folder, strategies("replay(size=6)+ewc")[:-1])
    second = Session(first.network, strategies("replay(size=6)+ewc")[:-1], TrainerBackend(), seed=0)
    for task in first.run.tasks:
        second.add_task(task)
    second.load_state_dict(first.state_dict())
    kept, restored = (session.strategies[0].state["buffer"] for session in (first, second))
    assert [(row.id, row.input) for row in restored] == [(row.id, row.input) for row in kept]
    torch.testing.assert_close(second.strategies[1].state, first.strategies[1].state)


def test_a_strategy_that_needs_what_the_host_lacks_is_refused_before_training(folder):
    with pytest.raises(UserError, match="wise_ft needs the hook eval_weights, which a Trainer cannot call"):
        in_a_trainer(folder, strategies("wise_ft"))

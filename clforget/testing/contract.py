"""What every strategy must do."""

from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext, suppress
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import SkipTest

import torch
from torch import Tensor

from clforget.errors import UserError, first_line
from clforget.kinds import KINDS, TASK_KINDS
from clforget.plugin_system import plugin_checks
from clforget.strategy import Strategy
from clforget.testing.graph_safety import obstacles
from clforget.testing.other_device import META, LikeAGpu
from clforget.testing.stub_strategies import SomeAdapter, SomeRegulariser
from clforget.testing.trial import Heads, Trial
from clforget.tracking.checkpoints.store import Checkpoint, MidTaskCheckpoint, resume
from clforget.tracking.checkpoints.task_metadata import stored_record
from clforget.training.loop import Loop
from clforget.training.update import update
from clforget.utils.hashing import digest
from clforget.utils.rng import CPU, RngStream, seeded

HEADS: tuple[Heads, ...] = ("per-task", "shared")
BATCHES_TRIED = 32


class _Refused(AssertionError):
    pass


class StrategyContract:
    """For pytest: subclass it under a name that starts with `Test`, and set `strategy` to an instance.

    A refusal that `refuses` does not list fails, and so does a listed one that does not come.
    """

    strategy: Strategy
    #: The names of kinds, "shared" or "per-task" for heads, and pairs of a kind and heads.
    refuses: Collection[str | tuple[str, Heads]] = ()

    def pytest_generate_tests(self, metafunc: Any) -> None:
        if "kind" in metafunc.fixturenames:
            metafunc.parametrize("kind", TASK_KINDS)

    def test_is_well_formed(self) -> None:
        plugin_checks.check_strategy(type(self.strategy))
        for case in self.refuses:
            _expect(
                case in [*TASK_KINDS, *HEADS, *product(TASK_KINDS, HEADS)],
                f"refuses lists {case!r}, which is never tried",
            )

    def test_runs_on(self, kind: str) -> None:
        trials = []
        for heads in HEADS:
            with suppress(_Refused) if self._refused(kind, heads) else nullcontext():
                trials.append(self._trial(self.strategy, kind=kind, heads=heads))
                _expect(not self._refused(kind, heads), f"it runs {kind} with heads: {heads}, which refuses lists")
        for trial in trials[:1]:
            _expect(all(trial._finish()._predictions()), "a task that was learnt has no predictions")
            _expect(all(w.isfinite().all() for w in _weights(trial).values()), "a weight is not finite")

    def test_is_repeatable(self) -> None:
        ends = []
        for seed in (1, 2):
            with seeded(seed), RngStream("outside", seed).active():
                trial = self._usual_trial(self.strategy)._finish()
                ends.append(_outcome(trial))
        remedy = "between two runs with one seed. Draw random numbers with torch, and keep no global state"
        _expect_same(ends[0], ends[1], remedy)

    def test_composes(self) -> None:
        for partner in [SomeRegulariser()] + [SomeAdapter()] * (not self.strategy.selects_weights):
            for parts in ((partner, self.strategy), (self.strategy, partner)):
                trial = self._usual_trial(*parts, accumulate=2, batch_size=3)._finish()
                _expect(all(trial._predictions()), f"beside {partner.name}, a task has no predictions")
                if isinstance(partner, SomeRegulariser):
                    _expect(all(partner.name in terms for terms in trial.losses), "its partner's term is lost")

    def test_resumes_from_a_checkpoint(self) -> None:
        for start in self._starts(self.strategy, tasks=3):
            with TemporaryDirectory() as folder:
                whole, checkpoints = start(), [Checkpoint(Path(folder), str(number)) for number in range(3)]
                for checkpoint in checkpoints:
                    _learn_next(whole, checkpoint)
                    whole._predictions()  # as a run does, and a resumed one does not
                for done in (1, 2, 3):
                    resumed = start()
                    resume(resumed._learner, resumed._tasks[:done], checkpoints[:done])
                    remedy = f"after resuming from task {done}. Keep in self.state all that outlives a task"
                    _expect_same(_outcome(whole), _outcome(resumed._finish()), remedy)

    def test_resumes_inside_a_task(self) -> None:
        """One that holds what cannot be saved starts the task again, and must end the same too."""

        def break_off(done: int, *_: Any) -> None:
            if done == 3:
                raise KeyboardInterrupt

        start = self._starts(self.strategy, epochs=2)[-1]
        whole, broken, resumed = start()._finish(), start(), start()
        with TemporaryDirectory() as folder:
            first, inside = (
                Checkpoint(Path(folder), "first"),
                MidTaskCheckpoint(Checkpoint(Path(folder), "second"), minutes=0),
            )
            _learn_next(broken, first)
            with suppress(KeyboardInterrupt):
                broken._learner.learn(broken._tasks[1], break_off, checkpoint_store=inside)
            resume(resumed._learner, resumed._tasks[:1], [first])
            resumed._learner.learn(resumed._tasks[1], checkpoint_store=inside)
        remedy = "after resuming inside a task. Keep in attributes all that one update hands to the next"
        _expect_same(_outcome(whole), _outcome(resumed), remedy)

    def test_leaves_frozen_weights_alone(self) -> None:
        """One that selects and resets its weights may merge them into the frozen ones, between tasks."""
        selects = self.strategy.selects_weights
        trial = self._usual_trial(*[SomeAdapter()] * (not selects), self.strategy)
        backbone = trial.run.backbone
        frozen = {name: weight for name, weight in backbone.named_parameters() if not weight.requires_grad}
        _expect(selects or all("scale" in name for name in trial.run.trainable(head=False)), "it thaws weights")

        def compare(*_: Any) -> None:
            for name, weight in frozen.items():
                _expect(torch.equal(weight, before[name]), f"{name} is frozen, and has changed")

        before = {name: weight.clone() for name, weight in frozen.items()}
        for task in trial._tasks:
            trial._learner.learn(task, compare)
            if selects and self.strategy.resets_weights:
                before = {name: weight.clone() for name, weight in frozen.items()}
            trial._predictions()
            compare()

    def test_is_replayable_if_it_says_so(self) -> None:
        if not self.strategy.replayable:
            raise SkipTest("it does not say that its step can be replayed")
        for start in self._starts(self.strategy):
            if faults := replay_obstacles(start()):
                raise AssertionError(f"replayable is True, but {'; and '.join(faults)}")

    def test_keeps_its_tensors_on_the_device(self) -> None:
        try:
            with LikeAGpu():
                self._usual_trial(self.strategy, device=META, updates=1)._finish()
        except (NotImplementedError, RuntimeError, TypeError, ValueError, IndexError, UserError) as error:
            raise SkipTest(f"it needs real values, which the meta device lacks: {first_line(error)}") from None

    def _refused(self, kind: str, heads: Heads) -> bool:
        return any(case in self.refuses for case in (kind, heads, (kind, heads)))

    def _trial(
        self, *parts: Strategy, kind: str, heads: Heads, tasks: int = 2, device: torch.device = CPU, **settings: Any
    ) -> Trial:
        try:
            return Trial(parts, KINDS[kind], tasks, heads, settings, device)
        except UserError as refusal:
            raise _Refused(
                f"it refuses {kind} with heads: {heads}, and refuses does not list that: {refusal}"
            ) from None

    def _starts(self, *parts: Strategy, **options: Any) -> list[Callable[[], Trial]]:
        """Trials with a head for each task and with a shared one, each on the first kind that is not refused."""
        kinds = {heads: next((kind for kind in TASK_KINDS if not self._refused(kind, heads)), None) for heads in HEADS}
        _expect(any(kinds.values()), "it refuses every task")
        return [
            partial(self._trial, *parts, kind=kind, heads=heads, **options) for heads, kind in kinds.items() if kind
        ]

    def _usual_trial(self, *parts: Strategy, **options: Any) -> Trial:
        return self._starts(*parts, **options)[-1]()


def check_strategy(strategy: Strategy | type[Strategy], *, refuses: Collection[str | tuple[str, Heads]] = ()) -> None:
    """The whole contract without pytest, as in a notebook. Raises `AssertionError` at the first breach."""
    contract = StrategyContract()
    contract.refuses = refuses
    contract.strategy = strategy() if isinstance(strategy, type) else strategy
    for name in (name for name in vars(StrategyContract) if name.startswith("test_")):
        for arguments in [(kind,) for kind in TASK_KINDS] if name == "test_runs_on" else [()]:
            try:
                getattr(contract, name)(*arguments)
            except SkipTest:
                continue
            except Exception as error:
                raise AssertionError(f"{' '.join([name, *arguments])}: {error}") from error


def replay_obstacles(trial: Trial) -> list[str]:
    """Looks at updates in the last task, where a strategy has earlier ones to protect."""
    learner, task = trial._learner, trial._tasks[-1]
    while len(trial.run.tasks) < len(trial._tasks) - 1:
        trial._learn_next()
    learner.begin_task(task)
    learner.network.train().few_shapes = True
    loop = Loop(learner, task.train)
    shapes: list[Any] = []

    def on_the_host(number: int) -> Callable[[], Any]:
        # Labels and tasks fall differently in each batch, and its shape stays.
        examples = [*trial._tasks[0].train[: 1 + number], *task.train[number :: 1 + number % 2], *task.train][:6]
        for _ in range(BATCHES_TRIED):  # a strategy may bring a further batch now and then, which is another graph
            batches = [batch] if (batch := loop.make_batch(examples)) else []
            if number < 2 or [batch.shape for batch in batches] == shapes:
                break
        shapes[:] = [batch.shape for batch in batches]
        loop.optimizer.set_lr(number % loop.planned)
        return partial(update, learner, loop.optimizer, batches)

    with RngStream("replaying").active():
        on_the_host(0)()  # a graph is captured after one eager update, which makes the optimiser's state
        return obstacles([partial(on_the_host, 1), partial(on_the_host, 2)])


def _weights(trial: Trial) -> dict[str, Tensor]:
    return trial._learner.network.state_dict()


def _outcome(trial: Trial) -> dict[str, str]:
    """A hash of each weight, of the weights that are scored, and of the predictions."""
    learner = trial._learner
    with learner.scoring(trial._tasks[0]) as network:
        scored = digest(*network.state_dict().values())
    hashes = {name: digest(weight) for name, weight in _weights(trial).items()}
    return {**hashes, "what is scored": scored, "the predictions": digest(trial._predictions())}


def _expect_same(first: Mapping[str, str], second: Mapping[str, str], remedy: str) -> None:
    for name in {**first, **second}:
        _expect(first.get(name) == second.get(name), f"{name} differs {remedy}.")


def _expect(holds: Any, breach: str) -> None:
    if not holds:
        raise AssertionError(breach)


def _learn_next(trial: Trial, checkpoint: Checkpoint) -> None:
    about = {"origins": {}, "task": {}, "record": stored_record(trial._learn_next())}
    checkpoint.write(trial._learner.changed_weights(), trial._learner.state_dict(), about)

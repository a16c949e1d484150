"""What one training leaves for the next: its tasks, the strategies' state, and what the base model was."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from clforget.errors import UserError
from clforget.integrations.protection.adapters import Adapters
from clforget.integrations.protection.identity import agree, identity_of, same_values, samples_of
from clforget.integrations.protection.kinds import LIVE_KINDS
from clforget.integrations.protection.session import ExternalSession
from clforget.integrations.protection.state import map_named
from clforget.models.live.base import LiveHead
from clforget.strategy import Strategy
from clforget.tasks.config import TrainSettings
from clforget.tasks.labels import match_labels
from clforget.tasks.task import SHARED_HEAD, Task
from clforget.training import sample_cache, stored_examples
from clforget.utils.sharding import gathered, placed_like

OUTPUT_LAYER = f"heads.{SHARED_HEAD}.blocks.0."


@dataclass
class Memory:
    #: As JSON holds it.
    about: dict[str, Any]
    #: Tensors, numbers and text.
    content: dict[str, Any]

    @classmethod
    def of(cls, session: ExternalSession, adapters: Adapters, earlier: Mapping[str, Any]) -> "Memory":
        """After the task, with any adapters still on the model. `earlier` is the `about` that it began with."""
        run = session.run
        head: Any = run.head(run.tasks[-1])
        references = {own["name"]: own for own in earlier["references"]}
        references |= {name: outline(task) for name, task in run._references.items()}
        tasks = [*earlier["tasks"], outline(run.tasks[-1]) | {"reshaped": session.reshaped}]
        about = {
            "seed": session.seed,
            "device": run.device.type,
            "tasks": tasks,
            "references": list(references.values()),
            "head": head and {"labels": head.labels, "rows": head.rows, "came_with": head.came_with},
            "adapter": next((part.name for part in session.strategies if part.selects_weights), None),
            "trained": samples_of(run.trainable()),
        }
        layer = head.blocks[0].named_parameters(OUTPUT_LAYER[:-1]) if head else ()
        content = {
            "strategies": session.state_dict(),
            "adapters": {name: weight.detach().clone() for name, weight in adapters.weights().items()},
            "output_layer": {name: weight.detach().clone() for name, weight in layer},
            **base_model_of(session),
        }
        return cls(about, content)

    def check_has(self, strategies: Sequence[Strategy], kind: str | None) -> None:
        known = self.content["strategies"]
        for part in strategies:
            if part.protects and part.name not in known and hasattr(part, "after_task"):
                raise UserError(
                    f"the state has nothing for {part.name}, since it was made with {'+'.join(known)}. "
                    f"clforget.remember makes one for {part.name} from the earlier data."
                )
        if (earlier := self.about["tasks"][-1]["kind"]) != kind and None not in (earlier, kind):
            raise UserError(f"the state is of {earlier}, and this model is trained for {kind}.")

    def order_labels(self, head: LiveHead) -> None:
        """The earlier labels come first, as they were, so that whatever a strategy keeps by output stays right."""
        earlier = self.about["head"]["labels"]
        places = match_labels(earlier, head.labels)
        if lost := [label for label in earlier if label not in places]:
            raise UserError(f"the state knows the label {lost[0]!r}, and the model's id2label does not. Add it there.")
        old = [places[label] for label in earlier]
        head.reorder([*old, *sorted(set(range(len(head.labels))) - set(old))])
        head.came_with = self.about["head"]["came_with"]

    def restore(self, session: ExternalSession, adapters: Adapters, settings: TrainSettings) -> None:
        """Into a session that has begun no task."""
        for known in self.about["tasks"]:
            session.add_task(from_outline(known, settings))
            if known["reshaped"]:
                session.before_task()
        self._restore_adapters(session, adapters)
        live = dict(session.network.named_parameters())
        with torch.no_grad():
            for name, saved in self.content["output_layer"].items():  # a head that was made wider is new throughout
                live[name].copy_(placed_like(self._widened(session, saved, gathered(live[name])), live[name]))
        used = self._check_same_weights(session)

        def placed(name: str, tensor: Tensor) -> Tensor:
            if name in live and tensor.ndim == live[name].ndim > 0 and tensor.shape[1:] == live[name].shape[1:]:
                return placed_like(self._fitted(session, name, tensor, live[name]), live[name])
            return tensor if self.about["device"] == session.run.device.type else tensor.to(session.run.device)

        tasks = {own["name"]: from_outline(own, settings) for own in self.about["references"]}
        tasks |= {task.name: task for task in session.run.tasks}
        for part in session.strategies:
            saved = self.content["strategies"].get(part.name, {})
            part.state.clear()
            part.state.update(
                map_named(placed, stored_examples.restored(saved, session.network.pretrained, tasks.__getitem__))
            )
        initial = {
            name: self._fitted(session, name, value, live[name], has_weights=True)
            for name, value in self.content["initial"].items()
            if name in used
        }
        restore_base_model(session, {**self.content, "initial": initial})

    def _fitted(
        self, session: ExternalSession, name: str, saved: Tensor, weight: Tensor, *, has_weights: bool = False
    ) -> Tensor:
        """For a weight that may have gained rows since: a head's, or the word embeddings.

        An anchor gets the new rows as they are now, and any other statistic gets 0 for them.
        """
        is_output = name in self.content["output_layer"] and len(saved) == len(self.about["head"]["rows"])
        if not is_output and len(saved) == len(weight):
            return saved
        then = self.about["trained"].get(name)
        has_weights |= then is not None and same_values(then, samples_of({name: saved})[name])
        rows = gathered(weight).detach().to(saved)
        rows = rows if has_weights else torch.zeros_like(rows)
        return self._widened(session, saved, rows) if is_output else torch.cat([saved[: len(rows)], rows[len(saved) :]])

    def _widened(self, session: ExternalSession, saved: Tensor, into: Tensor) -> Tensor:
        """`into`, with each earlier label's row of `saved` where the layer has that label now."""
        head: Any = session.network.head(SHARED_HEAD)
        then, widened = self.about["head"]["rows"], into.detach().clone()
        widened[head.rows[: len(then)]] = saved[then].to(widened)
        return widened

    def _restore_adapters(self, session: ExternalSession, adapters: Adapters) -> None:
        """The model came with them merged. Another adapter than the state's starts afresh on top of that."""
        saved = self.content["adapters"]
        name = next((part.name for part in session.strategies if part.selects_weights), None)
        if not saved or name != self.about["adapter"]:
            return
        if adapters.fit(saved):
            adapters.load(saved)
            with adapters.merged():
                if agree(
                    self.about["end"], identity_of(session.network.backbone, session.network.pretrained.trained_head)
                ):
                    return
        if name:
            raise UserError(f"{name} goes on with the state's adapter, so keep the options that it had, such as rank.")

    def _check_same_weights(self, session: ExternalSession) -> set[str]:
        """Returns the names of the weights that trained then, and that go on training from the same values."""
        then, now = self.about["trained"], samples_of(session.run.trainable())
        same = {n for n in then if n in now and (n.startswith(OUTPUT_LAYER) or same_values(then[n], now[n]))}
        for part in session.strategies:

            def check(name: str, tensor: Tensor, part: Strategy = part) -> Tensor:
                if name in then and name not in same:
                    raise UserError(
                        f"{part.name} has statistics of {name}, which now is frozen or has other values. Train the "
                        "same weights as then. Load a PEFT adapter with PeftModel.from_pretrained(is_trainable=True)."
                    )
                return tensor

            map_named(check, self.content["strategies"].get(part.name, {}))
        return same


def base_model_of(session: ExternalSession) -> dict[str, Any]:
    """What strategies have asked of the base model, which a later script no longer has."""
    initial, samples = session.run._initial, sample_cache.kept_for(session.network.pretrained)
    arrays = {key: sample_cache.as_arrays(own) for key, own in samples.items()}
    return {
        "initial": {name: initial[name] for name in sorted(initial.read)},
        "samples": {key: {name: torch.tensor(array) for name, array in own.items()} for key, own in arrays.items()},
    }


def restore_base_model(session: ExternalSession, content: Mapping[str, Any]) -> None:
    live, initial = dict(session.network.named_parameters()), content["initial"]
    sharded = session.network.is_sharded
    session.run._initial.restore({n: placed_like(own, live[n]) if sharded else own.cpu() for n, own in initial.items()})
    for key, own in content["samples"].items():
        arrays = {name: tensor.cpu().numpy() for name, tensor in own.items()}
        sample_cache.kept_for(session.network.pretrained)[key] = sample_cache.from_arrays(arrays)


def outline(task: Task) -> dict[str, Any]:
    parts = {"name": task.name, "head": task.head, "labels": list(task.labels), "is_reference": task.is_reference}
    return {**parts, "kind": task.kind.name if task.head else None, "mean_target_tokens": task.mean_target_tokens}


def from_outline(known: Mapping[str, Any], settings: TrainSettings) -> Task:
    """Without its rows."""
    kind = LIVE_KINDS[known["kind"] or "text-classification"]
    task = Task(known["name"], kind, known["head"], tuple(known["labels"]), settings, has_task_id=False)
    task.is_reference, task.mean_target_tokens = known["is_reference"], known["mean_target_tokens"]
    return task

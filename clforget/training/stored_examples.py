"""Examples in a strategy's state. They are stored whole, so a checkpoint needs no earlier training file."""

from collections.abc import Callable
from typing import Any

from clforget.models.base import Pretrained
from clforget.tasks.task import Example, Task

TAG = "clforget example"


def stored(state: Any, model: Pretrained) -> Any:
    """A copy of `state`'s lists and dicts, with each example as tensors and text."""
    match state:
        case Example(task=task, target=target):
            target = list(target) if isinstance(target, tuple) else target
            return {TAG: state.id, "task": task.name, "target": target, "input": model.stored_input(state.input)}
        case dict():
            return {key: stored(value, model) for key, value in state.items()}
        case list():
            return [stored(value, model) for value in state]
    return state


def restored(state: Any, model: Pretrained, task_called: Callable[[str], Task]) -> Any:
    """The reverse of `stored`."""
    match state:
        case {"task": name, "target": target, "input": input_} if TAG in state:
            target = tuple(target) if isinstance(target, list) else target
            return Example(task_called(name), state[TAG], target, (model.restored_input(input_),), 0)
        case dict():
            return {key: restored(value, model, task_called) for key, value in state.items()}
        case list():
            return [restored(value, model, task_called) for value in state]
    return state


def has_examples(state: Any) -> bool:
    if isinstance(state, dict | list):
        return any(map(has_examples, state.values() if isinstance(state, dict) else state))
    return isinstance(state, Example)


def fix_inputs(state: Any, model: Pretrained) -> None:
    """Read each example once and for all. Otherwise a random augmentation would set a resumed run apart."""
    for key, value in state.items() if isinstance(state, dict) else enumerate(state):
        if isinstance(value, Example):
            state[key] = restored(stored(value, model), model, {value.task.name: value.task}.__getitem__)
        elif isinstance(value, dict | list):
            fix_inputs(value, model)

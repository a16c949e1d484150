"""The notation of strategies and image transforms: `name(option=value)`, joined by `+`."""

import ast
from typing import Any, NamedTuple

from clforget.errors import UserError

LONGEST_TEXT = 2000
FORM = "Write name(option=value), joined by +, and put the whole in quotes inside a YAML [list]."


class Call(NamedTuple):
    name: str
    options: dict[str, Any]


def parse_calls(text: str) -> list[Call]:
    """The calls in `text`, in the order written. Values are literals: nothing is evaluated."""
    if len(text) > LONGEST_TEXT:
        raise UserError(f"the text is longer than {LONGEST_TEXT} characters.")
    try:
        node = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, MemoryError, RecursionError):
        raise UserError(f"cannot be read. {FORM}") from None
    calls = []
    while isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        calls.append(_call(node.right))
        node = node.left
    return [_call(node), *reversed(calls)]


def _call(node: ast.expr) -> Call:
    match node:
        case ast.Name(id=name):
            return Call(name.lower(), {})
        case ast.Call(func=ast.Name(id=name), args=[], keywords=keywords):
            options = {keyword.arg: _literal(keyword) for keyword in keywords if keyword.arg}
            if len(options) < len(keywords):
                raise UserError(f"give each option of {name} once, by its name.")
            return Call(name.lower(), options)
    raise UserError(f"cannot be read. {FORM}")


def _literal(keyword: ast.keyword) -> Any:
    try:
        return ast.literal_eval(keyword.value)
    except (ValueError, TypeError, RecursionError):
        raise UserError(
            f"the value of {keyword.arg} must be a number, 'quoted text', a [list], True, False or None."
        ) from None

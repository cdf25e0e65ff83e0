"""Megatron-LM's way to choose layers: a period, or a list of 0 and 1 such as `([1]*3+[0])*2`."""

import ast
import contextlib
from typing import Any

from megatron.trainer.support.errors import UserError


def layer_pattern(flag: str, text: str | None, layers: int) -> int | list[int]:
    """No text chooses all layers."""
    if text is None:
        return [1] * layers
    with contextlib.suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        value = _evaluate(ast.parse(text.strip(" '\""), mode="eval").body, layers)
        if value > 0 if isinstance(value, int) else len(value) == layers and set(value) <= {0, 1}:
            return value
    raise UserError(
        f"{flag} {text[:60]} is neither a period such as 4, nor a list with a 0 or 1 for each of {layers} layers"
    )


def _evaluate(node: ast.expr, layers: int) -> Any:
    if not isinstance(node, ast.BinOp):
        return value if isinstance(value := ast.literal_eval(node), int) else list(value)
    left, right = _evaluate(node.left, layers), _evaluate(node.right, layers)
    sizes = [side if isinstance(side, int) else len(side) for side in (left, right)]
    if isinstance(node.op, ast.Add):
        return left + right
    if isinstance(node.op, ast.Mult) and sizes[0] * sizes[1] <= layers:
        return left * right
    raise ValueError

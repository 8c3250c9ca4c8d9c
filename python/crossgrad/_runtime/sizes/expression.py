"""A size as a function of unknown ones."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

_OPERATIONS: dict[object, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.USub: operator.neg,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    "floordiv": operator.floordiv,
    "truediv": operator.truediv,
    "mod": operator.mod,
    "min": min,
    "max": max,
}


class Expression:
    """Integer arithmetic on named sizes, in Python's syntax, such as `min(n, 512) // 2`."""

    def __init__(self, text: str) -> None:
        self._tree = ast.parse(text, mode="eval").body

    def __repr__(self) -> str:
        return ast.unparse(self._tree)

    def evaluate(self, sizes: Mapping[str, Any], **functions: Callable[..., Any]) -> Any:
        """The size, from integers, or from a compiler's own with its `min` and `max`."""

        def value(node: ast.expr) -> Any:
            match node:
                case ast.Constant(int(number) | float(number)):
                    return number
                case ast.Name(name):
                    return sizes[name]
                case ast.UnaryOp(kind, operand):
                    return _OPERATIONS[type(kind)](value(operand))
                case ast.BinOp(left, kind, right):
                    return _OPERATIONS[type(kind)](value(left), value(right))
                case ast.Call(ast.Name(name), operands):
                    return functions.get(name, _OPERATIONS[name])(*map(value, operands))
            raise ValueError(f"{self} is no integer arithmetic.")

        return value(self._tree)


Sizes: TypeAlias = dict[str, int]

Shape: TypeAlias = tuple[int | str, ...]
"""An argument's shape. A string names an unknown size."""

Dimension: TypeAlias = int | Expression | None
"""A result's size. `None` is one that the target cannot tell."""

Type: TypeAlias = tuple[Shape, str]
"""An argument's shape and dtype."""


def evaluate(size: Dimension, sizes: Mapping[str, Any], **functions: Callable[..., Any]) -> Any:
    return size.evaluate(sizes, **functions) if isinstance(size, Expression) else size

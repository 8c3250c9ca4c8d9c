"""What the names in a kernel's source stand for."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from typing import Any

import warp as wp


def captured_by(function: Any) -> dict[str, Any]:
    """The globals and the closure of a kernel or a `wp.func`."""
    cells = zip(function.func.__code__.co_freevars, function.func.__closure__ or ())
    return {**function.func.__globals__, **{name: _contents(cell) for name, cell in cells}}


def resolve(node: ast.expr, captured: Mapping[str, Any]) -> Any:
    if isinstance(node, ast.Attribute):
        return getattr(resolve(node.value, captured), node.attr, None)
    if isinstance(node, ast.Name):
        return captured.get(node.id, getattr(wp, node.id, None))
    return None


def definitions(callee: Any) -> list[Any]:
    """The overloads of a user's function. Anything else has none."""
    if not isinstance(callee, wp.Function) or callee.func is None:
        return []
    others = [*callee.user_overloads.values(), *callee.user_templates.values()]
    return list({each.func: each for each in (callee, *others)}.values())


def name_of(node: ast.expr) -> str:
    return str(getattr(node, "attr", None) or getattr(node, "id", ""))


def root_of(node: ast.expr) -> str:
    while isinstance(node, ast.Subscript | ast.Attribute):
        node = node.value
    return name_of(node)


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None

"""Makes pytrees of the containers that only another framework has registered.

Otherwise `jit` would refuse one as a result, and `grad` would leak the tracers in it.
"""

from __future__ import annotations

import functools
from typing import Any

import jax

from ..._runtime import containers
from ..._runtime.hidden import Withheld

ADOPTED: set[type] = set()
_NATIVE: set[type] = set()


def adopt(container: object, children: list[Any]) -> None:
    """A class is registered once one of its instances holds JAX's arrays."""
    cls = type(container)
    if cls in ADOPTED or cls in _NATIVE:
        return
    if not jax.tree_util.all_leaves([container]):
        _NATIVE.add(cls)
    elif any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(children)):
        ADOPTED.add(cls)
        jax.tree_util.register_pytree_node(cls, _flatten, lambda node, xs: node.rebuild(list(xs)))


def _flatten(value: object) -> tuple[Any, _Node]:
    children, _, rebuild = containers.take_apart(value) or ((), (), None)
    return children, _Node(rebuild)


class _Node:
    """Equal for instances that are rebuilt alike."""

    def __init__(self, rebuild: Any) -> None:
        self.rebuild = rebuild
        is_partial = isinstance(rebuild, functools.partial)
        self._parts = (rebuild.func, rebuild.args) if is_partial else rebuild

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Node) and bool(self._parts == other._parts)

    def __hash__(self) -> int:
        return 0


# It stands for a cache that a model returns beside its arrays.
jax.tree_util.register_static(Withheld)

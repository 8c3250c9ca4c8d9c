"""What the models built on JAX share: they are compiled, and may hold random keys."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...._core import Tree
from ...._protocol import Array, Weights
from ...._protocol.models import Entry, Path
from ...._runtime.forms import Composite
from ...._runtime.reach import Versions
from ..arrays import is_inexact
from ..target.floats import Floats
from ..target.jitted import NEEDS_VALUES


class TracedForm(Composite):
    """Compiles `run`, with every argument static but the arrays and the floats that change."""

    may_be_traced = True

    def __init__(self) -> None:
        self._compiled = jax.jit(self._trace, static_argnums=0)
        self._untraceable: set[Path] = set()
        self._floats: dict[Hashable, Floats] = {}
        self._versions = Versions()

    def run(
        self, entry: Entry, weights: Weights, mode: Any, args: Any, kwargs: dict[str, Any]
    ) -> tuple[Any, Weights]:
        """`enter`, uncompiled."""
        raise NotImplementedError

    def enter(
        self, entry: Entry, weights: Weights, mode: Any, args: Any, kwargs: dict[str, Any]
    ) -> tuple[Any, Weights]:
        leaves, tree = jax.tree.flatten((args, kwargs))

        def call(floats: frozenset[int]) -> Any:
            is_traced = [n in floats or is_array(leaf) for n, leaf in enumerate(leaves)]
            arrays = [leaf if flag else None for leaf, flag in zip(leaves, is_traced)]
            # The type keeps 1, 1.0 and True apart.
            others = tuple(None if flag else (type(x), x) for x, flag in zip(leaves, is_traced))
            static = entry, mode, tree, others, self._versions.of(leaves)
            return self._compiled(static, weights, arrays)

        is_hashable = all(is_array(leaf) or isinstance(leaf, Hashable) for leaf in leaves)
        if is_hashable and entry.path not in self._untraceable:
            floats = self._floats.setdefault(
                (entry, mode, tree, *map(type, leaves)), Floats(leaves)
            )
            with contextlib.suppress(*NEEDS_VALUES):
                outputs, result = floats.run(leaves, call, lambda found: len(found[0]))
                out, updates = result.tree.build(outputs)
                return out, updates
        uncompiled = self.run(entry, weights, mode, args, kwargs)
        # Only now, since the values that it lacked may have been those of an enclosing trace.
        if is_hashable:
            self._untraceable.add(entry.path)
        return uncompiled

    def _trace(self, static: Any, weights: Weights, arrays: list[Any]) -> tuple[list[Array], Any]:
        entry, mode, tree, others, _ = static
        leaves = [other[1] if other else array for other, array in zip(others, arrays)]
        result, outputs = Tree.flatten(self.run(entry, weights, mode, *tree.unflatten(leaves)))
        return outputs, _Result(result)


@jax.tree_util.register_static
class _Result:
    """Takes a result's structure past `jit`, which would sort its keys and refuse its strings."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree


def is_array(value: object) -> bool:
    return isinstance(value, jax.Array | np.ndarray)


def is_key(array: Array) -> bool:
    return bool(jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key))


def random_words(array: Array) -> Array:
    """A key or its counter as int32, which every framework can save and send."""
    words = jax.random.key_data(array) if is_key(array) else array
    return jax.lax.bitcast_convert_type(words, jnp.int32)


def from_random_words(words: Array, like: Array) -> Array:
    unsigned = jax.lax.bitcast_convert_type(words, jnp.uint32)
    if is_key(like):
        return jax.random.wrap_key_data(unsigned, impl=jax.random.key_impl(like))
    return unsigned


def plain(value: Array) -> Array:
    return random_words(value) if is_key(value) else jnp.asarray(value)


def typed(weight: Array, like: Array) -> Array:
    """Undoes `plain`, and a source's narrowing. Another precision is the caller's choice."""
    if is_key(like):
        return from_random_words(weight, like)
    return weight if is_inexact(like) else weight.astype(plain(like).dtype)


def path_name(path: Any) -> str:
    return str(jax.tree_util.keystr(path, simple=True, separator="."))

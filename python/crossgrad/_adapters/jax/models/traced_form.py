"""What Flax's and Equinox's models share: they are compiled, and may hold random keys."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...._core import Tree
from ...._protocol import Array, Functional, Weights
from ...._runtime.reach import Versions
from ..target.jitted import NEEDS_VALUES


class TracedForm(Functional):
    """Compiles `run`, with every argument but the arrays static."""

    may_be_traced = True

    def __init__(self) -> None:
        self._compiled = jax.jit(self._trace, static_argnums=0)
        self._is_traceable = True
        self._versions = Versions()

    def run(
        self, weights: Weights, mode: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, Weights]:
        """`apply`, uncompiled."""
        raise NotImplementedError

    def apply(
        self, weights: Weights, mode: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, Weights]:
        leaves, tree = jax.tree.flatten((args, kwargs))
        arrays = [leaf if is_array(leaf) else None for leaf in leaves]
        # The type keeps 1, 1.0 and True apart.
        others = tuple(None if is_array(leaf) else (type(leaf), leaf) for leaf in leaves)
        if self._is_traceable and all(isinstance(leaf[1], Hashable) for leaf in others if leaf):
            version = self._versions.of(leaves)
            try:
                outputs, result = self._compiled((mode, tree, others, version), weights, arrays)
                out, updates = result.tree.build(outputs)
                return out, updates
            except NEEDS_VALUES:
                self._is_traceable = False
        return self.run(weights, mode, args, kwargs)

    def _trace(self, static: Any, weights: Weights, arrays: list[Any]) -> tuple[list[Array], Any]:
        mode, tree, others, _ = static
        leaves = [other[1] if other else array for other, array in zip(others, arrays)]
        result, outputs = Tree.flatten(self.run(weights, mode, *tree.unflatten(leaves)))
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


def path_name(path: Any) -> str:
    return str(jax.tree_util.keystr(path, simple=True, separator="."))

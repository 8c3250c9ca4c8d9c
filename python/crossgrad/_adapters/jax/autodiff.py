"""Derivatives for `gradcheck`, by `jax.jvp` and `jax.vjp`."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from ..._protocol import Array, Autodiff, Derivatives, FlatFunction, Values


class JaxAutodiff(Autodiff):
    def dtype(self, array: Array) -> str | None:
        return str(array.dtype) if jax.dtypes.issubdtype(array.dtype, jnp.inexact) else None

    def read(self, array: Array) -> Values:
        return np.asarray(array)

    def make(self, values: Values, like: Array) -> Array:
        return jax.device_put(values.astype(like.dtype), like.sharding if like.committed else None)

    def jvp(
        self, fn: FlatFunction, inputs: Sequence[Array], tangents: Sequence[Array]
    ) -> Derivatives:
        return list(jax.jvp(fn, list(inputs), list(tangents))[1])

    def vjp(
        self, fn: FlatFunction, inputs: Sequence[Array], cotangents: Sequence[Array]
    ) -> Derivatives:
        # JAX transposes where the adjoint is wanted.
        return _conjugated(jax.vjp(fn, *inputs)[1](_conjugated(cotangents)))


def _conjugated(arrays: Sequence[Array]) -> list[Array]:
    return [jnp.conj(array) if jnp.iscomplexobj(array) else array for array in arrays]

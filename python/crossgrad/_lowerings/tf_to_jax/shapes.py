"""Operations that move entries to fixed places."""

from __future__ import annotations

from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._protocol import Array
from .table import Out, rule

Axes: TypeAlias = tuple[int, ...]


@rule("reshape")
def _reshape(out: Out, x: Array) -> Array:
    return lax.reshape(x, out.shape)


@rule("broadcast_in_dim")
def _broadcast(out: Out, x: Array, *, broadcast_dimensions: Axes) -> Array:
    # JAX takes the axes in their order only.
    ordered = lax.transpose(x, np.argsort(broadcast_dimensions).tolist())
    return lax.broadcast_in_dim(ordered, out.shape, sorted(broadcast_dimensions))


@rule("transpose")
def _transpose(_: Out, x: Array, *, permutation: Axes) -> Array:
    return lax.transpose(x, permutation)


@rule("reverse")
def _reverse(_: Out, x: Array, *, dimensions: Axes) -> Array:
    return lax.rev(x, dimensions)


@rule("slice")
def _slice(_: Out, x: Array, *, start_indices: Axes, limit_indices: Axes, strides: Axes) -> Array:
    return lax.slice(x, start_indices, limit_indices, strides)


@rule("concatenate")
def _concatenate(_: Out, *parts: Array, dimension: int) -> Array:
    return lax.concatenate(parts, dimension)


@rule("pad")
def _pad(
    _: Out,
    x: Array,
    value: Array,
    *,
    edge_padding_low: Axes,
    edge_padding_high: Axes,
    interior_padding: Axes,
) -> Array:
    return lax.pad(x, value, list(zip(edge_padding_low, edge_padding_high, interior_padding)))


@rule("iota")
def _iota(out: Out, *, iota_dimension: int) -> Array:
    return lax.broadcasted_iota(out.dtype, out.shape, iota_dimension)


@rule("get_dimension_size")
def _length(out: Out, x: Array, *, dimension: int) -> Array:
    return jnp.asarray(x.shape[dimension]).astype(out.dtype)

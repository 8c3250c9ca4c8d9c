"""Operators that take arrays of indices. XLA would clamp one that torch refuses."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from ..._protocol import Array
from .table import Out, axis_of, cast, rule, working

_REDUCERS = {"sum": "add", "add": "add", "mean": "add", "prod": "multiply", "multiply": "multiply"}
_REDUCERS |= {"amax": "max", "amin": "min"}


def _checked(out: Out, index: Array, size: int, may_be_negative: bool = False) -> Array:
    index, end = index.astype(jnp.int64), cast(size, jnp.int64)
    out.require((index >= (-end if may_be_negative else 0)) & (index < end))
    return index.astype(jnp.int32) if isinstance(size, int) and size < 2**31 else index


def _is_mask(index: Array | None) -> bool:
    return index is not None and index.dtype in (jnp.bool_, jnp.uint8)


def _place(out: Out, x: Array, indices: Sequence[Array | None]) -> tuple[Any, ...]:
    return tuple(
        slice(None) if index is None else _checked(out, index, size, True)
        for index, size in zip(indices, x.shape)
    )


def _along(out: Out, x: Array, dim: int, index: Array) -> tuple[Any, ...]:
    return (slice(None),) * axis_of(x, dim) + (_checked(out, index, x.shape[dim]),)


def _each(out: Out, x: Array, dim: int, index: Array) -> tuple[Any, ...]:
    """Element `i` of `index` stands for element `i` of `x`, but for its coordinate along `dim`."""
    place = [lax.broadcasted_iota(jnp.int32, index.shape, axis) for axis in range(index.ndim)]
    place[dim] = _checked(out, index, x.shape[dim])
    return tuple(place)


def _read(x: Array, place: tuple[Any, ...]) -> Array:
    return x.at[place].get(mode="clip")


@rule("index", "_unsafe_index")
def _index(out: Out, x: Array, indices: Sequence[Array | None]) -> Any:
    return NotImplemented if any(map(_is_mask, indices)) else _read(x, _place(out, x, indices))


@rule("index_put", "_index_put_impl", "_unsafe_index_put")
def _index_put(
    out: Out, x: Array, indices: Sequence[Any], values: Array, accumulate: bool = False, *_: Any
) -> Any:
    values = cast(values, out.dtype)
    if any(map(_is_mask, indices)):
        *skipped, mask = indices
        rest = x.ndim - mask.ndim - len(skipped)
        row = values.shape[max(values.ndim - rest, 0) :]
        if values.size != math.prod(row) or any(index is not None for index in skipped):
            return NotImplemented
        mask, values = mask.reshape(mask.shape + (1,) * rest), values.reshape(row)
        return jnp.where(mask, x + values if accumulate else values, x)
    target = x.at[_place(out, x, indices)]
    return target.add(values) if accumulate else target.set(values)


@rule("index_select")
def _index_select(out: Out, x: Array, dim: int, index: Array) -> Array:
    x = jnp.atleast_1d(x)
    return _read(x, _along(out, x, dim, index.ravel())).reshape(out.shape)


@rule("embedding")
def _embedding(out: Out, table: Array, index: Array, *_: Any) -> Array:
    return _read(table, _along(out, table, 0, index))


@rule("embedding_dense_backward")
def _embedding_backward(
    out: Out, grad: Array, index: Array, rows: int, padding: int, by_frequency: bool
) -> Any:
    place = _checked(out, index, rows)
    if by_frequency:
        return NotImplemented
    grad = grad if padding < 0 else jnp.where((index == padding)[..., None], 0, grad)
    return jnp.zeros(out.shape, working(out.dtype)).at[place].add(cast(grad, working(out.dtype)))


@rule("gather")
def _gather(out: Out, x: Array, dim: int, index: Array, sparse_grad: bool = False) -> Array:
    x, index = jnp.atleast_1d(x, index)
    return _read(x, _each(out, x, dim, index)).reshape(out.shape)


@rule("take")
def _take(out: Out, x: Array, index: Array) -> Array:
    return _read(x.ravel(), (_checked(out, index, x.size, True),))


@rule("put")
def _put(out: Out, x: Array, index: Array, values: Array, accumulate: bool = False) -> Array:
    target = x.ravel().at[_checked(out, index.ravel(), x.size, True)]
    return (target.add if accumulate else target.set)(values.ravel()).reshape(x.shape)


def _reduced(x: Array, place: Any, values: Array, how: str | None, include_self: bool) -> Array:
    if how is None:
        return x.at[place].set(values)
    start = x
    if not include_self:
        start = x.at[place].set({"add": 0, "multiply": 1}.get(_REDUCERS[how], values))
    total = getattr(start.at[place], _REDUCERS[how])(values)
    if how != "mean":
        return total
    counts = jnp.maximum(jnp.full(x.shape, include_self, x.dtype).at[place].add(1), 1)
    return total / counts if jnp.issubdtype(x.dtype, jnp.inexact) else total // counts


@rule("scatter", "scatter_reduce")
def _scatter(
    out: Out,
    x: Array,
    dim: int,
    index: Array,
    values: Any,
    reduce: str | None = None,
    include_self: bool = True,
) -> Array:
    if not index.size:
        return x
    (x, index), values = jnp.atleast_1d(x, index), cast(values, out.dtype)
    used = values[tuple(map(slice, index.shape))] if values.ndim else values
    return _reduced(x, _each(out, x, dim, index), used, reduce, include_self).reshape(out.shape)


@rule("scatter_add")
def _scatter_add(out: Out, x: Array, dim: int, index: Array, values: Array) -> Array:
    return _scatter(out, x, dim, index, values, "sum")


@rule("index_reduce", "index_copy")
def _index_reduce(
    out: Out,
    x: Array,
    dim: int,
    index: Array,
    values: Array,
    reduce: str | None = None,
    include_self: bool = True,
) -> Array:
    x, values = jnp.atleast_1d(x, values)
    place = _along(out, x, dim, index.ravel())
    return _reduced(x, place, values, reduce, include_self).reshape(out.shape)


@rule("index_add")
def _index_add(out: Out, x: Array, dim: int, index: Array, values: Array, alpha: Any = 1) -> Array:
    return _index_reduce(out, x, dim, index, values * cast(alpha, values.dtype), "sum")


@rule("masked_scatter")
def _masked_scatter(out: Out, x: Array, mask: Array, values: Array) -> Array:
    mask = jnp.broadcast_to(mask, out.shape)
    out.require(mask.sum() <= values.size)
    numbers = (jnp.cumsum(mask.ravel()) - 1).reshape(out.shape)
    return jnp.where(mask, _read(values.ravel(), (numbers,)), x) if values.size else x


@rule("masked_scatter_backward")
def _masked_scatter_backward(out: Out, grad: Array, mask: Array, _: Any) -> Array:
    mask, flat = jnp.broadcast_to(mask, grad.shape).ravel(), jnp.zeros(out.shape, out.dtype).ravel()
    numbers = jnp.where(mask, jnp.cumsum(mask) - 1, flat.size)
    return flat.at[numbers].set(grad.ravel(), mode="drop").reshape(out.shape)


@rule("searchsorted")
def _search_sorted(
    out: Out,
    edges: Array,
    values: Any,
    right: bool = False,
    side: str | None = None,
    sorter: Array | None = None,
    **_: Any,
) -> Array:
    edges = edges if sorter is None else jnp.take_along_axis(edges, sorter, -1)
    edges, values = (cast(x, out.common_dtype()) for x in (edges, values))
    if not edges.shape[-1]:
        return jnp.zeros(out.shape)

    def search(edges: Array, values: Array) -> Array:
        return jnp.searchsorted(edges, values, side or ("right" if right else "left"))

    each_row = jnp.vectorize(search, signature="(n),(m)->(m)")
    return (search if edges.ndim == 1 else each_row)(edges, values)


@rule("bucketize")
def _bucketize(out: Out, values: Any, edges: Array, **options: Any) -> Array:
    return _search_sorted(out, edges, values, **options)


@rule("repeat_interleave.Tensor")
def _repeat_interleave(out: Out, counts: Array, output_size: int) -> Array:
    out.require(counts.sum() == output_size)
    return jnp.repeat(jnp.arange(counts.size), counts, total_repeat_length=output_size)


@rule("nonzero_static")
def _nonzero(out: Out, x: Array, size: int, fill_value: int = -1) -> Array:
    if not x.size:
        return jnp.full(out.shape, fill_value)
    return jnp.stack(jnp.nonzero(x, size=size, fill_value=fill_value), -1)

"""Operators that make arrays, or move their elements about."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._protocol import Array
from .table import Out, axes_of, axis_of, cast, rule


@rule("alias", "detach", "clone", "_to_copy", "lift_fresh_copy", "prims.convert_element_type")
def _same(_: Out, x: Array, *__: Any) -> Array:
    return x


@rule("view.default", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze", "prims.reshape")
def _reshape(out: Out, x: Array, *_: Any) -> Array:
    return x.reshape(out.shape)


@rule("view.dtype")
def _reinterpret(out: Out, x: Array, _: Any) -> Array:
    return x.view(out.dtype)


@rule("expand")
def _expand(out: Out, x: Array, *_: Any, **__: Any) -> Array:
    return jnp.broadcast_to(x, out.shape)


@rule("prims.broadcast_in_dim")
def _broadcast_in_dim(out: Out, x: Array, _: Any, dims: Sequence[int]) -> Array:
    return lax.broadcast_in_dim(x, out.shape, dims)


@rule("copy", "fill")
def _overwrite(out: Out, _: Array, value: Any, *__: Any) -> Array:
    value = cast(value, out.dtype)
    return jnp.broadcast_to(
        value.reshape(value.shape[max(value.ndim - len(out.shape), 0) :]), out.shape
    )


@rule("_foreach_copy")
def _overwrite_each(out: Out, _: Any, values: Sequence[Array], *__: Any) -> list[Array]:
    return list(map(jnp.broadcast_to, values, out.shapes))


@rule("permute")
def _permute(_: Out, x: Array, dims: Sequence[int]) -> Array:
    return jnp.transpose(x, dims)


@rule("t")
def _transpose_matrix(_: Out, x: Array) -> Array:
    return x.T


@rule("transpose")
def _transpose(_: Out, x: Array, first: int, second: int) -> Array:
    return jnp.swapaxes(x, first, second) if x.ndim else x


@rule("flip")
def _flip(_: Out, x: Array, dims: Sequence[int]) -> Array:
    return jnp.flip(x, axes_of(x, dims)) if dims else x


@rule("repeat")
def _repeat(_: Out, x: Array, counts: Sequence[int]) -> Array:
    return jnp.tile(x, counts)


@rule("cat")
def _concatenate(out: Out, arrays: Sequence[Array], dim: int = 0) -> Array:
    return jnp.concatenate([cast(x, out.dtype) for x in arrays if x.size], dim)


@rule("stack")
def _stack(out: Out, arrays: Sequence[Array], dim: int = 0) -> Array:
    return jnp.stack([cast(x, out.dtype) for x in arrays], dim)


@rule("split", "unsafe_split", "split_with_sizes", "unsafe_split_with_sizes")
def _split(out: Out, x: Array, _: Any, dim: int = 0) -> Any:
    return lax.split(x, [shape[dim] for shape in out.shapes], axis_of(x, dim))


@rule("unbind")
def _unbind(_: Out, x: Array, dim: int = 0) -> Any:
    return jnp.unstack(x, axis=dim)


def _first(start: Any, length: Any) -> Any:
    """Where a slice that is not empty begins."""
    return jax.core.max_dim(start + length, 0) if start is not None and start < 0 else start or 0


@rule("slice")
def _slice(
    out: Out, x: Array, dim: int = 0, start: int | None = None, _: Any = None, step: int = 1
) -> Array:
    start = _first(start, x.shape[dim])
    end = start + (out.shape[dim] - 1) * step + 1
    return lax.slice_in_dim(x, start, end, step, axis_of(x, dim))


@rule("select")
def _select(_: Out, x: Array, dim: int, index: int) -> Array:
    return lax.index_in_dim(x, index, axis_of(x, dim), keepdims=False)


def _padded(x: Array, shape: Sequence[int], dim: int, start: int, step: int) -> Array:
    """`x` at `start::step` of an array of zeros. XLA fuses a pad, where a scatter would copy."""
    if not x.size:
        return jnp.zeros(shape, x.dtype)
    widths = [(0, 0, 0)] * x.ndim
    widths[dim] = start, shape[dim] - start - (x.shape[dim] - 1) * step - 1, step - 1
    return lax.pad(x, jnp.zeros((), x.dtype), widths)


@rule("slice_backward")
def _slice_backward(
    out: Out, grad: Array, _: Any, dim: int, start: int, end: int, step: int
) -> Array:
    return _padded(grad, out.shape, dim, _first(start, out.shape[dim]), step)


@rule("select_backward")
def _select_backward(out: Out, grad: Array, _: Any, dim: int, index: int) -> Array:
    dim %= len(out.shape)
    return _padded(jnp.expand_dims(grad, dim), out.shape, dim, _first(index, out.shape[dim]), 1)


@rule("slice_scatter")
def _slice_scatter(
    out: Out,
    x: Array,
    part: Array,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Array:
    if not part.size:
        return x
    start = _first(start, x.shape[dim])
    span = slice(start, start + (part.shape[dim] - 1) * step + 1, step)
    place = (slice(None),) * axis_of(x, dim) + (span,)
    return x.at[place].set(cast(part, out.dtype))


@rule("select_scatter")
def _select_scatter(out: Out, x: Array, part: Array, dim: int, index: int) -> Array:
    return x.at[(slice(None),) * axis_of(x, dim) + (index,)].set(cast(part, out.dtype))


@rule("diagonal")
def _diagonal(_: Out, x: Array, offset: int = 0, first: int = 0, second: int = 1) -> Array:
    return jnp.diagonal(x, offset, first, second)


@rule("diagonal_scatter")
def _diagonal_scatter(
    out: Out, x: Array, part: Array, offset: int = 0, first: int = 0, second: int = 1
) -> Array:
    along, axes = np.arange(part.shape[-1]), (first, second)
    place = ..., along + max(-offset, 0), along + max(offset, 0)
    matrices = jnp.moveaxis(x, axes, (-2, -1)).at[place].set(cast(part, out.dtype))
    return jnp.moveaxis(matrices, (-2, -1), axes)


@rule("tril")
def _lower_triangle(_: Out, x: Array, diagonal: int = 0) -> Array:
    return jnp.tril(x, diagonal)


@rule("triu")
def _upper_triangle(_: Out, x: Array, diagonal: int = 0) -> Array:
    return jnp.triu(x, diagonal)


@rule("unfold")
def _unfold(out: Out, x: Array, dim: int, size: int, step: int) -> Array:
    if not x.ndim:
        return x.reshape(out.shape)
    dim = axis_of(x, dim)
    windows = np.arange(out.shape[dim])[:, None] * step + np.arange(size)
    return jnp.moveaxis(jnp.take(x, windows, dim), dim + 1, -1)


@rule("constant_pad_nd")
def _pad(out: Out, x: Array, widths: Sequence[int], value: Any = 0) -> Array:
    pairs = [(low, high, 0) for low, high in zip(widths[::2], widths[1::2])][::-1]
    return lax.pad(x, cast(value, out.dtype), [(0, 0, 0)] * (x.ndim - len(pairs)) + pairs)


def _places(out: Out, size: Sequence[int], strides: Sequence[int], offset: int | None) -> Any:
    """For each element of a strided view, its number in the first operand, if all have one."""
    shape, layout = out.step.args[0].spec.shape, out.step.args[0].layout

    def addresses(shape: Sequence[int], strides: Sequence[int], start: int) -> Any:
        steps = (index * stride for index, stride in zip(np.indices(shape, sparse=True), strides))
        return np.broadcast_to(sum(steps, np.asarray(start)), shape)

    own = addresses(shape, layout.strides, layout.offset).ravel()
    wanted = addresses(size, strides, layout.offset if offset is None else offset)
    order = np.argsort(own, kind="stable")
    found = order[np.searchsorted(own, wanted, sorter=order).clip(max=own.size - 1)]
    return found if np.array_equal(own[found], wanted) else None


def _runs(shape: Sequence[Any], strides: Sequence[Any]) -> list[tuple[Any, Any]]:
    """Lengths and strides, with the axes merged that continue one another."""
    runs: list[tuple[Any, Any]] = []
    for length, stride in zip(shape, strides):
        if runs and runs[-1][1] == length * stride:
            runs[-1] = runs[-1][0] * length, stride
        elif length != 1:
            runs.append((length, stride))
    return runs


@rule("as_strided")
def _as_strided(out: Out, x: Array, size: Any, strides: Any, offset: int | None = None) -> Any:
    layout = out.step.args[0].layout
    is_same = _runs(size, strides) == _runs(x.shape, layout.strides)
    if is_same and offset in (None, layout.offset):
        return x.reshape(out.shape)
    if (places := _places(out, size, strides, offset)) is None:
        return NotImplemented
    is_in_order = np.array_equal(places.ravel(), np.arange(x.size))
    return x.reshape(out.shape) if is_in_order else x.ravel()[places]


@rule("as_strided_scatter")
def _as_strided_scatter(
    out: Out, x: Array, part: Array, size: Any, strides: Any, offset: int | None = None
) -> Any:
    if not part.size:
        return x
    if (places := _places(out, size, strides, offset)) is None:
        return NotImplemented
    if np.array_equal(places.ravel(), np.arange(x.size)):
        return part.reshape(x.shape)
    return x.ravel().at[places].set(cast(part, out.dtype)).reshape(x.shape)


_EMPTY = "empty empty_like empty_strided empty_permuted new_empty new_empty_strided"


@rule("zeros", "zeros_like", "new_zeros", "zero", "_efficientzerotensor", *_EMPTY.split())
def _zeros(out: Out, *_: Any) -> Array:
    return jnp.zeros(out.shape, out.dtype)


@rule("ones", "ones_like", "new_ones")
def _ones(out: Out, *_: Any) -> Array:
    return jnp.ones(out.shape, out.dtype)


@rule("full", "full_like", "new_full", "scalar_tensor")
def _full(out: Out, *args: Any) -> Array:
    return jnp.full(out.shape, cast(args[-1], out.dtype))


@rule("arange")
def _arange(out: Out, *bounds: Any) -> Array:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    is_whole = jnp.issubdtype(out.dtype, jnp.integer)
    start, step = (cast(x, jnp.int64 if is_whole else jnp.float64) for x in (start, step))
    return start + step * lax.iota(jnp.int64 if is_whole else jnp.float64, out.shape[0])


@rule("prims.iota")
def _iota(out: Out, length: int, *, start: int, step: int, **_: Any) -> Array:
    return start + step * lax.iota(out.dtype, length)

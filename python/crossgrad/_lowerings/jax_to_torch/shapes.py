"""Primitives that move entries without looking at them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..._protocol import Array
from .table import UNIQUE, Out, has_shape, inverse, is_number, is_same, permuted, reshaped, rule


@rule("broadcast_in_dim")
def _broadcast_in_dim(out: Out, x: Array, *, broadcast_dimensions: Any, **_: Any) -> Array:
    if len(broadcast_dimensions) < x.ndim:  # A key's data has a further axis.
        broadcast_dimensions = *broadcast_dimensions, len(out.shape) - 1
    lengths = dict(zip(broadcast_dimensions, x.shape))
    x = permuted(x, inverse(broadcast_dimensions))
    if x.ndim:
        x = reshaped(x, [lengths.get(axis, 1) for axis in range(len(out.shape))])
    return x if has_shape(x, out.shape) else x.expand(out.shape)


@rule("reshape")
def _reshape(out: Out, x: Array, *, dimensions: Any, **_: Any) -> Array:
    return reshaped(x if dimensions is None else permuted(x, dimensions), out.shape)


@rule("squeeze")
def _squeeze(out: Out, x: Array, *, dimensions: Any) -> Array:
    return x.squeeze(tuple(dimensions))


@rule("transpose")
def _transpose(out: Out, x: Array, *, permutation: Any) -> Array:
    return permuted(x, [*permutation, *range(len(permutation), x.ndim)])


@rule("rev")
def _rev(out: Out, x: Array, *, dimensions: Any) -> Array:
    return x.flip(tuple(dimensions))


@rule("tile")
def _tile(out: Out, x: Array, *, reps: Any) -> Array:
    return x.repeat(tuple(reps))


@rule("concatenate")
def _concatenate(out: Out, *parts: Array, dimension: int) -> Array:
    return torch.cat(parts, dimension)


@rule("stack")
def _stack(out: Out, *parts: Array, axis: int) -> Array:
    return torch.stack(parts, axis)


@rule("unstack")
def _unstack(out: Out, x: Array, *, axis: int) -> Any:
    return x.unbind(axis)


@rule("split")
def _split(out: Out, x: Array, *, axis: int, **_: Any) -> Any:
    return x.split([shape[axis] for shape in out.shapes], axis)


def sliced(x: Array, axis: int, start: Any, stop: Any, step: Any = 1) -> Array:
    if is_same(start, 0) and is_same(stop, x.shape[axis]) and is_same(step, 1):
        return x
    return torch.ops.aten.slice.Tensor(x, axis, start, stop, step)


@rule("slice")
def _slice(out: Out, x: Array, *, start_indices: Any, limit_indices: Any, strides: Any) -> Array:
    for axis, limits in enumerate(zip(start_indices, limit_indices, strides or [1] * x.ndim)):
        x = sliced(x, axis, *limits)
    return x


def padded(x: Array, value: Any, config: Sequence[Sequence[Any]]) -> Array:
    """Each axis has a count for before, after and between the entries. The first two may crop."""
    if not is_number(value) or (isinstance(value, int) and abs(value) > 1 << 53):
        is_own = padded(torch.ones_like(x, dtype=torch.bool), False, config)
        return torch.where(is_own, padded(x, 0, config), value)
    for axis, (_, _, between) in enumerate(config):
        if between and not is_same(length := x.shape[axis], 0):
            gaps = [0, 0] * (x.ndim - axis - 1) + [0, between]
            x = torch.constant_pad_nd(x.unsqueeze(axis + 1), gaps, value).flatten(axis, axis + 1)
            x = sliced(x, axis, 0, length * (between + 1) - between)
    edges = [count for low, high, _ in reversed(config) for count in (low, high)]
    # torch crops first, and so cannot crop into the other side's padding.
    for limit in torch.sym_max, torch.sym_min:
        counts = [limit(count, 0) for count in edges]
        if not all(is_same(count, 0) for count in counts):
            x = torch.constant_pad_nd(x, counts, value)
    return x


@rule("pad", numbers=(1,))
def _pad(out: Out, x: Array, value: Any, *, padding_config: Any) -> Array:
    return padded(x, value, padding_config)


@rule("iota", is_pointwise=True, overflows=True)
def _iota(out: Out, *, dimension: int, **_: Any) -> Array:
    return out.arange(out.shape[dimension], dimension, len(out.shape))


@rule("dim_as_value")
def _dim_as_value(out: Out, *, dim: Any) -> Array:
    return torch.full((), dim, dtype=out.dtype, device=out.device)


@rule("empty", "empty2")
def _empty(out: Out, **_: Any) -> Array:
    return torch.zeros(out.shape, dtype=out.dtype, device=out.device)


UNIQUE["empty"] = UNIQUE["empty2"] = lambda out, operands, results: [None]


@rule("device_put", "optimization_barrier", "name", "stage", "sharding_constraint", "reshard")
@rule("layout_constraint", "relayout", "pvary", "random_wrap", "random_unwrap", "random_clone")
def _unchanged(out: Out, *operands: Array, **_: Any) -> Any:
    return operands


@rule("tie")
def _tie(out: Out, first: Array, second: Array) -> Array:
    return second

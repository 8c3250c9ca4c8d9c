"""Convolutions, pools and resampling, and the transposes that are their backward passes."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax

from ..._protocol import Array
from .table import RULES, Out, cast, qualified, repeated, rule, working


def _transposed(function: Callable[[Array], Array], like: Any, grad: Array) -> Array:
    """The adjoint of a linear function, which is all that torch's backward operator computes."""
    pull = jax.vjp(function, jnp.zeros(like, grad.dtype))[1]
    return jnp.conj(pull(jnp.conj(grad))[0])


@rule("convolution", "_convolution")
def _convolution(
    out: Out,
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    is_transposed: bool,
    extra: Any,
    groups: int,
    *_: Any,
) -> Array:
    rank = weight.ndim - 2
    stride, padding, dilation, extra = (
        repeated(v, rank) for v in (stride, padding, dilation, extra)
    )
    options = {"feature_group_count": groups, "precision": out.precision(is_convolution=True)}
    if is_transposed:
        grouped = jnp.flip(weight, range(2, weight.ndim)).reshape(groups, -1, *weight.shape[1:])
        weight = grouped.swapaxes(1, 2).reshape(-1, grouped.shape[1], *weight.shape[2:])
        lows = (d * (k - 1) - p for d, k, p in zip(dilation, weight.shape[2:], padding))
        widths = [(low, low + more) for low, more in zip(lows, extra)]
        y = lax.conv_general_dilated(x, weight, (1,) * rank, widths, stride, dilation, **options)
    else:
        widths = [(width, width) for width in padding]
        y = lax.conv_general_dilated(x, weight, stride, widths, None, dilation, **options)
    return y if bias is None else y + bias.reshape(-1, *(1,) * rank)


@rule("convolution_backward")
def _convolution_backward(
    out: Out, grad: Array, x: Array, weight: Array, _: Any, *rest: Any
) -> Any:
    options = rest[:-1]
    return (
        _transposed(lambda x: _convolution(out, x, weight, None, *options), x.shape, grad),
        _transposed(lambda w: _convolution(out, x, w, None, *options), weight.shape, grad),
        grad.sum((0, *range(2, grad.ndim))),
    )


def _rank(out: Out) -> int:
    return 3 if "3d" in out.step.operator.__name__ else 2


def _geometry(out: Out, shape: Sequence[int], pooled: Sequence[int], *options: Any) -> Any:
    """Per spatial axis: the window's size, stride and dilation, and the padding at each end."""
    options = options[0], options[1] or options[0], *options[2:]
    size, stride, padding, dilation = (repeated(option, _rank(out)) for option in options)
    axes = zip(shape[-len(size) :], pooled[-len(size) :], size, stride, padding, dilation)
    widths = [(p, (m - 1) * s + (k - 1) * d + 1 - n - p) for n, m, k, s, p, d in axes]
    return size, stride, dilation, widths


def _flat_numbers(shape: Sequence[int]) -> Any:
    return np.arange(math.prod(shape), dtype=np.int32).reshape(shape)


@rule("max_pool2d_with_indices", "max_pool3d_with_indices")
def _max_pool(
    out: Out, x: Array, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, *_: Any
) -> tuple[Array, Array]:
    size, stride, dilation, widths = _geometry(
        out, x.shape, out.shape, size, stride, padding, dilation
    )
    rank, pads = len(size), [(*width, 0) for width in widths]
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    lowest = jnp.asarray(-jnp.inf if is_float else jnp.iinfo(x.dtype).min, x.dtype)
    numbers = lax.pad(_flat_numbers(x.shape[-rank:]), np.int32(-1), pads)
    x = lax.pad(x, lowest, [(0, 0, 0)] * (x.ndim - rank) + pads)
    best, index = jnp.full(out.shape, lowest), jnp.full(out.shape, -1, jnp.int32)
    for offsets in itertools.product(*map(range, size)):
        axes = zip(offsets, dilation, out.shape[-rank:], stride)
        place = ..., *(slice(o * d, o * d + (m - 1) * s + 1, s) for o, d, m, s in axes)
        value, number = x[place], numbers[place]
        # The first of equal values wins, and the last NaN.
        wins = (value > best) | jnp.isnan(value) | (index < 0)
        best, index = jnp.where(wins, value, best), jnp.where(wins, number, index)
    return best, index


def _scattered(values: Array, index: Array, shape: Sequence[int], rank: int, how: str) -> Array:
    """`index` counts through the last `rank` axes of `shape`."""
    rows = math.prod(shape[:-rank])
    zeros = jnp.zeros((rows, math.prod(shape[-rank:])), values.dtype)
    target = zeros.at[jnp.arange(rows)[:, None], index.reshape(rows, -1)]
    return getattr(target, how)(values.reshape(rows, -1)).reshape(shape)


@rule("max_pool2d_with_indices_backward", "max_pool3d_with_indices_backward")
@rule("adaptive_max_pool2d_backward", "adaptive_max_pool3d_backward")
def _max_pool_backward(out: Out, grad: Array, *args: Any) -> Array:
    return _scattered(grad, args[-1], out.shape, _rank(out), "add")


@rule("max_unpool2d", "max_unpool3d")
def _max_unpool(out: Out, x: Array, index: Array, *_: Any) -> Array:
    out.require((index >= 0) & (index < math.prod(out.shape[-_rank(out) :])))
    return _scattered(x, index, out.shape, _rank(out), "set")


def _average(
    out: Out,
    pooled: Sequence[int],
    x: Array,
    size: Any,
    stride: Any = (),
    padding: Any = 0,
    _: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Array:
    size, stride, __, widths = _geometry(out, x.shape, pooled, size, stride, padding, 1)
    x, lead = cast(x, working(x.dtype)), (1,) * (x.ndim - len(size))
    padded = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0)] * len(lead) + [(*w, 0) for w in widths])
    sums = lax.reduce_window(padded, x.dtype.type(0), lax.add, lead + size, lead + stride, "VALID")
    counts: Any = 1
    for n, m, k, s, (p, _) in zip(x.shape[len(lead) :], pooled[len(lead) :], size, stride, widths):
        starts, margin = np.arange(m) * s - p, p * counts_padding
        counts = np.multiply.outer(
            counts, np.minimum(starts + k, n + margin) - np.maximum(starts, -margin)
        )
    return sums / cast(divisor or counts, x.dtype)


@rule("avg_pool2d", "avg_pool3d")
def _average_pool(out: Out, *args: Any) -> Array:
    return _average(out, out.shape, *args)


@rule("avg_pool2d_backward", "avg_pool3d_backward")
def _average_pool_backward(out: Out, grad: Array, _: Array, *options: Any) -> Array:
    grad = cast(grad, working(grad.dtype))
    return _transposed(lambda x: _average(out, grad.shape, x, *options), out.shape, grad)


def _bins(size: int, count: int) -> Any:
    """Whether each of `count` adaptive windows holds each element."""
    starts, ends = np.arange(count) * size // count, -(-np.arange(1, count + 1) * size // count)
    return (starts[:, None] <= np.arange(size)) & (np.arange(size) < ends[:, None])


def _adaptive_average(x: Array, counts: Sequence[int]) -> Array:
    for axis, count in enumerate(counts, x.ndim - len(counts)):
        if x.shape[axis] % count == 0:
            x = x.reshape(*x.shape[:axis], count, -1, *x.shape[axis + 1 :]).mean(axis + 1)
        else:
            bins = _bins(x.shape[axis], count)
            x = jnp.stack([x[(slice(None),) * axis + (row,)].mean(axis) for row in bins], axis)
    return x


@rule("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def _adaptive_average_pool(out: Out, x: Array, _: Any) -> Array:
    return _adaptive_average(x, out.shape[-_rank(out) :])


@rule("_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward")
def _adaptive_average_pool_backward(out: Out, grad: Array, _: Array) -> Array:
    return _transposed(lambda x: _adaptive_average(x, grad.shape[-_rank(out) :]), out.shape, grad)


@rule("adaptive_max_pool2d", "adaptive_max_pool3d")
def _adaptive_max_pool(out: Out, x: Array, _: Any) -> tuple[Array, Array]:
    rank = _rank(out)
    index = jnp.broadcast_to(_flat_numbers(x.shape[-rank:]), x.shape)
    # The innermost axis comes first, so that the first of equal values wins.
    for axis in range(x.ndim - 1, x.ndim - rank - 1, -1):
        bins = _bins(x.shape[axis], out.shape[axis])
        windows = (x[(slice(None),) * axis + (row,)].argmax(axis) + row.argmax() for row in bins)
        chosen = jnp.stack(list(windows), axis)
        x, index = (jnp.take_along_axis(part, chosen, axis) for part in (x, index))
    return x, index


def _resampling_backward(forward: Any, out: Out, grad: Array, size: Any, _: Any, *rest: Any) -> Any:
    return _transposed(lambda x: out.call(forward, x, size, *rest), out.shape, grad)


for _name in (
    *(f"{kind}{n}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for n in (1, 2, 3)),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d"),
):
    _forward = getattr(torch.ops.aten, _name).default
    RULES[qualified(f"{_name}_backward")] = functools.partial(_resampling_backward, _forward)


def _padding_backward(forward: Any, out: Out, grad: Array, _: Array, widths: Any) -> Array:
    return _transposed(lambda x: out.call(forward, x, widths), out.shape, grad)


for _name in ("replication_pad1d", "replication_pad2d", "replication_pad3d"):
    _forward = getattr(torch.ops.aten, _name).default
    RULES[qualified(f"{_name}_backward")] = functools.partial(_padding_backward, _forward)


def _slopes(forward: Any, out: Out, grad: Array, x: Array, grid: Array, *options: Any) -> Any:
    """torch has these only as a kernel. The check compares the two."""
    return jax.vjp(lambda *pair: out.call(forward, *pair, *options[:-1]), x, grid)[1](grad)


RULES["aten.grid_sampler_2d_backward"] = functools.partial(
    _slopes, torch.ops.aten.grid_sampler_2d.default
)

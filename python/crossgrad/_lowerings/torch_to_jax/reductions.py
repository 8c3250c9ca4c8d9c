"""Sums, extremes, scans and sorts along axes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ..._protocol import Array
from .table import AMBIGUOUS, RULES, Out, axes_of, axis_of, cast, qualified, rule, working


def _reduce(function: Callable[..., Array], out: Out, x: Array, dim: Any = None, *_: Any) -> Array:
    return function(cast(x, working(out.dtype)), axes_of(x, dim)).reshape(out.shape)


def _test(function: Callable[..., Array], out: Out, x: Array, dim: Any = None, *_: Any) -> Array:
    return function(x != 0, () if dim == [] else axes_of(x, dim)).reshape(out.shape)


def _scan(function: Callable[..., Array], out: Out, x: Array, dim: int) -> Array:
    x = cast(x, working(out.dtype))
    return function(x, axis_of(x, dim)) if x.ndim else x


def _position(function: Callable[..., Array], out: Out, x: Array, dim: Any = None, *_: Any) -> Any:
    return function(jnp.atleast_1d(x), dim).reshape(out.shape)


def _extreme(function: Callable[..., Array], out: Out, x: Array, dim: int, *_: Any) -> Any:
    x = jnp.atleast_1d(x)
    index = function(x, dim, keepdims=True)
    return jnp.take_along_axis(x, index, dim).reshape(out.shape), index.reshape(out.shape)


def _running_extreme(beats: Callable[..., Array], _: Out, x: Array, dim: int) -> Any:
    if not x.ndim:
        return x, 0

    def later_of_equals(left: Any, right: Any) -> Any:
        keeps_left = (beats(left[0], right[0]) | jnp.isnan(left[0])) & ~jnp.isnan(right[0])
        return tuple(jnp.where(keeps_left, a, b) for a, b in zip(left, right))

    numbers = lax.broadcasted_iota(jnp.int32, x.shape, axis_of(x, dim))
    return lax.associative_scan(later_of_equals, (x, numbers), axis=axis_of(x, dim))


for _wrapper, _functions in {
    _reduce: {
        "sum": jnp.sum,
        "prims.sum": jnp.sum,
        "nansum": jnp.nansum,
        "prod": jnp.prod,
        "mean": jnp.mean,
        "amax": jnp.max,
        "amin": jnp.min,
        "max.default": jnp.max,
        "min.default": jnp.min,
    },
    _test: {"any": jnp.any, "all": jnp.all, "_is_all_true": jnp.all, "_is_any_true": jnp.any},
    _scan: {"cumsum": lax.cumsum, "cumprod": lax.cumprod},
    _position: {"argmax": jnp.argmax, "argmin": jnp.argmin},
    _extreme: {"max.dim": jnp.argmax, "min.dim": jnp.argmin},
    _running_extreme: {"cummax": jnp.greater, "cummin": jnp.less},
}.items():
    RULES.update({qualified(n): functools.partial(_wrapper, f) for n, f in _functions.items()})


@rule("logcumsumexp")
def _logcumsumexp(out: Out, x: Array, dim: int) -> Array:
    """torch's derivative subtracts two such results, so each must be rounded only once."""
    wide = cast(x, jnp.promote_types(out.dtype, jnp.float64))
    return lax.cumlogsumexp(wide, axis_of(x, dim)) if x.ndim else x


@rule("var_mean")
def _variance_and_mean(
    out: Out, x: Array, dim: Any = None, correction: float | None = None, keepdim: bool = False
) -> tuple[Array, Array]:
    x, axes = cast(x, working(x.dtype)), axes_of(x, dim)
    mean = x.mean(axes, keepdims=True)
    squares = jnp.real((x - mean) * jnp.conj(x - mean))
    count = cast(math.prod(x.shape[axis] for axis in axes), squares.dtype)
    variance = squares.sum(axes) / jnp.maximum(count - (1 if correction is None else correction), 0)
    return variance.reshape(out.shape), mean.reshape(out.shape)


@rule("var", "prims.var")
def _variance(out: Out, *args: Any, **options: Any) -> Array:
    return _variance_and_mean(out, *args, **options)[0]


@rule("_softmax")
def _softmax(out: Out, x: Array, dim: int, _: bool) -> Array:
    return jax.nn.softmax(cast(x, working(out.dtype)), axes_of(x, dim))


@rule("_safe_softmax")
def _softmax_or_zeros(out: Out, x: Array, dim: int, _: Any = None) -> Array:
    """A row that is masked whole gives zeros."""
    x, axes = cast(x, working(out.dtype)), axes_of(x, dim)
    top = x.max(axes, keepdims=True)
    is_masked = top == -jnp.inf
    weights = jnp.exp(x - jnp.where(is_masked, 0, top))
    return weights / jnp.where(is_masked, 1, weights.sum(axes, keepdims=True))


@rule("_log_softmax")
def _log_softmax(out: Out, x: Array, dim: int, _: bool) -> Array:
    return jax.nn.log_softmax(cast(x, working(out.dtype)), axes_of(x, dim))


# torch leaves the order of ties open. The values are read at the indices, and so vouch for them.
AMBIGUOUS.update({f"aten.{name}": (1,) for name in ("sort", "topk", "kthvalue", "median")})


@rule("sort")
def _sort(_: Out, x: Array, dim: int = -1, descending: bool = False, stable: Any = None) -> Any:
    if not x.ndim:
        return x, 0
    order = jnp.argsort(x, dim, stable=True, descending=descending)
    return jnp.take_along_axis(x, order, dim), order


@rule("topk")
def _top(out: Out, x: Array, count: int, dim: int = -1, largest: bool = True, *_: Any) -> Any:
    found = _sort(out, x, dim, largest)
    return [lax.slice_in_dim(part, 0, count, axis=dim) for part in found] if x.ndim else found


def _ranked(out: Out, x: Array, dim: int, rank: Any) -> Any:
    found = _sort(out, jnp.atleast_1d(x), dim)
    rank = jnp.broadcast_to(rank, found[0].sum(dim, keepdims=True).shape)
    return [jnp.take_along_axis(part, rank, dim).reshape(out.shape) for part in found]


@rule("kthvalue")
def _kth_value(out: Out, x: Array, k: int, dim: int = -1, *_: Any) -> Any:
    return _ranked(out, x, dim, k - 1)


@rule("median", "nanmedian")
def _median(out: Out, x: Array, dim: int | None = None, *_: Any) -> Any:
    if dim is None:
        return _median(out, x.ravel(), 0)[0] if x.size else jnp.nan
    x = jnp.atleast_1d(x)
    numbers = (~jnp.isnan(x)).sum(dim, keepdims=True)
    middle = jnp.maximum(numbers - 1, 0) // 2
    # NaN sorts last, and wins unless it is to be ignored.
    wins = (numbers < x.shape[dim]) & ("nan" not in out.step.operator.__name__)
    return _ranked(out, x, dim, jnp.where(wins, numbers, middle))


@rule("histc")
def _histogram(out: Out, x: Array, bins: int = 100, low: Any = 0, high: Any = 0) -> Array:
    x = cast(x.ravel(), working(jnp.promote_types(x.dtype, jnp.float32)))
    if low == high and x.size:
        low, high = x.min(), x.max()
    low, high = low - (low == high), high + (low == high)
    places = jnp.minimum(((x - low) * bins / (high - low)).astype(jnp.int32), bins - 1)
    return jnp.zeros(bins, out.dtype).at[places].add((x >= low) & (x <= high), mode="drop")


@rule("_weight_norm_interface_backward")
def _weight_norm_backward(
    _: Out, grad: Array, direction: Array, length: Array, norms: Array, dim: int
) -> Any:
    others = tuple(axis for axis in range(direction.ndim) if axis != dim)
    along = (grad * direction).sum(others, keepdims=True)
    norms, scale = norms.reshape(along.shape), length.reshape(along.shape)
    turn = scale / norms * (grad - direction * along / norms**2)
    return turn, (along / norms).reshape(length.shape)

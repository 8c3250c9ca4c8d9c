"""Primitives that are best said in JAX's simpler ones."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._protocol import Array
from .table import EXPANSIONS, expansion, other_axes


def _in_float32(name: str, function: Callable[..., Array]) -> None:
    def expanded(*operands: Array, **_: Any) -> Array:
        wide = (x.astype(jnp.promote_types(x.dtype, jnp.float32)) for x in operands)
        return function(*wide).astype(operands[0].dtype)

    EXPANSIONS[name] = expanded


def _half_turns(x: Array) -> tuple[Array, Array]:
    """The exact distance from the nearest integer, and -1 where that is odd."""
    whole = jnp.round(x)
    return x - whole, 1 - 2 * jnp.abs(lax.rem(whole, jnp.full_like(x, 2)))


def _sinpi(x: Array) -> Array:
    rest, sign = _half_turns(x)
    return jnp.where(rest == 0, x * 0, sign * jnp.sin(math.pi * rest))


def _cospi(x: Array) -> Array:
    rest, sign = _half_turns(x)
    return jnp.where(jnp.abs(rest) == 0.5, 0, sign * jnp.sin(math.pi * (0.5 - jnp.abs(rest))))


def _exp2m1(x: Array) -> Array:
    return jnp.where(jnp.abs(x) < 1, jnp.expm1(math.log(2) * x), jnp.exp2(x) - 1)


def _polygamma(m: Array, x: Array) -> Array:
    higher = (2 * (m % 2) - 1) * jnp.exp(lax.lgamma(m + 1)) * lax.zeta(m + 1, x)
    return jnp.where((m < 0) | (m % 1 != 0), math.nan, jnp.where(m == 0, lax.digamma(x), higher))


def _over_pi(function: Callable[..., Array], *operands: Array) -> Array:
    return function(*operands) / math.pi


_in_float32("sinpi", _sinpi)
_in_float32("cospi", _cospi)
_in_float32("tanpi", lambda x: _sinpi(x) / _cospi(x))
for _name in "asin", "acos", "atan", "atan2":
    _in_float32(f"{_name}pi", functools.partial(_over_pi, getattr(lax, _name)))
_in_float32("exp2m1", _exp2m1)
_in_float32("log2p1", lambda x: jnp.log1p(x) / math.log(2))
_in_float32("polygamma", _polygamma)


def _combiner(jaxpr: Any, consts: Any, rank: int) -> Callable[..., list[Array]]:
    """A jaxpr of scalars, as a function of arrays."""
    function = functools.partial(jax.core.eval_jaxpr, getattr(jaxpr, "jaxpr", jaxpr), consts)
    return functools.reduce(lambda inner, _: jax.vmap(inner), range(rank), function)


def _halved(jaxpr: Any, consts: Any, rows: list[Array], starts: Any) -> list[Array]:
    """Reduces the first axis by joining neighbours, so that the program's size is logarithmic."""
    combine = _combiner(jaxpr, consts, rows[0].ndim)
    rows = [jnp.concatenate([jnp.full((1, *x.shape[1:]), s), x]) for x, s in zip(rows, starts)]
    while (count := len(rows[0])) > 1:
        even = count - count % 2
        joined = combine(*(x[0:even:2] for x in rows), *(x[1:even:2] for x in rows))
        rows = [jnp.concatenate([y, x[even:]]) for x, y in zip(rows, joined)]
    return [x[0] for x in rows]


@expansion("reduce")
def _reduce(*arrays: Array, jaxpr: Any, dimensions: Any, **_: Any) -> list[Array]:
    operands, starts = arrays[: len(arrays) // 2], arrays[len(arrays) // 2 :]
    shape = operands[0].shape
    kept = other_axes(len(shape), *dimensions)
    flat = math.prod(shape[axis] for axis in dimensions), *(shape[axis] for axis in kept)
    rows = [x.transpose([*sorted(dimensions), *kept]).reshape(flat) for x in operands]
    return _halved(jaxpr, getattr(jaxpr, "consts", []), rows, starts)


@expansion("reduce_window")
def _reduce_window(
    *arrays: Array,
    jaxpr: Any,
    consts: Any,
    window_dimensions: Any,
    window_strides: Any,
    padding: Any,
    base_dilation: Any,
    window_dilation: Any,
    **_: Any,
) -> list[Array]:
    def entries(x: Array, start: Array) -> Array:
        x = lax.pad(x, start, [(*sides, gap - 1) for sides, gap in zip(padding, base_dilation)])
        rank = x.ndim
        for axis, size in enumerate(window_dimensions):
            offsets = np.arange(size) * window_dilation[axis]
            places = np.arange(0, x.shape[2 * axis] - offsets[-1], window_strides[axis])
            x = jnp.take(x, (offsets[:, None] + places).astype(np.int32), 2 * axis, mode="clip")
        x = x.transpose([*range(0, 2 * rank, 2), *range(1, 2 * rank, 2)])
        return x.reshape(math.prod(window_dimensions), *x.shape[rank:])

    operands, starts = arrays[: len(arrays) // 2], arrays[len(arrays) // 2 :]
    return _halved(jaxpr, consts, [*map(entries, operands, starts)], starts)


@expansion("scatter")
def _scatter_apply(
    x: Array,
    indices: Array,
    updates: Array,
    *,
    update_jaxpr: Any,
    update_consts: Any,
    **params: Any,
) -> Array:
    """As in `x.at[indices].apply(function)`, which applies it once for each mention of a place."""
    mentions = lax.scatter_add(
        jnp.zeros(x.shape, np.int32),
        indices,
        jnp.ones(updates.shape, np.int32),
        params["dimension_numbers"],
        mode=params["mode"],
    )
    function = _combiner(update_jaxpr, update_consts, x.ndim)
    return lax.fori_loop(
        np.int32(0), mentions.max(), lambda n, y: jnp.where(n < mentions, function(y, y)[0], y), x
    )


def _lexically(function: Callable[..., Array], x: Array, y: Array) -> Array:
    return jnp.where(x.real == y.real, function(x.imag, y.imag), function(x.real, y.real))


for _name in "lt", "le", "gt", "ge":
    EXPANSIONS[_name] = functools.partial(_lexically, getattr(operator, _name))

"""Transposes a function that the caller says is linear, and checks that it is.

The transpose of a linear function is its VJP, at any point. The check compares the function at
zero, at a made-up point, and far out on both sides. It does not read the cotangents, so the result
stays linear in them, and can be transposed and differentiated in turn.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ...._core import Op
from ...._protocol import Array
from ...._protocol.fusion import Fused
from ...._runtime.derivatives import marked, spread
from ..arrays import is_inexact
from . import tangents

_SUM_TOLERANCE = 2e-2
"""For the test that depends on the body's own precision, which may be below that of its dtypes."""

_require_p = Primitive("crossgrad_require_linear")
"""Passes a flag on, and raises if it is false."""


def transpose(
    op: Op | Fused,
    function: Callable[[list[Array]], Sequence[Array]],
    arrays: Sequence[Any],
    cotangents: Sequence[Any],
) -> list[Array | None]:
    """A cotangent for each of `arrays` that is undefined. `function` applies `op` to all."""
    linear, seeded = list(map(ad.is_undefined_primal, arrays)), tangents.is_moving(cotangents)
    seeds = marked(tangents.concrete(cotangents), seeded)
    if not seeds or not any(linear):
        return [None] * len(arrays)
    zeros = [ad.zeros_like_aval(x.aval) for x in marked(arrays, linear)]
    subject = f"{op.name}: JAX transposes this call, but"
    paths = ", ".join(marked(op.paths(), linear)) or "its tangents"
    if not all(map(is_inexact, (*zeros, *seeds))):
        raise TypeError(f"{subject} integers have no derivative. Use floats for {paths}.")

    def partial(values: list[Array]) -> list[Array]:
        merged = [x if v is None else v for x, v in zip(arrays, spread(values, linear))]
        return marked(function(merged), seeded)

    # A body that is not linear may well give NaN at these points, which is not the news.
    with jax.debug_nans(False), jax.debug_infs(False):
        offsets, pull = jax.vjp(partial, zeros)
        point, stretch = _made_up(zeros, 0), _stretch(zeros)
        values = partial(point)
        far = [partial([factor * x for x in point]) for factor in (stretch, -stretch)]
        weights = _made_up(values, len(point))
        evidence = point, offsets, values, far, weights, *pull(weights)
        holds = _is_linear(stretch, *jax.lax.stop_gradient(evidence))
    message = (
        f"{subject} it is not linear in {paths}: it has a constant term or a slope that varies, or "
        "it draws random numbers. Make it linear, or take jax.vjp at a point of your choice."
    )
    holds = _require_p.bind(holds, message=message)
    with jax.debug_nans(False):
        # A program that cannot raise gives NaN. The product also keeps the check from being pruned.
        factor = jnp.where(holds, 1.0, jnp.nan)
    return spread((g * factor.astype(g.dtype) for g in pull(seeds)[0]), linear)


def _stretch(arrays: list[Array]) -> float:
    """Far enough to reach a bound. A power of two changes no rounding of a linear body."""
    return float(2 ** min(10, *(jnp.finfo(array.dtype).maxexp // 4 for array in arrays)))


@functools.partial(jax.jit, static_argnums=1)
def _made_up(likes: list[Array], seed: int) -> list[Array]:
    """Arrays of both signs, with magnitudes from one to two."""
    made = []
    for n, like in enumerate(likes, seed):
        values = _scattered(like.shape, 2 * n)
        if like.dtype.kind == "c":
            values = jax.lax.complex(values, _scattered(like.shape, 2 * n + 1))
        # The sum has the sharding of `like`.
        made.append(jnp.zeros_like(like) + values.astype(like.dtype))
    return made


def _scattered(shape: tuple[int, ...], seed: int) -> Array:
    """A hash of each entry's position, which compiles and runs faster than a generator."""
    bits = jax.lax.iota(np.uint32, math.prod(shape)) + np.uint32((seed + 1) * 0x9E3779B9 % 2**32)
    for _ in range(3):
        bits = (bits ^ (bits >> 15)) * np.uint32(0x2C1B3C6D)
    size = 1 + ((bits >> 8) & 0xFFFF).astype(np.float32) / 2**16
    return jnp.where(bits >> 31 == 1, size, -size).reshape(shape)


@functools.partial(jax.jit, static_argnums=0)
def _is_linear(
    stretch: float,
    point: list[Array],
    offsets: list[Array],
    values: list[Array],
    far: list[list[Array]],
    weights: list[Array],
    slopes: list[Array],
) -> Array:
    """NaN from another argument is no evidence, so each test asks whether something is wrong."""
    faults: list[Array] = []
    for offset, value, ahead, behind in zip(offsets, values, *far, strict=True):
        # Overflow would give NaN on both sides, and a root gives it on one.
        is_lost = (jnp.isnan(ahead) != jnp.isnan(behind)) | (jnp.isnan(value) & (offset == 0))
        faults += jnp.any(abs(_wide(offset)) > 0), jnp.any(is_lost)
        faults += _differ(value, ahead, stretch), _differ(value, behind, -stretch)
    # Values may scale and still not be those of the slope, as a median's or a detached term's.
    pairs = [*zip(weights, values), *zip(slopes, [-x for x in point])]
    terms = [_wide(a) * _wide(b) for a, b in pairs]
    common = jax.dtypes.canonicalize_dtype(np.float64)
    total = sum(term.real.sum().astype(common) for term in terms)
    size = sum(jnp.linalg.vector_norm(term).astype(common) for term in terms)
    tolerance = max(_SUM_TOLERANCE, *(8 * _epsilon(a) for a, _ in pairs))
    return ~functools.reduce(jnp.logical_or, faults, abs(total) > tolerance * size)


def _differ(near: Array, far: Array, factor: float) -> Array:
    """A linear body rounds alike at both points, except where it sums in no fixed order."""
    tolerance = max(1e-4, 8 * _epsilon(near))
    near, far = _wide(near), _wide(far) / factor
    # An entry that has overflowed says nothing.
    gaps = jnp.where(jnp.isfinite(near) & jnp.isfinite(far), abs(near - far), 0)
    return jnp.any(gaps > tolerance * jnp.max(abs(near), initial=0, where=jnp.isfinite(near)))


def _epsilon(array: Array) -> float:
    return float(jnp.finfo(array.dtype).eps)


def _wide(array: Array) -> Array:
    return array.astype(np.float32) if array.dtype.itemsize < 4 else array


@_require_p.def_impl
def _require(holds: Array, *, message: str) -> Array:
    if not np.asarray(holds):
        raise ValueError(message)
    return holds


def _lower_require(ctx: Any, holds: Any, *, message: str) -> Any:
    if ctx.module_context.lowering_parameters.for_export:
        return [holds]

    def refuse(flag: Array) -> Array:
        # Under `shard_map`, both branches must vary as the flag does.
        return flag | jax.pure_callback(functools.partial(_require, message=message), flag, flag)

    def require(flag: Array) -> Array:
        return jax.lax.cond(flag, lambda flag: flag, refuse, flag)

    return mlir.lower_fun(require, multiple_results=False)(ctx, holds)


def _batch_require(flags: Sequence[Array], _: Any, *, message: str) -> Any:
    return _require_p.bind(flags[0].all(), message=message), None


_require_p.def_abstract_eval(lambda aval, **_: aval)
mlir.register_lowering(_require_p, _lower_require, cacheable=False)
batching.primitive_batchers[_require_p] = _batch_require

"""Draws, from the caller's key. They follow torch's distributions, but not its sequence."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from ..._protocol import Array
from .table import Out, cast, rule, working


@rule("rand", "rand_like")
def _unit_uniform(out: Out, *_: Any, generator: Any = None) -> Array:
    return jax.random.uniform(out.key(), out.shape, out.dtype)


@rule("uniform")
def _uniform(out: Out, _: Array, low: float = 0, high: float = 1, generator: Any = None) -> Array:
    return jax.random.uniform(out.key(), out.shape, out.dtype, low, high)


@rule("randn", "randn_like")
def _unit_normal(out: Out, *_: Any, generator: Any = None) -> Array:
    return jax.random.normal(out.key(), out.shape, working(out.dtype))


@rule("normal")
def _normal(out: Out, mean: Any, deviation: Any = 1, *_: Any, generator: Any = None) -> Array:
    return mean + deviation * _unit_normal(out)


@rule("normal_functional")
def _normal_like(out: Out, _: Array, mean: float = 0, deviation: float = 1, **__: Any) -> Array:
    return _normal(out, mean, deviation)


@rule("bernoulli")
def _bernoulli(out: Out, x: Array, chance: Any = None, generator: Any = None) -> Array:
    chance = cast(x if chance is None else chance, jnp.float32)
    return jax.random.bernoulli(out.key(), chance, out.shape)


@rule("native_dropout")
def _dropout(out: Out, x: Array, rate: float, is_training: bool | None) -> tuple[Array, Array]:
    if is_training is False:
        return x, jnp.ones(x.shape, bool)
    kept = _bernoulli(out, x, 1 - rate)
    return x * kept * (0 if rate == 1 else 1 / (1 - rate)), kept


@rule("exponential")
def _exponential(out: Out, _: Array, rate: float = 1, generator: Any = None) -> Array:
    return jax.random.exponential(out.key(), out.shape, working(out.dtype)) / rate


@rule("randint", "randint_like")
def _integers(out: Out, *args: Any, generator: Any = None) -> Array:
    low, high = [0, *(bound for bound in args if isinstance(bound, int))][-2:]
    return jax.random.randint(out.key(), out.shape, low, high, jnp.int64)


@rule("randperm")
def _permutation(out: Out, count: int, generator: Any = None) -> Array:
    return jax.random.permutation(out.key(), count)


@rule("multinomial")
def _choices(
    out: Out, weights: Array, count: int, replacement: bool = False, generator: Any = None
) -> Array:
    out.require((weights >= 0).all() & (weights.sum(-1) > 0).all())
    logits = jnp.log(cast(weights, working(weights.dtype)))
    if replacement:
        return jax.random.categorical(out.key(), logits[..., None, :], shape=out.shape)
    return jax.lax.top_k(logits + jax.random.gumbel(out.key(), logits.shape, logits.dtype), count)[
        1
    ]

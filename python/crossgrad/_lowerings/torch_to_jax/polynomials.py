"""Orthogonal polynomials, by their recurrences of three terms."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from ..._protocol import Array
from .table import RULES, Out, cast, qualified, working


def _polynomial(
    first: Callable[..., Array], following: Callable[..., Array], out: Out, x: Any, degree: Any
) -> Array:
    """`following(x, n, p, q)` has the degree `n + 1`, given those of `n - 1` and `n`."""
    x = jnp.broadcast_to(cast(x, working(out.dtype)), out.shape)
    degree = cast(degree, jnp.int64)

    def advance(n: Array, pair: tuple[Array, Array]) -> tuple[Array, Array]:
        later = following(x, cast(n, x.dtype), *pair)
        return pair[1], jnp.where(n < degree, later, pair[1])

    last = lax.fori_loop(1, degree.max(), advance, (jnp.ones_like(x), first(x)))[1]
    return jnp.where(degree > 0, last, degree == 0)


def _chebyshev(x: Array, _: Array, p: Array, q: Array) -> Array:
    return 2 * x * q - p


def _shifted(rule: Callable[..., Array], out: Out, x: Any, degree: Any) -> Array:
    return rule(out, 2 * cast(x, working(out.dtype)) - 1, degree)


_FAMILIES: dict[str, tuple[Callable[..., Array], Callable[..., Array]]] = {
    "chebyshev_polynomial_t": (lambda x: x, _chebyshev),
    "chebyshev_polynomial_u": (lambda x: 2 * x, _chebyshev),
    "chebyshev_polynomial_v": (lambda x: 2 * x - 1, _chebyshev),
    "chebyshev_polynomial_w": (lambda x: 2 * x + 1, _chebyshev),
    "hermite_polynomial_h": (lambda x: 2 * x, lambda x, n, p, q: 2 * (x * q - n * p)),
    "hermite_polynomial_he": (lambda x: x, lambda x, n, p, q: x * q - n * p),
    "laguerre_polynomial_l": (
        lambda x: 1 - x,
        lambda x, n, p, q: ((2 * n + 1 - x) * q - n * p) / (n + 1),
    ),
    "legendre_polynomial_p": (
        lambda x: x,
        lambda x, n, p, q: ((2 * n + 1) * x * q - n * p) / (n + 1),
    ),
}
for _name, _recurrence in _FAMILIES.items():
    RULES[qualified(f"special_{_name}")] = _rule = functools.partial(_polynomial, *_recurrence)
    if "chebyshev" in _name:
        RULES[qualified(f"special_shifted_{_name}")] = functools.partial(_shifted, _rule)

"""Operators on single elements. Operands are cast first, so that torch's promotion holds."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy import special

from ..._protocol import Array
from .table import RULES, Out, cast, qualified, rule, working


def _stored(out: Out, result: Array) -> Array:
    """XLA would skip the rounding between two operators on short floats."""
    if working(out.dtype) == out.dtype:
        return result
    info = jnp.finfo(out.dtype)
    return lax.reduce_precision(result, info.nexp, info.nmant) if info.nexp == 8 else result


def _in_result_type(function: Callable[..., Array], out: Out, *args: Any, **options: Any) -> Array:
    dtype = working(out.dtype)
    return _stored(out, function(*(x if x is None else cast(x, dtype) for x in args), **options))


def _division(function: Callable[..., Array], out: Out, a: Any, b: Any, **options: Any) -> Array:
    if jnp.issubdtype(out.dtype, jnp.integer) and not (isinstance(b, int) and b):
        out.require(b != 0)
    return _in_result_type(function, out, a, b, **options)


def _in_common_type(function: Callable[..., Array], out: Out, left: Any, right: Any) -> Array:
    dtype = out.common_dtype()
    if jnp.issubdtype(dtype, jnp.integer) and isinstance(right, int):
        dtype = jnp.dtype("int64") if dtype != jnp.uint64 else dtype
    return function(cast(left, dtype), cast(right, dtype))


def _as_given(function: Callable[..., Array], _: Out, *args: Any) -> Array:
    return function(*args)


def _add_all(wrapper: Callable[..., Array], names: str = "", **named: Callable[..., Array]) -> None:
    for name, function in ({name: getattr(jnp, name) for name in names.split()} | named).items():
        RULES[qualified(name)] = functools.partial(wrapper, function)


def _scaled(value: Array, alpha: Any) -> Array:
    return value if alpha == 1 else value * cast(alpha, value.dtype)


def _divide(a: Array, b: Array, rounding_mode: str | None = None) -> Array:
    if rounding_mode == "floor":
        is_plain = jnp.issubdtype(a.dtype, jnp.floating) and (b == 0)
        return jnp.where(is_plain, jnp.true_divide(a, b).astype(a.dtype), jnp.floor_divide(a, b))
    if jnp.issubdtype(a.dtype, jnp.integer):
        return lax.div(*jnp.broadcast_arrays(a, b))
    return jnp.trunc(a / b) if rounding_mode else a / b


def _sign(x: Array) -> Array:
    return x if x.dtype == jnp.bool_ else jnp.where(jnp.isnan(x), 0, jnp.sign(x))


def _round(x: Array, decimals: int = 0) -> Array:
    return jnp.round(x, decimals) if jnp.issubdtype(x.dtype, jnp.inexact) else x


def _clamp(x: Array, low: Array | None = None, high: Array | None = None) -> Array:
    x = x if low is None else jnp.maximum(x, low)
    return x if high is None else jnp.minimum(x, high)


def _gelu(x: Array, approximate: str = "none") -> Array:
    return jax.nn.gelu(x, approximate == "tanh")


def _digamma(x: Array) -> Array:
    return jnp.where(x == 0, jnp.copysign(jnp.inf, -x), special.digamma(x))


_add_all(
    _in_result_type,
    "sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh atan2 exp exp2 expm1 log log2 "
    "log10 log1p sqrt floor ceil trunc minimum maximum fmin fmax hypot copysign nextafter "
    "logaddexp logaddexp2 gcd lcm bitwise_and bitwise_or bitwise_xor bitwise_not sinc",
    add=lambda a, b, alpha=1: a + _scaled(b, alpha),
    sub=lambda a, b, alpha=1: a - _scaled(b, alpha),
    rsub=lambda a, b, alpha=1: b - _scaled(a, alpha),
    mul=operator.mul,
    neg=operator.neg,
    reciprocal=lambda x: 1 / x,
    rsqrt=lax.rsqrt,
    sigmoid=lax.logistic,
    relu=lambda x: jnp.maximum(x, 0),
    silu=jax.nn.silu,
    gelu=_gelu,
    sign=_sign,
    sgn=lambda x: jnp.sign(x) if jnp.iscomplexobj(x) else _sign(x),
    round=_round,
    clamp=_clamp,
    clamp_min=jnp.maximum,
    clamp_max=jnp.minimum,
    erf=lax.erf,
    erfc=lax.erfc,
    erfinv=lax.erf_inv,
    lgamma=lax.lgamma,
    digamma=_digamma,
    igamma=special.gammainc,
    igammac=special.gammaincc,
    i0=special.i0,
    special_i0e=special.i0e,
    special_i1=special.i1,
    special_i1e=special.i1e,
    special_modified_bessel_i0=special.i0,
    special_modified_bessel_i1=special.i1,
    special_ndtri=special.ndtri,
    special_log_ndtr=special.log_ndtr,
    bitwise_left_shift=jnp.left_shift,
    bitwise_right_shift=jnp.right_shift,
    __lshift__=jnp.left_shift,
    __rshift__=jnp.right_shift,
    tanh_backward=lambda grad, y: grad * jnp.conj(1 - y * y),
    sigmoid_backward=lambda grad, y: grad * jnp.conj(y * (1 - y)),
    softshrink_backward=lambda grad, x, limit: jnp.where(jnp.abs(x) <= limit, 0, grad),
    hardshrink_backward=lambda grad, x, limit: jnp.where(jnp.abs(x) <= limit, 0, grad),
    special_spherical_bessel_j0=lambda x: jnp.where(jnp.isinf(x), 0, jnp.sinc(x / math.pi)),
    threshold_backward=lambda grad, x, threshold: jnp.where(x <= threshold, 0, grad),
)
_add_all(
    _division,
    "fmod remainder",
    div=_divide,
    floor_divide=functools.partial(_divide, rounding_mode="floor"),
)
_add_all(
    _in_common_type,
    **{name: getattr(operator, name) for name in ["eq", "ne", "lt", "le", "gt", "ge"]},
)
_add_all(
    _as_given,
    "abs isnan isinf signbit logical_and logical_or logical_xor logical_not",
    angle=lambda x: jnp.angle(x) if jnp.iscomplexobj(x) else jnp.where(x < 0, math.pi, x * 0),
    _conj=jnp.conj,
    _conj_physical=jnp.conj,
    conj_physical=jnp.conj,
    _neg_view=operator.neg,
    complex=lambda real, imaginary: lax.complex(*jnp.broadcast_arrays(real, imaginary)),
    view_as_real=lambda x: jnp.stack([x.real, x.imag], -1),
    view_as_complex=lambda x: lax.complex(x[..., 0], x[..., 1]),
    frexp=jnp.frexp,
)


@rule("pow")
def _power(out: Out, base: Any, exponent: Any) -> Array:
    base = cast(base, working(out.dtype))
    if isinstance(exponent, int | float) and not isinstance(exponent, bool):
        if exponent in (0.5, -0.5):
            return jnp.sqrt(base) if exponent > 0 else lax.rsqrt(base)
        if abs(exponent) <= 64 and exponent == int(exponent) and base.dtype != jnp.bool_:
            return lax.integer_pow(base, int(exponent))
    return jnp.power(base, cast(exponent, base.dtype))


@rule("where")
def _where(out: Out, condition: Array, chosen: Any, other: Any) -> Array:
    return jnp.where(condition, cast(chosen, out.dtype), cast(other, out.dtype))


@rule("masked_fill")
def _masked_fill(out: Out, x: Array, mask: Array, value: Any) -> Array:
    return jnp.where(mask, cast(value, out.dtype), x)


@rule("gelu_backward")
def _gelu_backward(out: Out, grad: Array, x: Array, approximate: str = "none") -> Array:
    x = cast(x, working(out.dtype))
    return jax.jvp(functools.partial(_gelu, approximate=approximate), (x,), (cast(grad, x.dtype),))[
        1
    ]


@rule("polygamma")
def _polygamma(out: Out, order: int, x: Array) -> Array:
    x = cast(x, working(out.dtype))
    if order == 0:
        return _digamma(x)
    return (-1) ** (order + 1) * float(math.factorial(order)) * _zeta(out, order + 1, x)


@rule("special_zeta")
def _zeta(out: Out, x: Any, q: Any) -> Array:
    x, q = jnp.broadcast_arrays(*(cast(array, working(out.dtype)) for array in (x, q)))
    # JAX's series holds only for a positive `q`, so the terms left of zero are mirrored.
    rest, sign = q - jnp.floor(q), jnp.where(x % 2 == 0, 1, -1)
    mirrored = special.zeta(x, rest) + sign * (special.zeta(x, 1 - rest) - special.zeta(x, 1 - q))
    return jnp.where((q < 0) & (rest > 0) & (x % 1 == 0) & (x > 1), mirrored, special.zeta(x, q))


@rule("_assert_async")
def _assert(out: Out, condition: Array, *_: Any) -> None:
    out.require(condition != 0)


@rule("_assert_tensor_metadata")
def _already_checked(*_: Any, **__: Any) -> None:
    pass

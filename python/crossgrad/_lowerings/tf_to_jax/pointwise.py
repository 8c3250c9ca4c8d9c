"""Operations on each entry by itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from ..._protocol import Array
from .table import RULES, Out, rule

_SAME_NAMES = (
    "abs acos acosh asin asinh atan atan2 atanh cbrt ceil clamp complex cosh digamma erf erf_inv "
    "erfc floor imag is_finite lgamma log logistic real rsqrt select shift_left "
    "shift_right_arithmetic shift_right_logical sign sinh sqrt tan tanh"
)
FUNCTIONS: dict[str, Callable[..., Array]] = {
    **{name: getattr(lax, name) for name in _SAME_NAMES.split()},
    **{name: getattr(lax, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    "add": lax.add,
    "cosine": lax.cos,
    "count_leading_zeros": lax.clz,
    "divide": lax.div,
    "exponential": lax.exp,
    "exponential_minus_one": lax.expm1,
    "imag": jnp.imag,
    "log_plus_one": lax.log1p,
    "maximum": lax.max,
    "minimum": lax.min,
    "multiply": lax.mul,
    "negate": lax.neg,
    "popcnt": lax.population_count,
    "power": jnp.power,
    "remainder": lax.rem,
    "round_nearest_afz": lax.round,
    "round_nearest_even": lambda x: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN),
    "sine": lax.sin,
    "subtract": lax.sub,
}
_ON_FLAGS = {"add": "or", "maximum": "or", "multiply": "and", "minimum": "and"}
_COMPARISONS = {"EQ": lax.eq, "NE": lax.ne, "GE": lax.ge, "GT": lax.gt, "LE": lax.le, "LT": lax.lt}


def function_of(name: str, dtype: Any) -> Callable[..., Array]:
    return FUNCTIONS[_ON_FLAGS.get(name, name) if dtype == jnp.bool_ else name]


def _by_name(out: Out, *operands: Array) -> Array:
    return function_of(out.step.operator, out.dtype)(*operands)


RULES.update(dict.fromkeys(FUNCTIONS, _by_name))


def in_total_order(x: Array) -> Array:
    """Integers that are ordered as these floats are, with their NaNs and their two zeros."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    bits = lax.bitcast_convert_type(x, jnp.dtype(f"int{8 * x.dtype.itemsize}"))
    return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)


@rule("compare")
def _compare(
    _: Out, x: Array, y: Array, *, comparison_direction: str, compare_type: str = ""
) -> Array:
    if compare_type == "TOTALORDER":
        x, y = in_total_order(x), in_total_order(y)
    return _COMPARISONS[comparison_direction](x, y)


@rule("convert")
def _convert(out: Out, x: Array) -> Array:
    if x.dtype.kind == "c" and out.dtype.kind != "c":
        x = x != 0 if out.dtype == jnp.bool_ else lax.real(x)
    return lax.convert_element_type(x, out.dtype)


@rule("bitcast_convert")
def _bitcast(out: Out, x: Array) -> Array:
    return lax.bitcast_convert_type(x, out.dtype)


@rule("reduce_precision")
def _reduce_precision(_: Out, x: Array, *, exponent_bits: int, mantissa_bits: int) -> Array:
    return lax.reduce_precision(x, exponent_bits, mantissa_bits)

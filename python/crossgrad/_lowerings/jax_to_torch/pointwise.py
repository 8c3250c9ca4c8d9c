"""Arithmetic, comparisons, conversions and special functions.

torch differentiates an exported program itself, so there the rules have JAX's slopes at kinks.
"""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np
import torch

from ..._protocol import Array
from ..._protocol.fusion import Step
from . import dtypes, integers
from .table import Function, Out, cast, is_number, operand_type, rule

pointwise = functools.partial(rule, is_pointwise=True)


def _plain(function: Function, *names: str, **options: Any) -> None:
    pointwise(*names, **options)(lambda out, *operands, **_: function(*operands))


def _in_float32(function: Function) -> Function:
    """For the kernels that lack the short floats."""
    return lambda *xs: function(*(cast(x, torch.promote_types(x.dtype, torch.float32)) for x in xs))


_ALIKE = """exp exp2 expm1 log log2 log1p sqrt rsqrt floor ceil erf nextafter real imag
sin cos tan sinh cosh tanh asin acos atan atan2 asinh acosh atanh"""
for _name in _ALIKE.split():
    _plain(getattr(torch, _name), _name)
for _name, _function in {
    "lgamma": torch.lgamma,
    "digamma": torch.digamma,
    "erf_inv": torch.erfinv,
    "bessel_i0e": torch.special.i0e,
    "bessel_i1e": torch.special.i1e,
    "zeta": torch.special.zeta,
    "cbrt": lambda x: torch.copysign(x.abs() ** (1 / 3), x),
}.items():
    _plain(_in_float32(_function), _name)
_plain(torch.sigmoid, "logistic")
_plain(torch.isfinite, "is_finite")
_plain(torch.complex, "complex")
_plain(lambda x: torch.complex(x.real, -x.imag) if x.is_complex() else x, "conj")
_plain(lambda x: x, "copy")
_plain(torch.Tensor.detach, "stop_gradient")
_plain(operator.neg, "neg", overflows=True)
_plain(operator.invert, "not", overflows=True)
_plain(lambda x: x * x, "square", overflows=True)
_plain(lambda x: (1 + x) * (1 - x), "one_minus_square", overflows=True)
_plain(operator.add, "add", "add_any", numbers=(0, 1), overflows=True)
_plain(operator.sub, "sub", numbers=(0, 1), overflows=True)
_plain(lambda a, b, c: a * b + c, "fmuladd", numbers=(1, 2))
for _name in "and", "or", "xor":
    _plain(getattr(operator, f"__{_name}__"), _name, numbers=(0, 1))
for _name in "eq", "ne":
    _plain(getattr(operator, _name), _name, numbers=(0, 1))


@pointwise("mul", numbers=(0, 1), overflows=True)
def _mul(out: Out, x: Any, y: Any, **_: Any) -> Array:
    """The result may have a wider type than the operands."""
    x, y = (v if is_number(v) else cast(v, out.dtype) for v in (x, y))
    return x * y


# A least-squares fit of erfc(z) exp(z²) / t for z up to 11, in falling powers of t - 1/2.
_ERFC = [0.010664166, -0.06636979, 0.04639292, 0.097106434, -0.10291161]
_ERFC += [-0.17200623, 0.14574026, 0.55894274, 0.68716097, 0.51079136]


@pointwise("erfc")
def _erfc(out: Out, x: Array, **_: Any) -> Array:
    """Inductor's own for the CPU takes five times as long as its `erf`, and JAX's GELU needs it."""
    if not x.is_cpu or x.dtype != torch.float32 or _has_slopes(x):
        return torch.erfc(x)
    t = (1 + x.abs() * 0.5).reciprocal()
    centred, total = t - 0.5, _ERFC[0]
    for coefficient in _ERFC[1:]:
        total = centred * total + coefficient
    tail = torch.exp(-(x * x)) * t * total
    return torch.where(x < 0, 2 - tail, tail)


@pointwise("fma", unless=lambda step: operand_type(step) == "float64")
def _fma(out: Out, a: Array, b: Array, c: Array) -> Array:
    return a.double() * b.double() + c.double()


@pointwise("div", numbers=(1,))
def _div(out: Out, x: Array, y: Any) -> Array:
    return integers.divide(x, y, out.type) if dtypes.is_integer(out.type) else x / y


@pointwise("rem", numbers=(1,))
def _rem(out: Out, x: Array, y: Any) -> Array:
    return integers.remainder(x, y, out.type) if dtypes.is_integer(out.type) else torch.fmod(x, y)


@pointwise("pow", numbers=(1,))
def _pow(out: Out, x: Array, y: Any) -> Array:
    # torch takes roots for these, which differ at -0 and at -inf.
    if is_number(y) and (abs(y) == 0.5 or x.is_complex()):
        y = torch.full((), y, dtype=x.dtype, device=x.device)
    power = torch.pow(x, y)
    return torch.where(y == 0, 1, power) if x.is_complex() else power


@pointwise("integer_pow", overflows=True)
def _integer_pow(out: Out, x: Array, *, y: int) -> Array:
    if y < 0:
        return _integer_pow(out, x, y=-y).reciprocal()
    if y < 2:
        return x if y else torch.ones_like(x)
    half = _integer_pow(out, x * x, y=y // 2)
    return half * x if y % 2 else half


@pointwise("sign")
def _sign(out: Out, x: Array) -> Array:
    if dtypes.is_unsigned(out.type):
        return x != 0
    if x.is_floating_point():
        return torch.where(x.abs() > 0, torch.sign(x), x.detach())
    return torch.sgn(x)


@pointwise("round")
def _round(out: Out, x: Array, *, rounding_method: Any) -> Array:
    if rounding_method.name == "TO_NEAREST_EVEN":
        return torch.round(x)
    whole = torch.trunc(x)
    return torch.where((x - whole).abs() >= 0.5, whole + torch.sign(x), whole)


def _is_complex(step: Step) -> bool:
    return operand_type(step).startswith("complex")


def _compare(function: Function, out: Out, x: Any, y: Any) -> Array:
    return function(dtypes.ordered(x, out.operand_type), dtypes.ordered(y, out.operand_type))


def _compare_totally(function: Function, out: Out, *operands: Array) -> Array:
    return function(*(dtypes.totally_ordered(x, out.operand_type) for x in operands))


for _name in "lt", "le", "gt", "ge":
    pointwise(_name, numbers=(0, 1), unless=_is_complex)(
        functools.partial(_compare, getattr(operator, _name))
    )
for _name in "eq", "lt", "le":
    pointwise(f"{_name}_to")(functools.partial(_compare_totally, getattr(operator, _name)))


def extremum(is_max: bool, x: Array, y: Array, name: str) -> Array:
    if x.is_complex():
        wins = operator.gt if is_max else operator.lt
        parts = wins(x.imag, y.imag), wins(x.real, y.real)
        return torch.where(torch.where(x.real == y.real, *parts), x, y)
    choose = torch.maximum if is_max else torch.minimum
    return dtypes.ordered(choose(dtypes.ordered(x, name), dtypes.ordered(y, name)), name)


@pointwise("max", "min", numbers=(1,))
def _max_or_min(out: Out, x: Array, y: Any) -> Array:
    is_max, is_flat = str(out.step.operator) == "max", out.step.operator.custom in ("relu", "relu6")
    if is_number(y):
        if is_max and y == 0 and x.is_floating_point() and is_flat:
            return torch.relu(x)
        y = torch.full((), y, dtype=x.dtype, device=x.device)
    result = extremum(is_max, x, y, out.type)
    return torch.where(x == y, result.detach(), result) if is_flat and _has_slopes(x) else result


def _has_slopes(x: Array) -> bool:
    return bool(x.is_floating_point() and torch.compiler.is_exporting())


@pointwise("abs")
def _abs(out: Out, x: Array) -> Array:
    # A smooth function with a custom derivative, as softplus is, needs the mean of the two slopes.
    if out.step.operator.custom or not _has_slopes(x):
        return x.abs()
    return x.abs() + torch.where(x == 0, x, 0)


@pointwise("clamp")
def _clamp(out: Out, low: Array, x: Array, high: Array) -> Array:
    y = extremum(False, extremum(True, x, low, out.type), high, out.type)
    return torch.where((x == low) | (x == high), y.detach(), y) if _has_slopes(x) else y


@pointwise("select_n")
def _select_n(out: Out, which: Array, *cases: Array) -> Array:
    result = cases[0]
    if 0 < which.ndim < len(out.shape):  # A key's data has a further axis.
        which = which[..., None]
    for n, case in enumerate(cases[1:], 1):
        result = torch.where(which if which.dtype == torch.bool else which >= n, case, result)
    return result


@pointwise("convert_element_type", overflows=True)
def _convert(out: Out, x: Array, **_: Any) -> Array:
    if x.is_complex() and not out.dtype.is_complex:
        x = x.real
    if x.is_floating_point() and dtypes.is_integer(out.type):
        return _saturated(x, out.type)
    if out.operand_type == "uint64" and not dtypes.is_integer(out.type):
        return ((x >> 32) & 0xFFFFFFFF).double() * 2.0**32 + (x & 0xFFFFFFFF).double()
    return x


def _saturated(x: Array, name: str) -> Array:
    """XLA turns NaN into 0, and what is out of range into the nearest integer."""
    x = cast(x.detach(), torch.promote_types(x.dtype, torch.float32))
    limits = np.iinfo(name)
    is_over = x >= float(limits.max + 1)
    x = torch.where(is_over | x.isnan(), 0, x).clamp(min=float(limits.min))
    if name == "uint64":
        x = torch.where(x >= 2.0**63, x - 2.0**64, x)
    return dtypes.carried(x, name).masked_fill(is_over, dtypes.extreme(name, True))


@pointwise("reduce_precision")
def _reduce_precision(out: Out, x: Array, *, exponent_bits: int, mantissa_bits: int) -> Array:
    width, stored = dtypes.bits(out.type), -round(math.log2(torch.finfo(x.dtype).eps))
    rounded = x
    if (dropped := stored - mantissa_bits) > 0:
        bits = x.view(dtypes.SIGNED[width])
        bits = bits + ((bits >> dropped) & 1) + ((1 << (dropped - 1)) - 1)
        rounded = torch.where(x.isnan(), x, (bits & -(1 << dropped)).view(x.dtype))
    if exponent_bits < width - 1 - stored:
        bias, size = (1 << (exponent_bits - 1)) - 1, rounded.abs()
        rounded = torch.where(size < 2.0 ** (1 - bias), rounded * 0, rounded)
        rounded = torch.where(size >= 2.0 ** (bias + 1), x * math.inf, rounded)
    return rounded

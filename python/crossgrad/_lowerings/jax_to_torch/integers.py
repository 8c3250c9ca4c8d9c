"""Division, shifts and bits, where XLA defines what torch leaves open."""

from __future__ import annotations

from typing import Any

import torch

from ..._protocol import Array
from . import dtypes
from .table import Out, cast, is_number, rule


def divide(x: Array, y: Any, name: str) -> Array:
    """Rounds towards zero. Division by zero sets every bit, and that by -1 may wrap around."""
    if is_number(y):
        if y > 0 and name != "uint64":
            return torch.div(x, y, rounding_mode="trunc")
        y = torch.full((), y, dtype=x.dtype, device=x.device)
    if name == "uint64":
        quotient = _divide_uint64(x, y)
    elif dtypes.is_unsigned(name):
        quotient = torch.div(x, y.masked_fill(y == 0, 1), rounding_mode="trunc")
    else:
        quotient = torch.div(x, y.masked_fill((y == 0) | (y == -1), 1), rounding_mode="trunc")
        quotient = torch.where(y == -1, -x, quotient)
    return torch.where(y == 0, dtypes.number(-1, name), quotient)


def _divide_uint64(x: Array, y: Array) -> Array:
    """Half of `x` fits a signed division, which leaves the quotient at most one short."""
    halved = torch.div(_shift_in_zeros(x, 1, 64), y.clamp(min=1), rounding_mode="trunc")
    estimate = (halved << 1).masked_fill(y < 0, 0)
    return estimate + (dtypes.ordered(x - estimate * y, "uint64") >= dtypes.ordered(y, "uint64"))


def remainder(x: Array, y: Any, name: str) -> Array:
    return x - divide(x, y, name) * y


def _shift_in_zeros(x: Array, count: Any, width: int) -> Array:
    if is_number(count):
        return (x >> count) & ((1 << (width - count)) - 1) if count else x
    halved = (x >> 1) & ((1 << (width - 1)) - 1)
    return torch.where(count == 0, x, halved >> (count - 1).clamp(min=0))


def _as_signed(x: Array, name: str) -> Array:
    return cast(x, dtypes.SIGNED[dtypes.bits(name)])


def _limited(count: Any, width: int) -> tuple[Any, Any]:
    """A shift that the hardware defines, and whether the true one is too long for that."""
    is_long = (count < 0) | (count >= width)
    if is_number(count):
        return width - 1 if is_long else count, is_long
    return count.masked_fill(is_long, width - 1), is_long


def _zero_where(is_long: Any, x: Array) -> Array:
    if is_number(is_long):
        return torch.zeros_like(x) if is_long else x
    return torch.where(is_long, 0, x)


@rule("shift_left", numbers=(1,), is_pointwise=True, overflows=True)
def _shift_left(out: Out, x: Array, count: Any) -> Array:
    count, is_long = _limited(count, dtypes.bits(out.type))
    return _zero_where(is_long, x << count)


@rule("shift_right_logical", numbers=(1,), is_pointwise=True)
def _shift_right_logical(out: Out, x: Array, count: Any) -> Array:
    count, is_long = _limited(count, width := dtypes.bits(out.type))
    has_sign = out.type == "uint64" or not dtypes.is_unsigned(out.type)
    return _zero_where(is_long, _shift_in_zeros(x, count, width) if has_sign else x >> count)


@rule("shift_right_arithmetic", numbers=(1,), is_pointwise=True, overflows=True)
def _shift_right_arithmetic(out: Out, x: Array, count: Any) -> Array:
    return _as_signed(x, out.type) >> _limited(count, dtypes.bits(out.type))[0]


def _as_unsigned(x: Array, name: str) -> Array:
    width = dtypes.bits(name)
    return x if width == 64 else x.long() & ((1 << width) - 1)


def _count_ones(x: Array) -> Array:
    for count, mask in (1, 0x5555555555555555), (2, 0x3333333333333333), (4, 0x0F0F0F0F0F0F0F0F):
        x = (x & mask) + ((x >> count) & mask)
    for count in 8, 16, 32:
        x = x + (x >> count)
    return x & 0x7F


@rule("population_count", is_pointwise=True)
def _population_count(out: Out, x: Array) -> Array:
    return _count_ones(_as_unsigned(x, out.type))


@rule("clz", is_pointwise=True)
def _clz(out: Out, x: Array) -> Array:
    x = _as_unsigned(x, out.type)
    for count in 1, 2, 4, 8, 16, 32:
        x = x | (x >> count)
    return dtypes.bits(out.type) - _count_ones(x)


@rule("mulhi", is_pointwise=True, overflows=True)
def _mulhi(out: Out, x: Array, y: Array) -> Array:
    if (width := dtypes.bits(out.type)) < 64:
        return (x.long() * y.long()) >> width
    (x1, x0), (y1, y0) = ((_shift_in_zeros(v, 32, 64), v & 0xFFFFFFFF) for v in (x, y))
    middle = x1 * y0 + _shift_in_zeros(x0 * y0, 32, 64)
    carry = x0 * y1 + (middle & 0xFFFFFFFF)
    high = x1 * y1 + _shift_in_zeros(middle, 32, 64) + _shift_in_zeros(carry, 32, 64)
    return high if dtypes.is_unsigned(out.type) else high - (y & (x >> 63)) - (x & (y >> 63))


@rule("bitcast_convert_type", overflows=True)
def _bitcast(out: Out, x: Array, **_: Any) -> Array:
    """A wider type has the narrower one's entries along a last axis, the lowest bits first."""
    before, after = dtypes.bits(out.operand_type), dtypes.bits(out.type)
    if out.operand_type == out.type:
        return x
    if x.is_complex() or out.dtype.is_complex:
        raise out.refusal("of complex numbers")
    x = x.detach().view(dtypes.SIGNED[before]) if x.is_floating_point() else x
    if before > after:
        x = x.long().unsqueeze(-1) >> (out.arange(before // after) * after)
    elif before < after:
        x = (_as_unsigned(x, out.operand_type) << (out.arange(after // before) * before)).sum(-1)
    return _as_signed(x, out.type).view(out.dtype) if out.dtype.is_floating_point else x

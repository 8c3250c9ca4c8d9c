"""Loops and branches in the form that torch can differentiate in an exported program.

Their derivatives take no integers as results, so those travel as pairs of floats. In torch 2.11 a
scan's also stops, in silence, at a carry that is not tracked from the start.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from ..._protocol import Array

_HALF = 32


def scan(
    advance: Callable[..., Sequence[Array]],
    carry: Sequence[Array],
    xs: Sequence[Array],
    shared: Sequence[Array],
    dtypes: Sequence[torch.dtype],
) -> list[Array]:
    """`dtypes` are those of the results, of which the carry comes first."""

    def in_floats(*arrays: Array) -> list[Array]:
        own = map(decoded, arrays[: len(carry)], dtypes)
        return list(map(encoded, advance(*own, *arrays[len(carry) :])))

    inexact = (x for x in (*carry, *xs, *shared) if x.is_floating_point() or x.is_complex())
    zeros = [x.unsqueeze(0)[:0].sum().real for x in inexact]
    tracked = [x - sum(zero.to(x.dtype) for zero in zeros) for x in map(encoded, carry)]
    results = torch.ops.higher_order.scan(in_floats, tracked, list(xs), tuple(shared))
    return list(map(decoded, results, dtypes))


def encoded(x: Array) -> Array:
    if x.is_floating_point() or x.is_complex():
        return x
    return torch.stack([x.long() >> _HALF, x.long() & ((1 << _HALF) - 1)], -1).double()


def decoded(x: Array, dtype: torch.dtype) -> Array:
    if dtype.is_floating_point or dtype.is_complex:
        return x
    high, low = x.long().unbind(-1)
    return (high * (1 << _HALF) + low).to(dtype)

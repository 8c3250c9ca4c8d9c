"""Pooling, and its derivatives."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from ..._protocol import Array
from . import dtypes
from .reductions import extremes
from .shapes import padded, sliced
from .table import Out, is_same, reshaped, rule


def windows_of(x: Array, sizes: Sequence[Any], strides: Any, dilation: Any) -> Array:
    """`x` at the places of the windows, with each one's entries along a last axis."""
    x = _unfolded(x, sizes, strides, dilation)
    return reshaped(x, [*x.shape[: len(sizes)], math.prod(sizes)])


def _unfolded(x: Array, sizes: Sequence[Any], strides: Any, dilation: Any) -> Array:
    for axis, (size, stride, gap) in enumerate(zip(sizes, strides, dilation)):
        if is_same(size, 1):
            x = sliced(x, axis, 0, x.shape[axis], stride)
        else:
            span = (size - 1) * gap + 1
            x = sliced(x.unfold(axis, span, stride), x.ndim, 0, span, gap)
    return x


def _layout(x: Array, filler: Any, params: dict[str, Any]) -> tuple[Any, ...]:
    """The arguments of `windows_of`."""
    ones = [1] * x.ndim
    edges = zip(params["padding"], params.get("base_dilation", ones))
    x = padded(x, filler, [(low, high, gap - 1) for (low, high), gap in edges])
    gaps = params.get("window_dilation", ones)
    return x, params["window_dimensions"], params["window_strides"], gaps


@rule("reduce_window_sum", overflows=True)
def _sum(out: Out, x: Array, **params: Any) -> Array:
    windows = _unfolded(*_layout(x, 0, params))
    return windows.sum(tuple(range(x.ndim, windows.ndim))) if windows.ndim > x.ndim else windows


@rule("reduce_window_max", "reduce_window_min")
def _max_or_min(out: Out, x: Array, **params: Any) -> Array:
    is_max = str(out.step.operator) == "reduce_window_max"
    layout = _layout(x, dtypes.extreme(out.type, not is_max), params)
    if not x.is_floating_point():
        return extremes(is_max, windows_of(*layout), [x.ndim], out.type)
    # In an exported program, torch then gives a tie's gradient to the first, as JAX does.
    return (torch.max if is_max else torch.min)(windows_of(*layout), -1)[0]


def _choice(out: Out, x: Array, params: dict[str, Any]) -> Array:
    """The place of each window's first best entry. XLA forgets all before a NaN, and the NaN."""
    is_max, name = params["select_prim"].name == "ge", out.step.args[1].spec.dtype
    worst = dtypes.extreme(name, not is_max)
    windows = dtypes.ordered(windows_of(*_layout(x.detach(), worst, params)), name)
    if not x.is_floating_point():
        windows = windows.byte() if x.dtype == torch.bool else windows
        return (torch.argmax if is_max else torch.argmin)(windows, -1, True)
    places = out.arange(count := windows.shape[-1])
    start = torch.where(windows.isnan(), places + 1, 0).amax(-1, True).clamp(max=count - 1)
    windows = torch.where(places < start, worst, windows)
    return torch.maximum((torch.argmax if is_max else torch.argmin)(windows, -1, True), start)


@rule("select_and_gather_add")
def _select_and_gather(out: Out, tangent: Array, x: Array, **params: Any) -> Array:
    return windows_of(*_layout(tangent, 0, params)).gather(-1, _choice(out, x, params)).squeeze(-1)


@rule("select_and_scatter_add", overflows=True)
def _select_and_scatter(out: Out, source: Array, x: Array, **params: Any) -> Array:
    count = math.prod(x.shape)
    places = windows_of(*_layout(out.arange(count).reshape(x.shape), -1, params))
    chosen = places.gather(-1, _choice(out, x, params)).flatten()
    updates = source.flatten().masked_fill(chosen < 0, 0)
    return source.new_zeros(count).scatter_add(0, chosen.clamp(min=0), updates).reshape(x.shape)

"""Reads and writes at indices that are arrays. None of them ever leaves the operand."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from ..._protocol import Array
from ..._protocol.fusion import Step
from . import dtypes
from .shapes import sliced
from .table import (
    UNIQUE,
    Out,
    cast,
    has_shape,
    inverse,
    is_number,
    is_same,
    other_axes,
    permuted,
    reshaped,
    rule,
)

_STARTS = range(1, 66)


def _clamped(start: Any, last: Any, name: str) -> Any:
    if is_number(start):
        return last if start < 0 and name == "uint64" else torch.sym_min(max(start, 0), last)
    start = cast(start, torch.int64)
    return (torch.where(start < 0, last, start) if name == "uint64" else start).clamp(0, last)


def _spans(out: Out, x: Array, starts: Sequence[Any], sizes: Sequence[Any]) -> list[Any]:
    """The axis, start and size of each window that is shorter than its axis."""
    name = out.step.args[-1].spec.dtype
    return [
        (axis, _clamped(start, length - size, name), size)
        for axis, (start, size, length) in enumerate(zip(starts, sizes, x.shape))
        if not is_same(size, length)
    ]


def _read(out: Out, x: Array, axis: int, start: Any, size: Any) -> Array:
    if is_number(start):
        return sliced(x, axis, start, start + size)
    return x.index_select(axis, start + out.arange(size))


@rule("dynamic_slice", numbers=_STARTS)
def _dynamic_slice(out: Out, x: Array, *starts: Any, **_: Any) -> Array:
    for span in _spans(out, x, starts, out.shape):
        x = _read(out, x, *span)
    return x


@rule("dynamic_update_slice", numbers=_STARTS[1:])
def _dynamic_update_slice(out: Out, x: Array, update: Array, *starts: Any) -> Array:
    def written(x: Array, spans: list[Any]) -> Array:
        if not spans:
            return update
        (axis, start, size), *rest = spans
        part = written(_read(out, x, axis, start, size), rest) if rest else update
        if is_number(start):
            return x.slice_scatter(part, axis, start, start + size)
        return torch.ops.aten.index_put.default(x, [*[None] * axis, start + out.arange(size)], part)

    return written(x, _spans(out, x, starts, update.shape))


class _Windows:
    """Where the windows of a gather or a scatter lie.

    They are held with the axes of the indices first, then those along which a window slides, and
    then the operand's whole ones.
    """

    def __init__(self, out: Out, x: Array, indices: Array, sizes: Sequence[Any], numbers: Any):
        window_axes, dropped, index_map, x_batch, indices_batch = numbers
        self.batch = batch = indices.shape[:-1]
        self.whole = [n for n in other_axes(x.ndim, *x_batch) if is_same(sizes[n], x.shape[n])]
        self.indexed = other_axes(x.ndim, *self.whole)
        sliding = [axis for axis in self.indexed if not is_same(sizes[axis], 1)]
        self.grid = [*batch, *(sizes[axis] for axis in sliding)]
        self.shape = [*self.grid, *(sizes[axis] for axis in self.whole)]

        rank = len(self.grid)
        starts = {n: out.arange(batch[b], b, rank) for n, b in zip(x_batch, indices_batch)}
        self._pairs = []
        for n, axis in enumerate(index_map):
            given = reshaped(indices.select(-1, n), [*batch, *[1] * len(sliding)])
            starts[axis] = _clamped(given, x.shape[axis] - sizes[axis], out.step.args[1].spec.dtype)
            self._pairs.append((given, starts[axis]))
        for n, axis in enumerate(sliding, len(batch)):
            starts[axis] = starts.get(axis, 0) + out.arange(sizes[axis], n, rank)
        self.places = [starts[n] if n in starts else out.arange(1)[0] for n in self.indexed]

        held = [*sliding, *self.whole, *(n for n in self.indexed if n not in sliding)]
        kept = [axis for axis in held if axis not in (*dropped, *x_batch)]
        self.unsqueezed = [*batch, *(sizes[axis] for axis in kept)]
        self.order = other_axes(len(self.unsqueezed), *window_axes)
        """Where JAX has each axis of `unsqueezed`."""
        self.order += [window_axes[sorted(kept).index(axis)] for axis in kept]

    def or_else(self, windows: Array, filler: Any) -> Array:
        """With `filler` for each window that is not all inside the operand."""
        if not self._pairs:
            return windows
        fits = functools.reduce(operator.and_, (given == start for given, start in self._pairs))
        return torch.where(fits[(..., *[None] * (windows.ndim - fits.ndim))], windows, filler)


def _expanded(x: Array, shape: Sequence[Any]) -> Array:
    return x if has_shape(x, shape) else x.expand(tuple(shape))


@rule("gather")
def _gather(
    out: Out,
    x: Array,
    indices: Array,
    *,
    dimension_numbers: Any,
    slice_sizes: Any,
    mode: Any,
    fill_value: Any,
    **_: Any,
) -> Array:
    if len(slice_sizes) < x.ndim:  # A key's data has a further axis.
        slice_sizes = *slice_sizes, x.shape[-1]
        dimension_numbers = (*dimension_numbers[0], len(out.shape) - 1), *dimension_numbers[1:]
    at = _Windows(out, x, indices, slice_sizes, dimension_numbers)
    y = permuted(x, at.indexed + at.whole)
    y = _expanded(y[tuple(place[None] for place in at.places)][0] if at.places else y, at.shape)
    if mode.name in ("FILL_OR_DROP", "ONE_HOT"):
        y = at.or_else(y, dtypes.number(0 if fill_value is None else fill_value, out.type))
    return permuted(reshaped(y, at.unsqueezed), inverse(at.order))


def _applies_a_function(step: Step) -> bool:
    return str(step.operator) == "scatter" and step.operator.params["update_jaxpr"] is not None


@rule("scatter", unless=_applies_a_function)
@rule("scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max", overflows=True)
def _scatter(
    out: Out,
    x: Array,
    indices: Array,
    updates: Array,
    *,
    dimension_numbers: Any,
    mode: Any,
    **_: Any,
) -> Array:
    if 0 in out.step.args[2].spec.shape:
        return x
    window_axes, inserted, _, x_batch, _ = dimension_numbers
    spanned = dict(zip(other_axes(x.ndim, *inserted, *x_batch), window_axes))
    sizes = [updates.shape[spanned[axis]] if axis in spanned else 1 for axis in range(x.ndim)]
    at = _Windows(out, x, indices, sizes, dimension_numbers)
    x = permuted(x, axes := at.indexed + at.whole)
    lengths, row = x.shape[: len(at.indexed)], x.shape[len(at.indexed) :]
    place = at.places[0] if at.places else out.arange(1)[0]
    for length, minor in zip(lengths[1:], at.places[1:]):
        place = place * length + minor

    def listed(windows: Array, filler: Any) -> Array:
        windows = windows if mode.name == "CLIP" else at.or_else(windows, filler)
        return reshaped(windows, [math.prod(at.grid), *windows.shape[len(at.grid) :]])

    table = reshaped(x, [math.prod(lengths), *row])
    rows = reshaped(_expanded(place, at.grid), [math.prod(at.grid)])
    updates = reshaped(permuted(updates, at.order), at.shape)
    if str(out.step.operator) == "scatter":
        # Of several updates to one place the last wins, as on XLA's CPU.
        turns = listed(reshaped(out.arange(rows.shape[0]), at.grid), -1)
        winners = rows.new_full(table.shape[:1], -1).scatter_reduce(0, rows, turns, "amax")
        news = reshaped(updates, [rows.shape[0], *row]).index_select(0, winners.clamp(min=0))
        table = torch.where((winners >= 0)[(..., *[None] * len(row))], news, table)
    else:
        table = _combined(out, table, rows, functools.partial(listed, updates))
    return permuted(reshaped(table, x.shape), inverse(axes))


def _combined(out: Out, table: Array, rows: Array, updates: Any) -> Array:
    """`updates` takes the value that changes nothing."""
    kind, name = str(out.step.operator).removeprefix("scatter-"), out.type
    if kind in ("add", "sub"):
        terms = updates(dtypes.number(0, name))
        return table.index_add(0, rows, terms if kind == "add" else -terms)
    if kind != "mul" and table.is_complex():
        raise out.refusal("of complex numbers")
    terms = updates(
        dtypes.number(1, name) if kind == "mul" else dtypes.extreme(name, kind == "min")
    )
    rows = rows[(..., *[None] * (table.ndim - 1))].expand(terms.shape)
    if name == "bool":
        table, terms = table.byte(), terms.byte()
    if kind == "mul":
        return table.scatter_reduce(0, rows, terms, "prod")
    table, terms = dtypes.ordered(table, name), dtypes.ordered(terms, name)
    return dtypes.ordered(table.scatter_reduce(0, rows, terms, f"a{kind}"), name)


def _unique_in_scatter(out: Out, operands: list[Any], results: list[Any]) -> list[Any]:
    """On a GPU, any of several updates to one place may win."""
    starts = operands[1].reshape(math.prod(operands[1].shape[:-1]), -1)
    repeats = len({*map(tuple, starts.tolist())}) < len(starts)
    return [None] if repeats and out.device.type != "cpu" else results


UNIQUE["scatter"] = _unique_in_scatter

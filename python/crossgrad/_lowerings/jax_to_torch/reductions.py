"""Reductions, running totals and sorting."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..._protocol import Array
from ..._protocol.fusion import Step
from . import dtypes
from .shapes import sliced
from .table import UNIQUE, Out, cast, operand_type, other_axes, permuted, reshaped, rule


def _is_complex(step: Step) -> bool:
    return operand_type(step).startswith("complex")


def _with_last(x: Array, axes: Sequence[int]) -> Array:
    """These axes as one, behind the others."""
    kept = other_axes(x.ndim, *axes)
    shape = [*(x.shape[axis] for axis in kept), math.prod(x.shape[axis] for axis in axes)]
    return reshaped(permuted(x, [*kept, *axes]), shape)


@rule("reduce_sum", overflows=True)
def _sum(out: Out, x: Array, *, axes: Any, **_: Any) -> Array:
    return x.sum(tuple(axes)) if axes else x


@rule("reduce_prod", overflows=True)
def _prod(out: Out, x: Array, *, axes: Any, **_: Any) -> Array:
    return _with_last(x, axes).prod(-1)


def extremes(is_max: bool, x: Array, axes: Sequence[int], name: str) -> Array:
    if not axes:
        return x
    reduce = torch.amax if is_max else torch.amin
    if x.is_complex():
        is_best = x.real == reduce(x.real, tuple(axes), True)
        imag = torch.where(is_best, x.imag, dtypes.extreme(name, not is_max))
        return torch.complex(reduce(x.real, tuple(axes)), reduce(imag, tuple(axes)))
    return dtypes.ordered(reduce(dtypes.ordered(x, name), tuple(axes)), name)


@rule("reduce_max", "reduce_min")
def _max_or_min(out: Out, x: Array, *, axes: Any, **_: Any) -> Array:
    is_max, shape = str(out.step.operator) == "reduce_max", out.step.args[0].spec.shape
    if 0 in shape:
        return x.new_full(out.shape, dtypes.extreme(out.type, not is_max))
    return extremes(is_max, x, axes, out.type)


@rule("reduce_and", "reduce_or", "reduce_xor", overflows=True)
def _bitwise(out: Out, x: Array, *, axes: Any, **_: Any) -> Array:
    def reduce(flags: Array) -> Array:
        flags, name = _with_last(flags, axes), str(out.step.operator)
        if name == "reduce_xor":
            return flags.sum(-1) & 1
        return flags.all(-1) if name == "reduce_and" else flags.any(-1)

    if x.dtype == torch.bool:
        return reduce(x)
    places = out.arange(dtypes.bits(out.type))
    return (reduce(((x.unsqueeze(-1) >> places) & 1).bool()).long() << places).sum(-1)


@rule("argmax", "argmin", unless=_is_complex)
def _arg(out: Out, x: Array, *, axes: Any, **_: Any) -> Array:
    find = torch.argmax if str(out.step.operator) == "argmax" else torch.argmin
    return find(x.byte() if x.dtype == torch.bool else dtypes.ordered(x, out.operand_type), *axes)


def _running(function: Any, out: Out, x: Array, *, axis: int, reverse: bool, **_: Any) -> Array:
    y = function(x.flip(axis) if reverse else x, axis)
    return y.flip(axis) if reverse else y


def _running_extreme(function: Any, out: Out, x: Array, **params: Any) -> Array:
    y = _running(lambda *args: function(*args)[0], out, dtypes.ordered(x, out.type), **params)
    return dtypes.ordered(y, out.type)


rule("cumsum", overflows=True)(functools.partial(_running, torch.cumsum))
rule("cumprod", overflows=True)(functools.partial(_running, torch.cumprod))
rule("cumlogsumexp")(functools.partial(_running, torch.logcumsumexp))
rule("cummax", unless=_is_complex)(functools.partial(_running_extreme, torch.cummax))
rule("cummin", unless=_is_complex)(functools.partial(_running_extreme, torch.cummin))


@rule("sort")
def _sort(out: Out, *operands: Array, dimension: int, num_keys: int, **_: Any) -> list[Array]:
    keys: list[Array] = []
    for x, value in zip(operands[:num_keys], out.step.args):
        keys += [x.real, x.imag] if x.is_complex() else [dtypes.ordered(x, value.spec.dtype)]
    order = None
    for key in reversed(keys):
        key = key.byte() if key.dtype == torch.bool else key.detach()
        if key.is_floating_point():  # A GPU sorts by bits, which tell zeros and NaNs apart.
            key = torch.where(key.isnan(), math.nan, key.masked_fill(key == 0, 0))
        key = key if order is None else key.gather(dimension, order)
        ranks = torch.sort(key, dim=dimension, stable=True)[1]
        order = ranks if order is None else order.gather(dimension, ranks)
    return [x.gather(dimension, order) for x in operands]


def _unique_in_sort(out: Out, operands: list[Any], results: list[Any]) -> list[Any]:
    params = out.step.operator.params
    keys = [np.moveaxis(key, params["dimension"], 0) for key in results[: params["num_keys"]]]
    has_ties = np.all([key[1:] == key[:-1] for key in keys], 0).any()
    count = len(keys) if has_ties and not params["is_stable"] else len(results)
    return [y if n < count else None for n, y in enumerate(results)]


UNIQUE["sort"] = _unique_in_sort


@rule("top_k")
def _top_k(out: Out, x: Array, *, k: Any, axis: int = -1, **_: Any) -> tuple[Array, Array]:
    """Of equal entries the first wins, which `torch.topk` does not promise."""
    axis, key = axis % x.ndim, cast(dtypes.totally_ordered(x, out.type), torch.int64)
    if dtypes.bits(out.type) < 64:
        order = torch.topk(key * (1 << 31) - out.arange(x.shape[axis], axis, x.ndim), k, axis)[1]
    else:
        order = sliced(torch.sort(key, dim=axis, descending=True, stable=True)[1], axis, 0, k)
    return x.gather(axis, order), order


@rule("approx_top_k")
def _approx_top_k(
    out: Out, x: Array, *, reduction_dimension: int, is_max_k: bool, **_: Any
) -> tuple[Array, Array]:
    """It is exact, as it is in JAX on all but a TPU."""
    axis = reduction_dimension % x.ndim
    order = torch.sort(x, dim=axis, descending=is_max_k, stable=True)[1]
    order = sliced(order, axis, 0, out.shape[axis])
    return x.gather(axis, order), order


UNIQUE["approx_top_k"] = lambda out, operands, results: [results[0], None]

"""Reductions, windows and sorting. A region that JAX has a primitive for becomes that."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._protocol import Array
from .pointwise import function_of, in_total_order
from .table import Out, Region, rule

_SYMMETRIC = ("add", "multiply", "maximum", "minimum", "and", "or", "xor")
_ARG_STEPS = ["compare", "select", "compare", "minimum", "select", "select"]
_RUNNING = {("add", 0): lax.cumsum, ("multiply", 1): lax.cumprod}


def _name_of(region: Region) -> str | None:
    step = region.only_step
    is_plain = step is not None and set(step.args) == set(region.program.inputs)
    return step.operator if step is not None and is_plain and step.operator in _SYMMETRIC else None


def _combiner(out: Out, operands: tuple[Array, ...]) -> tuple[Any, Any, Callable[..., Any]]:
    """The arrays, their initial values and their function, as `lax` takes them."""
    (region,), count = out.regions, len(operands) // 2
    if name := _name_of(region):
        return operands[0], operands[1], function_of(name, out.dtype)
    return operands[:count], operands[count:], lambda x, y: tuple(region(*x, *y))


@rule("reduce")
def _reduce(out: Out, *operands: Array, dimensions: tuple[int, ...]) -> Any:
    steps = out.regions[0].program.steps
    if [step.operator for step in steps] == _ARG_STEPS and out.step.args[1].layout == "iota":
        is_greatest = steps[0].kwargs["comparison_direction"] in ("GE", "GT")
        find, extreme = (lax.argmax, jnp.max) if is_greatest else (lax.argmin, jnp.min)
        # TF's own kernel passes over NaN.
        x = jnp.where(jnp.isnan(operands[0]), operands[2], operands[0])
        return extreme(x, dimensions), find(x, dimensions[0], out.dtype)
    return lax.reduce(*_combiner(out, operands), tuple(sorted(dimensions)))


@rule("reduce_window")
def _reduce_window(
    out: Out,
    *operands: Array,
    window_dimensions: Any,
    window_strides: Any = None,
    padding: Any = None,
    base_dilations: Any = None,
    window_dilations: Any = None,
) -> Any:
    x, ones = operands[0], (1,) * len(window_dimensions)
    pads = [tuple(pair) for pair in padding or [(0, 0)] * x.ndim]
    spacings = [spacing or ones for spacing in (window_strides, base_dilations, window_dilations)]
    axes = [n for n, pair in enumerate(zip(window_dimensions, pads)) if pair != (1, (0, 0))]
    start = operands[-1].item() if isinstance(operands[-1], np.ndarray) else None
    running = _RUNNING.get((_name_of(out.regions[0]), start))  # type: ignore[arg-type]
    if running and len(axes) == 1 and spacings == [ones] * 3:
        (axis,), reach = axes, x.shape[axes[0]] - 1
        if (
            window_dimensions[axis] == reach + 1
            and min(pads[axis]) == 0
            and max(pads[axis]) >= reach
        ):
            rest = [(max(low - reach, 0), max(high - reach, 0), 0) for low, high in pads]
            return running(lax.pad(x, operands[-1], rest), axis, reverse=pads[axis][1] > 0)
    strides, *dilations = spacings
    return lax.reduce_window(
        *_combiner(out, operands), window_dimensions, strides, pads, *dilations
    )


@rule("select_and_scatter")
def _select_and_scatter(
    out: Out,
    x: Array,
    source: Array,
    start: Array,
    *,
    window_dimensions: Any,
    window_strides: Any,
    padding: Any = None,
) -> Any:
    """The gradient of a pooling, which JAX offers in no other public way."""
    select, scatter = out.regions
    is_pooling = select.only_step and select.only_step.kwargs.get("comparison_direction") == "GE"
    if not is_pooling or _name_of(scatter) != "add":
        return NotImplemented
    window = window_dimensions, window_strides, [tuple(pair) for pair in padding or ()] or "VALID"
    lowest = np.array(-np.inf, x.dtype)
    return (
        jax.vjp(lambda y: lax.reduce_window(y, lowest, lax.max, *window), x)[1](source)[0] + start
    )


@rule("sort")
def _sort(out: Out, *operands: Array, dimension: int) -> Any:
    (region,) = out.regions
    step = region.only_step
    if step is None or list(step.args) != region.program.inputs[:2]:
        return NotImplemented
    key = operands[0]
    if step.kwargs.get("compare_type") == "TOTALORDER":
        key = in_total_order(key)
    if step.kwargs["comparison_direction"] in ("GT", "GE"):
        key = lax.neg(key) if jnp.issubdtype(key.dtype, jnp.floating) else lax.bitwise_not(key)
    return lax.sort((key, *operands), dimension, is_stable=True)[1:]


@rule("TopKV2")
def _top_k(out: Out, x: Array) -> tuple[Array, Array]:
    values, indices = lax.top_k(x, out.shape[-1])
    return values, indices.astype(out.dtype)


def _by_feature(x: Array, axis: int, *vectors: Array) -> tuple[tuple[int, ...], list[Array]]:
    others = tuple(n for n in range(x.ndim) if n != axis)
    return others, [jnp.expand_dims(vector, others) for vector in vectors]


@rule("batch_norm_inference")
def _normalize(_: Out, x: Array, *vectors: Array, epsilon: float, feature_index: int) -> Array:
    scale, offset, mean, variance = _by_feature(x, feature_index, *vectors)[1]
    return (x - mean) * (scale * lax.rsqrt(variance + epsilon)) + offset


@rule("batch_norm_training")
def _normalize_batch(
    out: Out, x: Array, *vectors: Array, epsilon: float, feature_index: int
) -> Any:
    others = _by_feature(x, feature_index)[0]
    moments = jnp.mean(x, others), jnp.var(x, others)
    return _normalize(
        out, x, *vectors, *moments, epsilon=epsilon, feature_index=feature_index
    ), *moments


@rule("batch_norm_grad")
def _normalize_gradient(_: Out, x: Array, *rest: Array, epsilon: float, feature_index: int) -> Any:
    others, (scale, mean, variance) = _by_feature(x, feature_index, *rest[:3])
    gradient, factor = rest[3], lax.rsqrt(variance + epsilon)
    normal, count = (x - mean) * factor, math.prod(x.shape[n] for n in others)
    sums = jnp.sum(gradient * normal, others), jnp.sum(gradient, others)
    of_scale, of_offset = _by_feature(x, feature_index, *sums)[1]
    return scale * factor * (gradient - (of_offset + normal * of_scale) / count), *sums

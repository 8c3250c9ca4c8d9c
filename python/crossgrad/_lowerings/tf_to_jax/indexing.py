"""Operations at indices that the data decides. They clamp or drop, and the guards know of it."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import lax

from ..._protocol import Array
from .table import Out, rule

_SCATTERS = {
    "add": lax.scatter_add,
    "multiply": lax.scatter_mul,
    "maximum": lax.scatter_max,
    "minimum": lax.scatter_min,
    "or": lax.scatter_max,
    "and": lax.scatter_min,
    "subtract": lambda x, at, updates, *rest, **k: lax.scatter_add(x, at, -updates, *rest, **k),
}


@rule("dynamic_slice")
def _dynamic_slice(out: Out, x: Array, *starts: Array) -> Array:
    return lax.dynamic_slice(x, starts, out.shape, allow_negative_indices=False)


@rule("dynamic_update_slice")
def _dynamic_update(_: Out, x: Array, part: Array, *starts: Array) -> Array:
    return lax.dynamic_update_slice(x, part, starts, allow_negative_indices=False)


def _as_jax_takes(indices: Array, record: dict[str, Any], *names: str) -> tuple[Array, list[Any]]:
    """The indices with their coordinates along the last axis, and these fields of the record."""
    axis = record.get("index_vector_dim", 0)
    indices = indices[..., None] if axis == indices.ndim else jnp.moveaxis(indices, axis, -1)
    *fields, batch = (tuple(record.get(name, ())) for name in names)
    return indices, [*fields, tuple(n - (n > axis) for n in batch)]


@rule("gather")
def _gather(_: Out, x: Array, at: Array, *, dimension_numbers: Any, slice_sizes: Any) -> Array:
    names = "offset_dims", "collapsed_slice_dims", "start_index_map", "operand_batching_dims"
    at, fields = _as_jax_takes(at, dimension_numbers, *names, "start_indices_batching_dims")
    return lax.gather(x, at, lax.GatherDimensionNumbers(*fields), slice_sizes, mode="clip")


@rule("scatter")
def _scatter(out: Out, *operands: Array, scatter_dimension_numbers: Any) -> Any:
    (region,) = out.regions
    program, step = region.program, region.only_step
    if program.outputs == program.inputs[1:]:
        scatter: Any = lax.scatter
    elif step is not None and step.operator in _SCATTERS and list(step.args) == program.inputs:
        is_flag = out.dtype == jnp.bool_ and step.operator == "add"
        scatter = _SCATTERS["or" if is_flag else step.operator]
    else:
        return NotImplemented
    x, at, updates = operands
    names = "update_window_dims", "inserted_window_dims", "scatter_dims_to_operand_dims"
    batch = "input_batching_dims", "scatter_indices_batching_dims"
    at, fields = _as_jax_takes(at, scatter_dimension_numbers, *names, *batch)
    return scatter(x, at, updates, lax.ScatterDimensionNumbers(*fields), mode="drop")

"""`EmbeddingBag`, and the option by which an embedding limits its rows."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp

from ..._protocol import Array
from .table import AMBIGUOUS, Out, rule

_MEAN, _MAX = 1, 2

# What the backward pass is told differs between torch's kernels.
AMBIGUOUS.update(
    dict.fromkeys(["aten._embedding_bag", "aten._embedding_bag_forward_only"], (1, 2, 3))
)


def _bags(indices: Array, offsets: Array, count: int, padding: int) -> tuple[Array, Array]:
    """The bag of each index, which is `count` for one in none, and the size of each bag."""
    bags = jnp.searchsorted(offsets, jnp.arange(indices.size), "right") - 1
    bags = jnp.where(indices == padding, count, bags)
    return bags, jnp.zeros(count, jnp.int32).at[bags].add(1, mode="drop")


@rule("_embedding_bag", "_embedding_bag_forward_only")
def _embedding_bag(
    out: Out,
    table: Array,
    indices: Array,
    offsets: Array,
    _: bool = False,
    mode: int = 0,
    sparse: bool = False,
    weights: Array | None = None,
    __: bool = False,
    padding: int = -1,
) -> Any:
    if sparse:
        return NotImplemented
    out.require((indices >= 0) & (indices < len(table)))
    bags, sizes = _bags(indices, offsets, out.shape[0], padding)
    rows = table[indices] * (1 if weights is None else weights[:, None])
    unused = [jnp.zeros(shape, jnp.int32) for shape in out.shapes[1:]]
    if mode != _MAX:
        sums = jnp.zeros(out.shape, rows.dtype).at[bags].add(rows, mode="drop")
        return sums / (jnp.maximum(sizes, 1)[:, None] if mode == _MEAN else 1), *unused
    tops = jnp.full(out.shape, -jnp.inf, rows.dtype).at[bags].max(rows, mode="drop")
    places = jnp.where(rows == tops[bags], jnp.arange(len(rows))[:, None], len(rows))
    first = jnp.full(out.shape, len(rows)).at[bags].min(places, mode="drop")
    return jnp.where(sizes[:, None] > 0, tops, 0), *unused[:2], indices[first]


@rule("_embedding_bag_backward")
def _embedding_bag_backward(
    out: Out, grad: Array, indices: Array, offsets: Array, *rest: Any
) -> Any:
    _, _, winners, _, by_frequency, mode, _, weights, *padding = rest
    if by_frequency:
        return NotImplemented
    bags, sizes = _bags(indices, offsets, len(grad), (*padding, -1)[0])
    zeros = jnp.zeros(out.shape, grad.dtype)
    if mode == _MAX:
        return zeros.at[winners, jnp.arange(grad.shape[1])].add(grad * (sizes[:, None] > 0))
    grad = grad / jnp.maximum(sizes, 1)[:, None] if mode == _MEAN else grad
    rows = grad.at[bags].get(mode="fill", fill_value=0)
    return zeros.at[indices].add(rows * (1 if weights is None else weights[:, None]))


@rule("_embedding_bag_per_sample_weights_backward")
def _weights_backward(
    _: Out, grad: Array, table: Array, indices: Array, offsets: Array, *rest: Any
) -> Array:
    bags = _bags(indices, offsets, len(grad), (*rest[2:], -1)[0])[0]
    return (grad.at[bags].get(mode="fill", fill_value=0) * table[indices]).sum(-1)


@rule("embedding_renorm")
def _limit_rows(_: Out, table: Array, indices: Array, limit: float, order: float) -> Array:
    norms = jnp.linalg.vector_norm(table, axis=-1, keepdims=True, ord=order)
    is_used = jnp.zeros(norms.shape, bool).at[indices.ravel()].set(True)
    return jnp.where(is_used & (norms > limit), table * (limit / (norms + 1e-7)), table)

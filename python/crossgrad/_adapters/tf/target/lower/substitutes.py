"""Other forms of the operations that the XLA bridge lacks, or makes less exactly than TensorFlow.

Each rule takes the rewriting's `require`, a node and its inputs. It may return `NotImplemented`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from ....._protocol import Array
from . import guards, kernels
from .graphs import Node
from .nests import is_known

Require = Callable[[Array], None]


def _entries(vector: Array) -> list[Any]:
    """`None` for those that the data decides."""
    known = tf.get_static_value(vector, partial=True)
    return [None] * vector.shape[0] if known is None else list(known)


def sliced_axes(node: Node, rank: int, count: int) -> Iterator[tuple[int, int]]:
    """Each position in a slice's bounds that stands for one axis, and that axis."""
    ellipsis, new = node["ellipsis_mask"], node["new_axis_mask"]
    plain = [n for n in range(count) if not (ellipsis | new) >> n & 1]
    for order, n in enumerate(plain):
        yield n, rank - len(plain) + order if ellipsis % (1 << n) else order


def _fixed_bounds(require: Require, node: Node, shape: list[int], begin: Array, end: Array) -> Any:
    """A slice as a window at the indices that the data decides, and a fixed slice of that."""
    first, last = _entries(begin), _entries(end)
    starts, window = [0] * len(shape), list(shape)
    for n, axis in sliced_axes(node, len(shape), len(first)):
        if node["shrink_axis_mask"] >> n & 1:
            index = tf.cast(begin[n], tf.int32)
            require(guards.within(begin[n], -shape[axis], shape[axis]))
            starts[axis], window[axis] = tf.where(index < 0, index + shape[axis], index), 1
            first[n], last[n] = 0, 1
        elif any(
            x[n] is None and not node[m] >> n & 1
            for x, m in ((first, "begin_mask"), (last, "end_mask"))
        ):
            cause = "the bounds of a slice, and so its shape, depend on the data"
            raise node.refusal(cause, "use tf.gather, use tf.slice with a fixed size")
    dtype = node["Index"].name
    return starts, window, *(np.array([x or 0 for x in part], dtype) for part in (first, last))


def _strided_slice(require: Require, node: Node, x: Array, begin: Any, end: Any, step: Any) -> Any:
    if is_known(begin) and is_known(end):
        return NotImplemented
    starts, window, *bounds = _fixed_bounds(require, node, list(x.shape), begin, end)
    return kernels.emit(node, [tf.slice(x, starts, window), *bounds, step])


def _strided_slice_gradient(
    require: Require, node: Node, shape: Any, begin: Any, end: Any, step: Any, gradient: Array
) -> Any:
    if (is_known(begin) and is_known(end)) or not is_known(shape):
        return NotImplemented
    starts, window, *bounds = _fixed_bounds(require, node, shape.tolist(), begin, end)
    (part,) = kernels.emit(node, [np.array(window, shape.dtype), *bounds, step, gradient])
    return [kernels.updated(tf.zeros(shape, part.dtype), part, starts)]


def _pad(_: Require, node: Node, x: Array, paddings: Array) -> Any:
    """The gradient of `tf.slice` pads by `begin` and by `room - begin`."""
    if is_known(paddings) or paddings.op.type != "ConcatV2":
        return NotImplemented
    before, after = (part.op for part in paddings.op.inputs[:2])
    if (before.type, after.type) != ("Reshape", "Reshape") or after.inputs[0].op.type != "Sub":
        return NotImplemented
    room, begin = after.inputs[0].op.inputs
    if begin is not before.inputs[0] or (room := tf.get_static_value(room)) is None:
        return NotImplemented
    return [
        kernels.updated(
            tf.zeros(room + x.shape, x.dtype), tf.convert_to_tensor(x), tf.unstack(begin)
        )
    ]


def _at_the_maxima(_: Require, node: Node, x: Array, maxima: Array, values: Array) -> Any:
    """A pooling's derivative in forward mode. The bridge would round it to 16 bits."""
    sizes, strides, counts = node["ksize"], node["strides"], maxima.shape
    spans = [(count - 1) * stride + 1 for count, stride in zip(counts, strides)]
    missing = [max(span + size - 1 - n, 0) for span, size, n in zip(spans, sizes, x.shape)]
    padding = [[n // 2, n - n // 2] for n in missing]
    x, values = tf.pad(x, padding, constant_values=np.nan), tf.pad(values, padding)
    result = tf.zeros_like(maxima)
    # Of equal entries, the first counts.
    for corner in itertools.product(*(reversed(range(size)) for size in sizes)):
        window = tuple(map(slice, corner, np.add(corner, spans), strides))
        result = tf.where(x[window] == maxima, values[window], result)
    return [result]


def _sorted_segments(reduce: Callable[..., Array]) -> Callable[..., Any]:
    def rule(_: Require, node: Node, x: Array, ids: Array) -> Any:
        if not is_known(ids) or not ids.size or ids[0] < 0 or (np.diff(ids) < 0).any():
            return NotImplemented
        is_used = np.bincount(ids).astype(bool).reshape(-1, *[1] * (len(x.shape) - 1))
        blank = tf.cast(node.op == "SegmentProd", x.dtype)
        return [tf.where(is_used, reduce(x, ids, len(is_used)), blank)]

    return rule


def _nearest_gradient(_: Require, node: Node, gradient: Array, size: Array) -> Any:
    if not is_known(size):
        return NotImplemented
    options = {name: node[name] for name in ("align_corners", "half_pixel_centers")}
    with tf.init_scope():
        pixels = np.arange(size.prod(), dtype=np.int32).reshape(1, *size, 1)
        taken = tf.raw_ops.ResizeNearestNeighbor(images=pixels, size=gradient.shape[1:3], **options)
    by_pixel = tf.transpose(gradient, [1, 2, 0, 3])
    sums = tf.math.unsorted_segment_sum(by_pixel, taken.numpy()[0, ..., 0], size.prod())
    return [tf.transpose(tf.reshape(sums, [*size, *sums.shape[1:]]), [2, 0, 1, 3])]


def _top_k(_: Require, node: Node, x: Array, count: Array) -> Any:
    """The bridge would sort everything."""
    if not is_known(count):
        return NotImplemented
    return kernels.left_to_jax(node, x, [[*x.shape[:-1], count]] * 2)


def _singular_values(_: Require, node: Node, x: Array) -> Any:
    """The bridge's own iteration stops at six digits."""
    *batch, rows, columns = x.shape
    least = min(rows, columns)
    if not node["compute_uv"]:
        return [*kernels.left_to_jax(node, x, [[*batch, least]]), None, None]
    bases = [[*batch, n, n if node["full_matrices"] else least] for n in (rows, columns)]
    return kernels.left_to_jax(node, x, [[*batch, least], *bases])


RULES: dict[str, Callable[..., Any]] = {
    "StridedSlice": _strided_slice,
    "StridedSliceGrad": _strided_slice_gradient,
    "Pad": _pad,
    "TopKV2": _top_k,
    "Svd": _singular_values,
    "Lu": lambda _, node, x: kernels.left_to_jax(node, x, [x.shape, x.shape[:-1]]),
    "MaxPoolGradGrad": _at_the_maxima,
    "MaxPool3DGradGrad": _at_the_maxima,
    "ResizeNearestNeighborGrad": _nearest_gradient,
    "SegmentSum": _sorted_segments(tf.math.unsorted_segment_sum),
    "SegmentMean": _sorted_segments(tf.math.unsorted_segment_mean),
    "SegmentProd": _sorted_segments(tf.math.unsorted_segment_prod),
    "SegmentMax": _sorted_segments(tf.math.unsorted_segment_max),
    "SegmentMin": _sorted_segments(tf.math.unsorted_segment_min),
}

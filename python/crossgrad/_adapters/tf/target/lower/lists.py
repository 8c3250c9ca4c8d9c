"""TensorFlow's lists and optionals, in which a gradient keeps what a loop or a branch has made.

The XLA bridge has no optionals, and its lists take neither a second derivative nor a loop without
`maximum_iterations`. Each rule takes a node and its inputs, and returns its results.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from ....._protocol import Array
from . import kernels, nests
from .graphs import Node
from .nests import Items, is_known

_GIVE_SIZES = "give the TensorArray a fixed size and an element_shape"


def _number(node: Node, value: Array) -> int:
    if not is_known(value):
        raise node.refusal("the length of a list depends on the data", _GIVE_SIZES)
    return int(value)


def _of_length(rows: Any, length: int) -> Items:
    return Items(rows, np.array(length, np.int32), length, length)


def _zeros(node: Node, lead: list[int], shape: Array, dtype: Any) -> Array:
    if dtype == tf.variant:
        return None
    if not _is_full(shape):
        raise node.refusal("it reads a list before anything tells its items' shape", _GIVE_SIZES)
    return tf.zeros([*lead, *shape], dtype)


def _is_full(shape: Array) -> bool:
    return is_known(shape) and shape.ndim == 1 and bool((shape >= 0).all())


def _rows(node: Node, items: Items, shape: Array) -> Any:
    if items.rows is None:
        return _zeros(node, [items.capacity], shape, node["element_dtype"])
    return items.rows


def _resized(items: Items, capacity: int) -> Items:
    if capacity <= items.capacity:
        return items
    rows = nests.conformed(nests.joined(items.rows, None, (capacity,)), items.rows)
    return dataclasses.replace(items, rows=rows, capacity=capacity)


def _with_row(items: Items, index: Array, item: Any) -> Items:
    row = nests.mapped(
        lambda x: x if is_known(x) and nests.is_exact(x) else tf.expand_dims(x, 0), item
    )
    template = nests.joined(items.rows, row, (items.capacity,))
    single = (tf.TensorSpec([1, *spec.shape[1:]], spec.dtype) for spec in nests.specs_in(template))
    parts = nests.flattened(nests.rebuilt(template, single), row)
    buffers = (
        kernels.updated(buffer, part, [index] + [0] * (len(part.shape) - 1))
        for buffer, part in zip(nests.flattened(template, items.rows), parts)
    )
    return dataclasses.replace(items, rows=nests.rebuilt(template, buffers))


def _row(node: Node, items: Items, index: Array, shape: Array) -> Any:
    def take(rows: Array) -> Array:
        rest = list(rows.shape[1:])
        if not rows.shape[0]:
            return tf.zeros(rest, rows.dtype)
        start = tf.maximum(tf.minimum(index, rows.shape[0] - 1), 0) if is_known(index) else index
        return tf.reshape(tf.slice(rows, [start] + [0] * len(rest), [1, *rest]), rest)

    return nests.mapped(lambda x: x if is_known(x) else take(x), _rows(node, items, shape))


def _moved(length: Array, step: int) -> Array:
    length = np.array(0, np.int32) if length is None else length
    return np.asarray(length + step) if is_known(length) else length + step


def _reserve(node: Node, shape: Array, count: Array) -> list[Any]:
    length = _number(node, count)
    rows = _zeros(node, [length], shape, node["element_dtype"]) if _is_full(shape) else None
    return [_of_length(rows, length)]


def _push(_: Node, items: Items, item: Any) -> list[Any]:
    filled = _with_row(_resized(items, items.bound + 1), _moved(items.length, 0), item)
    return [dataclasses.replace(filled, length=_moved(items.length, 1), bound=items.bound + 1)]


def _pop(node: Node, items: Items, shape: Array) -> list[Any]:
    length = _moved(items.length, -1)
    rest = dataclasses.replace(items, length=length, bound=max(items.bound - 1, 0))
    return [rest, _row(node, items, length, shape)]


def _set(node: Node, items: Items, index: Array, item: Any) -> list[Any]:
    if node["resize_if_index_out_of_bounds"]:
        length = max(_number(node, index) + 1, _number(node, items.length))
        items = _resize(node, items, np.array(length))[0]
    return [_with_row(items, index, tf.constant(item) if is_known(item) else item)]


def _resize(node: Node, items: Items, count: Array) -> list[Any]:
    length = _number(node, count)
    rows = nests.mapped(lambda x: x if is_known(x) else x[:length], _resized(items, length).rows)
    return [_of_length(rows, length)]


def _stack(node: Node, items: Items, shape: Array) -> list[Any]:
    length, rows = _number(node, items.length), _rows(node, items, shape)
    return [tf.broadcast_to(rows, [length, *rows.shape]) if is_known(rows) else rows[:length]]


def _concatenate(node: Node, items: Items, shape: Array, _: Array) -> list[Any]:
    (rows,) = _stack(node, items, shape)
    count, length, *rest = rows.shape
    return [tf.reshape(rows, [count * length, *rest]), np.full(count, length, np.int64)]


def _split(node: Node, tensor: Array, _: Array, lengths: Array) -> list[Any]:
    if not is_known(lengths) or len(set(lengths)) != 1:
        raise nests.MismatchError
    rows = tf.reshape(tensor, [len(lengths), lengths[0], *tensor.shape[1:]])
    return [_of_length(rows, len(lengths))]


def _scatter(_: Node, items: Items, rows: Array, indices: Array) -> list[Any]:
    blank = tf.zeros([items.capacity, *rows.shape[1:]], rows.dtype)
    old = blank if items.rows is None else items.rows
    new = tf.tensor_scatter_nd_update(old, tf.expand_dims(indices, 1), rows)
    return [dataclasses.replace(items, rows=new)]


def _element_shape(node: Node, items: Items) -> list[Any]:
    shape = items.rows.shape[1:] if isinstance(items.rows, tf.Tensor) else -1
    return [np.array(shape, node.dtypes[0].name)]


def _added(first: Any, second: Any) -> Any:
    def add(x: Array, y: Array) -> Array:
        # The only integers are the lists' lengths.
        return (x if x is y else tf.maximum(x, y)) if nests.is_exact(x) else tf.add(x, y)

    template = nests.joined(first, second)
    return nests.mapped(add, *(nests.conformed(template, x) for x in (first, second)))


def _zeros_like(_: Node, nest: Any) -> list[Any]:
    return [nests.mapped(lambda x: x if nests.is_exact(x) else tf.zeros_like(x), nest)]


def _contents(node: Node, optional: Any) -> list[Any]:
    if optional is not None:
        return list(optional)
    shapes = ([-1 if n is None else n for n in s] if s else -1 for s in node["output_shapes"])
    return [_zeros(node, [], np.array(s, int), dtype) for s, dtype in zip(shapes, node.dtypes)]


_ON_LISTS: dict[str, Callable[..., list[Any]]] = {
    "TensorListPushBack": _push,
    "TensorListPopBack": _pop,
    "TensorListSetItem": _set,
    "TensorListGetItem": lambda *arguments: [_row(*arguments)],
    "TensorListStack": _stack,
    "TensorListConcatV2": _concatenate,
    "TensorListGather": lambda node, x, at, shape: [tf.gather(_stack(node, x, shape)[0], at)],
    "TensorListScatterIntoExistingList": _scatter,
    "TensorListResize": _resize,
    "TensorListLength": lambda _, items: [_moved(items.length, 0)],
    "TensorListElementShape": _element_shape,
}

RULES: dict[str, Callable[..., list[Any]]] = {
    **{op: lambda n, x, *rest, f=f: f(n, x or Items(), *rest) for op, f in _ON_LISTS.items()},
    "EmptyTensorList": lambda *_: [_of_length(None, 0)],
    "TensorListReserve": _reserve,
    "TensorListFromTensor": lambda _, x, shape: [_of_length(tf.convert_to_tensor(x), x.shape[0])],
    "TensorListSplit": _split,
    "OptionalFromValue": lambda _, *values: [values],
    "OptionalNone": lambda _: [None],
    "OptionalGetValue": _contents,
}

ON_VARIANTS: dict[str, Callable[..., list[Any]]] = {
    "AddN": lambda _, *terms: [functools.reduce(_added, terms)],
    "ZerosLike": _zeros_like,
    "FakeParam": lambda *_: [None],
}
"""For operations that also make plain tensors."""

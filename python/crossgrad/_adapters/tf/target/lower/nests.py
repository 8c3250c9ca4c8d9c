"""What a graph's values become in a form that has only plain tensors of fixed shapes.

A constant is a NumPy array, an optional is a tuple, and a list is `Items`. `None` is zeros of a
shape that nothing has told yet. A template is such a nest with a `tf.TensorSpec` for each leaf that
differs between the branches of a choice, or between the rounds of a loop.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from ....._protocol import Array
from .graphs import Node
from .variables import Handle


class MismatchError(Exception):
    """Two values cannot share a template."""


@contextlib.contextmanager
def refusing(node: Node, cause: str) -> Iterator[None]:
    try:
        yield
    except MismatchError:
        raise node.refusal(cause, "pad the tensors to one shape") from None


@dataclasses.dataclass(frozen=True, eq=False)
class Items:
    rows: Any = None
    """Each tensor in it has a first axis of `capacity`. A constant is the same in every row."""
    length: Any = None
    capacity: int = 0
    bound: int = 0
    """The greatest that `length` can be."""


def is_known(value: Any) -> bool:
    return isinstance(value, np.ndarray)


def is_exact(leaf: Array) -> bool:
    dtype = tf.as_dtype(leaf.dtype)
    return not (dtype.is_floating or dtype.is_complex)


def mapped(convert: Callable[..., Any], nest: Any, *others: Any) -> Any:
    """`convert` of each array or spec in `nest`, and of what the others have in its place."""
    if isinstance(nest, Items):
        parts = [(x.rows, x.length) if x else None for x in (nest, *others)]
        rows, length = mapped(convert, *parts)
        return Items(rows, length, nest.capacity, nest.bound)
    if isinstance(nest, tuple):
        columns = zip(nest, *(other or [None] * len(nest) for other in others), strict=True)
        return tuple(mapped(convert, *column) for column in columns)
    return nest if _is_opaque(nest) else convert(nest, *others)


def _is_opaque(leaf: Any) -> bool:
    return leaf is None or isinstance(leaf, Handle) or leaf.dtype is tf.resource


def joined(first: Any, second: Any, lead: tuple[int, ...] = ()) -> Any:
    """The template of both. `lead` has the capacities of the lists around them."""
    present = [x for x in (first, second) if x is not None]
    if first is second:
        return first
    if isinstance(present[0], Items):
        first, second = first or Items(), second or Items()
        capacity, bound = max(first.capacity, second.capacity), max(first.bound, second.bound)
        rows = joined(first.rows, second.rows, (*lead, capacity))
        return Items(rows, joined(first.length, second.length, lead), capacity, bound)
    if isinstance(present[0], tuple):
        blank = [None] * len(present[0])
        return tuple(joined(*pair, lead) for pair in zip(first or blank, second or blank))
    # Integers have no gradients, so nothing reads those that one side lacks.
    if len(present) == 1 and (_is_opaque(x := present[0]) or (is_known(x) and is_exact(x))):
        return x
    if any(map(_is_opaque, present)):
        raise MismatchError
    if is_known(first) and is_known(second) and np.array_equal(first, second):
        return first
    shapes = {tuple(x.shape[0 if is_known(x) else len(lead) :]) for x in present}
    if len(shapes) > 1:
        raise MismatchError
    return tf.TensorSpec(lead + shapes.pop(), present[0].dtype)


def specs_in(template: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, template)
    return [leaf for leaf in found if isinstance(leaf, tf.TensorSpec)]


def outline(template: Any) -> list[Any]:
    """Equal for equal templates."""
    found: list[Any] = []
    mapped(lambda x: found.append(x if isinstance(x, tf.TensorSpec) else id(x)), template)
    return found


def flattened(template: Any, value: Any) -> list[Array]:
    """A tensor for each spec."""
    found: list[Array] = []

    def take(spec: Any, leaf: Array) -> None:
        if isinstance(spec, tf.TensorSpec):
            found.append(_fitted(spec, leaf))

    mapped(take, template, value)
    return found


def _fitted(spec: Any, leaf: Array) -> Array:
    if leaf is None or is_known(leaf):
        return tf.broadcast_to(tf.zeros((), spec.dtype) if leaf is None else leaf, spec.shape)
    missing = [[0, wanted - size] for wanted, size in zip(spec.shape, leaf.shape)]
    return tf.pad(leaf, missing) if np.any(missing) else leaf


def rebuilt(template: Any, tensors: Iterator[Array]) -> Any:
    return mapped(lambda x: next(tensors) if isinstance(x, tf.TensorSpec) else x, template)


def conformed(template: Any, value: Any) -> Any:
    return rebuilt(template, iter(flattened(template, value)))

"""Names the unknown sizes of a fused call's arguments.

A graph does not say which of them are equal. So they are told apart as far as the body can still
be traced, and the program checks the others for being equal when it runs.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import tensorflow as tf

from ...._core import Recipe
from ...._protocol import Array
from ...._protocol.fusion import AnySpec, Size
from ...._runtime import inference
from ...._runtime.fusion import blame, sizes

if TYPE_CHECKING:
    from ...._core import Body

_Group: TypeAlias = list[tuple[int, int]]
"""The argument and the axis of each size that has one name."""

_LARGEST_SPLIT = 5


def specs(body: Body, tensors: Sequence[Array], device: int | None) -> list[AnySpec]:
    for n, tensor in enumerate(tensors):
        if tensor.shape.rank is None:
            cause = f"{body.name} cannot be fused: {body.paths()[n]} has unknown rank"
            raise blame.refusal(cause, "", "give it one with tf.ensure_shape")
    places = [(n, i) for n, x in enumerate(tensors) for i, d in enumerate(x.shape) if d is None]

    def named(groups: list[_Group]) -> list[AnySpec]:
        names = {place: "arg{}_axis{}".format(*group[0]) for group in groups for place in group}
        return [
            sizes.spec_of([names.get((n, i), d) for i, d in enumerate(x.shape)], x.dtype.name)
            for n, x in enumerate(tensors)
        ]

    def is_accepted(groups: list[_Group]) -> bool:
        try:
            with tf.init_scope(), inference.trial(body):
                body.target._tracer(device).trace(body, Recipe(len(tensors)), named(groups))
        except Exception:  # If the fault is the body's own, the real trace raises it again.
            return False
        return True

    return named(_groups(places, is_accepted))


def assertions(name: str, specs: Sequence[AnySpec], tensors: Sequence[Array]) -> list[Any]:
    """That sizes of one name are equal. XLA would drop these, and has an error of its own."""
    firsts: dict[Size, Array] = {}
    found = []
    for spec, tensor in zip(specs, tensors):
        for axis, size in enumerate(spec.shape):
            if not isinstance(size, Size):
                continue
            length = tf.shape(tensor)[axis]
            if firsts.setdefault(size, length) is not length:
                message = (
                    f"{name} was fused for unknown sizes that equal {size}, and one does not. "
                    'Broadcast the arguments first, or use route="callback".'
                )
                found.append(tf.debugging.Assert(tf.equal(length, firsts[size]), [message]))
    return found


def _groups(places: _Group, is_accepted: Callable[[list[_Group]], bool]) -> list[_Group]:
    apart = [[place] for place in places]
    if len(places) < 2 or is_accepted(apart):
        return apart
    by_axis = [[p for p in places if p[1] == axis] for axis in sorted({p[1] for p in places})]
    pending = next(filter(is_accepted, [by_axis, [places]]), None)
    if pending is None:
        return by_axis
    done: list[_Group] = []
    while pending:
        group = pending.pop()
        splits = (parts for parts in _splits(group) if is_accepted([*done, *pending, *parts]))
        if parts := next(splits, None):
            pending += parts
        else:
            done.append(group)
    return done


def _splits(group: _Group) -> Iterator[list[_Group]]:
    for count in range(1, len(group) if len(group) <= _LARGEST_SPLIT else 0):
        for part in itertools.combinations(group[1:], count):
            yield [[place for place in group if place not in part], list(part)]

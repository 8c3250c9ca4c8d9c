"""Traces of crossgrad's own, and derivatives by them that can be nested."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import autograd
import numpy as np
from autograd.extend import JVPNode, VJPNode

from ...._protocol import Array, Derivatives, FlatFunction, Mask
from ...._runtime.derivatives import marked, spread
from ..boxes import is_box, typed_like, values_of
from ..private import tracing

_traces = itertools.count(2)


def new_level() -> float:
    """It is above every earlier one, and below those of a `grad` inside the body.

    autograd counts its own levels on one stack for all threads, and uses each of them again.
    """
    return -1 / next(_traces)


def is_at(value: Any, level: float) -> bool:
    return is_box(value) and value._trace == level


def pull(fn: FlatFunction, inputs: Sequence[Array], seeds: Derivatives, wrt: Mask) -> Derivatives:
    """The transpose of the derivative of `fn`, as autograd's VJP is."""
    level = new_level()
    tracked = tracing().new_box(tuple(marked(inputs, wrt)), level, VJPNode.new_root())
    boxes = spread((tracked[i] for i in range(len(tracked))), wrt)
    outputs = fn(*(x if box is None else box for x, box in zip(inputs, boxes)))
    used = [seed is not None and is_at(y, level) for y, seed in zip(outputs, seeds)]
    if not any(used):
        return [None] * len(inputs)
    end = autograd.tuple(marked(outputs, used))
    found = tracing().backward_pass(tuple(marked(seeds, used)), end._node)
    return spread((typed_like(found[i], x) for i, x in enumerate(marked(inputs, wrt))), wrt)


def push(fn: FlatFunction, inputs: Sequence[Array], seeds: Derivatives) -> Derivatives:
    level = new_level()
    boxes = [
        x if seed is None else tracing().new_box(x, level, JVPNode.new_root(seed))
        for x, seed in zip(inputs, seeds)
    ]
    try:
        outputs = fn(*boxes)
    except NotImplementedError:
        # Many primitives have only a VJP.
        return _push_by_pulls(fn, inputs, seeds)
    return [typed_like(y._node.g, y) if is_at(y, level) else None for y in outputs]


def _push_by_pulls(fn: FlatFunction, inputs: Sequence[Array], seeds: Derivatives) -> Derivatives:
    # A VJP is linear, so any cotangent would do. But a rule may skip a term where that is zero.
    draw = np.random.default_rng(0).uniform
    made_up = [draw(1, 2, y.shape).astype(y.dtype) for y in map(values_of, fn(*inputs))]
    inexact = [cotangent.dtype.kind in "fc" for cotangent in made_up]
    wrt = [seed is not None for seed in seeds]

    def transposed(*cotangents: Array) -> list[Array]:
        return list(pull(fn, inputs, spread(marked(cotangents, inexact), inexact), wrt))

    return pull(transposed, made_up, seeds, inexact)

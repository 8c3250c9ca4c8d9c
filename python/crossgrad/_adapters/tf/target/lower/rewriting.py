"""Writes a graph anew, in a form whose meaning the XLA bridge keeps.

It has no calls, variables, lists or unknown shapes, and what does not depend on the data is folded.
Where TensorFlow would have raised, a flag is cleared.
"""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from ....._protocol import Array
from . import draws, kernels, lists, nests, substitutes, walks
from .control import Control
from .graphs import Node
from .guards import GUARDS
from .nests import is_known

_USE_MASKS = "compute all entries and choose with tf.where"


class Rewriting(Control):
    """`is_unasked` is for `route="auto"`, whose body XLA compiles anyway, without any guard."""

    most_folded: tuple[float, float] = 1 << 8, 1 << 20
    """Floats, and integers. The program makes a constant that is larger, also than its inputs."""

    def __init__(self, is_unasked: bool) -> None:
        super().__init__(is_unasked)
        self._is_unasked = is_unasked
        self._nodes: list[Node] = []

    def node_in(self, text: str) -> Node | None:
        """The node behind an operation that this text names."""
        numbers = re.findall(r"\bnode(\d+)/", text)
        return self._nodes[int(numbers[0])] if numbers else None

    def require(self, flags: Array) -> None:
        if not self._is_unasked and (tf.is_tensor(flags) or not np.all(flags)):
            self.is_valid = tf.logical_and(self.is_valid, tf.reduce_all(flags))

    def on_variable(
        self, rule: Callable[..., list[Any]], node: Node, inputs: list[Any]
    ) -> list[Any]:
        with self._scope(node):
            self._guard(node, inputs)
            return rule(node, *inputs)

    def kernel(self, node: Node, inputs: list[Any]) -> list[Any]:
        if node.dtypes and all(dtype == tf.string for dtype in node.dtypes):
            return [None] * len(node.dtypes)
        if node.op == "Const":
            return [node.constant]
        if node.op in walks.SHAPES:
            return [_described(node, x) for x in inputs]
        if node.op == "EnsureShape" and node["shape"].is_compatible_with(inputs[0].shape):
            return inputs
        if (folded := self._folded(node, inputs)) is not None:
            return folded
        with self._scope(node), nests.refusing(node, "the items of a list have different shapes"):
            self._guard(node, inputs)
            return self._rewritten(node, inputs)

    def _scope(self, node: Node) -> contextlib.AbstractContextManager[object]:
        self._nodes.append(node)
        scope: contextlib.AbstractContextManager[object] = tf.name_scope(
            f"node{len(self._nodes) - 1}"
        )
        return scope

    def _guard(self, node: Node, inputs: list[Any]) -> None:
        if node.op in GUARDS:
            self.require(GUARDS[node.op](node, *inputs))

    def _folded(self, node: Node, inputs: list[Any]) -> list[Any] | None:
        is_plain = all(dtype.is_numeric or dtype.is_bool for dtype in node.dtypes)
        if not (inputs and node.dtypes and is_plain and all(map(is_known, inputs))):
            return None
        if walks.is_stateless_draw(node.op):
            return None
        try:
            with tf.init_scope():
                results = [np.asarray(x) for x in kernels.execute(node, inputs)]
        except tf.errors.OpError:  # The node may be in a branch that is never taken.
            return None
        given = max(x.size for x in inputs)
        limits = (max(given, self.most_folded[nests.is_exact(x)]) for x in results)
        return results if all(x.size <= limit for x, limit in zip(results, limits)) else None

    def _rewritten(self, node: Node, inputs: list[Any]) -> list[Any]:
        if node.op == "Assert":
            return []
        if node.op in ("CheckNumerics", "CheckNumericsV2"):
            return inputs
        if node.op in lists.RULES:
            return lists.RULES[node.op](node, *inputs)
        if node.op in lists.ON_VARIANTS and node.dtypes == [tf.variant]:
            return lists.ON_VARIANTS[node.op](node, *inputs)
        if node.op == "FakeParam":
            return [None]
        if tf.variant in node.dtypes or not all(is_known(x) or tf.is_tensor(x) for x in inputs):
            raise node.refusal(f"{node.op} works on strings or objects, which XLA lacks")
        if node.op in walks.AMBIGUOUS and self._is_unasked:
            raise node.refusal(f"the vectors of {node.op} could change their signs")
        if walks.is_stateless_draw(node.op) and not self.is_compiled:
            if node.op not in draws.RULES:
                remedy = "draw inside a tf.function(jit_compile=True), which has XLA's numbers"
                raise node.refusal(f"XLA draws other numbers than {node.op} does", remedy)
            results = draws.RULES[node.op](node, *inputs)
        elif node.op in substitutes.RULES:
            results = substitutes.RULES[node.op](self.require, node, *inputs)
        else:
            results = NotImplemented
        return _emitted(node, inputs) if results is NotImplemented else list(results)


def _described(node: Node, x: Any) -> Array:
    shape = tuple(x.shape) if is_known(x) or tf.is_tensor(x) else ()
    value = {"Size": math.prod(shape), "Rank": len(shape)}.get(node.op, shape)
    return np.array(value, node.dtypes[0].name)


def _emitted(node: Node, inputs: list[Array]) -> list[Array]:
    results = kernels.emit(node, inputs)
    if not all(x.shape.is_fully_defined() for x in results):
        if (shapes := kernels.static_shapes(node, inputs)) is None:
            cause = f"the shape of the result of {node.op} depends on the data"
            raise node.refusal(cause, _USE_MASKS)
        for result, shape in zip(results, shapes, strict=True):
            result.set_shape(shape)
    return results

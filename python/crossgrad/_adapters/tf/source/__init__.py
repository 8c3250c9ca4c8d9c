"""Makes a wrapped call part of TensorFlow's autodiff. `graph` has the calls that are traced."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import tensorflow as tf

from ...._protocol import Array, Mask, Source
from ...._protocol.fusion import Inliner
from .. import private
from ..arrays import as_tensor, load
from ..tapes import isolated
from . import checkpointing, fused, graph
from .callback import called_from_graph
from .derivatives import Applied, Residuals
from .recording import watched
from .results import tensors_of

if TYPE_CHECKING:
    from ...._core import Node, Op

_nothing_records = private.nothing_records or (lambda: False)


class TensorFlowSource(Source):
    runs_late = True

    def bind(self, op: Op, arrays: list[Array]) -> Sequence[Array]:
        if not tf.executing_eagerly():
            return graph.call(op, tensors_of(op, arrays))
        may_be_recomputed = checkpointing.may_be_active()
        if _nothing_records() and not may_be_recomputed:
            return op.run(arrays)[0]
        inputs = tensors_of(op, arrays)
        tracked = watched(inputs)
        run = checkpointing.run if may_be_recomputed else type(op).run
        outputs, node = run(op, inputs, tracked)
        if node is None:
            return outputs
        call = _EagerCall(op, _NodeResiduals(node), inputs, tracked, node.differentiable)
        return call.record(outputs)

    def is_differentiating(self, array: Array) -> bool:
        return tf.executing_eagerly() and not _nothing_records() and watched([as_tensor(array)])[0]

    def is_lost_abroad(self, array: Array) -> bool:
        return isinstance(array, tf.Tensor) and self.is_differentiating(array)

    def may_borrow(self) -> bool:
        # A cached graph would keep the tensors that it was first lent.
        return bool(tf.executing_eagerly())

    def known_value(self, array: Array) -> Array | None:
        is_value = isinstance(array, tf.Tensor | np.ndarray)
        return tf.get_static_value(array) if is_value else None

    def callback(self) -> contextlib.AbstractContextManager[object]:
        return called_from_graph()

    def _inliner(self) -> Inliner:
        return fused


class _NodeResiduals(Residuals):
    def __init__(self, node: Node) -> None:
        self.node = node

    def evaluate(self, op: Op, inputs: list[Array], like: Sequence[Array]) -> list[Array]:
        if not tf.executing_eagerly():
            # `tape.jacobian` traces the backward pass, even that of an eager call.
            return graph.KeyedResiduals(load(self.node.key()), []).evaluate(op, inputs, like)
        # A hand-written rule may use a tape or an accumulator of its own.
        results = isolated(op.apply, self.node, inputs)
        tracked = watched(inputs)
        if not any(tracked):
            return results
        return Applied(op, self, inputs, tracked, [True] * len(results)).record(results)


class _EagerCall(Applied):
    """Takes the short way to first derivatives that nothing will differentiate again."""

    residuals: _NodeResiduals

    def vjp(self, cotangents: list[Array | None], wrt: Mask) -> Sequence[Array | None]:
        if self.is_final(cotangents):
            return isolated(self.residuals.node.vjp, cotangents)
        return super().vjp(cotangents, wrt)

    def jvp(self, tangents: list[Array | None]) -> Sequence[Array | None]:
        if self.is_final(tangents):
            return isolated(self.residuals.node.jvp, tangents)
        return super().jvp(tangents)

    def is_final(self, seeds: Sequence[Array | None]) -> bool:
        if not tf.executing_eagerly():
            return False
        if _nothing_records():
            return True
        return not any(watched([*self.inputs, *(as_tensor(s) for s in seeds if s is not None)]))

"""Puts a fused operation into TensorFlow's programs.

It is one `XlaCallModule`, and so is each of its derivatives. Tapes and accumulators that see it
being made have it recorded. Those outside a graph find an `IdentityN` over its results and its
operands, whose gradient is its own: a SavedModel can hold a custom gradient in no other form.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import uuid
import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import tensorflow as tf

from ...._protocol import Array, Mask
from ...._protocol.fusion import AnySpec, Fused
from ...._runtime.derivatives import derive, marked, spread
from ...._runtime.fusion import blame
from .. import private
from . import gradients, open_sizes, saving, xla
from .derivatives import Recorded
from .recording import keep_with, unrecorded, watched
from .results import probable_device, tensors_of

if TYPE_CHECKING:
    from ...._core import Body, Op

Maps: TypeAlias = tuple[tuple[bool, ...], ...]
"""For each enclosing batch, outermost first, the operands that have an axis for it."""

_LABEL = "_crossgrad_fused"

_nodes: weakref.WeakValueDictionary[str, Node] = weakref.WeakValueDictionary()
_is_optional = contextvars.ContextVar("is_optional", default=False)


def attempt(op: Op, inputs: list[Array]) -> list[Array] | None:
    """The results on `route="auto"`, unless the call is to be called back."""
    token = _is_optional.set(True)
    try:
        return op.fuse(inputs)
    finally:
        _is_optional.reset(token)


def describe(body: Body, arrays: Sequence[Array]) -> tuple[list[Array], list[AnySpec], int | None]:
    tensors = tensors_of(body, arrays)
    is_open = not all(tensor.shape.is_fully_defined() for tensor in tensors)
    if is_open and _is_optional.get() and not saving.is_under_way():
        cause = "an argument has an unknown size, which a fused body takes to be at least 1"
        raise blame.refusal(cause, "", 'ask for route="fused"')
    device = probable_device(tensors)
    return tensors, open_sizes.specs(body, tensors, device), device


@contextlib.contextmanager
def outside() -> Iterator[None]:
    from ...._lowerings import jax_to_tf

    is_optional = _is_optional.get()
    unchanged = jax_to_tf.without_replacements() if is_optional else contextlib.nullcontext()
    with tf.init_scope(), unchanged:
        yield


def bind(op: Fused, arrays: Sequence[Array], maps: Maps = ()) -> list[Array]:
    inputs = list(map(tf.convert_to_tensor, arrays))
    tracked = watched(inputs)
    if tf.executing_eagerly():
        with unrecorded(inputs, True) as operands:
            outputs: list[Array] = _compiled(op, maps, tuple(x.shape for x in inputs))(*operands)
    else:
        outputs = Node(op, maps).emit(inputs)
    if not any(tracked):
        return outputs
    return _Applied(op, maps, inputs, tracked, gradients.inexact(outputs)).record(outputs)


def _run(op: Fused, arrays: Sequence[Array], maps: Maps) -> list[Array]:
    """The bare operation, which has no gradient."""
    lowered: Any = op.lowered()
    outputs: list[Array] = lowered(*arrays, maps=maps)
    return outputs


@functools.lru_cache(maxsize=256)
def _compiled(op: Fused, maps: Maps, shapes: tuple[Any, ...]) -> Any:
    """An eager operation would read its whole module on each call."""
    op.lowered()
    specs = [tf.TensorSpec(shape, spec.dtype) for shape, spec in zip(shapes, op.input_specs())]
    function = tf.function(lambda *xs: _run(op, xs, maps), autograph=False, jit_compile=True)
    return function.get_concrete_function(*specs)


class _Applied(Recorded):
    def __init__(
        self, op: Fused, maps: Maps, inputs: list[Array], tracked: Mask, differentiable: Mask
    ) -> None:
        super().__init__(inputs, tracked, differentiable)
        self.op, self.maps = op.tracking(tracked), maps

    def vjp(self, cotangents: list[Array | None], wrt: Mask) -> Sequence[Array | None]:
        def pull(derivative: Fused, operands: list[Array]) -> list[Array]:
            seeds = (True,) * (len(operands) - derivative.kept)
            found = self.bind(
                derivative, operands, [m[: derivative.kept] + seeds for m in self.maps]
            )
            # What the rows share gets the sum of their gradients.
            shared = map(self._levels_without, marked(range(len(wrt)), wrt))
            return [tf.reduce_sum(g, axes) if axes else g for g, axes in zip(found, shared)]

        return derive(self.op, "vjp", self.inputs, cotangents, wrt, pull)

    def jvp(self, tangents: list[Array | None]) -> Sequence[Array | None]:
        moving = [tangent is not None for tangent in tangents]

        def push(derivative: Fused, operands: list[Array]) -> list[Array]:
            maps = [m[: derivative.kept] + tuple(marked(m, moving)) for m in self.maps]
            found = self.bind(derivative, operands, list(filter(any, maps)))
            # A derivative may have dropped the only operands that some batch maps.
            for level in (n for n, mapped in enumerate(maps) if not any(mapped)):
                found = [
                    tf.repeat(tf.expand_dims(t, level), self._rows(level), level) for t in found
                ]
            return found

        return derive(self.op, "jvp", self.inputs, tangents, self.differentiable, push)

    def bind(self, op: Fused, operands: list[Array], maps: Sequence[Any]) -> list[Array]:
        return bind(op, operands, tuple(maps))

    def _levels_without(self, n: int) -> list[int]:
        return [level for level, mapped in enumerate(self.maps) if not mapped[n]]

    def _rows(self, level: int) -> Array:
        n = self.maps[level].index(True)
        return tf.shape(self.inputs[n])[sum(mapped[n] for mapped in self.maps[:level])]


class _Saved(_Applied):
    def bind(self, op: Fused, operands: list[Array], maps: Sequence[Any]) -> list[Array]:
        return [saving.final(op.name, result) for result in _run(op, operands, tuple(maps))]


class Node:
    """A fused operation in a graph, and in the copies that TF makes of that graph."""

    def __init__(self, op: Fused, maps: Maps) -> None:
        self.op, self.maps, self._name = op, maps, f"CrossgradFused_{uuid.uuid4().hex}"

    @staticmethod
    def find(operation: Any) -> Node | None:
        try:
            return _nodes.get(operation.get_attr(_LABEL).decode())
        except ValueError:
            return None

    def emit(self, inputs: list[Array]) -> list[Array]:
        graph = tf.compat.v1.get_default_graph()
        # Tracing and checking a derivative must not find the recording stopped.
        self.op.lowered()
        with unrecorded(inputs, True) as operands:
            with tf.control_dependencies(self._assertions(operands)):
                outputs = _run(self.op, operands, self.maps)
            if not outputs:
                return []
            private.make_prunable(outputs[0].op)
            private.set_bytes_attribute(outputs[0].op, _LABEL, self._name.encode())
            _nodes[self._name] = self
            keep_with(graph, self)
            self._inexact = gradients.inexact(outputs)
            shown = self._with_gradient(marked(outputs, self._inexact), operands)
        return [y if new is None else new for y, new in zip(outputs, spread(shown, self._inexact))]

    def _with_gradient(self, results: list[Array], operands: list[Array]) -> list[Array]:
        if not results:
            return []
        graph = tf.compat.v1.get_default_graph()
        self._is_inner = getattr(graph, "is_control_flow_graph", False)
        codes = saving.encoded(operands) if self._is_inner and saving.is_under_way() else []
        # TF keeps it for good, so it holds nothing but a name.
        tf.RegisterGradient(self._name)(_gradient_of(self._name))
        with graph.gradient_override_map({"IdentityN": self._name}):
            shown = tf.identity_n([*results, *operands, *codes])
        self._original, count = shown[0].op, len(results)
        if not codes:
            return list(shown[:count])
        return saving.handing_back(shown[:count], shown[-len(codes) :], codes)

    def _assertions(self, operands: list[Array]) -> list[Any]:
        if self.maps or self.op.recipe.derivatives or xla.is_compiling():
            return []
        return open_sizes.assertions(self.op.name, self.op.input_specs(), operands)

    def gradient(self, operation: Any, cotangents: Sequence[Array | None]) -> list[Array | None]:
        """`tf.saved_model.save` gives no `operation`, and traces this into a function."""
        start, op = sum(self._inexact), self.op
        end = start + len(op.input_specs())
        inputs = list((operation or self._original).inputs)[start:end]
        wanted = gradients.wanted(inputs, operation)
        seeds, codes = spread(cotangents[:start], self._inexact), cotangents[end:]
        found: Sequence[Array | None]
        if operation is not None:
            applied = _Applied(op, self.maps, inputs, wanted, self._inexact)
            found = gradients.pull_back(applied, seeds, op.kept)
        else:

            def pull() -> Sequence[Array | None]:
                given = saving.operands(inputs, codes) if self._is_inner else inputs
                return _Saved(op, self.maps, given, wanted, self._inexact).vjp(seeds, wanted)

            found = saving.gradients(op.name, pull, cotangents[start:end], wanted)
        return [*[None] * start, *found, *[None] * len(codes)]


def _gradient_of(name: str) -> Any:
    @tf.autograph.experimental.do_not_convert
    def gradient(operation: Any, *cotangents: Array | None) -> list[Array | None]:
        if (node := _nodes.get(name)) is None:
            raise LookupError(
                "crossgrad: the tf.function that traced this call is gone. Keep a reference to it."
            )
        return node.gradient(operation, cotangents)

    return gradient

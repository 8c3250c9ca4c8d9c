"""Puts a finished operation on the caller's tapes and accumulators."""

from __future__ import annotations

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import tensorflow as tf

from ...._protocol import Array
from .. import private
from ..target.linearization import DIFFERENTIABLE

T = TypeVar("T")
Rule: TypeAlias = Callable[[Sequence[Array | None]], Sequence[Array | None]]
"""Maps cotangents to gradients, or tangents to tangents. `None` is zero."""

_NAME = "CrossgradCall"


def watched(tensors: Sequence[Array]) -> list[bool]:
    """Per tensor: whether a tape or an accumulator that is recording now tracks it."""
    if private.gradient_types is None:
        return [tensor.dtype in DIFFERENTIABLE and _is_watched(tensor) for tensor in tensors]
    return [private.gradient_types([tensor]) > 0 for tensor in tensors]


def _is_watched(tensor: Array) -> bool:
    """An accumulator calls a custom gradient at once, and a tape keeps it. Else it dies."""
    if not tf.executing_eagerly():
        return _is_watched_in_graph(tensor)
    called, references = [], []

    @tf.custom_gradient
    def echo(value: Array) -> tuple[Array, Callable[[Array], Array]]:
        def gradient(cotangent: Array) -> Array:
            called.append(True)
            return cotangent

        references.append(weakref.ref(gradient))
        return value, gradient

    _kept = echo(tensor)
    return bool(called) or references[0]() is not None


def _is_watched_in_graph(tensor: Array) -> bool:
    """A graph keeps every custom gradient, so this compares with a constant that nothing tracks."""
    constant = tf.zeros((), tensor.dtype)
    idle = _left_behind(constant)
    if _left_behind(tensor) != idle:
        return True
    # A no would lose a gradient in silence, so it counts only if a tape is seen to show.
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(constant)
        return _left_behind(constant) == idle


def _left_behind(tensor: Array) -> tuple[int, int]:
    """By `exp`: a tape keeps its result, and an accumulator adds operations."""
    operand = tf.identity(tensor)
    operations = operand.graph.version
    result = tf.exp(operand)
    return sys.getrefcount(result), operand.graph.version - operations


def record(outputs: list[Array], inputs: list[Array], pull: Rule, push: Rule) -> list[Array]:
    """Makes `outputs` a function of `inputs`. Returns the tensors to use in their place."""
    if private.record_operation is None:
        publicly = _record_publicly if tf.executing_eagerly() else _trace_publicly
        if len(outputs) == 1:
            return publicly(outputs, inputs, pull)
        usage = _Usage(pull)
        return usage.follow(publicly(outputs, inputs, usage.pull))
    if len(outputs) == 1:
        private.record_operation(
            _NAME, outputs, inputs, lambda seed: pull([seed]), lambda *seeds: push(seeds)
        )
        return outputs

    # A tape makes up zeros for the outputs that a loss does not use, and zero times an infinite
    # derivative is NaN. So each output passes through a step that labels its real cotangents.
    def pull_labelled(*seeds: Any) -> Sequence[Array | None]:
        return pull([seed.cotangent if isinstance(seed, _Used) else None for seed in seeds])

    shown = [tf.raw_ops.Identity(input=output) for output in outputs]
    private.record_operation(_NAME, outputs, inputs, pull_labelled, lambda *seeds: push(seeds))
    for alias, output in zip(shown, outputs):
        private.record_operation(_NAME, [alias], [output], _label, _pass_on)
    return shown


class _Used:
    def __init__(self, cotangent: Array) -> None:
        self.cotangent = cotangent


def _label(cotangent: Array) -> list[_Used]:
    return [_Used(cotangent)]


def _pass_on(tangent: Array) -> list[Array]:
    return [tangent]


class _Usage:
    """Tells real cotangents from made-up zeros, by noting which outputs a backward pass crosses."""

    def __init__(self, pull: Rule) -> None:
        self.rule = pull
        self.crossed: dict[int, set[int]] = {}

    def pull(self, seeds: Sequence[Array | None]) -> Sequence[Array | None]:
        # An accumulator comes here directly, with a seed for every output.
        used = self.crossed.pop(threading.get_ident(), range(len(seeds)))
        return self.rule([seed if n in used else None for n, seed in enumerate(seeds)])

    def follow(self, outputs: list[Array]) -> list[Array]:
        shown = [_noting(self.crossed, n)(output) for n, output in enumerate(outputs)]
        self.crossed.clear()
        return shown


def _noting(crossed: dict[int, set[int]], n: int) -> Callable[[Array], Array]:
    def gradient(cotangent: Array) -> Array:
        crossed.setdefault(threading.get_ident(), set()).add(n)
        return cotangent

    identity: Callable[[Array], Array] = tf.custom_gradient(lambda value: (value, gradient))
    return identity


def _record_publicly(outputs: list[Array], inputs: list[Array], pull: Rule) -> list[Array]:
    """An accumulator gets its tangents by transposing `pull`, which is recorded in turn."""
    pending = [outputs]

    def gradient(*cotangents: Array) -> Sequence[Array | None]:
        return pull(cotangents)

    try:
        shown: list[Array] = tf.custom_gradient(lambda *_: (pending.pop(), gradient))(*inputs)
    except NotImplementedError as error:
        if "vjp=" in str(error):
            error.add_note(
                "Without TensorFlow's private record_operation, a ForwardAccumulator transposes "
                "the reverse pass, and so needs vjp= as well as jvp=."
            )
        raise
    return shown


def _trace_publicly(outputs: list[Array], inputs: list[Array], pull: Rule) -> list[Array]:
    """Serves the tapes inside the graph. Those outside go on to the outputs' own gradient."""
    graph, is_recording = tf.compat.v1.get_default_graph(), True

    def gradient(*cotangents: Array) -> Sequence[Array | None]:
        if is_recording:
            # The accumulator has seen through to the outputs already, and found them constant.
            raise NotImplementedError(
                "crossgrad: a ForwardAccumulator inside a tf.function needs TensorFlow's private "
                "record_operation, which is missing or switched off. Put the accumulator outside "
                "the function."
            )
        is_finished = bool(getattr(graph, "outputs", None))
        if is_finished:
            return [*cotangents, *[None] * len(inputs)]
        return [*[None] * len(outputs), *pull(cotangents)]

    # TF registers a graph's custom gradients for good.
    forward = while_graph_lives(gradient, "crossgrad")
    echo = tf.custom_gradient(lambda *tensors: (list(tensors[: len(outputs)]), forward))
    shown: list[Array] = echo(*outputs, *inputs)
    is_recording = False
    return shown


def keep_with(graph: Any, value: object) -> None:
    """A table with weak keys would keep the graph, since `value` may lead back to it."""
    if not hasattr(graph, "_crossgrad_kept"):
        graph._crossgrad_kept = []
    graph._crossgrad_kept.append(value)


def while_graph_lives(fn: Callable[..., T], name: str) -> Callable[..., T]:
    """A stand-in that holds `fn` weakly, and leaves it to the current graph to keep."""
    keep_with(tf.compat.v1.get_default_graph(), fn)
    reference = weakref.ref(fn)

    def forward(*tensors: Array) -> T:
        alive = reference()
        if alive is None:
            raise RuntimeError(
                f"{name}: the tf.function that traced this call is gone. Keep a reference to it."
            )
        return alive(*tensors)

    return forward


@contextlib.contextmanager
def unrecorded(tensors: list[Array], is_call: bool) -> Iterator[list[Array]]:
    """Stand-ins for `tensors`, whose use in the block no tape or accumulator notices."""
    if private.is_stopped is None:
        # `tape.jacobian` copies a derivative into a loop, whose operands an outer tape must see.
        yield [_hidden(t) if is_call and t.dtype in DIFFERENTIABLE else t for t in tensors]
        return
    stopped = private.is_stopped()
    private.stop_recording()
    try:
        yield tensors
    finally:
        if not stopped:
            private.restart_recording()


def _hidden(tensor: Array) -> Array:
    if tf.executing_eagerly():
        return tf.stop_gradient(tensor)
    # Unlike a tensor under `stop_gradient`, this one stays connected in the graph.
    graph = tf.compat.v1.get_default_graph()
    with tf.init_scope(), graph.as_default():
        return tf.identity(tensor)

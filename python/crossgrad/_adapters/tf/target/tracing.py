"""What the target learns from tracing a body, and the functions that it builds from a trace."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from ...._protocol import Array, FlatFunction, Mask
from ...._runtime import footprint
from ..arrays import as_tensor
from ..tapes import this_thread

if TYPE_CHECKING:
    from ...._core import Body

_CONTROL_FLOW = frozenset(
    prefix + kind for prefix in ("", "Stateless") for kind in ("While", "If", "Case")
)
_CALLS = _CONTROL_FLOW | {"PartitionedCall", "StatefulPartitionedCall"}
_READS = ("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape")
_ROWS_INDEPENDENT = _CALLS | {
    *_READS,
    *("RandomUniform", "RandomUniformInt", "RandomStandardNormal", "TruncatedNormal"),
    *("Assert", "CheckNumerics"),
}
"""Stateful operations that `vectorized_map` runs as a loop over the rows would."""

_ROWS_WORTH_A_TRACE = 64
_KEPT_BATCH_SHAPES = 8


def trace(fn: FlatFunction, signature: Sequence[Any]) -> Any:
    """The concrete function of `fn` for these `tf.TensorSpec`s."""

    def flat(*inputs: Array) -> list[Array]:
        before, this_thread.tracing = this_thread.tracing, True
        try:
            return [as_tensor(output) for output in fn(*inputs)]
        finally:
            this_thread.tracing = before

    return tf.function(flat, autograph=False).get_concrete_function(*signature)


def note_effects(traced: Any) -> None:
    """Reports what a traced body would do besides returning its result."""
    for node in _nodes(traced):
        if is_draw(node.op):
            note_draw()
        elif node.op in ("PrintV2", "EagerPyFunc", "PyFunc"):
            footprint.note_write(node.op)
    for outside, inside in traced.graph.captures:
        if inside.dtype == tf.resource and is_written(inside):
            footprint.note_write(id(outside))


def note_draw() -> None:
    footprint.note_draw()
    # A kernel keeps its own count of draws, which no ticket holds.
    footprint.note_write("random kernels")


def is_draw(kind: str) -> bool:
    is_random = kind.startswith(("Random", "Rng")) or kind.endswith(("Multinomial", "Normal"))
    return is_random and not kind.startswith("Stateless")


def is_written(handle: Array) -> bool:
    """Whether a graph may write to a variable. TF marks the operations that only read theirs."""

    def only_reads(operation: Any) -> bool:
        marks = operation.node_def.attr.get("_read_only_resource_inputs")
        places = {n for n, operand in enumerate(operation.inputs) if operand is handle}
        return operation.type in _READS or (marks is not None and places <= set(marks.list.i))

    return not all(map(only_reads, handle.consumers()))


def tapeable(body: Body, inputs: Sequence[Array]) -> FlatFunction:
    """`body`, or its twin without XLA if it is compiled and has control flow.

    TF cannot hand the residuals of a loop or a cond from one XLA program to another. The
    alternative, a tape inside the program, would run the body again for each derivative.
    """
    # The check of a fused body calls it through a second wrapper.
    if (inner := getattr(body.function, "_crossgrad_body", None)) is not None:
        twin = tapeable(inner, inputs)
        return body if twin is inner else body.with_function(twin)
    if body.plan.get("compiled") is False or not _is_tf_function(body):
        return body
    levels = body.levels
    rows = [_row_spec(x, sum(level[n] for level in levels)) for n, x in enumerate(inputs)]
    concrete = _concrete_function(body, rows)
    attributes = concrete.function_def.attr if "compiled" not in body.plan else None
    if attributes is not None:
        body.plan["compiled"] = "_XlaMustCompile" in attributes and attributes["_XlaMustCompile"].b
    if not body.plan["compiled"]:
        return body
    branches = body.plan.setdefault("branches", weakref.WeakKeyDictionary())
    if concrete not in branches:
        branches[concrete] = any(node.op in _CONTROL_FLOW for node in _nodes(concrete))
    if not branches[concrete]:
        return body
    if "twin" not in body.plan:
        function: Any = body.function
        body.plan["twin"] = tf.function(function.python_function, function.input_signature)
    return body.with_function(body.plan["twin"])


def is_worth_tracing(fn: FlatFunction, mapped: Mask, body: Body, inputs: Sequence[Array]) -> bool:
    """A function that must be traced anew for each batch is looped over a few rows."""
    rows = next(x.shape[0] for x, flag in zip(inputs, mapped) if flag)
    is_kept = fn is body and not body.levels and _is_tf_function(body)
    return is_kept or not 0 < rows < _ROWS_WORTH_A_TRACE or not tf.executing_eagerly()


def over_rows(fn: FlatFunction, mapped: Mask, body: Body, inputs: Sequence[Array]) -> list[Array]:
    """`fn` over the first axis of its `mapped` inputs. Raises where only a loop is right."""
    row_specs = [_row_spec(x, flag) for x, flag in zip(inputs, mapped)]
    specs = [_row_spec(x, 0) for x in inputs]
    if fn is body and not body.levels and _is_tf_function(body):
        by_trace = body.plan.setdefault("vectorized", weakref.WeakKeyDictionary())
        kept = by_trace.setdefault(_concrete_function(body, row_specs), {})
        key = (tuple(mapped), *specs)
        if key not in kept:
            if len(kept) == _KEPT_BATCH_SHAPES:
                kept.clear()
            kept[key] = _vectorized(trace(fn, row_specs), mapped, specs), body.result
        vectorized, body.result = kept[key]
        return list(vectorized(*inputs))

    batch = [x for x, flag in zip(inputs, mapped) if flag]

    def row(*entries: Array) -> list[Array]:
        # A derivative knows its primals by their identity, so they cannot become arguments.
        given = iter(entries)
        return fn(*(next(given) if flag else x for x, flag in zip(inputs, mapped)))

    if fn is not body and tf.executing_eagerly():
        # A derivative checks itself only where it has values.
        row(*(x[0] for x in batch))
    traced = trace(row, [_row_spec(x, 1) for x in batch])
    return list(_vectorized(traced, [True] * len(batch), [_row_spec(x, 0) for x in batch])(*batch))


def _vectorized(row: Any, mapped: Mask, specs: Sequence[Any]) -> Any:
    for node in _nodes(row):
        # `vectorized_map` drops custom gradients, and reorders reads and writes of state.
        is_custom = "_gradient_op_type" in node.attr and node.op not in _CALLS
        is_stateful = row.graph.op_def_for_type(node.op).is_stateful
        if is_custom or (is_stateful and node.op not in _ROWS_INDEPENDENT):
            raise NotImplementedError(f"tf.vectorized_map would change the meaning of {node.name}")

    def batched(*inputs: Array) -> list[Array]:
        def one(entries: list[Array]) -> Any:
            given = iter(entries)
            return row(*(next(given) if flag else x for x, flag in zip(inputs, mapped)))

        batch = [x for x, flag in zip(inputs, mapped) if flag]
        return list(
            tf.vectorized_map(tf.autograph.experimental.do_not_convert(one), batch, warn=False)
        )

    return trace(batched, specs)


def _is_tf_function(body: Body) -> bool:
    is_function = isinstance(body.function, tf.types.experimental.PolymorphicFunction)
    return is_function and not tf.config.functions_run_eagerly()


def _concrete_function(body: Body, specs: Sequence[Any]) -> Any:
    args, kwargs = body.arguments(specs)
    function: Any = body.function
    return function.get_concrete_function(*args, **kwargs)


def _row_spec(tensor: Array, axes: int) -> Any:
    return tf.TensorSpec(tensor.shape[axes:], tensor.dtype)


def _nodes(concrete: Any) -> Iterator[Any]:
    definition = concrete.graph.as_graph_def()
    yield from definition.node
    for function in definition.library.function:
        yield from function.node_def

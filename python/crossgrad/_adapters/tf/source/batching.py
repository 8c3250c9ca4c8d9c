"""Batches a site under `tf.vectorized_map` and `tape.jacobian`: one run serves all rows."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ...._protocol import Array
from .. import private
from . import fused, graph
from .results import Result


def register() -> None:
    """Without these converters TF loops over the rows."""
    if private.vectorizers is not None:
        for kind in graph.IDENTIFYING_ATTRIBUTES:
            private.vectorizers.setdefault(kind, _convert)


def _convert(batch: Any) -> list[Any]:
    if (node := fused.Node.find(batch.op)) is not None:
        return _convert_fused(batch, node)
    emitted = graph.Emitted.find(batch.op)
    if emitted is None:
        raise private.not_vectorized("there is no registered converter for this op.")
    if batch.op.graph is tf.compat.v1.get_default_graph():
        # TF keeps the operation that it traced for one row, and would run it for its effects.
        emitted.retire(batch.op)

    hidden, op = emitted.hidden, emitted.op
    operands = batch.inputs[emitted.start : emitted.arity]
    inputs, mapped = [operand.t for operand in operands], [x.is_stacked for x in operands]
    templates = batch.inputs[emitted.arity + emitted.role.get("chained", 0) :]
    results = _row_results(batch, templates, emitted.compiled)
    axes: list[Any] = [None] * len(results)
    if not hidden:
        results.pop()
    if any(mapped):
        if emitted.call is not None:
            op = op.tracking(emitted.call.op.active)
        op, input_axes, result_axes = op.batched(mapped)
        rows = batch.pfor.loop_len_vector
        inputs = [_batch(*entry, rows) for entry in zip(inputs, mapped, input_axes)]
        axes = result_axes or [0] * len(results)
        results = [_with_rows(result, axis, rows) for result, axis in zip(results, axes)]

    if hidden:
        outputs, keys = _residuals(batch, emitted).emit(op, inputs, results), []
    else:
        replacement = graph.Emitted(op, None, 0, emitted.compiled, **emitted.role)
        emitted.replacements.append(replacement)
        tickets = [ticket.t for ticket in batch.inputs[: emitted.start]]
        outputs, key = replacement.emit_call(inputs, results, tickets)
        keys = [private.vectorized(key, False)]
    return [
        private.vectorized(_move(output, axis or 0, 0), axis is not None)
        for output, axis in zip(outputs, axes)
    ] + keys


def _convert_fused(batch: Any, node: fused.Node) -> list[Any]:
    mapped = tuple(operand.is_stacked for operand in batch.inputs)
    maps = (mapped, *node.maps) if any(mapped) else node.maps
    outputs = fused.bind(node.op, [operand.t for operand in batch.inputs], maps)
    return [private.vectorized(output, any(mapped)) for output in outputs]


def _residuals(batch: Any, emitted: graph.Emitted) -> graph.KeyedResiduals:
    key, *witnesses = batch.inputs[: emitted.hidden]
    if key.is_stacked:
        raise NotImplementedError(
            f"{emitted.op.name}: its derivative cannot be vectorized inside a loop or a cond whose "
            "condition differs between rows. Use tf.map_fn, or experimental_use_pfor=False."
        )
    return graph.KeyedResiduals(key.t, [witness.t for witness in witnesses], emitted.call)


def _row_results(batch: Any, templates: list[Any], compiled: bool) -> list[Result]:
    """The results for one row. Under XLA, the templates hold their unknown dimensions."""
    unread = iter(templates)

    def result(output: Array) -> Result:
        if output.shape.is_fully_defined():
            return Result(
                output.dtype, output.shape, lambda: tf.constant([*output.shape], tf.int32)
            )
        if not compiled:
            return Result(output.dtype, output.shape)
        template = next(unread)
        start = 1 + template.is_stacked
        return Result(output.dtype, output.shape, lambda: tf.shape(template.t)[start:])

    return [result(output) for output in batch.outputs]


def _with_rows(result: Result, axis: int, rows: Array) -> Result:
    row_dimensions, count = result.dimensions, tf.get_static_value(rows)
    if result.shape.rank is None:
        return result

    def dimensions() -> Array:
        assert row_dimensions is not None
        sizes = row_dimensions()
        return tf.concat([sizes[:axis], tf.cast(rows, tf.int32), sizes[axis:]], 0)

    shape = [*result.shape[:axis], None if count is None else int(count[0]), *result.shape[axis:]]
    return Result(result.dtype, tf.TensorShape(shape), row_dimensions and dimensions)


def _batch(tensor: Array, stacked: bool, axis: int | None, rows: Array) -> Array:
    """`tensor` with its rows along `axis`, repeated if it has none."""
    if axis is None:
        return tensor
    if not stacked:
        tensor = tf.broadcast_to(tensor, tf.concat([tf.cast(rows, tf.int32), tf.shape(tensor)], 0))
    return _move(tensor, 0, axis)


def _move(tensor: Array, source: int, destination: int) -> Array:
    if source == destination:
        return tensor
    order = [axis for axis in range(tensor.shape.rank) if axis != source]
    order.insert(destination, source)
    return tf.transpose(tensor, order)

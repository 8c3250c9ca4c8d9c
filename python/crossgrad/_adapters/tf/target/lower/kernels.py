"""Runs one node, puts it into another graph, or has TensorFlow's XLA bridge translate it."""

from __future__ import annotations

import functools
import inspect
import re
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ....._protocol import Array, FlatFunction
from .graphs import Node


def emit(node: Node, inputs: Sequence[Array]) -> list[Array]:
    return create(node.op, inputs, node.attributes)


def create(op: str, inputs: Sequence[Array], attributes: dict[str, Any]) -> list[Array]:
    tensors = [tf.convert_to_tensor(x) for x in inputs]
    return list(tf.compat.v1.get_default_graph().create_op(op, tensors, attrs=attributes).outputs)


def updated(array: Array, part: Array, starts: Sequence[Array]) -> Array:
    """`array` with `part` from `starts` on. No public operation says so without a scatter."""
    types = {"T": array.dtype, "Tindices": tf.int32}
    attributes = {k: tf.compat.v1.AttrValue(type=t.as_datatype_enum) for k, t in types.items()}
    starts = tf.stack([tf.cast(start, tf.int32) for start in starts])
    return create("XlaDynamicUpdateSlice", [array, part, starts], attributes)[0]


def left_to_jax(node: Node, x: Array, shapes: Sequence[Sequence[int]]) -> list[Array]:
    """A custom call of the operation's own name, for which the lowering has a rule."""
    value = tf.compat.v1.AttrValue
    results = [dtype.as_datatype_enum for dtype in node.dtypes[: len(shapes)]]
    attributes = {
        "call_target_name": value(s=node.op.encode()),
        "backend_config": value(s=b""),
        "has_side_effect": value(b=False),
        "operand_dtypes": value(list={"type": [tf.as_dtype(x.dtype).as_datatype_enum]}),
        "result_dtypes": value(list={"type": results}),
        "result_shapes": value(list={"shape": [tf.TensorShape(s).as_proto() for s in shapes]}),
    }
    return create("XlaCustomCallV2", [x], attributes)


def execute(node: Node, inputs: Sequence[Array]) -> list[Array]:
    if not hasattr(tf.raw_ops, node.op):
        return execute_in_graph(node, inputs, node.op.startswith("Xla"))
    remaining, names = list(map(tf.convert_to_tensor, inputs)), _parameters(node.op)
    arguments = {name: node[name] for name in names if name in node.attributes}
    for name, argument in zip(names, node.schema.input_arg):
        taken = [remaining.pop(0) for _ in node.dtypes_of(argument)]
        arguments[name] = taken if argument.number_attr or argument.type_list_attr else taken[0]
    results = getattr(tf.raw_ops, node.op)(**arguments)
    return list(tf.nest.flatten(results)) if node.dtypes else []


def execute_in_graph(node: Node, inputs: Sequence[Array], with_xla: bool) -> list[Array]:
    function = tf.function(lambda *x: emit(node, x), jit_compile=with_xla, autograph=False)
    return list(function.get_concrete_function(*inputs)(*inputs))


@functools.cache
def _parameters(op: str) -> list[str]:
    return list(inspect.signature(getattr(tf.raw_ops, op)).parameters)


def translated(function: FlatFunction, specs: Sequence[Any], stage: str) -> Any:
    """It raises `ValueError` for what the bridge cannot translate."""
    compiled = tf.function(lambda *x: function(*x), jit_compile=True, autograph=False)
    with tf.init_scope():
        with tf.device("CPU:0"):
            host = tf.identity(0.0).device
        generate = compiled.experimental_get_compiler_ir(*specs)
        # Without a name, TF finds a device by a random draw, which the user would miss.
        with warnings.catch_warnings(action="ignore"):
            return generate(stage, device_name=host)


def static_shapes(node: Node, inputs: Sequence[Array]) -> list[list[int]] | None:
    """XLA knows some shapes that TF's own inference does not. `None` if data decides one."""

    def alone(*arrays: Array) -> list[Array]:
        given = iter(arrays)
        return emit(node, [x if isinstance(x, np.ndarray) else next(given) for x in inputs])

    specs = [tf.TensorSpec(x.shape, x.dtype) for x in inputs if not isinstance(x, np.ndarray)]
    try:
        text = translated(alone, specs, "stablehlo")
    except ValueError:
        return None
    results = re.findall(r"func @main\(.*\) -> (.*)", text)[0]
    shapes = re.findall(r"tensor<((?:[\d?]+x)*)", results)
    return None if "?" in "".join(shapes) else [list(map(int, s.split("x")[:-1])) for s in shapes]

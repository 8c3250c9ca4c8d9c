"""Traces a TF body on unknown dimensions."""

from __future__ import annotations

import tensorflow as tf

from ...._core import Body
from ...._protocol import Symbolic, SymbolicShape
from . import tracing


def infer(body: Body, inputs: Symbolic) -> list[SymbolicShape]:
    signature = [
        tf.TensorSpec([None if isinstance(size, str) else size for size in shape], dtype)
        for shape, dtype in inputs.types
    ]
    return [tuple(out.shape.as_list()) for out in tracing.trace(body, signature).structured_outputs]

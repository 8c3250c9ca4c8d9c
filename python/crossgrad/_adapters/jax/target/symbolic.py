"""Traces a JAX body on symbolic sizes."""

from __future__ import annotations

import jax
from jax import export

from ...._core import Body
from ...._protocol import Symbolic, SymbolicShape


def infer(body: Body, inputs: Symbolic) -> list[SymbolicShape]:
    sizes = dict(zip(inputs.hints, export.symbolic_shape(", ".join(inputs.hints))))
    structs = [
        jax.ShapeDtypeStruct([sizes[d] if isinstance(d, str) else d for d in shape], dtype)
        for shape, dtype in inputs.types
    ]
    outputs = jax.eval_shape(lambda *traced: body(*traced), *structs)
    return [tuple(map(_dimension, out.shape)) for out in outputs]


def _dimension(size: object) -> int | str:
    return size if isinstance(size, int) else str(size).replace("^", "**")

"""A callback's result at symbolic sizes, with which Keras infers shapes. It cannot be exported."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import jax

from ...._core import Op
from ...._runtime.sizes.static import OpenCall

_numbers = itertools.count()


def results(op: Op, avals: Sequence[Any], device: int | None) -> list[Any]:
    known = [[size if isinstance(size, int) else None for size in aval.shape] for aval in avals]
    call = OpenCall(op, [(shape, aval.dtype.name) for shape, aval in zip(known, avals)], device)
    sizes = [avals[n].shape[axis] for n, axis in call.places]

    def unknown() -> Any:
        return jax.export.symbolic_shape(f"unknown{next(_numbers)}", scope=sizes[0].scope)[0]

    shapes = call.shapes_in(sizes, unknown)
    return [jax.ShapeDtypeStruct(shape, dtype) for shape, (_, dtype) in zip(shapes, call.results)]

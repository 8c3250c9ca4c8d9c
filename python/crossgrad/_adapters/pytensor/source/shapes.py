"""The types of a call's results. A graph needs their ranks and dtypes, but may lack its sizes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import pytensor
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.graph import Constant, ancestors

from ...._core import Op, Spec
from ...._protocol import Array
from .operations import Operation, loosened

_ANY_SIZE = 3


def result_types(op: Op, inputs: Sequence[Array]) -> list[Any]:
    is_open = any(None in x.type.shape for x in inputs)
    specs = _infer(op, inputs, list(map(_present_shape, inputs)))
    types = [pt.TensorType(spec.dtype, spec.shape) for spec in specs]
    return loosened(types) if is_open else types


def _present_shape(variable: Array) -> tuple[int | None, ...]:
    """Its shape for the present values of shared variables, as a PyMC model's dimensions are."""
    static: tuple[int | None, ...] = variable.type.shape
    if None not in static or not all(map(_can_evaluate, ancestors([variable]))):
        return static
    try:
        mode = pytensor.compile.Mode("py", "fast_run")
        shape = pytensor.function([], variable.shape, mode=mode)()
    except Exception:
        return static
    return tuple(map(int, shape))


def _can_evaluate(variable: Array) -> bool:
    if variable.owner is None:
        is_updated = getattr(variable, "default_update", None) is not None
        return isinstance(variable, Constant | SharedVariable) and not is_updated
    return not isinstance(variable.owner.op, Operation)


def _infer(op: Op, inputs: Sequence[Array], shapes: Sequence[Sequence[int | None]]) -> list[Spec]:
    """Unknown sizes are taken to be equal: to one of the known sizes, if the body accepts that."""

    def at(size: int) -> list[Spec]:
        filled = ([size if n is None else n for n in shape] for shape in shapes)
        return op.infer([Spec(shape, x.type.dtype) for shape, x in zip(filled, inputs)])

    unknown = [path for path, shape in zip(op.paths(), shapes) if None in shape]
    if not unknown:
        return at(_ANY_SIZE)
    known = (n for shape in shapes for n in shape if n is not None and n > 1)
    errors = []
    for size in dict.fromkeys([*known, _ANY_SIZE]):
        try:
            return at(size)
        except Exception as error:
            errors.append(error)
    errors[0].add_note(
        f"{op.name}: the graph does not know the shape of {unknown[0]}, so it was guessed. Give "
        "the variable a shape, as pt.specify_shape does, or declare the result with out=."
    )
    raise errors[0]

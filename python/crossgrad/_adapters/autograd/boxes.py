"""Small differentiable steps on values that may be in boxes."""

from __future__ import annotations

from collections.abc import Callable

import autograd.numpy as anp
import numpy as np
from autograd.extend import Box, defjvp, defvjp, notrace_primitive, primitive

from ..._protocol import Array


def is_box(value: object) -> bool:
    # `autograd.isinstance` would look inside.
    return issubclass(type(value), Box)


@notrace_primitive
def values_of(array: Array) -> Array:
    """The NumPy array inside any number of boxes."""
    return np.asanyarray(array)


@primitive
def restated(array: Array, change: Callable[[Array], Array]) -> Array:
    """`change(array)`, which must be the same numbers in another form."""
    return change(array)


defvjp(restated, lambda *_: lambda cotangent: cotangent)
defjvp(restated, lambda tangent, *_: tangent)


def typed_like(derivative: Array, primal: Array) -> Array:
    """autograd lets a derivative be a number, or have a wider dtype than its primal."""
    dtype = values_of(primal).dtype
    return restated(derivative, lambda values: np.asarray(values, dtype))


def conjugated(derivative: Array | None) -> Array | None:
    """autograd's VJP is a plain transpose, and the runtime's is the adjoint."""
    is_complex = derivative is not None and values_of(derivative).dtype.kind == "c"
    return typed_like(anp.conj(derivative), derivative) if is_complex else derivative

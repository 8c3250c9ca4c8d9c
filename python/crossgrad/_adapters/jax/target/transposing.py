"""Transposes a linear function, in time that grows as the number of its inputs does.

`jax.linear_transpose` looks each input up in the list of them all. So it is given just one, from
which a primitive makes the others, and whose transpose rule hands their cotangents out.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad

from ...._protocol import Array, FlatFunction

_ONLY_INPUT = np.zeros((), np.float32)


class _Inputs:
    def __init__(self, shapes: Sequence[Any]) -> None:
        self.avals = list(map(jax.typeof, shapes))
        self.cotangents: Sequence[Any] | None = None

    def take(self) -> list[Array]:
        """The rule does not run if no output depends on an input."""
        found, self.cotangents = self.cotangents, None
        return [ad.instantiate_zeros(c) for c in found or map(ad.Zero, self.avals)]


def _hand_out(cotangents: Sequence[Any], _: object, inputs: _Inputs) -> list[Any]:
    inputs.cotangents = cotangents
    return [_ONLY_INPUT]


_inputs_p = Primitive("crossgrad_inputs")
_inputs_p.multiple_results = True
_inputs_p.def_abstract_eval(lambda _, inputs: inputs.avals)
ad.primitive_transposes[_inputs_p] = _hand_out


def transpose(linear: FlatFunction, shapes: Sequence[Any]) -> Callable[[list[Array]], list[Array]]:
    """What `jax.linear_transpose(linear, *shapes)` gives, for one thread."""
    inputs = _Inputs(shapes)
    transposed = jax.linear_transpose(
        lambda only: linear(*_inputs_p.bind(only, inputs=inputs)), _ONLY_INPUT
    )

    def apply(cotangents: list[Array]) -> list[Array]:
        transposed(cotangents)
        return inputs.take()

    return apply

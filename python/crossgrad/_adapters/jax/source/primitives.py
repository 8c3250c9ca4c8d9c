"""The two primitives that stand for a wrapped call in a JAX program.

`call_p` runs the body. Once it is differentiated it also returns a key to its residuals.
`derivative_p` is any derivative of it, and takes that key, the call's results, and its own inputs.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.extend.core
from jax.extend.core import Primitive, jaxprs_in_params

from ...._core import Op
from ...._protocol import Array

call_p = Primitive("crossgrad_call")
derivative_p = Primitive("crossgrad_derivative")
call_p.multiple_results = derivative_p.multiple_results = True

HANDLER = "crossgrad"
SITE_ATTRIBUTE = "crossgrad.site"
"""Marks an operation of a lowered program that holds a call of the handler."""
(TOKEN,) = jax.make_jaxpr(jax.lax.create_token)().out_avals


class Role(NamedTuple):
    """What a call takes and returns, besides the body's own arrays."""

    keyed: bool = False
    """After its results it returns a key."""

    records: bool = False
    """Last of all it returns a ticket, by which a checkpoint can repeat this run."""

    replays: bool = False
    """It takes such a ticket first, and repeats that run without its effects."""

    @property
    def extras(self) -> int:
        return self.keyed + self.records

    def with_key(self) -> Role:
        return Role(True, self.records, self.replays)

    def split(self, results: Sequence[Array]) -> tuple[Sequence[Array], Array, Sequence[Array]]:
        """Of a call `with_key`: the body's results, the key, and the extras of this role."""
        count = len(results) - 1 - self.records
        return results[:count], results[count], results[count + (not self.keyed) :]


PLAIN = Role()


def inner_equations(equation: Any) -> Iterator[Any]:
    return (inner for jaxpr in jaxprs_in_params(equation.params) for inner in jaxpr.eqns)


def calls_in(equation: Any) -> Iterator[tuple[Op, Role]]:
    """The calls that an equation makes, at any depth."""
    pending, seen = [equation], set()
    while pending:
        equation = pending.pop()
        if equation.primitive is call_p:
            yield equation.params["op"], equation.params["role"]
        for jaxpr in jaxprs_in_params(equation.params):
            if id(jaxpr) not in seen:
                seen.add(id(jaxpr))
                pending += jaxpr.eqns


def closed(jaxpr: Any) -> Any:
    """A jaxpr without constants, in the form that `jaxpr_as_fun` takes in any version."""
    return jaxpr if hasattr(jaxpr, "consts") else jax.extend.core.ClosedJaxpr(jaxpr, ())

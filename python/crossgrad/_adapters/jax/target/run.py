"""Takes derivatives of any order from one run of a JAX body."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp

from ...._core import Body
from ...._protocol import Array, Calculus, Derivatives, FlatFunction, Linearization, Mask
from ...._runtime.second_runs import Sandbox, check_rerun
from ...._runtime.tickets import Ticket
from .. import private
from ..arrays import adjoint, is_inexact
from .transposing import transpose


def linearize(fn: FlatFunction, inputs: Sequence[Array], active: Mask) -> tuple[list[Array], Any]:
    """The outputs, and the linear map from the active inputs' tangents to the inexact outputs'."""

    def of_active(*chosen: Array) -> tuple[list[Array], list[Array]]:
        given = iter(chosen)
        outputs = fn(*(next(given) if flag else x for x, flag in zip(inputs, active, strict=True)))
        return [output for output in outputs if is_inexact(output)], outputs

    chosen = [x for x, flag in zip(inputs, active, strict=True) if flag]
    _, slope, outputs = jax.linearize(of_active, *chosen, has_aux=True)
    return outputs, slope


class Linear:
    """Applies or transposes a result of `linearize`, which both modes can then share."""

    def __init__(self, inputs: Sequence[Array], outputs: Sequence[Array], active: Mask) -> None:
        self.inputs = [_shape(x) if flag else None for x, flag in zip(inputs, active, strict=True)]
        self.outputs = [_shape(y) if is_inexact(y) else None for y in outputs]

    def vjp(self, slope: Any, cotangents: Derivatives) -> Derivatives:
        seeds = [c for c, y in zip(cotangents, self.outputs, strict=True) if y is not None]

        # Zeros for an unused output would turn its infinite slope into NaN.
        def seeded(*tangents: Array) -> list[Array]:
            return [t for t, c in zip(slope(*tangents), seeds, strict=True) if c is not None]

        transposed = transpose(seeded, [x for x in self.inputs if x is not None])
        gradients = transposed([adjoint(c) for c in seeds if c is not None])
        return _spread([adjoint(gradient) for gradient in gradients], self.inputs)

    def jvp(self, slope: Any, tangents: Derivatives) -> Derivatives:
        dense = _dense(tangents, self.inputs)
        try:
            # Lowering is where a `custom_vjp` refuses forward mode.
            if any(isinstance(x, jax.core.Tracer) for x in (*dense, *jax.tree.leaves(slope))):
                _reject_custom_vjp(jax.make_jaxpr(slope)(*dense).jaxpr)
            return _spread(slope(*dense), self.outputs)
        except TypeError as error:
            if "custom_vjp" not in str(error):
                raise
        # Its rule is linear in the cotangent, so the rule's own transpose is the JVP.
        zeros = _dense([None] * len(self.outputs), self.outputs)
        _, transposed = jax.vjp(transpose(slope, dense), zeros)
        return _spread(transposed(dense)[0], self.outputs)


def _reject_custom_vjp(jaxpr: Any) -> None:
    if any(equation.primitive in private.custom_vjp_primitives() for equation in jaxpr.eqns):
        raise TypeError("custom_vjp")
    for inner in jax.extend.core.subjaxprs(jaxpr):
        _reject_custom_vjp(inner)


def _shape(array: Array) -> Any:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def _dense(derivatives: Derivatives, shapes: Sequence[Any]) -> list[Array]:
    return [
        jnp.zeros(shape.shape, shape.dtype) if derivative is None else derivative
        for derivative, shape in zip(derivatives, shapes, strict=True)
        if shape is not None
    ]


def _spread(derivatives: Sequence[Array], shapes: Sequence[Any]) -> Derivatives:
    given = iter(derivatives)
    return [None if shape is None else next(given) for shape in shapes]


class JaxRun(Linearization):
    """`linear` is a `Linear` or a compiled pass, and `slope` is the residuals that it applies."""

    selective = False

    def __init__(
        self,
        body: Body,
        inputs: list[Array],
        outputs: list[Array],
        linear: Any,
        slope: Any,
        ticket: Ticket | None,
    ) -> None:
        self.body = body
        self.inputs = inputs
        self.outputs = outputs
        self.linear = linear
        self.slope = slope
        self.ticket = ticket
        self.differentiable = [True] * len(outputs)

    def vjp(self, cotangents: Derivatives, wrt: Mask) -> Derivatives:
        gradients: Derivatives = self.linear.vjp(self.slope, cotangents)
        return gradients

    def jvp(self, tangents: Derivatives) -> Derivatives:
        results: Derivatives = self.linear.jvp(self.slope, tangents)
        return results

    def calculus(self) -> Calculus:
        return _Calculus(self)

    def nbytes(self) -> int:
        given = set(map(id, self.inputs))
        residuals = jax.tree.leaves(self.slope)
        return sum(getattr(r, "nbytes", 0) for r in residuals if id(r) not in given)


class _Calculus(Calculus):
    """JAX keeps no graph of how its residuals were made, so the body is traced again."""

    def __init__(self, run: JaxRun) -> None:
        self.run = run
        self.primals = run.inputs

    def function(self, *primals: Array) -> list[Array]:
        run = self.run
        with Sandbox(run.ticket, roots=run.body.roots):
            outputs = run.body(*primals)
        values = [_value(output) for output in outputs]
        if all(value is not None for value in values):
            check_rerun(run.body, run.outputs, values, "a higher derivative")
        return outputs

    def vjp(
        self, fn: FlatFunction, inputs: Sequence[Array], cotangents: Derivatives, wrt: Mask
    ) -> Derivatives:
        return once(Linear.vjp, fn, inputs, wrt, cotangents)

    def jvp(self, fn: FlatFunction, inputs: Sequence[Array], tangents: Derivatives) -> Derivatives:
        return once(Linear.jvp, fn, inputs, [t is not None for t in tangents], tangents)


def once(
    derivative: Callable[..., Derivatives],
    fn: FlatFunction,
    inputs: Sequence[Array],
    active: Mask,
    seeds: Derivatives,
) -> Derivatives:
    outputs, slope = linearize(fn, inputs, active)
    return derivative(Linear(inputs, outputs, active), slope, seeds)


def _value(array: Array) -> Array | None:
    return array.to_concrete_value() if isinstance(array, jax.core.Tracer) else array

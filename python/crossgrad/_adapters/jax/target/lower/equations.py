"""Reads a jaxpr as a flat program."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.extend.core
import numpy as np

from ....._protocol import Array
from ....._protocol.fusion import Program, Step, Value
from ....._runtime.fusion import blame, sizes

# These only call a jaxpr. Their derivative rules have been applied by the time that one is read.
_CALLS = {"jit", "pjit", "closed_call", "core_call", "custom_jvp_call", "custom_vjp_call"}
_CALLS |= {"checkpoint", "remat", "remat2"}


@dataclasses.dataclass(frozen=True)
class Equation:
    primitive: Any
    items: tuple[tuple[str, Any], ...]
    has_own_slope: bool = dataclasses.field(default=False, compare=False)
    """Whether it is part of a function with a custom derivative."""

    @property
    def params(self) -> dict[str, Any]:
        return dict(self.items)

    def __str__(self) -> str:
        return str(self.primitive.name)

    def bind(self, step: Step, arrays: list[Array]) -> list[Array]:
        typed = (_typed(array, value.layout) for array, value in zip(arrays, step.args))
        results = self.primitive.bind(*typed, **self.params)
        return list(map(_plain, results if self.primitive.multiple_results else [results]))


def program_of(jaxpr: Any, line: str = "") -> Program:
    """`line` stands in for the lines of the equations."""
    consts, jaxpr = getattr(jaxpr, "consts", []), getattr(jaxpr, "jaxpr", jaxpr)
    program = Program([_value(var.aval) for var in jaxpr.invars], {}, [], [])
    program.outputs = _inline(program, jaxpr, consts, program.inputs, line)
    return program


def _inline(
    program: Program, jaxpr: Any, consts: Any, inputs: list[Value], line: str
) -> list[Value]:
    def constant(aval: Any, array: Any) -> Value:
        if isinstance(array, jax.Ref):
            cause = "it closes over a mutable array, which would become a constant"
            raise blame.refusal(cause, line, "use crossgrad.wrap_module")
        plain = _plain(array) if _is_key(aval) else np.asarray(array, aval.dtype)
        program.constants[value := _value(aval)] = np.asarray(plain)
        return value

    def read(atom: Any) -> Value:
        is_literal = isinstance(atom, jax.extend.core.Literal)
        return constant(atom.aval, atom.val) if is_literal else values[atom]

    values = dict(zip(jaxpr.invars, inputs, strict=True))
    values |= {var: constant(var.aval, array) for var, array in zip(jaxpr.constvars, consts)}
    for equation in jaxpr.eqns:
        operands, own = list(map(read, equation.invars)), line or _line(equation)
        if equation.primitive.name in _CALLS:
            inner = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
            parts = getattr(inner, "jaxpr", inner), getattr(inner, "consts", [])
            results = _inline(program, *parts, operands, line)
        elif equation.effects:
            cause = f"{equation.primitive.name} has an effect, and needs Python on each step"
            raise blame.refusal(cause, own)
        else:
            results = [_value(var.aval) for var in equation.outvars]
            operator = Equation(equation.primitive, tuple(equation.params.items()))
            program.steps.append(Step(operator, tuple(operands), {}, results, own))
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _line(equation: Any) -> str:
    frames = getattr(equation.source_info.traceback, "frames", ())
    return blame.line_in_files((f.file_name, f.line_num, f.function_name) for f in frames)


def _is_key(array: Any) -> bool:
    return bool(jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key))


def _value(aval: Any) -> Value:
    plain = jax.eval_shape(jax.random.key_data, aval) if _is_key(aval) else aval
    return Value(
        sizes.spec_of(plain.shape, "bool" if plain.dtype == jax.dtypes.float0 else plain.dtype),
        aval,
    )


def _plain(array: Array) -> Array:
    return jax.random.key_data(array) if _is_key(array) else array


def _typed(array: Array, aval: Any) -> Array:
    return jax.random.wrap_key_data(array, dtype=aval.dtype) if _is_key(aval) else array

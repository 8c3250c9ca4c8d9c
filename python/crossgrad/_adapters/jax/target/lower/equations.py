"""Reads a jaxpr as a flat program."""

from __future__ import annotations

import dataclasses
import functools
import os
import weakref
from collections.abc import Iterator
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np

from ....._protocol import Array
from ....._protocol.fusion import Program, Step, Value
from ....._runtime.fusion import blame, programs, sizes

# These only call a jaxpr. Their derivative rules have been applied by the time that one is read.
_WITH_OWN_SLOPE = {"custom_jvp_call", "custom_vjp_call"}
_CALLS = {"jit", "pjit", "closed_call", "core_call", "eval_jaxpr", "composite", *_WITH_OWN_SLOPE}
_CALLS |= {"checkpoint", "remat", "remat2", "custom_vmap_call", "xla_metadata_call"}
_NESTING = {"scan", "while", "cond"}
_JAXPRS = jax.extend.core.Jaxpr, jax.extend.core.ClosedJaxpr
_IN_JAX = f" at {os.path.dirname(jax.__file__)}{os.sep}"

_nested: weakref.WeakKeyDictionary[Any, Program] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Equation:
    primitive: Any
    items: tuple[tuple[str, Any], ...]
    custom: str = dataclasses.field(default="", compare=False)
    """The name of the function with a custom derivative that it is part of."""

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
    inputs = [_value(var.aval) for var in _open(jaxpr).invars]
    reader = _Reader()
    outputs = reader.inline(jaxpr, inputs, _Place(line, bool(line), ""))
    return programs.pruned(Program(inputs, reader.constants, reader.steps, outputs))


def nested_program(jaxpr: Any) -> Program:
    """Of a jaxpr among the parameters of an equation. Nobody may change it."""
    if jaxpr not in _nested:
        _nested[jaxpr] = program_of(jaxpr)
    return _nested[jaxpr]


def all_steps(steps: list[Step], line: str = "") -> Iterator[tuple[Step, str]]:
    """With those inside loops and branches, each with the nearest line that is known."""
    for step in steps:
        yield step, (own := blame.within(line, step.line))
        nested = step.operator.items if str(step.operator) in _NESTING else ()
        for jaxpr in programs.found_in(nested, _JAXPRS):
            yield from all_steps(nested_program(jaxpr).steps, own)


def constants_of(jaxpr: Any) -> Iterator[Any]:
    """The objects that it closes over, at any depth."""
    yield from getattr(jaxpr, "consts", ())
    for equation in _open(jaxpr).eqns:
        yield from (x.val for x in equation.invars if isinstance(x, jax.extend.core.Literal))
        for inner in programs.found_in(equation.params, _JAXPRS):
            yield from constants_of(inner)


@dataclasses.dataclass(frozen=True)
class _Place:
    line: str
    is_library: bool
    """JAX caches the traces of its own functions, whose lines are then of an earlier caller."""
    custom: str


class _Reader:
    def __init__(self) -> None:
        self.constants: dict[Value, Array] = {}
        self.steps: list[Step] = []
        self._line_of = functools.cache(_line_of)

    def inline(self, jaxpr: Any, inputs: list[Value], place: _Place) -> list[Value]:
        def read(atom: Any) -> Value:
            is_literal = isinstance(atom, jax.extend.core.Literal)
            return self._constant(atom.aval, atom.val) if is_literal else values[atom]

        consts, jaxpr = getattr(jaxpr, "consts", []), _open(jaxpr)
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        values |= {var: self._constant(var.aval, x) for var, x in zip(jaxpr.constvars, consts)}
        for equation in jaxpr.eqns:
            results = self._add(equation, list(map(read, equation.invars)), place)
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _constant(self, aval: Any, array: Any) -> Value:
        if isinstance(array, jax.Ref):
            cause = "it closes over a mutable array, which would become a constant"
            raise blame.refusal(cause, "", "use crossgrad.wrap_module")
        value = _value(aval)
        if aval.dtype == jax.dtypes.float0:
            array = np.zeros(aval.shape, bool)
        elif _is_key(aval):
            with jax.core.eval_context():
                array = _plain(array)
        # JAX's own arrays never change, and so need no copy.
        keep = np.asarray if isinstance(array, jax.Array) else np.array
        self.constants[value] = keep(array, value.spec.dtype)
        return value

    def _add(self, equation: Any, operands: list[Value], place: _Place) -> list[Value]:
        name, params = equation.primitive.name, equation.params
        own = "" if place.is_library else self._line_of(equation.source_info.traceback)
        line = blame.within(place.line, own)
        if (call := _as_call(equation, operands)) is not None:
            inner, operands = call
            source = getattr(_open(inner).debug_info, "func_src_info", None) or ""
            is_library = place.is_library or (name in ("jit", "pjit") and _IN_JAX in source)
            custom = place.custom or (source.partition(" ")[0] if name in _WITH_OWN_SLOPE else "")
            return self.inline(inner, operands, _Place(line, is_library, custom))
        if equation.effects:
            # An effect inside a loop has a better name and line than the loop.
            for jaxpr in programs.found_in(params, _JAXPRS):
                nested_program(jaxpr)
            if "callback" in name or "print" in name:
                raise callback_refusal(name, params, line)
            raise blame.refusal(f"{name} has an effect, which a fused program cannot hold", line)
        results = [_value(var.aval) for var in equation.outvars]
        operator = Equation(equation.primitive, tuple(params.items()), place.custom)
        if results:
            self.steps.append(Step(operator, tuple(operands), {}, results, line))
        return results


def callback_refusal(name: str, params: dict[str, Any], line: str) -> Exception:
    function = getattr(params.get("callback"), "callback_func", None)
    remedy = "remove the callback"
    if "equinox" in f"{line}{getattr(function, '__module__', '')}":
        remedy = "set EQX_ON_ERROR=nan, so that Equinox's checks need none"
    return blame.refusal(f"{name} is a callback, which needs Python on each step", line, remedy)


def _as_call(equation: Any, operands: list[Value]) -> tuple[Any, list[Value]] | None:
    """The jaxpr that stands for an equation, and its operands."""
    name, params = equation.primitive.name, equation.params
    if name in _CALLS:
        return next(
            params[key] for key in ("jaxpr", "call_jaxpr", "call") if key in params
        ), operands
    if name == "custom_linear_solve":
        counts = params["const_lengths"]
        start = counts.matvec + counts.vecmat
        own = operands[start : start + counts.solve]
        return params["jaxprs"].solve, own + operands[sum(counts) :]
    if name == "while" and params["cond_jaxpr"].out_avals[0].shape:
        loop = functools.partial(_while_any, **params)
        return jax.make_jaxpr(loop)(*(value.layout for value in operands)), operands
    return None


def _while_any(
    *arrays: Array, cond_jaxpr: Any, cond_nconsts: int, body_jaxpr: Any, body_nconsts: int, **_: Any
) -> Any:
    """`vmap` leaves a loop whose condition has a flag for each row."""
    count, as_function = cond_nconsts + body_nconsts, jax.extend.core.jaxpr_as_fun

    def flags(carry: list[Array]) -> Array:
        return as_function(cond_jaxpr)(*arrays[:cond_nconsts], *carry)[0]

    def advance(carry: list[Array]) -> list[Array]:
        holds, pairs = (
            flags(carry),
            zip(as_function(body_jaxpr)(*arrays[cond_nconsts:count], *carry), carry),
        )
        axes = range(holds.ndim)
        return [
            jax.lax.select(jax.lax.broadcast_in_dim(holds, x.shape, axes), y, x) for y, x in pairs
        ]

    return jax.lax.while_loop(lambda carry: jnp.any(flags(carry)), advance, list(arrays[count:]))


def _open(jaxpr: Any) -> Any:
    return getattr(jaxpr, "jaxpr", jaxpr)


def _line_of(traceback: Any) -> str:
    frames = getattr(traceback, "frames", ())
    return blame.line_in_files((f.file_name, f.line_num, f.function_name) for f in frames)


def _is_key(array: Any) -> bool:
    return bool(jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key))


def _value(aval: Any) -> Value:
    if not isinstance(aval, jax.core.ShapedArray):
        raise blame.refusal(f"it makes a {aval}, which is no plain array", "")
    plain = jax.eval_shape(jax.random.key_data, aval) if _is_key(aval) else aval
    dtype = "bool" if plain.dtype == jax.dtypes.float0 else plain.dtype
    try:
        return Value(sizes.spec_of(plain.shape, dtype), aval)
    except (TypeError, ValueError):
        raise blame.refusal(f"only JAX has the type {dtype}", "", "use a wider type") from None


def _plain(array: Array) -> Array:
    if array.dtype == jax.dtypes.float0:
        return jnp.zeros(array.shape, bool)
    return jax.random.key_data(array) if _is_key(array) else array


def _typed(array: Array, aval: Any) -> Array:
    if aval.dtype == jax.dtypes.float0:
        return np.zeros(aval.shape, aval.dtype)
    return jax.random.wrap_key_data(array, dtype=aval.dtype) if _is_key(aval) else array

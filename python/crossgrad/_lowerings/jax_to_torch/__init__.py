"""Lowers a program of JAX's primitives to torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax.extend.core
import numpy as np
import torch

from ..._protocol import Array, FlatFunction
from ..._protocol.fusion import Program, Step, Value
from ..._runtime.fusion import programs
from . import (  # noqa: F401
    control,
    dtypes,
    expansions,
    indexing,
    integers,
    linear_algebra,
    pointwise,
    products,
    randomness,
    reductions,
    shapes,
    windows,
)
from .preparation import USERS_RULES, prepared
from .run import Run
from .table import UNIQUE, Function, Out, Rule


def register(operator: object, rule: Callable[..., Any]) -> None:
    if not isinstance(operator, jax.extend.core.Primitive):
        raise TypeError(f"op must be a primitive such as jax.lax.sin_p, not {operator!r}.")
    USERS_RULES[operator] = Rule(_in_true_dtypes(rule), overflows=True)


def _in_true_dtypes(rule: Function) -> Function:
    def function(out: Out, *operands: Array, **params: Any) -> Any:
        names = (value.spec.dtype for value in out.step.args)
        return rule(*map(dtypes.released, operands, names), **params)

    return function


def lower(program: Program, tracer: Any, seed: int | None) -> FlatFunction:
    ready, device = prepared(program, tracer), _device(tracer)
    taken, given = ([v.spec.dtype for v in values] for values in (ready.inputs, ready.outputs))
    constants: dict[int, Array] = {}

    def function(*arrays: Array) -> list[Array]:
        run = Run(device, constants, any(map(control.is_batched, arrays)))
        results = run.call(ready, list(map(dtypes.carried, arrays, taken)))
        return list(map(dtypes.released, results, given))

    return function


def refuse_overflow(program: Program, setting: str) -> None:
    """torch always has 64 bits."""


def run_steps(steps: Sequence[tuple[Step, list[Array]]], tracer: Any) -> list[list[Array | None]]:
    return [_run_step(step, arrays, tracer) for step, arrays in steps]


def _run_step(step: Step, arrays: list[Array], tracer: Any) -> list[Array | None]:
    # A scalar is a constant, as most are in programs, so that rules get it as a number.
    values = [Value(value.spec, value.layout) for value in step.args]
    scalars = {value: np.asarray(x) for value, x in zip(values, arrays) if x.ndim == 0}
    inputs = {value: x for value, x in zip(values, arrays) if x.ndim}
    own = Step(step.operator, tuple(values), {}, step.results, step.line)
    ready = prepared(Program([*inputs], scalars, [own], programs.found_in(step.results)), tracer)
    run = Run(_device(tracer), {})
    found = run.on_numpy(ready, [*inputs.values()])
    if _hides_a_choice(ready):
        return [None] * len(found)
    unique = UNIQUE.get(str(step.operator))
    return unique(run.out(step), arrays, found) if unique else found


def _hides_a_choice(program: Program) -> bool:
    """Whether a loop or a branch has a step with several right results."""
    inner = programs.found_in([step.operator.params for step in program.steps], Program)
    names = {str(step.operator) for body in inner for step in body.steps}
    return not names.isdisjoint(UNIQUE) or any(map(_hides_a_choice, inner))


def _device(tracer: Any) -> torch.device:
    return torch.device("cpu") if tracer.device is None else torch.device("cuda", tracer.device)

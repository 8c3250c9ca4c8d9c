"""Lowers a TensorFlow graph to JAX, by way of the StableHLO that its XLA bridge makes of it."""

from __future__ import annotations

import concurrent.futures
import functools
import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ..._protocol import Array, FlatFunction
from ..._protocol.fusion import FusionError, Program, Step
from ..._runtime.fusion import blame, programs
from . import (  # noqa: F401
    control,
    indexing,
    linear_algebra,
    pointwise,
    products,
    randomness,
    reading,
    reductions,
    shapes,
)
from .table import RULES, Out, Region, Rule

_GROWING = ("multiply", "power", "dot", "dot_general", "shift_left")

_settings: weakref.WeakKeyDictionary[Program, str] = weakref.WeakKeyDictionary()
"""The setting that leaves the caller of a program only 32 bits."""


def register(operator: object, rule: Callable[..., Any]) -> None:
    raise TypeError(f"TensorFlow's operations take no rules, and {operator!r} is one of them.")


def refuse_overflow(program: Program, setting: str) -> None:
    # Only its translation will tell.
    _settings[program] = setting


def lower(program: Program, tracer: Any, seed: int | None) -> FlatFunction:
    translation = _Translation(program, tracer)
    if program in _settings:
        translation.refuse_overflow(_settings[program])
    count = len(program.outputs)

    def function(*arrays: Array) -> list[Array]:
        results = translation(*arrays)
        if len(results) == count:
            return results
        return [jnp.where(results[-1], x, programs.poison(x.dtype)) for x in results[:count]]

    return function


def run_steps(steps: Sequence[tuple[Step, list[Array]]], tracer: Any) -> list[list[Array | None]]:
    inputs = [value for step, _ in steps for value in step.args]
    outputs = [value for step, _ in steps for value in step.results]
    try:
        translation = _Translation(
            Program(inputs, {}, [step for step, _ in steps], outputs), tracer
        )
    except FusionError:
        # Alone, a node may lack a constant that its graph gives it.
        if len(steps) == 1:
            return [[None] * len(outputs)]
        half = len(steps) // 2
        return run_steps(steps[:half], tracer) + run_steps(steps[half:], tracer)

    def run() -> Any:
        with jax.enable_x64(True):
            return jax.device_get(jax.jit(translation)(*(x for _, arrays in steps for x in arrays)))

    # A new thread is outside the caller's traces and meshes.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        results = iter(pool.submit(run).result())
    return [[next(results) for _ in step.results] for step, _ in steps]


class _Translation:
    def __init__(self, program: Program, tracer: Any) -> None:
        module, self._origin = tracer.translated(program)
        (self._may_round,) = tracer.settings
        try:
            self._program = reading.program_of(module)
        except NotImplementedError as error:
            raise blame.refusal(str(error), "") from None
        self._require_rules(self._program)

    def __call__(self, *arrays: Array) -> list[Array]:
        return self._evaluate(self._program, list(arrays))

    def refuse_overflow(self, setting: str) -> None:
        wide = {x for x in self._program.outputs if x.spec.dtype in ("int64", "uint64")}
        for step in reversed(self._program.steps):
            if not wide.isdisjoint(step.results):
                inner = (
                    s.operator for region in step.kwargs.get("regions", ()) for s in region.steps
                )
                if any(name in _GROWING for name in (step.operator, *inner)):
                    op, line = self._origin(step.line)
                    cause = f"{op} makes a result that may not fit 32 bits"
                    raise blame.refusal(cause, line, f"turn {setting} on, cast the result")
                wide.update(x for x in step.args if x.spec.dtype in ("int64", "uint64"))

    def _require_rules(self, program: Program) -> None:
        for step in program.steps:
            if step.operator not in RULES:
                raise self._refusal(step)
            for region in step.kwargs.get("regions", ()):
                self._require_rules(region)

    def _evaluate(self, program: Program, arrays: list[Array]) -> list[Array]:
        return list(map(jnp.asarray, programs.evaluate(program, arrays, self._apply)))

    def _apply(self, step: Step, arrays: list[Array]) -> list[Array]:
        specs = [value.spec for value in step.results]
        if all(0 in spec.shape for spec in specs):
            return [jnp.zeros(spec.shape, spec.dtype) for spec in specs]
        operands, given = programs.with_operands(step, arrays)
        pairs = zip(given.get("regions", ()), given.get("closures", ()))
        out = Out(step, [Region(*pair, self._evaluate) for pair in pairs], self._may_round)
        rule = RULES[step.operator]
        results = rule(
            out, *operands, **{key: given[key] for key in _keywords(rule) & given.keys()}
        )
        if results is NotImplemented:
            raise self._refusal(step)
        return list(results) if isinstance(results, list | tuple) else [results]

    def _refusal(self, step: Step) -> FusionError:
        op, line = self._origin(step.line)
        cause = f"there is no rule for XLA's {step.operator} as {op} needs it"
        return blame.refusal(cause, line, "compute it with other operations")


@functools.cache
def _keywords(rule: Rule) -> set[str]:
    parameters = inspect.signature(rule).parameters.values()
    return {p.name for p in parameters if p.kind is p.KEYWORD_ONLY}

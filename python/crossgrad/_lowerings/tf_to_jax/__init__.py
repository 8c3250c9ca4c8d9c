"""Lowers a TensorFlow graph to JAX, by way of the StableHLO that its XLA bridge makes of it."""

from __future__ import annotations

import concurrent.futures
import functools
import inspect
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ..._protocol import Array, FlatFunction
from ..._protocol.fusion import AnySpec, FusionError, Program, Step
from ..._runtime.fusion import blame, programs, sizes
from ..._runtime.fusion.fitting import FIX_LENGTHS, Fit, UnfitError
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
from .merging import Merger
from .table import RULES, Out, Region, Rule

_GROWING = ("multiply", "power", "dot", "dot_general", "shift_left")
_LIMITS = {"max": jax.core.max_dim, "min": jax.core.min_dim}

_settings: weakref.WeakKeyDictionary[Program, str] = weakref.WeakKeyDictionary()
"""The setting that leaves the caller of a program only 32 bits."""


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
        self._specs = [value.spec for value in program.inputs]
        self._fit = Fit(self._specs) if sizes.names(self._specs) else None
        samples = self._fit.samples if self._fit else [self._specs]
        modules, origins = zip(*(tracer.translated(program, specs) for specs in samples))
        (self._may_round,) = tracer.settings
        try:
            self._versions = list(map(reading.program_of, modules))
        except NotImplementedError as error:
            raise blame.refusal(str(error), "") from None
        self._program, self._origin = self._versions[0], origins[0]
        self._require_rules(self._program)
        if self._fit is not None:
            # A refusal must come now.
            with jax.enable_x64(True):
                jax.eval_shape(self, *_structs(self._specs))

    def __call__(self, *arrays: Array) -> list[Array]:
        if (fit := self._fit) is None:
            return self._evaluate(self._program, list(arrays))
        known = sizes.bound(self._specs, [array.shape for array in arrays])

        def number(versions: Sequence[Any]) -> Any:
            return sizes.value_of(fit.size(versions), known, **_LIMITS)

        try:
            program = Merger(number, self._unfit).program(self._versions)
        except UnfitError:
            raise self._unfit(None) from None
        return self._evaluate(program, list(arrays))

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
        keywords = {key: given[key] for key in _keywords(rule) & given.keys()}
        try:
            results = rule(out, *operands, **keywords)
        except (TypeError, ValueError, jax.errors.InconclusiveDimensionOperation) as error:
            if self._fit is None:
                raise
            raise self._unfit(step) from error
        if results is NotImplemented:
            raise self._refusal(step)
        return list(results) if isinstance(results, list | tuple) else [results]

    def _refusal(self, step: Step) -> FusionError:
        op, line = self._origin(step.line)
        cause = f"there is no rule for XLA's {step.operator} as {op} needs it"
        return blame.refusal(cause, line, "compute it with other operations")

    def _unfit(self, step: Step | None) -> FusionError:
        op, line = self._origin(step.line if step else "")
        cause = f"{op} has no one form for every value of an open length"
        return blame.refusal(cause, line, FIX_LENGTHS)


def _structs(specs: Sequence[AnySpec]) -> list[Any]:
    names = sizes.names(specs)
    known = dict(zip(names, jax.export.symbolic_shape(", ".join(names))))
    resolved = (sizes.resolved(spec, known, **_LIMITS) for spec in specs)
    return [jax.ShapeDtypeStruct(spec.shape, spec.dtype) for spec in resolved]


@functools.cache
def _keywords(rule: Rule) -> set[str]:
    parameters = inspect.signature(rule).parameters.values()
    return {p.name for p in parameters if p.kind is p.KEYWORD_ONLY}

"""Lowers a program of ATen's operators to JAX."""

from __future__ import annotations

import concurrent.futures
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch

from ..._core import convert
from ..._protocol import Array, FlatFunction
from ..._protocol.fusion import FusionError, Program, Step
from ..._runtime import registry
from ..._runtime.fusion import blame, programs, sizes
from . import (  # noqa: F401
    bags,
    indexing,
    linear_algebra,
    pointwise,
    polynomials,
    randomness,
    reductions,
    shapes,
    windows,
)
from .table import AMBIGUOUS, LIMITS, RULES, Out, Rule, cast

_USERS_RULES: dict[str, Rule] = {}
# The step's results already say all this.
_TENSOR_OPTIONS = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}
_GROWING = {"mul", "pow", "prod", "cumprod", "mm", "bmm", "dot", "bitwise_left_shift", "__lshift__"}


def register(operator: object, rule: Callable[..., Any]) -> None:
    operator = getattr(operator, "_opoverload", operator)
    if not isinstance(operator, type(torch.ops.aten.add) | type(torch.ops.aten.add.Tensor)):
        raise TypeError(f"op must be an operator such as torch.ops.aten.sin, not {operator!r}.")
    _USERS_RULES[str(operator)] = rule


def lower(program: Program, tracer: Any, seed: int | None) -> FlatFunction:
    if seed is None and (step := next((x for x in program.steps if x.draw is not None), None)):
        raise _keyless(step)

    def function(*arrays: Array) -> list[Array]:
        known = sizes.bound([value.spec for value in program.inputs], [x.shape for x in arrays])
        run = _Run(tracer, None if seed is None else arrays[seed], known)
        return run.guarded(run.evaluate(program, arrays))

    return function


def _keyless(step: Step) -> FusionError:
    remedy = "pass the numbers in, use crossgrad.wrap_module, whose state has a key"
    return blame.refusal(f"{step.operator} draws random numbers from no key", step.line, remedy)


def refuse_overflow(program: Program, setting: str) -> None:
    """Raises if a result of 64-bit integers may well not fit the 32 bits that the caller has."""
    wide = {value for value in program.outputs if value.spec.dtype in ("int64", "uint64")}
    for step in reversed(program.steps):
        if not wide.isdisjoint(programs.found_in(step.results)):
            if step.operator.overloadpacket.__name__ in _GROWING:
                cause = f"{step.operator} makes a result that may not fit 32 bits"
                raise blame.refusal(cause, step.line, f"turn {setting} on, cast the result")
            wide.update(x for x in programs.operands(step) if "int" in x.spec.dtype)


def run_steps(steps: Sequence[tuple[Step, list[Array]]], tracer: Any) -> list[list[Array | None]]:
    def each(operands: list[list[Array]]) -> list[list[Array | None]]:
        return [unique(step, arrays) for (step, _), arrays in zip(steps, operands)]

    def unique(step: Step, arrays: list[Array]) -> list[Array | None]:
        skipped = AMBIGUOUS.get(str(step.operator.overloadpacket), ())
        results = _Run(tracer, None, {}).apply(step, arrays)
        return [None if n in skipped else result for n, result in enumerate(results)]

    def run() -> Any:
        with jax.enable_x64(True):
            compiled = jax.jit(each, compiler_options={"xla_backend_optimization_level": 0})
            return jax.device_get(compiled([arrays for _, arrays in steps]))

    # A new thread is outside the caller's traces and meshes.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()  # type: ignore[no-any-return]


class _Run:
    def __init__(self, tracer: Any, seed: Array | None, lengths: dict[str, Any]) -> None:
        self._tracer, self._seed, self._lengths = tracer, seed, lengths
        self._conditions: list[Array] = []
        self._outer: list[Step] = []
        """The steps that are being decomposed, outermost first."""
        self._keys = itertools.count()

    def evaluate(self, program: Program, arrays: Sequence[Array]) -> list[Array]:
        numpy = registry.resolve("numpy", "target")
        constant = lambda tensor: jnp.asarray(convert(tensor, numpy, True))  # noqa: E731
        return programs.evaluate(program, arrays, self.apply, constant)

    def guarded(self, results: list[Array]) -> list[Array]:
        if not self._conditions:
            return results
        is_valid = functools.reduce(jnp.logical_and, self._conditions)
        return [jnp.where(is_valid, result, programs.poison(result.dtype)) for result in results]

    def apply(self, step: Step, arrays: list[Array]) -> list[Array]:
        if not self._outer:
            self._keys = itertools.count()
        placed = sizes.step_at(step, self._lengths, **LIMITS) if self._lengths else step
        values = programs.found_in(placed.results)
        if values and all(0 in value.spec.shape for value in values):
            return [jnp.zeros(value.spec.shape, value.spec.dtype) for value in values]
        try:
            results = self._by_rule(placed, arrays)
        except Exception as error:
            if not self._lengths or isinstance(error, FusionError):
                raise
            cause = f"the rule for {step.operator} needs a length that is open"
            raise self._refusal(step, cause, "trace it for each length that you need") from error
        if results is NotImplemented:
            flat = self._expanded(step, arrays)
        else:
            flat = [array for _, array in programs.paired(step.results, results)]
        flat = [cast(array, jnp.dtype(value.spec.dtype)) for array, value in zip(flat, values)]
        for array, value in zip(flat, values):
            if array.shape != value.spec.shape:
                shapes = f"{array.shape}, not {value.spec.shape}"
                cause = f"the rule for {step.operator} gives the shape {shapes}"
                raise self._refusal(step, cause, "correct it with crossgrad.register_lowering")
        return flat

    def _by_rule(self, step: Step, arrays: list[Array]) -> Any:
        names = str(step.operator), str(step.operator.overloadpacket)
        args, kwargs = programs.with_operands(step, arrays)
        if rule := next(filter(None, map(_USERS_RULES.get, names)), None):
            return rule(*args, **kwargs)
        if rule := next(filter(None, map(RULES.get, names)), None):
            key, call = (functools.partial(f, step) for f in (self._key, self._call))
            out = Out(step, self._require, key, call, self._tracer.settings[:2])
            return rule(out, *args, **{k: kwargs[k] for k in kwargs.keys() - _TENSOR_OPTIONS})
        return NotImplemented

    def _expanded(self, step: Step, arrays: list[Array], function: Any = None) -> list[Array]:
        is_circular = any(programs.signature(s) == programs.signature(step) for s in self._outer)
        cause = None
        try:
            program = None if is_circular and not function else self._tracer.expand(step, function)
        except Exception as error:
            program, cause = None, error
        if program is None:
            first = self._outer[0] if self._outer else step
            within = "" if first.operator == step.operator else f", which {first.operator} needs"
            remedy = "add one with crossgrad.register_lowering"
            raise self._refusal(
                step, f"there is no rule for {step.operator}{within}", remedy
            ) from cause
        self._outer.append(step)
        try:
            return self.evaluate(program, arrays)
        finally:
            self._outer.pop()

    def _call(self, step: Step, function: Callable[..., Any], *args: Any) -> Array:
        def described(array: Array) -> Any:
            return self._tracer.value(sizes.spec_of(array.shape, array.dtype))

        inner = Step(
            step.operator,
            programs.mapped(args, jax.Array, described),
            {},
            described(args[0]),
            step.line,
        )
        return self._expanded(inner, programs.found_in(args, jax.Array), function)[0]

    def _require(self, flags: Array) -> None:
        self._conditions.append(jnp.all(flags))

    def _key(self, step: Step) -> Array:
        first = self._outer[0] if self._outer else step
        if self._seed is None or first.draw is None:
            raise _keyless(first)
        key = jax.random.wrap_key_data(self._seed.astype(jnp.uint32), impl="threefry2x32")
        return jax.random.fold_in(jax.random.fold_in(key, first.draw), next(self._keys))

    def _refusal(self, step: Step, cause: str, remedy: str) -> FusionError:
        return blame.refusal(cause, (self._outer[0] if self._outer else step).line, remedy)

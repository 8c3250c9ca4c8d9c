"""Lowers a program of JAX's primitives to one operation of TensorFlow, by way of StableHLO."""

from __future__ import annotations

import concurrent.futures
import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
import tensorflow as tf

from ..._protocol import Array, FlatFunction
from ..._protocol.fusion import FusionError, Program, Step
from ..._runtime import probes
from ..._runtime.fusion import blame, programs
from . import modules, private

Maps: TypeAlias = tuple[tuple[bool, ...], ...]
"""For each enclosing batch, outermost first, the operands that have an axis for it."""

# Vectors that have any sign, and a factor whose other triangle holds anything.
_NOT_UNIQUE = {("eigh", 0), ("svd", 1), ("svd", 2), ("cholesky", 0)}

_may_replace = contextvars.ContextVar("may_replace", default=True)


@contextlib.contextmanager
def without_replacements() -> Iterator[None]:
    """A block that refuses jaxlib's kernels. XLA's own are slower, and may choose other signs."""
    token = _may_replace.set(False)
    try:
        yield
    finally:
        _may_replace.reset(token)


def lower(program: Program, tracer: Any, seed: int | None) -> FlatFunction:
    """The result also takes `maps=`, and then runs on all rows at once."""
    if private.call_module is None:
        raise probes.refusal('crossgrad: route="fused" in TensorFlow', "xla.call_module")
    avals = [value.layout for value in program.inputs]
    # JAX reads this as it lowers, and a batch is lowered long after the call.
    is_partitionable = jax.config.jax_threefry_partitionable

    @functools.cache
    def module(maps: Maps, rows: tuple[int | None, ...]) -> modules.Module:
        function: Callable[..., list[Array]] = functools.partial(_replay, program)
        for mapped in reversed(maps):
            function = jax.vmap(function, tuple(0 if flag else None for flag in mapped))
        with jax.threefry_partitionable(is_partitionable):
            return _export(function, _with_rows(avals, maps, rows), tracer)

    try:
        module((), ())
    except Exception as error:
        raise _refusal(program.steps, avals, tracer, error) from error
    return lambda *tensors, maps=(): module(maps, _rows(tensors, maps))(*tensors)


def run_steps(steps: Sequence[tuple[Step, list[Array]]], tracer: Any) -> list[list[Array | None]]:
    only, operands = [step for step, _ in steps], [x for _, arrays in steps for x in arrays]
    avals = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands]
    module = _export(functools.partial(_each, only), avals, tracer)

    def run() -> list[Array]:
        with tf.device("CPU:0" if tracer.device is None else f"GPU:{tracer.device}"):
            results = module(*map(tf.constant, operands))
        if tf.executing_eagerly():
            return [result.numpy() for result in results]
        with tf.compat.v1.Session() as session:
            return list(session.run(results))

    # A new thread is outside the caller's graphs, tapes and strategies.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        found = iter(pool.submit(run).result())
    return [_unique(step, [next(found) for _ in step.results]) for step in only]


def _unique(step: Step, results: list[Array]) -> list[Array | None]:
    return [None if (str(step.operator), n) in _NOT_UNIQUE else y for n, y in enumerate(results)]


def _export(function: FlatFunction, avals: Sequence[Any], tracer: Any) -> modules.Module:
    return modules.export(function, avals, tracer.device, _may_replace.get())


def _replay(program: Program, *arrays: Array) -> list[Array]:
    return programs.evaluate(program, arrays, lambda step, given: step.operator.bind(step, given))


def _each(steps: Sequence[Step], *arrays: Array) -> list[Array]:
    """The results of steps that have operands of their own."""
    unread = iter(arrays)
    return [
        y for step in steps for y in step.operator.bind(step, [next(unread) for _ in step.args])
    ]


def _rows(tensors: Sequence[Array], maps: Maps) -> tuple[int | None, ...]:
    """The length of each batch, where an operand's static shape has it."""
    lengths: dict[int, int] = {}
    for n, tensor in enumerate(tensors if maps else ()):
        levels = (level for level, mapped in enumerate(maps) if mapped[n])
        shape = tensor.shape if tensor.shape.rank is not None else ()
        lengths |= {level: size for level, size in zip(levels, shape) if size is not None}
    return tuple(map(lengths.get, range(len(maps))))


def _with_rows(avals: Sequence[Any], maps: Maps, rows: Sequence[int | None]) -> list[Any]:
    symbols = (size for aval in avals for size in aval.shape if not isinstance(size, int))
    scope = next((symbol.scope for symbol in symbols), None)
    names = (f"rows{level}" if size is None else str(size) for level, size in enumerate(rows))
    sizes = jax.export.symbolic_shape(", ".join(names), scope=scope)
    return [
        jax.ShapeDtypeStruct([*(s for s, m in zip(sizes, maps) if m[n]), *aval.shape], aval.dtype)
        for n, aval in enumerate(avals)
    ]


def _refusal(
    steps: Sequence[Step], inputs: Sequence[Any], tracer: Any, error: Exception
) -> FusionError:
    """Finds the first step that cannot be lowered, by halves."""

    def fault(part: Sequence[Step]) -> Exception | None:
        operands = (value for step in part for value in step.args)
        # The program's inputs tell the lengths that are open.
        avals = [*(_plain(value) for value in operands), *inputs]
        try:
            _export(functools.partial(_each, part), avals, tracer)
        except Exception as found:
            return found
        return None

    while len(steps) > 1:
        half = len(steps) // 2
        steps = steps[:half] if fault(steps[:half]) else steps[half:]
    own = fault(steps)
    name, line = (steps[0].operator, steps[0].line) if steps and own else ("it", "")
    if isinstance(error := own or error, modules.ForeignKernelError):
        return blame.refusal(f"{name} needs kernels that TensorFlow lacks ({error})", line)
    reason = str(error).partition("\n")[0].rstrip(".")
    return blame.refusal(f"{name} has no form that TensorFlow can run ({reason})", line)


def _plain(value: Any) -> Any:
    """A key stands for its data."""
    shape = value.layout.shape
    return jax.ShapeDtypeStruct((*shape, *value.spec.shape[len(shape) :]), value.spec.dtype)

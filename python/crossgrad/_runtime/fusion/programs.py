"""Walks and runs a traced program."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from ..._protocol import Array
from ..._protocol.fusion import Program, Step, Value


def mapped(nest: Any, kind: Any, convert: Callable[[Any], Any]) -> Any:
    """`nest` with `convert` applied to each `kind` in its lists, tuples and dicts."""
    if isinstance(nest, kind):
        return convert(nest)
    if isinstance(nest, list | tuple):
        items = [mapped(item, kind, convert) for item in nest]
        return items if isinstance(nest, list) else tuple(items)
    if isinstance(nest, dict):
        return {key: mapped(item, kind, convert) for key, item in nest.items()}
    return nest


def found_in(nest: Any, kind: Any = Value) -> list[Any]:
    found: list[Any] = []
    mapped(nest, kind, found.append)
    return found


def operands(step: Step) -> list[Value]:
    return found_in((step.args, step.kwargs))


def with_operands(step: Step, arrays: Sequence[Array]) -> tuple[Any, dict[str, Any]]:
    """A step's `args` and `kwargs` around these arrays."""
    remaining = iter(arrays)
    args, kwargs = mapped((step.args, step.kwargs), Value, lambda _: next(remaining))
    return args, kwargs


def paired(results: Any, arrays: Any) -> Iterator[tuple[Value, Array]]:
    """Each value in `results`, with what stands in its place in `arrays`."""
    if isinstance(results, Value):
        yield results, arrays
    elif isinstance(results, list | tuple):
        for result, array in zip(results, arrays, strict=True):
            yield from paired(result, array)


def signature(step: Step) -> Hashable:
    """Equal for steps that do the same to their operands."""
    described = mapped((step.args, step.kwargs), Value, lambda value: (value.spec, value.layout))
    return step.operator, repr(described)


def evaluate(
    program: Program,
    inputs: Sequence[Array],
    apply: Callable[[Step, list[Array]], list[Array]],
    constant: Callable[[Array], Array] = lambda array: array,
) -> list[Array]:
    """`apply` gives a step's flat results. Each array is dropped after its last use."""
    arrays = {value: constant(array) for value, array in program.constants.items()}
    arrays.update(zip(program.inputs, inputs, strict=True))
    reads = [operands(step) for step in program.steps]
    last = {value: n for n, values in enumerate(reads) for value in values}
    last.update(dict.fromkeys(program.outputs, len(reads)))
    for n, (step, values) in enumerate(zip(program.steps, reads)):
        results = apply(step, [arrays[value] for value in values])
        for value in values:
            if last[value] == n:
                arrays.pop(value, None)
        made = zip(found_in(step.results), results, strict=True)
        arrays.update(pair for pair in made if pair[0] in last)
    return [arrays[value] for value in program.outputs]


def pruned(program: Program) -> Program:
    """Without the steps that no output needs. Assertions, which have no results, and draws stay."""
    needed, steps = set(program.outputs), []
    for step in reversed(program.steps):
        results = found_in(step.results)
        if not results or step.draw is not None or not needed.isdisjoint(results):
            steps.append(step)
            needed.update(operands(step))
    constants = {value: array for value, array in program.constants.items() if value in needed}
    return Program(program.inputs, constants, steps[::-1], program.outputs)


def poison(dtype: Any) -> Array:
    """What a result holds where the target would have raised."""
    dtype = np.dtype(dtype)
    if dtype.kind in "iu":
        return np.asarray(np.iinfo(dtype).min or np.iinfo(dtype).max, dtype)
    return np.asarray(False if dtype.kind == "b" else np.nan, dtype)

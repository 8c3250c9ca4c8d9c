"""Shapes with lengths that only a run of the program tells."""

from __future__ import annotations

import dataclasses
import functools
import math
import numbers
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ..._core import Spec
from ..._protocol.fusion import AnySpec, OpenSpec, Program, Size, Step, Value
from ..sizes.expression import Expression
from . import blame
from .programs import mapped

SAMPLE = 3
"""The length at which such a program is checked."""

_NAME = re.compile(r"\b[A-Za-z_]\w*\b(?!\()")


def size_of(length: Any) -> int | Size:
    """A framework's symbol for a length must print as its arithmetic."""
    return (
        int(length)
        if isinstance(length, numbers.Integral)
        else Size(str(length).replace("^", "**"))
    )


def spec_of(shape: Iterable[Any], dtype: object) -> AnySpec:
    return _either(tuple(map(size_of, shape)), Spec((), dtype).dtype)


def _either(shape: tuple[Any, ...], dtype: str) -> AnySpec:
    return Spec(shape, dtype) if all(type(n) is int for n in shape) else OpenSpec(shape, dtype)


def names(specs: Sequence[AnySpec]) -> list[str]:
    texts = [n.text for spec in specs for n in spec.shape if isinstance(n, Size)]
    found = list(dict.fromkeys(name for text in texts for name in _NAME.findall(text)))
    if hidden := [name for name in found if name not in texts]:
        cause = f"no argument has an axis of the length {hidden[0]} itself"
        raise blame.refusal(cause, "", "give each such axis a name of its own")
    return found


def bound(specs: Sequence[AnySpec], shapes: Sequence[Sequence[Any]]) -> dict[str, Any]:
    """What each name stands for in arrays of these shapes, which may have more leading axes."""
    axes = (pair for s, shape in zip(specs, shapes) for pair in zip(s.shape[::-1], shape[::-1]))
    return {size.text: length for size, length in axes if isinstance(size, Size)}


def value_of(size: Any, known: Mapping[str, Any], **functions: Callable[..., Any]) -> Any:
    if not isinstance(size, Size):
        return size
    try:
        return Expression(size.text).evaluate(known, **functions)
    except ZeroDivisionError:  # As by `batch - 1`, in a variance.
        return math.inf


def resolved(spec: AnySpec, known: Mapping[str, Any], **functions: Callable[..., Any]) -> AnySpec:
    """With integers, or with a framework's own symbols and its `min` and `max`."""
    if isinstance(spec, Spec):
        return spec
    return _either(tuple(value_of(n, known, **functions) for n in spec.shape), spec.dtype)


def sampled(specs: Sequence[AnySpec]) -> list[Any]:
    known = dict.fromkeys(names(specs), SAMPLE)
    return [resolved(spec, known) for spec in specs]


def value_at(value: Value, known: Mapping[str, Any], **functions: Callable[..., Any]) -> Value:
    layout = value.layout
    if isinstance(layout, tuple):
        layout = type(layout)(*mapped(layout, Size, lambda n: value_of(n, known, **functions)))
    return Value(resolved(value.spec, known, **functions), layout)


def step_at(
    step: Step,
    known: Mapping[str, Any],
    replace: Callable[[Value], Value] | None = None,
    **functions: Callable[..., Any],
) -> Step:
    def convert(part: Value | Size) -> Any:
        if isinstance(part, Size):
            return value_of(part, known, **functions)
        return replace(part) if replace else value_at(part, known, **functions)

    args, kwargs, results = mapped((step.args, step.kwargs, step.results), Value | Size, convert)
    return dataclasses.replace(step, args=args, kwargs=kwargs, results=results)


def program_at(program: Program, length: int) -> Program:
    """For a program whose operators hold no lengths themselves."""
    known = dict.fromkeys(names([value.spec for value in program.inputs]), length)
    replace = functools.cache(lambda value: value_at(value, known))
    return Program(
        list(map(replace, program.inputs)),
        {replace(value): array for value, array in program.constants.items()},
        [step_at(step, known, replace) for step in program.steps],
        list(map(replace, program.outputs)),
    )

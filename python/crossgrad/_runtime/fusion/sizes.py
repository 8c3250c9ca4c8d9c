"""Shapes with lengths that only a run of the program tells."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ..._core import Spec
from ..._protocol.fusion import AnySpec, OpenSpec, Size
from ..sizes.expression import Expression
from . import blame

SAMPLE = 3
"""The length at which such a program is checked."""

_NAME = re.compile(r"\b[A-Za-z_]\w*\b(?!\()")


def spec_of(shape: Iterable[Any], dtype: object) -> AnySpec:
    """A framework's symbol for a length must print as its arithmetic."""
    lengths = tuple(n if isinstance(n, int) else Size(str(n).replace("^", "**")) for n in shape)
    return _either(lengths, Spec((), dtype).dtype)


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
    return Expression(size.text).evaluate(known, **functions) if isinstance(size, Size) else size


def resolved(spec: AnySpec, known: Mapping[str, Any], **functions: Callable[..., Any]) -> AnySpec:
    """With integers, or with a framework's own symbols and its `min` and `max`."""
    if isinstance(spec, Spec):
        return spec
    return _either(tuple(value_of(n, known, **functions) for n in spec.shape), spec.dtype)


def sampled(specs: Sequence[AnySpec], length: int = SAMPLE) -> list[Any]:
    known = dict.fromkeys(names(specs), length)
    return [resolved(spec, known) for spec in specs]

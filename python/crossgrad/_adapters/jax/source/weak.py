"""Keeps a weakly typed scalar from changing the dtype of a call's results.

A transform turns a Python number into such a scalar, which crosses as an array of full width. That
keeps its digits and its derivative, but the target promotes by it, or refuses to mix it.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from ...._core import Op, Spec
from ...._protocol import Array
from ...._runtime import frames
from ...._runtime.fusion import sizes
from . import staging, threads

Bind: TypeAlias = Callable[[Op, list[Array]], Sequence[Array]]

_KINDS = (jnp.integer, jnp.floating, jnp.complexfloating)
_NUMBERS = (1, 1.0, 1j)
_MOST_ATTEMPTS = 15
_ABOUT_DTYPES = re.compile(r"(?i)type|float|double|half")


def bound(bind: Bind, op: Op, arrays: list[Array], traces: bool = False) -> Sequence[Array]:
    """The results of `bind`, with the dtypes that the body gives for Python's numbers.

    With `traces`, `bind` never really runs the body.
    """
    weak = [n for n, x in enumerate(arrays) if getattr(x, "weak_type", False) and not x.shape]
    if not weak:
        return bind(op, arrays)
    strong = dict.fromkeys(x.dtype for x in arrays if not getattr(x, "weak_type", True))
    yielding = {n: found for n in weak if (found := _absorbing(arrays[n].dtype, strong))}
    if not yielding:
        return bind(op, arrays)
    try:
        results = bind(op, arrays)
    except Exception as error:
        # A real run must not be repeated, and a cast must not hide a fault of another kind.
        if (traces or frames.is_tracing()) and _ABOUT_DTYPES.search(str(error)):
            for narrowed in itertools.islice(_casts(arrays, yielding), _MOST_ATTEMPTS):
                with contextlib.suppress(Exception):
                    return bind(op, narrowed)
        raise
    widths = [
        _bits(dtype)
        for n, dtypes in yielding.items()
        for dtype in dtypes
        if _bits(dtype) < _bits(arrays[n].dtype)
    ]
    may_be_widened = widths and any(_bits(y.dtype) > min(widths) for y in results)
    if not may_be_widened or op.declared or op.ordered:
        return results
    wanted = _dtypes_for_numbers(op, arrays, weak, results)
    return [_at_most(y, wanted.get(path)) for y, path in zip(results, op.result_paths())]


@functools.lru_cache(maxsize=64)
def _kind(dtype: Any) -> int:
    return next((n for n, kind in enumerate(_KINDS) if jnp.issubdtype(dtype, kind)), -1)


def _bits(dtype: Any) -> int:
    """Of one component."""
    return int(dtype.itemsize) * (4 if dtype.kind == "c" else 8)


def _absorbing(weak: Any, strong: Any) -> list[Any]:
    """The other dtypes that JAX would give to the product of a weak scalar and an argument."""
    return [dtype for dtype in strong if dtype != weak and 0 <= _kind(weak) <= _kind(dtype)]


def _casts(arrays: list[Array], yielding: dict[int, list[Any]]) -> Iterator[list[Array]]:
    """The arguments with some scalars cast: as few as will do, since a cast may lose digits."""
    dtypes = {dtype for found in yielding.values() for dtype in found}
    widest_first = sorted(dtypes, key=lambda dtype: (_kind(dtype) == 0, -_bits(dtype), dtype.name))
    # The first attempts must not use up all that are allowed.
    counts = range(1, len(yielding) + 1) if len(yielding) <= 4 else (len(yielding), 1)
    for count, dtype in itertools.product(counts, widest_first):
        for chosen in itertools.combinations((n for n in yielding if dtype in yielding[n]), count):
            yield [x.astype(dtype) if n in chosen else x for n, x in enumerate(arrays)]


def _dtypes_for_numbers(
    op: Op, arrays: list[Array], weak: list[int], results: Sequence[Array]
) -> dict[str, Any]:
    """By the path of each result. It is empty if the body needs arrays in those places."""
    # An eager call should not pay for a trial on each step. Only the harmless answer is kept,
    # because a lesson outlasts a change to the dtype of a captured weight.
    lessons, key = op.lessons, (__name__, *weak, *(x.dtype for x in (*arrays, *results)))
    if key in lessons:
        return {}
    found: dict[str, Any] = {}
    leaves = [_NUMBERS[_kind(x.dtype)] if n in weak else x for n, x in enumerate(arrays)]
    with contextlib.suppress(Exception):
        twin, inputs = op.with_leaves(leaves)
        specs: list[Spec] = sizes.sampled([sizes.spec_of(x.shape, x.dtype) for x in inputs])
        with threads.untraced():
            specs = twin.infer(specs, staging.default_device())
        found = {path: jnp.dtype(spec.dtype) for path, spec in zip(twin.result_paths(), specs)}
    if not any(_is_narrower(found.get(p), y.dtype) for y, p in zip(results, op.result_paths())):
        lessons[key] = True
    return found


def _is_narrower(dtype: Any, other: Any) -> bool:
    return dtype is not None and _kind(dtype) == _kind(other) and _bits(dtype) < _bits(other)


def _at_most(result: Array, dtype: Any) -> Array:
    if _is_narrower(dtype, result.dtype):
        return jax.lax.convert_element_type(result, dtype)
    return result

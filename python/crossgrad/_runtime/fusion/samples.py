"""Made-up data for the check, and what counts as the same result."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ... import _core
from ..._core import Spec
from ..._protocol import Array
from ..._protocol.fusion import AnySpec
from .. import registry
from .request import Leg

# Of the largest entry. TF32 keeps ten bits.
_TOLERANCES = {"float64": 1e-6, "complex128": 1e-6, "float16": 2e-2, "bfloat16": 6e-2}
_TOLERANCE = 4e-3


def inputs(leg: Leg, specs: Sequence[AnySpec], known: Mapping[int, Array]) -> Iterator[list[Array]]:
    """Data of either sign, then data that more functions accept, and then integers to divide by."""

    def made(spec: AnySpec, attempt: int, random: Any) -> Any:
        is_divisor = attempt == 2 and not spec.inexact
        return np.ones(spec.shape, spec.dtype) if is_divisor else sample(spec, random, attempt > 0)

    for attempt in range(3 if any("int" in spec.dtype for spec in specs) else 2):
        random = np.random.default_rng(0)
        yield [
            known[n] if n in known else handed_to(leg, made(spec, attempt, random))
            for n, spec in enumerate(specs)
        ]


def sample(spec: AnySpec, random: Any, is_tame: bool) -> Any:
    shape, dtype = spec.shape, np.dtype(spec.dtype)
    if not spec.inexact:
        bits = np.full(shape, dtype.kind == "b") if is_tame else random.integers(0, 2, shape)
        if dtype.kind != "b" and shape:
            # Some kernels trust offsets to start at zero and never fall.
            bits.sort()
            bits[..., :1] = 0
        return np.asarray(bits).astype(dtype)
    values = random.uniform(0.1, 0.9, shape) if is_tame else random.standard_normal(shape)
    if is_tame and len(shape) > 1 and shape[-1] == shape[-2]:
        # Positive definite, whichever triangle is read.
        values = values / (2 * max(shape[-1], 1)) + 0.5 * np.eye(shape[-1])
    elif not is_tame and len(shape) > 1:
        values /= math.sqrt(math.sqrt(max(shape[-1], 1)))
    if dtype.kind == "c":
        values = values + 0.1j * random.standard_normal(shape)
    return np.asarray(values).astype(dtype)


def handed_to(leg: Leg, array: Any) -> Array:
    with leg.tracer.at_full_width():
        return leg.tracer.placed(_core.convert(array, leg.framework, True))


def on_host(arrays: Sequence[Array], copy: bool | None = True) -> list[Any]:
    found: list[Any] = _core.convert(list(arrays), registry.resolve("numpy", "target"), copy)
    return found


def _widened(array: Any) -> Any:
    is_standard = array.dtype.kind in "fc" and array.dtype.itemsize > 2
    return array if is_standard else array.astype(np.float64)


def has_subnormals(array: Any) -> bool:
    if array.dtype.kind not in "fc":
        return False
    return bool(((array != 0) & (np.abs(array) < np.finfo(array.dtype).tiny)).any())


def _pieces(*arrays: Any) -> Iterator[Any]:
    """Side by side, and small enough to stay in the cache: a model's arrays are large."""
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    with np.nditer([*map(_widened, arrays)], flags, buffersize=1 << 15) as pieces:
        yield from pieces


def largest(array: Any) -> float:
    def of(sizes: Any) -> Any:
        return top if np.isfinite(top := sizes.max()) else sizes[np.isfinite(sizes)].max(initial=0)

    return float(max((of(np.abs(piece)) for piece in _pieces(array)), default=0))


def are_finite(arrays: Sequence[Any], of_each: Any = all) -> bool:
    """With `any`, one finite entry in each array is enough."""
    present = (array for array in arrays if array is not None)
    reduce = np.all if of_each is all else np.any
    return all(of_each(reduce(np.isfinite(piece)) for piece in _pieces(x)) for x in present)


def agree(found: Any, expected: Any, floor: float = 0) -> bool:
    if found is None or expected is None:
        return True
    if found.shape != expected.shape or found.dtype != expected.dtype:
        return False
    if not Spec((), expected.dtype).inexact:
        return bool(np.array_equal(found, expected))
    tolerance = _TOLERANCES.get(expected.dtype.name, _TOLERANCE)
    # XLA flushes subnormal numbers to zero.
    slack = tolerance * largest(expected) + floor + np.finfo(_widened(expected).dtype).tiny
    with np.errstate(all="ignore"):
        return all(
            np.abs(a - b).max() <= slack or np.allclose(a, b, 0, slack, equal_nan=True)
            for a, b in _pieces(found, expected)
        )

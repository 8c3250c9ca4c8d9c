"""Points CuPy at another framework's stream, which may be capturing a CUDA graph."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import cupy

from ..._core import Spec
from ..._runtime import registry


class _Handle:
    def __init__(self, raw: int) -> None:
        self._raw = raw

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._raw


@functools.lru_cache(maxsize=64)
def _foreign_stream(raw: int) -> Any:
    if hasattr(cupy.cuda.Stream, "from_external"):
        return cupy.cuda.Stream.from_external(_Handle(raw))
    return cupy.cuda.ExternalStream(raw)


def _allocate_for_graph(nbytes: int, /) -> Any:
    """Memory that lives as long as the graph. CuPy's pool would reuse it between replays."""
    framework = registry.resolve("cupy", "target")
    return framework.zeros(Spec((nbytes,), "uint8"), cupy.cuda.runtime.getDevice()).data


_allocator = contextvars.ContextVar("allocator", default=_allocate_for_graph)


@contextlib.contextmanager
def allocating_for_graph(allocate: Callable[[int], Any]) -> Iterator[None]:
    token = _allocator.set(allocate)
    try:
        yield
    finally:
        _allocator.reset(token)


@contextlib.contextmanager
def switched(device: int, stream: int | None, capturing: bool) -> Iterator[None]:
    unchanged = contextlib.nullcontext()
    with (
        cupy.cuda.Device(device),
        unchanged if stream is None else _foreign_stream(stream),
        cupy.cuda.using_allocator(_allocator.get()) if capturing else unchanged,
    ):
        yield

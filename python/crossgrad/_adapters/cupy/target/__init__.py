"""Runs CuPy bodies. Their derivatives come from rules."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Set
from typing import Any

import cupy

from ...._protocol import Array, Target
from ...._protocol.replay import Capturer
from ...._runtime.views import base_watcher
from ..private import generators
from . import protected
from .capture import CuPyCapturer

_UNCOUNTED_WRITERS = frozenset(
    ("RawKernel", "RawModule", "_JitRawKernel", "rawkernel", "out", "copyto", "at", "scatter_add")
)


@functools.cache
def _base_is_shared() -> Callable[[Array], bool]:
    # Made on first use, since an array touches the GPU.
    return base_watcher("base", cupy.empty(1).view())


class CuPyTarget(Target):
    @contextlib.contextmanager
    def journal(self, commit: bool = False) -> Iterator[None]:
        # cuRAND's state cannot be saved, so a run that must leave no trace gets other generators.
        if commit or generators is None:
            yield
            return
        kept, generators._random_states = generators._random_states, {}
        try:
            yield
        finally:
            generators._random_states = kept

    def capturer(self) -> type[Capturer]:
        return CuPyCapturer

    def save_state(self, value: Any) -> Callable[[], object] | None:
        if not isinstance(value, cupy.ndarray) or cupy.cuda.get_current_stream().is_capturing():
            return None
        before = self.clone(value)

        def restore() -> bool:
            if has_changed := self.differs(before, value):
                value[...] = before
            return has_changed

        return restore

    def clone(self, array: Array) -> Array:
        return array.view(type=cupy.ndarray).copy()

    def protect(self, array: Array) -> Array:
        return protected.protect(array)

    def differs(self, clone: Array, original: Array) -> bool:
        # Values cannot be read during a capture.
        if clone.shape != original.shape or cupy.cuda.get_current_stream().is_capturing():
            return True
        left, right = (self.clone(x).reshape(-1).view("uint8") for x in (clone, original))
        return bool((left != right).any())

    def uncounted_writers(self) -> Set[str]:
        return _UNCOUNTED_WRITERS

    def views_retained(self, output: Array) -> bool:
        return _base_is_shared()(output)

    def refused_write(self, error: BaseException) -> bool:
        return isinstance(error, ValueError) and protected.REFUSAL in str(error)

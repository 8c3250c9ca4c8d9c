"""Undoes a second run's changes to Warp's arrays and structs."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

import warp as wp

from .effects import plain
from .history import Saved
from .interception import reporting_to


def saver(value: Any) -> Callable[[], bool] | None:
    """A function that puts the contents back, and says whether they had changed."""
    if isinstance(value, ctypes.Structure | ctypes.Array):
        return _bytes_saver(value)
    if not wp.types.is_array(value) or not plain(value):
        return None
    with reporting_to(None, is_deaf=True):
        saved = Saved.of(*plain(value))

    def restore() -> bool:
        with reporting_to(None, is_deaf=True):
            changed = saved.place.numpy().tobytes() != saved.values.numpy().tobytes()
        if changed:
            with reporting_to(None):
                saved.restore()
        return bool(changed)

    return restore


def _bytes_saver(value: Any) -> Callable[[], bool]:
    """For a vector, or the form of a struct that kernels get."""
    saved = bytes(value)

    def restore() -> bool:
        changed = bytes(value) != saved
        ctypes.memmove(ctypes.addressof(value), saved, len(saved))
        return changed

    return restore

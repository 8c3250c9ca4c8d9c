"""Undoes a second run's changes to Dr.Jit's arrays and generators, and to Mitsuba's scenes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import drjit as dr

from ...._protocol import Array
from . import scenes
from .graph import TRACKING
from .scenes import handle, is_same

Restore: TypeAlias = Callable[[], bool]
"""Puts the contents back, and says whether they had changed."""


def saver(value: Any) -> Restore | None:
    if isinstance(value, dr.ArrayBase):
        return _array_saver(value)
    if roots := scenes.among([value]):
        return scenes.SavedScene(roots).restore
    if isinstance(value, dr.random.Generator):
        return _fields_saver(value, list(vars(value)))
    if hasattr(value, "set_tensor"):  # A texture.
        return _state_saver(value.tensor, value.set_tensor)
    fields = getattr(type(value), "DRJIT_STRUCT", None)
    return _fields_saver(value, list(fields)) if isinstance(fields, dict) else None


def _array_saver(array: Array) -> Restore:
    # A second handle costs nothing: Dr.Jit copies a shared variable before it writes to it.
    restore = _state_saver(lambda: array, lambda saved: _assign(array, saved))
    if not dr.grad_enabled(array):
        return restore
    gradient = dr.grad(array)

    def restore_with_gradient() -> bool:
        changed = restore()
        dr.set_grad(array, gradient)
        return changed

    return restore_with_gradient


def _fields_saver(holder: Any, names: list[str]) -> Restore:
    def field_saver(name: str) -> Restore:
        return _state_saver(lambda: getattr(holder, name), lambda old: setattr(holder, name, old))

    parts = list(map(field_saver, names))
    return lambda: sum(restore() for restore in parts) > 0


def _state_saver(read: Callable[[], Any], write: Callable[[Any], object]) -> Restore:
    with TRACKING:
        saved = handle(read())

    def restore() -> bool:
        with TRACKING:
            if changed := not is_same(read(), saved):
                write(handle(saved))
        return changed

    return restore


def _assign(array: Array, saved: Array) -> None:
    """Changes the array object itself, which may be held anywhere."""
    if not dr.is_tensor_v(array) and (dr.depth_v(array) > 1 or not dr.is_jit_v(array)):
        for position, part in enumerate(saved):
            array[position] = part
    elif array.shape == saved.shape:
        array.array[dr.mask_t(array.array)(True)] = saved.array
    else:  # Nothing else changes its size.
        array.__init__(saved)

"""Slots for what a traced function can edit between two calls, where no walk looks.

They cost too much for an eager call. An edit is either set back for each run, or reported.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

from .. import _core
from .._core import Framework
from . import contents, registry
from .contents import Contents, Glimpse, Namespace
from .spelling import may_draw

_SMALL, _LARGEST_SAMPLED = 1 << 10, 1 << 22
"""In elements."""


class _Variable(Contents):
    @property
    def value(self) -> bytes:
        return bytes(_on_host(self.subject).tobytes())

    @value.setter
    def value(self, memory: bytes) -> None:
        import numpy as np

        spec = _core.describe(self.subject)[0]
        self.subject.assign(np.frombuffer(memory, spec.dtype).reshape(spec.shape))


class _Saved(Contents):
    """Its value holds the target's function that brings one state back."""

    def __init__(self, subject: Any, save: Callable[[Any], Any], restore: object) -> None:
        super().__init__(subject)
        self._save, self._state = save, Contents(restore)

    @property
    def value(self) -> Contents:
        # A state tells whether it still holds only as it is brought back.
        now = Contents(self._save(self.subject))
        if now.subject is not None and self._state.subject():
            self.value = now
        return self._state

    @value.setter
    def value(self, state: Contents) -> None:
        state.subject()
        self._state = state


class _Sign(Glimpse):
    def __init__(self, subject: Any, read: Callable[[], object]) -> None:
        super().__init__(subject)
        self._read = read

    @property
    def value(self) -> object:
        return self._read()


def _on_host(array: Any) -> Any:
    return _core.convert(array, registry.resolve("numpy", "target"), None)


def _of_array(array: Any, owner: Framework) -> Contents | None:
    target = owner.adapter.target
    is_variable = target.outlives_trace(array)
    if target.version(array) is not None:
        return _Sign(array, functools.partial(target.version, array))
    size = math.prod(length or 1 for length in array.shape or ())
    if size <= _SMALL and not target.is_trainable(array):
        if is_variable:
            return _Variable(array)
        if (restore := target.save_state(array)) is not None:
            return _Saved(array, target.save_state, restore)
    if not (is_variable or owner.mutable):
        return _of_object(array, owner)
    if size > _LARGEST_SAMPLED:
        return None
    return _Sign(array, lambda: Glimpse(_on_host(array)).value)


def _of_object(value: Any, owner: Framework) -> Contents | None:
    """Such as a scene. It cannot be set back, since its other parts must stay live."""
    save = owner.adapter.target.save_state
    is_generator = "Generator" in type(value).__name__ or may_draw([type(value).__module__])
    if is_generator or (restore := save(value)) is None:
        return None
    saved = _Saved(value, save, restore)
    return _Sign(value, lambda: saved.value)


def _holder(leaf: Any, source: Framework) -> Contents | None:
    is_array = (owner := _core.framework_of(leaf)) is not None
    owner = owner or registry.owner_of(type(leaf))
    if owner is None or owner is source or contents.is_numpys(leaf):
        return None
    return (_of_array if is_array else _of_object)(leaf, owner)


def slots_of(leaves: Iterable[Any], source: Framework) -> list[Namespace]:
    """For a snapshot. The source's own edits are part of its program, and happen later."""
    return [(holder, ["value"]) for leaf in leaves if (holder := _holder(leaf, source))]

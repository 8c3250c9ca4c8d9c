"""Runs NumPy bodies. Their derivatives come from rules."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable, Hashable, Set
from typing import Any

import numpy as np

from ..._protocol import Array, Target
from ..._runtime.restorers import restorer
from ..._runtime.views import base_watcher
from . import global_generator

_UNCOUNTED_WRITERS = frozenset(
    ("setflags", "writeable", "data_as", "from_numpy", "at", *(f"overwrite_{x}" for x in "abcxy"))
)
_base_is_shared = base_watcher("base", np.empty(1).view())


class NumpyTarget(Target):
    def random_state(self) -> object:
        return global_generator.state()

    def set_random_state(self, state: Any) -> None:
        np.random.set_state(pickle.loads(state))

    def save_state(self, value: Any) -> Callable[[], object] | None:
        if isinstance(value, np.random.RandomState):
            return _generator_saver(lambda: value.get_state(legacy=False), value.set_state)
        if isinstance(value, np.random.SeedSequence):
            return _spawn_saver(value)
        if isinstance(bits := getattr(value, "bit_generator", value), np.random.BitGenerator):
            drawn = _generator_saver(lambda: bits.state, functools.partial(setattr, bits, "state"))
            spawned = _spawn_saver(bits.seed_seq)
            return lambda: any([drawn(), spawned()])
        is_writable = isinstance(value, np.ndarray) and value.flags.writeable
        return _array_saver(np.asarray(value)) if is_writable and value.dtype != object else None

    def memory_id(self, array: Array) -> Hashable:
        while isinstance(array.base, np.ndarray):
            array = array.base
        return int(array.__array_interface__["data"][0])

    def clone(self, array: Array) -> Array:
        return np.array(array)

    def protect(self, array: Array) -> Array:
        view = np.asarray(array).view()
        view.flags.writeable = False
        return view

    def differs(self, clone: Array, original: Array) -> bool:
        return bool(clone.shape != original.shape or clone.tobytes() != original.tobytes())

    def uncounted_writers(self) -> Set[str]:
        return _UNCOUNTED_WRITERS

    def views_retained(self, output: Array) -> bool:
        return _base_is_shared(output) or _is_borrowed(output)

    def refused_write(self, error: BaseException) -> bool:
        return isinstance(error, ValueError) and "read-only" in str(error)


def _generator_saver(read: Callable[[], Any], write: Callable[[Any], None]) -> Callable[[], object]:
    return restorer(lambda: pickle.dumps(read()), lambda state: write(pickle.loads(state)))


def _spawn_saver(seeds: Any) -> Callable[[], object]:
    def write(count: int) -> None:
        # The count is read-only.
        np.random.SeedSequence.__init__(seeds, **seeds.state | {"n_children_spawned": count})

    return restorer(lambda: getattr(seeds, "n_children_spawned", 0), write)


def _array_saver(array: Array) -> Callable[[], object]:
    def write(contents: bytes) -> None:
        array[...] = np.frombuffer(contents, array.dtype).reshape(array.shape)

    return restorer(array.tobytes, write)


def _is_borrowed(array: Array) -> bool:
    """Whether the memory is another object's, as after `frombuffer`, which may write it again."""
    owner = array if array.base is None else array.base
    return not isinstance(owner, np.generic) and not (
        isinstance(owner, np.ndarray) and owner.flags.owndata
    )

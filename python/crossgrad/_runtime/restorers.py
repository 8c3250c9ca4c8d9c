"""Saves and restores the state that is no slot: generators, caches and the contents of arrays."""

from __future__ import annotations

import array as typed
import functools
import random
import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from .. import _core
from .._core import Snapshot
from .._protocol import Target
from . import reach, registry
from .contents import CACHED, table_of

RandomState: TypeAlias = dict[str, Any]
Restore: TypeAlias = Callable[[], object]
"""Puts back what an array or a generator held. It may return whether that had changed."""

LARGE, HUGE = 1 << 20, 1 << 26
"""The bytes of a NumPy array that a second run does not copy, and that a trial does not."""


def random_state() -> RandomState:
    """The state of every global generator that a body may draw from."""
    state: RandomState = {"": random.getstate()}
    for framework in registry.imported():
        state[framework.adapter.name] = framework.adapter.target.random_state()
    return state


def set_random_state(state: RandomState) -> None:
    if "" in state:
        random.setstate(state[""])
    for framework in registry.loaded():
        if state.get(framework.adapter.name) is not None:
            framework.adapter.target.set_random_state(state[framework.adapter.name])


def target_of(value: object) -> Target | None:
    """The target that knows an array, or a framework's other object."""
    owner = _core.framework_of(value) or registry.owner_of(type(value))
    return owner and owner.adapter.target


def _restorer_of(value: Any) -> Restore | None:
    if type(value) is random.Random:
        return restorer(value.getstate, value.setstate)
    if type(value) is typed.array:
        fill = functools.partial(value.__setitem__, slice(None))
        return restorer(lambda: value[:], fill)
    if type(value) is threading.local:
        return attributes_restorer(value)
    if type(value) is CACHED:
        return _cache_restorer(value)
    target = target_of(value)
    return None if target is None else target.save_state(value)


def restorer(read: Callable[[], Any], write: Callable[[Any], object]) -> Restore:
    """For state that can be read as a comparable value."""
    before = read()

    def restore() -> bool:
        if differs := read() != before:
            write(before)
        return bool(differs)

    return restore


def _cache_restorer(cached: Any) -> Restore:
    """Forgets new entries alone, since an old one may be a model that has been trained."""
    old = set(entries := table_of(cached))

    def restore() -> None:
        for key in entries.keys() - old:
            del entries[key]

    return restore


def attributes_restorer(value: object) -> Restore:
    """For an object that the walk does not open."""
    before = Snapshot([vars(value)], reach.QUICK)
    return lambda: bool(reach.assign(before.changes()))


def saved(values: Iterable[object]) -> list[tuple[Any, Restore]]:
    return [(value, restore) for value in values if (restore := _restorer_of(value)) is not None]


def is_array(value: object) -> bool:
    return _core.framework_of(value) is not None


def is_large(value: Any, limit: int) -> bool:
    """Whether this is a NumPy array that is more likely a data set than state."""
    owner = _core.framework_of(value)
    return owner is not None and owner.adapter.name == "numpy" and value.nbytes > limit

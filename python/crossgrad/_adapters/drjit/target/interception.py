"""Every function of Dr.Jit and Mitsuba that crossgrad replaces. Outside a body each is unchanged.

Neither offers a hook for these events.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import drjit as dr

from ...._protocol import Array
from ..arrays import unevaluated
from ..nesting import Run, current
from ..private import DEFERRING, flags
from . import renders, scenes

_PASSES = ("backward", "backward_from", "backward_to", "forward", "forward_from", "forward_to")
REPLACED: set[str] = set()


def install() -> None:
    """Replaces the functions of whichever of the two is imported, once."""
    if "mitsuba" in REPLACED:
        return
    if "drjit" not in REPLACED:
        REPLACED.add("drjit")
        _replace(dr, "custom", _custom)
        for name in (*_PASSES, "traverse"):
            _replace(dr, name, _keeping_edges)
    if "mitsuba" in sys.modules and sys.modules["mitsuba"].variant() is not None:
        REPLACED.add("mitsuba")
        _replace(sys.modules["mitsuba"].SceneParameters, "__setitem__", _store)
        _replace(sys.modules["mitsuba"].SceneParameters, "update", _update)


def _replace(owner: object, name: str, in_a_body: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        if (run := current.run) is None:
            return original(*args, **kwargs)
        return in_a_body(original, run, *args, **kwargs)

    setattr(owner, name, replacement)


def _custom(original: Callable[..., Any], run: Run, /, *args: Any, **kwargs: Any) -> Any:
    if not run.is_recording or flags() & DEFERRING:
        return original(*args, **kwargs)
    return renders.custom(original, run, *args, **kwargs)


def _keeping_edges(original: Callable[..., Any], run: Run, /, *args: Any, **kwargs: Any) -> Any:
    """A pass of the body's own, which must not remove edges that the caller's derivative needs."""
    if not run.is_recording or flags() & DEFERRING:
        return original(*args, **kwargs)
    if args[1:] and isinstance(args[-1], int | dr.ADFlag):
        kwargs["flags"], args = args[-1], args[:-1]
    given = kwargs.get("flags", dr.ADFlag.Default)
    kwargs["flags"] = int(getattr(given, "value", given)) & ~dr.ADFlag.ClearEdges.value
    # The passes that custom operations make on the way are over graphs of their own.
    run.ran_a_pass, run.is_recording = True, False
    try:
        return original(*args, **kwargs)
    finally:
        run.is_recording = True


def _store(original: Callable[..., Any], run: Run, table: Any, key: str, value: Any) -> None:
    """An argument in a scene would follow the caller's later writes, so the scene gets a copy."""
    _claim(run, table)
    shared = set() if flags() & DEFERRING else {tensor.array.index for tensor in run.inputs}

    def unshared(flat: Array) -> Array:
        if flat.index not in shared or not len(flat):
            return flat
        dr.schedule(copy := unevaluated(flat))
        return copy

    original(table, key, scenes.with_flats(value, unshared) if shared else value)


def _update(original: Callable[..., Any], run: Run, table: Any, *args: Any, **kwargs: Any) -> Any:
    _claim(run, table)
    return original(table, *args, **kwargs)


def _claim(run: Run, table: Any) -> None:
    if not run.tables:
        scenes.LOCK.acquire()  # The end of the run releases it.
    if not any(table is known for known in run.tables):
        run.tables = [*run.tables, table]

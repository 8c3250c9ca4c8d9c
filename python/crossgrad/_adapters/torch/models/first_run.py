"""Finds a model's one-time set-up whose work would end with the replica that it ran on.

Its flag is a note, and would reach the original without that work.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ...._core import Snapshot
from ...._runtime import reach, setting_up
from .notes import is_data


class FirstRun:
    """The replicas of one call, as they were before it."""

    def __init__(self, parts: Sequence[Any]) -> None:
        self._parts = parts
        self._members = list(map(_members, parts))
        # The original has the same tables.
        tables = [x for part in parts for key, x in vars(part).items() if "_hooks" in key]
        self._hooks = Snapshot(tables, reach.FULL)

    def refuse_lost_work(self, name: str, is_tied: Callable[[list[object]], bool]) -> None:
        """`is_tied` tells whether some values lead to the replicas or to their weights."""
        hooks = self._hooks.changes()
        has_tied_hook = is_tied([reach.get(holder, key) for holder, key, _ in hooks])
        if lost := "a hook" if has_tied_hook else next(self._lost(), None):
            reach.assign(hooks)
            raise ValueError(
                f"{name}: the call set up {lost}, and that would be lost. Call the model once "
                "before wrap_module."
            )

    def _lost(self) -> Iterator[str]:
        lost: list[str] = []
        noted: list[tuple[type, str]] = []
        has_new_part = False
        for part, before in zip(self._parts, self._members):
            for key, value in _members(part).items():
                if key in before and value is before[key]:
                    continue
                is_part = part._modules.get(key) is not None
                if key in part._parameters or (is_part and list(value.parameters())):
                    yield from () if before.get(key) is not None else [repr(key)]
                elif is_data(value):
                    noted.append((type(part), key))
                else:
                    lost.append(key)
                    has_new_part |= is_part
        for cls, flag in noted if lost else ():
            methods = (x for base in cls.__mro__ for x in vars(base).values())
            codes = [x.__code__ for x in methods if type(x) is types.FunctionType]
            if names := setting_up.spelt_behind(flag, codes):
                yield from (repr(key) for key in lost if has_new_part or key in names)


def _members(part: Any) -> dict[str, Any]:
    return {**vars(part), **part._parameters, **part._modules}

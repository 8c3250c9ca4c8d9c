"""Containers without tensors, which an eager body gets itself and a compiled one as a copy."""

from __future__ import annotations

import operator
from typing import Any, TypeAlias

from . import outline
from .outline import Outline

Refills: TypeAlias = tuple[tuple[int, tuple[str, ...], Outline], ...]
"""For each container that has changed: its place, its attributes' names, and what it holds."""


class Copies:
    """Tells which of a call's rebuilt containers have changed since it was made."""

    def __init__(self, containers: dict[int, Any]) -> None:
        self._before = [(n, x, _contents(x)[1]) for n, x in containers.items()]

    def changed(self) -> Refills:
        found = ((n, before, *_contents(x)) for n, x, before in self._before)
        return tuple(
            (n, names, outline.Leaves(outline.RESULTS).take(now))
            for n, before, names, now in found
            if len(now) != len(before) or not all(map(operator.is_, now, before))
        )


def _contents(container: Any) -> tuple[tuple[str, ...], list[Any]]:
    if isinstance(container, list | dict):
        return (), [*container] if isinstance(container, list) else outline.flat_items(container)
    _, (_, names), values = outline.attributes(container)
    return names, values


def refill(container: Any, names: tuple[str, ...], contents: Outline) -> None:
    """Repeats a body's change on the caller's own container. Dynamo traces this."""
    parts = outline.build(contents, {})
    if isinstance(container, list):
        container[:] = parts
    elif isinstance(container, dict):
        container.clear()
        container.update(dict(zip(parts[::2], parts[1::2])))
    else:
        for name, part in zip(names, parts):
            setattr(container, name, part)

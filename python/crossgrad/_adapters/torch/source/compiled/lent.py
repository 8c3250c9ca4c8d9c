"""Containers without tensors, which an eager body gets itself and a compiled one as a copy."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from . import outline
from .outline import Outline


class Copies:
    """Tells which of a call's rebuilt containers have changed since it was made."""

    def __init__(self, containers: Sequence[Any]) -> None:
        self._containers, self._before = containers, list(map(_contents, containers))

    def changed(self) -> tuple[tuple[int, Outline], ...]:
        return tuple(
            (n, outline.Leaves(outline.RESULTS).contents(container))
            for n, (container, before) in enumerate(zip(self._containers, self._before))
            if len(now := _contents(container)) != len(before)
            or not all(map(operator.is_, now, before))
        )


def _contents(container: Any) -> list[Any]:
    if isinstance(container, list):
        return list(container)
    if isinstance(container, dict):
        return [*container, *container.values()]
    return outline.attributes(container)[2]


def refill(container: Any, contents: Outline) -> None:
    """Repeats a body's change on the caller's own container. Dynamo traces this."""
    _, names, children = contents
    parts = [outline.build(child, {}) for child in children]
    if isinstance(container, list):
        container[:] = parts
    elif isinstance(container, dict):
        container.clear()
        container.update(dict(zip(parts[::2], parts[1::2])))
    else:
        for name, part in zip(names, parts):
            setattr(container, name, part)

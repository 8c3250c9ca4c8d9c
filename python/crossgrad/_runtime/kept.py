"""Arguments that outlive a call: in what the body can reach, or among its results."""

from __future__ import annotations

import dis
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

from .. import _core
from .._core import Body, Snapshot
from .._protocol import Array
from . import hidden, reach

_COMPUTING = ("CALL", "BINARY", "UNARY", "LOAD_ATTR")


def unshare(body: Body, arrays: Sequence[Array]) -> None:
    """Puts a copy in each place where the body has left one of these arrays."""
    target = body.framework.adapter.target
    convert = functools.partial(_core.convert, target=body.framework, copy=True)
    copy = getattr(target, "_unshared", target.clone if body.framework.mutable else convert)
    copies = {id(array): copy(array) for array in arrays}
    for array in arrays:
        hidden.hand_over(array, copies[id(array)])

    def replaced(value: Any) -> Any:
        if not issubclass(cls := type(value), tuple):
            # A copy cannot stand for a subclass, unless that is an adapter's protected view.
            found = copies.get(id(value), value)
            return found if type(found) is cls or cls.__module__.startswith("crossgrad.") else value
        items = list(map(replaced, value))
        is_same = all(new is old for new, old in zip(items, value, strict=True))
        return value if is_same else tuple.__new__(cls, items)

    assert body.result is not None
    returned = [leaf for _, leaf, _ in body.result.labelled_statics("")]
    for holder, key, value in Snapshot([*body.roots, *returned], reach.FULL).slots():
        if (new := replaced(value)) is not value:
            reach.put(holder, key, new)


def only_passes_on(function: Callable[..., Any]) -> bool:
    """Whether a function computes nothing, so that its reader sees it return its arguments."""
    return type(function) is types.FunctionType and _computes_nothing(function.__code__)


@functools.lru_cache(maxsize=256)
def _computes_nothing(code: types.CodeType) -> bool:
    return not any(step.opname.startswith(_COMPUTING) for step in dis.get_instructions(code))

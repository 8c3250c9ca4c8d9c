"""Arrays inside objects that are no containers, and so do not cross."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

from .. import _core
from .._core import Body, Snapshot
from .._protocol import Array, Linearization
from . import reach
from .reach import Slot


class Withheld:
    """Stands in a traced call's result for an object that only a real run can give."""

    __slots__ = ("_class", "_label")

    def __init__(self, label: str, cls: type) -> None:
        self._label, self._class = label, cls

    def __eq__(self, other: object) -> bool:
        return isinstance(other, self._class | Withheld)

    def __hash__(self) -> int:
        return hash(self._class)

    def __repr__(self) -> str:
        return f"<{self._label}, a {self._class.__name__} that compiled code cannot hold>"

    def explain(self) -> str:
        return (
            f"{self._label} is a {self._class.__name__} that the body fills on each run, so it "
            "has no value in compiled or batched code. Return its data as arrays, in a tuple, "
            "dict, dataclass or registered pytree, or make the call outside that code."
        )

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(self.explain())

    def __getattr__(self, name: str) -> NoReturn:
        raise (AttributeError if name.startswith("_") else TypeError)(self.explain())

    __getitem__ = __len__ = __bool__ = __contains__ = __float__ = __int__ = __call__ = _refuse


def withhold_made_up(body: Body, written: Sequence[Slot]) -> None:
    """Takes out of a trial's result each object that the trial made or filled."""
    filled = {id(holder) for holder, _, _ in written}

    def replace(path: str, value: Any, is_fresh: bool) -> Any:
        found = Snapshot([value], reach.QUICK)
        is_container = isinstance(value, tuple | list | dict | set)
        was_filled = is_container and not filled.isdisjoint(map(id, found.objects))
        if was_filled or (is_fresh and any(map(_differs_each_time, found.objects))):
            return Withheld(f"{body.name}: {path}", type(value))
        return value

    if body.result is None:
        raise RuntimeError(
            f"{body.name}: the target's adapter inferred the result without calling the body, "
            "which alone shows its structure. Call it, or return None from infer."
        )
    statics = body.result.labelled_statics("result")
    body.result = body.result.with_statics([replace(*static) for static in statics])


def refuse_withheld(body: Body) -> None:
    for path, value, _ in body.statics:
        for leaf in Snapshot([value], reach.QUICK).leaves:
            if type(leaf) is Withheld:
                raise TypeError(f"{body.name}: {path} cannot be passed on. {leaf.explain()}")


def _differs_each_time(value: object) -> bool:
    """Whether a later run's object would not compare equal to this one."""
    if (owner := _core.framework_of(value)) is not None:
        return owner.adapter.name != "numpy" or bool(getattr(value, "size", 1) != 1)
    cls: Any = type(value)
    return cls.__eq__ is object.__eq__ and reach.opening_of_type(cls).form == "object"


_REMEDY = (
    "Hold the arrays in a tuple, dict, dataclass or registered pytree that is passed and returned, "
    "or detach them if they are meant to be constants."
)


class _Stashed(NamedTuple):
    lifeline: object
    makers: list[str]
    """The function whose run tracks the array. It is emptied by that run's backward pass."""
    was_returned: bool
    place: str | None


STASHED: dict[int, _Stashed] = {}
"""By `id`, the arrays that a differentiated run tracks, and has left in an object."""


def note_stashed(body: Body, run: Linearization, arrays: Sequence[Array]) -> list[str] | None:
    assert body.result is not None
    returned = [leaf for _, leaf, _ in body.result.labelled_statics("")]
    makers, tracked = [body.name], list(filter(run.is_downstream, arrays))
    for array in tracked:
        holder = next((leaf for leaf in returned if _path_in(leaf, "", array)), None)
        place = None if holder is not None else _path_in(body.function, "its closure", array)
        forget = functools.partial(STASHED.pop, id(array))
        # An array that takes no weak reference is kept, with its `id`, for as long as its holder.
        for anchor, kept in (array, None), (holder, array):
            if type(anchor).__weakrefoffset__:
                entry = weakref.ref(anchor, forget), kept
                STASHED[id(array)] = _Stashed(entry, makers, holder is not None, place)
                break
    return makers if tracked else None


def hand_over(array: Array, copy: Array) -> None:
    """Has a copy that takes an array's place stand for it."""
    if copy is not array and (stashed := STASHED.get(id(array))) and type(copy).__weakrefoffset__:
        lifeline = weakref.ref(copy, functools.partial(STASHED.pop, id(copy)))
        STASHED[id(copy)] = stashed._replace(lifeline=lifeline)


def awaiting_gradients(body: Body) -> list[Array]:
    """The arrays in the body's reach that an earlier run still tracks."""
    leaves = Snapshot(body.roots, reach.QUICK).leaves
    found = (x for x in leaves if (stashed := STASHED.get(id(x))) and stashed.makers)
    return [x for x in found if _core.framework_of(x) is body.framework]


def refuse_stashed(body: Body, run: Linearization, arrays: Sequence[Array]) -> None:
    for array in arrays:
        stashed = STASHED.get(id(array))
        if stashed is None or not stashed.makers or (is_read := run.is_upstream(array)) is False:
            continue
        path = _path(body, array)
        if is_read or (stashed.was_returned and path is not None):
            where = path or stashed.place or "an array in its reach"
            raise TypeError(
                f"{body.name}: {where} was left there by an earlier call of {stashed.makers[0]}, "
                "and its gradient cannot return to that call: arrays inside other objects, such as "
                f"a cache, do not cross. {_REMEDY}"
            )


def refuse_lost(body: Body) -> None:
    """Only an attribute that the body names counts, since a `self` may hold anything."""
    for path, key, array in _held_by_arguments(body):
        if body.source.adapter.source.is_lost_abroad(array) and (
            not isinstance(key, str) or reach.spells(body, frozenset([key]))
        ):
            raise TypeError(
                f"{body.name}: {path} is tracked by {body.source.adapter.name}, but lies inside an "
                f"object that does not cross, so its gradient would be lost. {_REMEDY}"
            )


def explain(body: Body, error: BaseException) -> None:
    held = _held_by_arguments(body)
    named = (
        p for p, key, _ in held if not isinstance(key, str) or reach.spells(body, frozenset([key]))
    )
    if (path := next(named, None)) is not None:
        error.add_note(
            f"{body.name}: {path} is still an array of {body.source.adapter.name}, since it lies "
            "inside an object that does not cross. Pass it in a tuple, dict, dataclass or pytree."
        )


def _held_by_arguments(body: Body) -> Iterator[tuple[str, Any, Array]]:
    for root, value, _ in body.statics:
        for path, key, array in _held(value, root):
            if _core.framework_of(array) is body.source:
                yield path, key, array


def _held(value: object, root: str) -> Iterator[tuple[str, Any, Any]]:
    """Each slot's value, or each of its items, with a description and the slot's key."""
    for _, key, held in Snapshot([value], reach.QUICK).slots():
        part = f'"{key}"' if isinstance(key, str) and key != "cell_contents" else "an array"
        for item in held if type(held) in (tuple, list) else (held,):
            yield f"{part} in {root} ({type(value).__name__})", key, item


def _path_in(value: object, root: str, array: Array) -> str | None:
    return next((path for path, _, item in _held(value, root) if item is array), None)


def _path(body: Body, array: Array) -> str | None:
    for root, value, _ in body.statics:
        if value is array:
            return root
    return next(
        filter(None, (_path_in(value, root, array) for root, value, _ in body.statics)), None
    )

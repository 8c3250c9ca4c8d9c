"""What a call leaves in a module besides its buffers: counts, masks, hidden states and caches.

Such a *note* lasts from call to call, as it does in torch, with two exceptions. A tensor made from
the weights alone is a cache, and would be stale for the next call's weights. And a note that comes
with a new buffer describes that buffer, which goes to the caller and not to the original.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.utils.weak

from ...._core import Snapshot, same_values
from ...._runtime import footprint, reach
from ...._runtime.reach import Slot
from ...._runtime.second_runs import Sandbox

_OWN_ATTRIBUTES = frozenset(vars(torch.nn.Module()))
_ATOMS = (bool, int, float, str, type(None))
_WEIGHTS, _ARGUMENTS = 1, 2


class Notes:
    def __init__(self, parts: Sequence[Any]) -> None:
        self._parts = parts
        self._holders = [_holders(part) for part in parts]
        self._is_cache: dict[tuple[int, Any], bool] = {}
        self._classified: set[tuple[int, Any]] = set()
        self._beside_buffers: dict[int, dict[str, Any]] = {}

    def watch(self, parts: Sequence[Any]) -> Watch:
        """Prepares the modules that a call is about to run, which are replicas or the originals."""
        for n, notes in self._beside_buffers.items():
            given, own = (list(_tensors(part._buffers)) for part in (parts[n], self._parts[n]))
            # A caller that starts again from the original's buffers has left these notes behind.
            if not same_values(given, own):
                vars(parts[n]).update(notes)
        return Watch(parts, [holder for holders in self._holders for holder in holders])

    def keep(self, watch: Watch, trace: Callable[[Origins], dict[int, list[Slot]]]) -> None:
        """Hands the originals the notes that last. `trace` repeats the call and lists its notes."""
        if not (found := watch.undo(self._parts, self._holders)):
            return
        slots = (
            slot
            for notes in found.values()
            for slot in notes
            if any(map(_is_float, _tensors(slot[2])))
        )
        if unknown := [slot for slot in slots if reach.place(slot) not in self._classified]:
            self._classify(unknown, trace)
        for n, notes in found.items():
            old, new = watch.buffers[n], watch.parts[n]._buffers
            if old.keys() != new.keys():
                continue
            if any(map(self._is_cache.get, map(reach.place, notes))):
                # A cache's size or key is noted beside it, and goes with it.
                notes = [slot for slot in notes if self._is_cache.get(reach.place(slot)) is False]
            if watch.parts[n] is self._parts[n] or all(
                map(operator.is_, old.values(), new.values())
            ):
                reach.assign(notes)
                self._holders[n] = _holders(self._parts[n])
            elif not footprint.is_taking_notes():
                own = vars(self._parts[n])
                reach.assign(slot for slot in notes if slot[0] is not own)
                attributes = {key: value for holder, key, value in notes if holder is own}
                self._beside_buffers[n] = self._beside_buffers.get(n, {}) | attributes

    def write_back(self) -> None:
        for n, notes in self._beside_buffers.items():
            vars(self._parts[n]).update(notes)
        self._beside_buffers = {}

    def _classify(
        self, slots: list[Slot], trace: Callable[[Origins], dict[int, list[Slot]]]
    ) -> None:
        origins = Origins()
        with Sandbox(roots=self._parts[:1]), torch.no_grad():
            first = [slot for notes in trace(origins).values() for slot in notes]
            reach.assign(first)
            # With its caches filled, a call changes only what runs on, such as a count.
            again = {reach.place(slot) for notes in trace(origins).values() for slot in notes}
        for slot in first:
            kinds = {origins.of(tensor) for tensor in _tensors(slot[2])} - {0}
            if kinds or reach.place(slot) in again:
                self._is_cache[reach.place(slot)] = kinds == {_WEIGHTS}
        self._classified.update(map(reach.place, slots))

    def found_by(self, watch: Watch) -> dict[int, list[Slot]]:
        return watch.undo(self._parts, self._holders)


class Watch:
    """The modules of one call, as they were before it."""

    def __init__(self, parts: Sequence[Any], holders: list[object]) -> None:
        self.parts = parts
        self.attributes = [vars(part).copy() for part in parts]
        self.buffers = [dict(part._buffers.items()) for part in parts]
        self.shared = Snapshot(holders, reach.QUICK) if holders else None

    def undo(self, originals: Sequence[Any], holders: list[list[object]]) -> dict[int, list[Slot]]:
        """Takes the call's notes out of the originals, and lists them as their slots, by module."""
        found: dict[int, list[Slot]] = {}
        for n, (part, before) in enumerate(zip(self.parts, self.attributes)):
            after = vars(part)
            if len(after) == len(before) and all(
                map(operator.is_, after.values(), before.values())
            ):
                continue
            own = vars(originals[n])
            for key, value in list(after.items()):
                old = before.get(key, reach.UNSET)
                if (
                    value is not old
                    and key not in _OWN_ATTRIBUTES
                    and (after is own or is_data(value))
                ):
                    found.setdefault(n, []).append((own, key, value))
                    if after is own:
                        reach.put(own, key, old)
        tables = {id(vars(part)) for part in originals}
        for old in self.shared.changes() if self.shared else ():
            if id(old[0]) not in tables:
                found.setdefault(_owner(old[0], holders), []).extend(reach.assign([old]))
        return found


class Origins(torch.overrides.TorchFunctionMode):
    """Follows which tensors are made from the weights, and which from the arguments."""

    def __init__(self) -> None:
        super().__init__()
        self._marks: Any = torch.utils.weak.WeakIdKeyDictionary()

    def starting_from(self, weights: object, arguments: object) -> Origins:
        for tensors, mark in (weights, _WEIGHTS), (arguments, _ARGUMENTS):
            self._marks.update((tensor, mark) for tensor in _tensors(tensors))
        return self

    def of(self, tensor: Any) -> int:
        mark: int = self._marks.get(tensor, 0)
        return mark

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        # These take only a type or a shape from their other operands.
        borrows = name.startswith("new_") or name.endswith("_like")
        operands = args[:1] if name in ("to", "type_as", "view_as", "expand_as") else (args, kwargs)
        mark = 0
        for tensor in () if borrows else _tensors(operands):
            mark |= self.of(tensor)
        for tensor in _tensors(args[0] if name == "__setitem__" else result) if mark else ():
            self._marks[tensor] = self.of(tensor) | mark
        return result


def _holders(part: Any) -> list[object]:
    """The attributes that a replica shares with its original, and that a call could fill."""
    values = (value for key, value in vars(part).items() if key not in _OWN_ATTRIBUTES)
    return [value for value in values if not isinstance(value, (*_ATOMS, tuple, torch.Tensor))]


def _owner(holder: object, holders: list[list[object]]) -> int:
    reached = (Snapshot(own, reach.QUICK).objects if own else () for own in holders)
    return next((n for n, found in enumerate(reached) if any(x is holder for x in found)), 0)


def _tensors(value: object) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)


def _is_float(tensor: Any) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())


def is_data(value: object) -> bool:
    """Other values may refer to the replica, which the original must not keep."""
    if type(value) in (tuple, list, dict, torch.Size):
        items: Any = value.values() if isinstance(value, dict) else value
        return all(map(is_data, items))
    handle = torch.utils.hooks.RemovableHandle
    return isinstance(value, (*_ATOMS, torch.Tensor, torch.dtype, torch.device, handle))

"""The values that a backward pass needs, saved just before something overwrites them.

Warp's adjoints read their kernels' arguments from the arrays as they are then.
"""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import weakref
from collections.abc import Iterator
from typing import Any, TypeAlias

import warp as wp

Span: TypeAlias = tuple[int, int]


class Memory:
    """An allocation, which its views share."""

    def __init__(self, root: Any) -> None:
        self.root = root
        self.readers: weakref.WeakKeyDictionary[History, dict[Span, Any]]
        self.readers = weakref.WeakKeyDictionary()
        """The parts whose present values each history needs."""


MEMORIES: weakref.WeakValueDictionary[object, Memory] = weakref.WeakValueDictionary()
"""Those that a recorded run has touched, for as long as that run can be differentiated."""


def memory_of(array: Any) -> Memory:
    key = _key(root := _root(array))
    return MEMORIES.get(key) or MEMORIES.setdefault(key, Memory(root))


def known_memory(array: Any) -> Memory | None:
    return MEMORIES.get(_key(_root(array)))


def _root(array: Any) -> Any:
    while isinstance(getattr(array, "_ref", None), wp.array):
        array = array._ref
    return array


def _key(root: Any) -> object:
    return root.ptr, root.capacity, root.device.ordinal


def span(array: Any) -> Span:
    reaches = [(extent - 1) * stride for extent, stride in zip(array.shape, array.strides)]
    first = array.ptr + sum(reach for reach in reaches if reach < 0)
    return first, first + sum(map(abs, reaches)) + wp.types.type_size_in_bytes(array.dtype)


def layout(array: Any) -> object:
    return span(array), array.shape, array.strides


def overlap(first: Span, second: Span) -> bool:
    return first[0] < second[1] and second[0] < first[1]


def alias(model: Any, owner: Any = None, offset: int = 0, grad: Any = None) -> Any:
    """An array laid out as `model`, over its memory or `owner`'s, with a gradient of its own."""
    owner = model if owner is None else owner
    array = wp.array(
        ptr=owner.ptr + offset,
        dtype=model.dtype,
        shape=model.shape,
        strides=model.strides,
        device=model.device,
        grad=grad,
    )
    array._ref = owner
    return array


@dataclasses.dataclass
class Saved:
    place: Any
    values: Any

    @classmethod
    def of(cls, array: Any) -> Saved:
        place = alias(array)
        return cls(place, wp.clone(place, requires_grad=False))

    def is_in_place(self) -> bool:
        """Whether the values are known to be unchanged. Asking a GPU would make the host wait."""
        on_host = self.place.device.is_cpu and self.place.is_contiguous
        return bool(on_host) and _bytes(self.place) == _bytes(self.values)

    def restore(self) -> None:
        wp.copy(self.place, self.values)


def _bytes(array: Any) -> bytes:
    first, end = span(array)
    return ctypes.string_at(first, end - first)


class History:
    """A run's steps, and between them the values that the steps before need."""

    def __init__(self) -> None:
        self.entries: list[Any] = []
        self.memories: set[Memory] = set()
        self.disturbed: dict[object, Any] = {}
        """The arrays that the backward pass itself writes to, by `layout`."""
        self._latest: dict[object, Saved] = {}

    def need(self, array: Any) -> None:
        self.memories.add(memory := memory_of(array))
        memory.readers.setdefault(self, {})[span(array)] = array

    def save(self, memory: Memory) -> None:
        """Saves what it needs of a memory now, for writes that will come unseen."""
        for array in memory.readers.pop(self, {}).values():
            saved = self._latest.get(key := layout(array))
            if saved is None or not saved.is_in_place():
                saved = self._latest[key] = Saved.of(array)
            self.entries.append(saved)

    @contextlib.contextmanager
    def rewinding(self) -> Iterator[Iterator[Any]]:
        """Gives the steps, last first, each amid the values that it saw. These last for a block."""
        present = {key: Saved.of(array) for key, array in self.disturbed.items()}

        def steps() -> Iterator[Any]:
            for entry in reversed(self.entries):
                if not isinstance(entry, Saved):
                    yield entry
                elif not entry.is_in_place():
                    if (key := layout(entry.place)) not in present:
                        present[key] = Saved.of(entry.place)
                    entry.restore()

        try:
            yield steps()
        finally:
            for saved in reversed(present.values()):
                saved.restore()


def before_write(array: Any, writer: History | None) -> None:
    """Saves the array's values for each history that needs some of them."""
    memory = known_memory(array)
    if memory is None or not memory.readers:
        return
    written, saved = span(array), None
    for history, needed in list(memory.readers.items()):
        # A write that a graph captures does not happen now.
        if history is not writer and array.device.is_capturing:
            continue
        if hit := [part for part in needed if overlap(part, written)]:
            saved = saved or Saved.of(array)
            history.entries.append(saved)
            for part in hit:
                if array.is_contiguous and written[0] <= part[0] and part[1] <= written[1]:
                    del needed[part]
            if not needed:
                del memory.readers[history]


def before_unknown_writes() -> None:
    for memory in list(MEMORIES.values()):
        for history in list(memory.readers):
            history.save(memory)

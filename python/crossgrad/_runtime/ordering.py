"""Which traced calls must keep their order: those with effects, and their readers."""

from __future__ import annotations

import weakref

from .footprint import Footprint

# By identity: a footprint lives as long as its call, and so as long as any program that has it.
_writers: weakref.WeakValueDictionary[int, Footprint] = weakref.WeakValueDictionary()
_readers: weakref.WeakValueDictionary[int, Footprint] = weakref.WeakValueDictionary()
_disturbed: weakref.WeakValueDictionary[int, Footprint] = weakref.WeakValueDictionary()


def announce(footprint: Footprint) -> bool:
    """Notes a traced call. Returns whether calls that were free so far now need an order."""
    key = id(footprint)
    if key in _writers or key in _readers or key in _disturbed:
        return False
    if not footprint.writes:
        is_disturbed = any(disturbs(writer, footprint) for writer in _all(_writers))
        (_disturbed if is_disturbed else _readers)[key] = footprint
        return False
    _writers[key] = footprint
    late = [reader for reader in _all(_readers) if disturbs(footprint, reader)]
    for reader in late:
        _disturbed[id(reader)] = _readers.pop(id(reader), reader)
    return bool(late)


def disturbs(writer: Footprint, reader: Footprint) -> bool:
    return not writer.writes.isdisjoint(reader.reads)


def is_ordered(footprint: Footprint) -> bool:
    """For a call that has been announced. The answer may later turn from no to yes."""
    return footprint.has_effects or id(footprint) in _disturbed


def is_taken_for_pure(footprint: Footprint) -> bool:
    """Whether a compiler that needs to be told of effects has been told of none."""
    return not footprint.has_effects and (id(footprint) in _readers or id(footprint) in _disturbed)


def can_be_repeated(footprint: Footprint) -> bool:
    """Whether a ticket holds all the state that a run starts from. It holds no arrays."""
    if footprint.ordered or footprint.writes_arrays:
        return False
    return not is_ordered(footprint) or not any(
        writer.writes_arrays and disturbs(writer, footprint) for writer in _all(_writers)
    )


def _all(footprints: weakref.WeakValueDictionary[int, Footprint]) -> list[Footprint]:
    """A copy, which another thread's trace cannot change."""
    return [found for reference in footprints.valuerefs() if (found := reference()) is not None]

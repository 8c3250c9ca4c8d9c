"""Reads the state of NumPy's global generator, whose public way takes longer than a small call."""

from __future__ import annotations

import ctypes
import pickle
from typing import Any

import numpy as np

from ..._runtime.probes import probe


def _memory(*objects: object) -> list[bytes]:
    """What these objects hold past their headers. It is only ever compared."""
    start = object.__basicsize__
    return [ctypes.string_at(id(x) + start, type(x).__basicsize__ - start) for x in objects]


def _shows_every_draw(generator: Any) -> bool:
    """A normal draw may move nothing but the generator's cache, and any other only its bits."""
    own = type(generator)(bits := np.random.MT19937(0))
    seen = [_memory(own, bits)]
    for draw in own.standard_normal, own.standard_normal, own.random, own.random:
        draw()
        seen.append(_memory(own, bits))
    is_global = np.random.get_state.__self__ is generator  # type: ignore[attr-defined]
    return is_global and len(set(map(tuple, seen))) == len(seen)


_generator = probe("numpy.random.mtrand", "_rand", _shows_every_draw)
_latest: tuple[list[bytes] | None, bytes] = None, b""


def state() -> bytes:
    global _latest
    bits, (known, pickled) = np.random.get_bit_generator(), _latest
    is_legible = _generator is not None and type(bits) is np.random.MT19937
    memory = _memory(_generator, bits) if is_legible else None
    if memory is None or memory != known:
        pickled = pickle.dumps(np.random.get_state(legacy=False))
        # Another thread may have drawn in between.
        _latest = memory if memory == _memory(_generator, bits) else None, pickled
    return pickled

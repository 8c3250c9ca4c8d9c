"""Keeps a second reference to each variable that maps foreign memory.

The runtime's `drjit/pins.rs` says why, and does so through the C++ API. Without that API, the
counts of references come from Dr.Jit's public table of variables, whose cost grows with its size.
"""

from __future__ import annotations

import atexit
import gc
import re

import drjit as dr

from ..._protocol import Array
from .private import native

_SLACK = 16
_ELEMENTS_PER_WEIGHT = 4096
# A row of `dr.whos`: the index and the reference count of a variable that maps foreign memory.
_MAPPED_ROW = re.compile(r"^ *(\d+) .* mapped mem\. +(\d+) ", re.MULTILINE)


class _ListedPins:
    def __init__(self) -> None:
        self._held: list[Array] = []
        self._allowance = _SLACK
        self._is_legible = False

    def pin(self, tensor: Array) -> Array:
        flat = tensor.array
        # The table's layout is not promised, so it must first be seen to count a reference.
        self._is_legible = self._is_legible or _is_counted(flat)
        if not self._is_legible:
            return _copied(tensor)
        self.tidy()
        # Made first, since another thread may replace the list while that call runs.
        pin = type(flat)(flat)
        self._held.append(pin)
        self._allowance -= 1 + len(flat) // _ELEMENTS_PER_WEIGHT
        return tensor

    def tidy(self) -> None:
        if self._allowance <= 0:
            self.sweep()

    def sweep(self) -> None:
        held, self._held = self._held, []
        try:
            listed = _listed_counts() if held else {}
            held = [pin for pin in held if listed.get(pin.index, 1) > 1]
        finally:  # Ctrl-C must not unpin them all.
            self._held.extend(held)
        self._allowance = len(held) + _SLACK

    def unpin_all(self) -> None:
        self._held.clear()


def _listed_counts() -> dict[int, int]:
    rows = _MAPPED_ROW.findall(dr.whos(as_string=True) or "")
    return {int(index): int(count) for index, count in rows}


def _is_counted(flat: Array) -> bool:
    before = _listed_counts().get(flat.index)
    second = type(flat)(flat)
    return before is not None and _listed_counts().get(second.index) == before + 1


def _copied(tensor: Array) -> Array:
    flat = tensor.array
    # Dr.Jit optimises away every plainer copy.
    copy = dr.select(dr.opaque(dr.mask_t(flat), True), flat, type(flat)(0))
    dr.eval(copy)
    if dr.backend_v(flat) == dr.JitBackend.LLVM:
        dr.sync_thread()
    return type(tensor)(copy, tensor.shape)


def _after_collection(phase: str, info: dict[str, int]) -> None:
    if phase == "stop" and info["generation"] == 2:
        PINS.sweep()


PINS = native or _ListedPins()
gc.callbacks.append(_after_collection)
atexit.register(PINS.unpin_all)

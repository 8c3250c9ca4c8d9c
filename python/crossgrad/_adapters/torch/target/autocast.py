"""Lets a compiler's thread see the autocast blocks of the thread that called the step.

torch keeps them per thread and has no callback, so the function that ends each entry into a block,
and each exit, is patched, from the first call that is traced.
"""

from __future__ import annotations

import functools
import threading

import torch

from ...._runtime import ambient
from ...._runtime.ambient import Blocks
from .. import private

OFF = (False, False)


def settings() -> object:
    if private.any_autocast is not None and not private.any_autocast():
        return OFF
    # Each entry is `False`, or the dtype that autocast uses.
    cpu, cuda = torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")
    return cpu and torch.get_autocast_dtype("cpu"), cuda and torch.get_autocast_dtype("cuda")


class Gauge:
    name = "torch.autocast"

    def __init__(self) -> None:
        self._published: dict[int, Blocks] = {}
        self.busy: set[int] = set()
        self._is_patched = False

    def read(self, thread: int | None = None) -> Blocks:
        if thread is not None:
            return self._published[thread]
        torch.autocast_increment_nesting()
        return Blocks(
            None if (now := settings()) == OFF else now, torch.autocast_decrement_nesting()
        )

    def _update(self) -> None:
        blocks = self._published[thread := threading.get_ident()] = self.read()
        (self.busy.discard if blocks.settings is None else self.busy.add)(thread)

    def publish(self) -> None:
        self._update()
        if self._is_patched:
            return
        self._is_patched, original = True, torch.set_autocast_cache_enabled

        @functools.wraps(original)
        def announced(enabled: bool) -> None:
            original(enabled)
            is_traced = torch.compiler.is_dynamo_compiling()
            if not is_traced and threading.get_ident() in self._published:
                self._update()

        torch.set_autocast_cache_enabled = private.hidden_from_dynamo(announced)


ambient.GAUGES["torch"] = Gauge()

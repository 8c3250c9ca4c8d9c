"""Finds the keys that JAX's arrays still hold, so that a dropped pullback frees its residuals."""

from __future__ import annotations

import threading

import jax
import numpy as np

from .... import _core
from ...._core import KEY

# A larger array is the user's own data. Should it hold keys after all, their calls run again.
_LARGEST = 1 << 20


def _find(is_running: bool) -> bytes | None:
    # Another thread may be inside a program, or about to get keys from one.
    main = threading.main_thread()
    if threading.get_ident() != main.ident or not all(
        thread is main or thread.daemon for thread in threading.enumerate()
    ):
        return None
    arrays = jax.live_arrays()
    found = [
        array
        for array in arrays
        if array.shape[-1:] == KEY.shape and array.dtype == KEY.dtype and array.size <= _LARGEST
    ]
    try:
        # A program that runs has waited for all before it. Otherwise one may still be queued.
        if not all(array.is_ready() for array in (found if is_running else arrays)):
            return None
        return b"".join(np.asarray(array).tobytes() for array in found)
    except RuntimeError:  # One was donated meanwhile, has failed, or lies in another process.
        return None


def register() -> None:
    _core.set_key_finder(_find)

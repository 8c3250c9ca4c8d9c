"""Dr.Jit's private entry points, and what stands in for each."""

from __future__ import annotations

import ctypes
import functools
import pathlib
from collections.abc import Callable
from typing import Any

import drjit as dr

from ..._core import DrJit
from ..._runtime.probes import FOUND, holds, probe, together
from .backends import BACKENDS, TENSOR_NAMES, types_of

FLAGS = {flag for flag in dr.JitFlag.__members__.values() if flag.value.bit_count() == 1}
DEFERRING = dr.JitFlag.SymbolicScope.value | dr.JitFlag.FreezingScope.value
"""The flags under which Dr.Jit records code to run later."""

_extension = probe("drjit._drjit_ext", "__file__")
_paths = pathlib.Path(_extension).parent.glob("libdrjit-*") if _extension else ()
_libraries = [ctypes.PyDLL(str(path)) for path in _paths]


def _function(symbol: str) -> Any:
    """A function that Dr.Jit offers only to C++, or `None`."""
    return next((getattr(each, symbol) for each in _libraries if hasattr(each, symbol)), None)


def _address(symbol: str) -> int | None:
    return ctypes.cast(_function(symbol), ctypes.c_void_p).value


def _swaps_variables(collect: Callable[..., Any], update: Callable[..., Any]) -> bool:
    for types in map(types_of, BACKENDS[:1]):
        with dr.resume_grad():
            old, new = (types.TensorXf(types.Float(value, value), (2, 1)) for value in (0, 1))
            dr.enable_grad(new)
            index = new.array.index_ad << 32 | new.array.index
            made = update(old, (index,))
            is_swapped = collect(new) == collect(made) == [index] != collect(old)
        if not is_swapped or type(made) is not type(old) or made.shape != old.shape:
            return False
    return True


def _connect() -> DrJit | None:
    collect, update = together("drjit.detail", "collect_indices update_indices", _swaps_variables)
    if not _libraries or not BACKENDS or collect is None:
        return None
    kinds = [
        (getattr(types_of(backend), name), dtype, backend == dr.JitBackend.CUDA)
        for backend in BACKENDS
        for dtype, name in TENSOR_NAMES.items()
        if dtype.startswith("float")
    ]
    return DrJit.connect(dr, _address, (collect, update), kinds, DEFERRING)


def _public_flags() -> int:
    return sum(flag.value for flag in FLAGS if dr.flag(flag))


def _reads_flags(read: Callable[[], int]) -> bool:
    known = sum(flag.value for flag in FLAGS)
    with dr.scoped_set_flag(dr.JitFlag.SymbolicLoops, not dr.flag(dr.JitFlag.SymbolicLoops)):
        inside = read() & known == _public_flags()
    return inside and read() & known == _public_flags()


def _counts_scopes(scope: Callable[[Any], object], new_scope: Callable[[Any], object]) -> bool:
    for backend in BACKENDS:
        before, again = scope(backend), scope(backend)
        new_scope(backend)
        if before != again or scope(backend) == before:
            return False
    return True


native = _connect()
"""The runtime's hold on Dr.Jit's C++ API."""
if native and not holds("libdrjit", functools.partial(_reads_flags, native.flags)):
    native = None
_peek_mask = _function("_Z17jit_var_mask_peek10JitBackend")
_release = _function("_Z20jit_var_dec_ref_implj")
FOUND["libdrjit"] = native is not None
FOUND["libdrjit.jit_var_mask_peek"] = None not in (_peek_mask, _release)
_scope, _new_scope = together("drjit.detail", "scope new_scope", _counts_scopes)

flags: Callable[[], int] = native.flags if native else _public_flags
"""This thread's JIT flags, as bits."""


def may_be_masked(backend: Any) -> bool:
    """Whether an evaluated loop or call may have switched off some lanes on this thread."""
    if _peek_mask is None or _release is None:
        return True
    mask = _peek_mask(backend.value)
    if mask:
        _release(mask)
    return bool(mask)


def _on_each_backend(function: Callable[[Any], object]) -> Callable[[], object]:
    if len(BACKENDS) == 1:
        return functools.partial(function, *BACKENDS)
    return lambda: list(map(function, BACKENDS))


def _start_scope_publicly(backend: Any) -> None:
    # A symbolic conditional ends by starting one.
    dr.if_stmt((), dr.arange(types_of(backend).UInt32, 2) == 0, tuple, tuple, mode="symbolic")


KNOWS_SCOPES = _scope is not None
scopes: Callable[[], object] = _on_each_backend(_scope) if KNOWS_SCOPES else object
"""This thread's scopes, as a comparable value. Where they are unknown, no two values are equal."""

follow_other_threads = _on_each_backend(_new_scope or _start_scope_publicly)
"""Lets this thread build on unevaluated arrays of other threads, by starting a new scope."""

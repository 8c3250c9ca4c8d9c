"""What JAX does not say about its GPUs: the stream that it computes on, and the memory it took."""

from __future__ import annotations

import concurrent.futures
import functools
import os
from typing import Any

import jax
import numpy as np

from ... import _core
from ..._runtime.environment import jax_preallocates
from . import private

_QUERY = "crossgrad_stream"


def compute_stream(device: Any) -> int:
    """XLA tells only a custom call, so one is run."""
    # A new thread has none of this one's traces, meshes and guards.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(_query, device).result()


@functools.cache
def import_stream(device: Any) -> int:
    return int(device.get_stream_for_external_ready_events())


@functools.cache
def _register_query() -> None:
    jax.ffi.register_ffi_target(_QUERY, _core.xla_handler("cuda"), "CUDA")


def _query(device: Any) -> int:
    _register_query()
    words = jax.ffi.ffi_call(_QUERY, jax.ShapeDtypeStruct((2,), np.uint32), has_side_effect=True)
    with jax.default_device(device), jax.disable_jit(False):
        handle = jax.device_get(jax.jit(lambda: words(site=np.int64(_core.STREAM_QUERY)))())
    return int(handle.view(np.uint64)[0])


def reserved_memory() -> str | None:
    is_idle = private.has_started is not None and not private.has_started()
    if is_idle or not jax_preallocates(os.environ) or jax.default_backend() != "gpu":
        return None
    return (
        "JAX reserves most of the GPU's memory when it starts (75% by default), which other "
        "frameworks then lack. Set XLA_PYTHON_CLIENT_PREALLOCATE=false before importing JAX."
    )


def mixed_memory(error: BaseException) -> str | None:
    if "memcpy D2D node" not in str(error):
        return None
    return (
        "XLA cannot switch a copy in one of its CUDA graphs between memory of different "
        "allocators. Set XLA_FLAGS=--xla_gpu_enable_command_buffer= (with no value)."
    )

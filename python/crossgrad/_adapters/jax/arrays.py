"""Moves JAX arrays in and out."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ..._core import Buffer, Profile, Spec
from ..._protocol import Array, Arrays, Container
from . import containers, donation, gpu, private, random_key

_STREAMS: dict[Any, int | None] = {}
"""For each device that an array has left, the stream that its export was given."""


def _export_again(array: Array) -> object:
    """The shortcut. It raises for a sharding over a mesh, and for a device that is new to it."""
    if type(array) is not private.array_type or array.is_deleted():
        return None
    sharding = array._sharding
    stream = _STREAMS[sharding._device]
    if stream is not None and _is_offloaded(sharding):
        return None
    return private.export_capsule(array, stream)


def _is_offloaded(sharding: Any) -> bool:
    """Whether a GPU's array is in host memory, which no stream makes ready for the host."""
    return sharding.memory_kind in ("pinned_host", "unpinned_host")


class JaxArrays(Arrays):
    profile = Profile.builtin("jax")
    export_quickly = staticmethod(_export_again)
    _stand_in = staticmethod(random_key.stand_in)
    overwrites_donated = not donation.CAN_COPY

    def owns(self, cls: type) -> bool:
        is_sparse = cls.__module__.startswith("jax.experimental.sparse")
        return is_sparse or issubclass(cls, jax.Array | jax.core.Tracer)

    def device(self, array: Array) -> int | None:
        try:
            # JAX 0.10 crashes when it is asked for a deleted array's platform.
            if array.is_deleted() or array.platform() == "cpu" or _is_offloaded(array.sharding):
                return None
            (device,) = array.devices()
        except (AttributeError, TypeError, ValueError):
            # `export` explains what is wrong with it.
            return None
        return int(device.local_hardware_id)

    def export(self, array: Array, stream: int | None) -> object:
        if not _is_concrete(array.__class__) or array.sharding.num_devices != 1:
            array = _single_device(array)
        if private.export_capsule is not None:
            (device,) = array.devices()
            if stream is not None or device.platform == "cpu":
                _STREAMS[device] = stream
            return private.export_capsule(array, stream)
        return array.__dlpack__(stream=stream)

    def load(self, buffer: Buffer, stream: int | None) -> Array:
        if stream is None:
            # It is on the host, or only a compiled program reads it.
            if private.import_capsule is None:
                return jax.dlpack.from_dlpack(buffer)
            return private.import_capsule(buffer.capsule(), _device(buffer.device), None)
        # JAX's transfers run on other streams, and wait only for one of its import streams.
        device = _device(buffer.device)
        stream = gpu.import_stream(device)
        if private.import_capsule is None:
            array = jax.dlpack.from_dlpack(buffer)
        else:
            array = private.import_capsule(buffer.__dlpack__(stream=stream), device, stream)
        return array if buffer._is_exclusive else donation.protect(array, stream)

    def stream(self, device: int) -> int:
        return gpu.compute_stream(_device(device))

    def explain(self, error: BaseException, out_of_memory: bool) -> str | None:
        return gpu.reserved_memory() if out_of_memory else gpu.mixed_memory(error)

    def split(self, value: object) -> Container | None:
        if type(value) is random_key.RandomKey:
            return value.split()
        if type(value) in containers.ADOPTED or jax.tree_util.all_leaves([value]):
            return None
        # Only `value` is opened, though it may turn up inside itself.
        roots = [value]
        children, node = jax.tree.flatten(value, lambda _: not roots or roots.pop() is None)
        return children, node.unflatten

    _meet = staticmethod(containers.adopt)

    def _gathered(self, array: Array) -> Array:
        # Across processes, one that gathered alone would wait for the others.
        if _is_concrete(array.__class__) and not array.is_fully_replicated:
            mesh = getattr(array.sharding, "mesh", None)
            if mesh is not None and array.is_fully_addressable:
                return jax.device_put(array, jax.NamedSharding(mesh, jax.P()))
        return array

    def disabled_64_bit(self) -> str | None:
        return None if jax.config.jax_enable_x64 else "jax_enable_x64"

    def adjoint(self, derivative: Array) -> Array:
        return adjoint(derivative)

    def stack(self, rows: Sequence[Array]) -> Array:
        return jnp.stack(rows)

    def unstack(self, array: Array) -> Sequence[Array]:
        return list(jnp.unstack(array))


def adjoint(derivative: Array) -> Array:
    """JAX's cotangents are the conjugates of the runtime's."""
    return derivative.conj() if derivative.dtype.kind == "c" else derivative


def spec_of(array: Any) -> Spec:
    return Spec(array.shape, _name_of(array.dtype))


def is_inexact(array: Any) -> bool:
    return _is_inexact(array.dtype)


@functools.lru_cache(maxsize=64)
def _is_inexact(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.inexact))


@functools.lru_cache(maxsize=64)
def _name_of(dtype: Any) -> str:
    return str(dtype.name)


@functools.cache
def _device(ordinal: int | None) -> Any:
    if ordinal is None:
        return jax.local_devices(backend="cpu")[0]
    return next(d for d in jax.local_devices(backend="cuda") if d.local_hardware_id == ordinal)


@functools.lru_cache(maxsize=64)
def _is_concrete(cls: Any) -> bool:
    """Whether instances are plain arrays, and not tracers, PRNG keys or sparse arrays."""
    return hasattr(cls, "__dlpack__") and not issubclass(cls, jax.core.Tracer)


def _single_device(array: Any) -> Array:
    """The one buffer that holds all of an array, or the reason why there is none."""
    if isinstance(array, jax.core.Tracer):
        raise TypeError("it is being traced and has no value yet. Call a wrapped function instead.")
    if not isinstance(array, jax.Array):
        raise TypeError("it is sparse. Make it dense first.")
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.extended):
        raise TypeError(f"its dtype {array.dtype} is JAX's own. Pass jax.random.key_data(key).")
    if not array.is_fully_replicated:
        raise TypeError("it is sharded over several devices. Gather it with jax.device_put.")
    return array.addressable_data(0)

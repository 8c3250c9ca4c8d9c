"""Dr.Jit's arrays. All kinds leave as tensors of their shape, and differentiable tensors arrive."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import drjit as dr

from ..._core import Buffer, Profile, Shortcut, shortcut
from ..._protocol import Array, Arrays, Container
from .backends import cuda_type, host_type, types_of
from .pins import PINS
from .private import DEFERRING, flags, may_be_masked, native

_SYMBOLIC, _FREEZING = dr.JitFlag.SymbolicScope, dr.JitFlag.FreezingScope
_LITERAL = dr.VarState.Literal

_TENSOR_TYPES: set[type] = set()
"""The types that `as_tensor` has been seen to leave as they are."""


class DrJitArrays(Arrays):
    profile = Profile.builtin("drjit")

    def _shortcut(self) -> Shortcut | None:
        return shortcut("drjit.arrays", native=native)

    def owns(self, cls: type) -> bool:
        # Arrays of object pointers, such as Mitsuba's `ShapePtr`, hold no numbers.
        return issubclass(cls, dr.ArrayBase) and dr.scalar_t(cls) in (bool, int, float)

    def export(self, array: Array, stream: int | None) -> object:
        if flags() & DEFERRING:
            refuse_deferring("crossgrad")
        tensor = as_tensor(array)
        # The capsule gets a reference of its own: it keeps no graph alive, and a later scatter
        # into `array` copies first.
        return _untracked_type(type(tensor))(tensor).__dlpack__()

    def load(self, buffer: Buffer, stream: int | None) -> Array:
        if flags() & DEFERRING:
            refuse_deferring("crossgrad")
        device, dtype = buffer.device, buffer.dtype
        cls = host_type(dtype) if device is None else cuda_type(dtype)
        if not buffer.size:
            return _empty(cls, buffer.shape)
        tensor = cls(buffer.capsule())
        if device is not None and device != (own := tensor.__dlpack_device__()[1]):
            raise ValueError(
                f"Dr.Jit works on cuda:{own} in this thread, and the data is on cuda:{device}. "
                f"Move the data to cuda:{own}."
            )
        return veiled(PINS.pin(tensor)) if buffer.is_tight else PINS.pin(tensor)

    def as_type(self, array: Array, cls: type) -> Array:
        # Dr.Jit's constructors refuse a tensor for complex types and for the scalar backend.
        if dr.depth_v(cls) > 1:
            return cls([self.as_type(row, dr.value_t(cls)) for row in self.unstack(array)])
        flat = array.array if dr.is_jit_v(cls) else list(array.array)
        return cls(dr.array_t(cls)(flat), array.shape) if dr.is_tensor_v(cls) else cls(flat)

    def sweep(self) -> None:
        PINS.sweep()

    def split(self, value: object) -> Container | None:
        cls = type(value)
        fields = getattr(cls, "DRJIT_STRUCT", None)
        if not isinstance(fields, dict):
            return None

        def rebuild(children: list[Any]) -> object:
            struct = cls()
            for name, child in zip(fields, children):
                setattr(struct, name, child)
            return struct

        return [getattr(value, name) for name in fields], rebuild

    def stack(self, rows: Sequence[Array]) -> Array:
        tensors = [as_tensor(row) for row in rows]
        cls, shape = type(tensors[0]), (len(rows), *tensors[0].shape)
        if 0 in shape:
            return _empty(cls, shape)
        return cls(_join([tensor.array for tensor in tensors], math.prod(shape[1:])), shape)

    def unstack(self, array: Array) -> Sequence[Array]:
        tensor = as_tensor(array)
        cls, flat, (rows, *rest) = type(tensor), tensor.array, tensor.shape
        shape, size = tuple(rest), math.prod(rest)
        if size == 0:
            return [_empty(cls, shape) for _ in range(rows)]
        # An opaque offset lets all rows use one kernel.
        index_type = dr.uint32_array_t(flat)
        lanes = dr.arange(index_type, size)
        return [
            cls(dr.gather(type(flat), flat, lanes + dr.opaque(index_type, row * size)), shape)
            for row in range(rows)
        ]


def veiled(tensor: Array) -> Array:
    """The same values, as an expression that has yet to be evaluated.

    Kernels read each element where it lies. Reductions and packet loads, which need padding and
    alignment, first evaluate it into a block of Dr.Jit's own.
    """
    return type(tensor)(unevaluated(tensor.array), tensor.shape)


def unevaluated(flat: Array) -> Array:
    """Dr.Jit optimises away every plainer way to copy."""
    return dr.select(dr.opaque(dr.mask_t(flat), True), flat, type(flat)(0))


def refuse_deferring(name: str) -> None:
    """Raises where Dr.Jit records code to run later, since it cannot record foreign code."""
    if dr.flag(_SYMBOLIC):
        raise RuntimeError(
            f"{name}: another framework cannot run inside a symbolic Dr.Jit loop, conditional or "
            'call. Use evaluated mode: pass mode="evaluated" to dr.while_loop, dr.if_stmt or '
            "dr.hint, or turn off dr.JitFlag.SymbolicLoops, SymbolicConditionals or SymbolicCalls."
        )
    if dr.flag(_FREEZING):
        raise RuntimeError(
            f"{name}: another framework cannot run inside dr.freeze, which replays only Dr.Jit's "
            "kernels. Move the call out of the frozen function, or run that in plain evaluated "
            "mode, with dr.freeze(enabled=False) or dr.JitFlag.KernelFreezing off."
        )


def as_tensor(array: Array) -> Array:
    """The array as a tensor of its shape, differentiably. A tensor is returned as it is."""
    cls = _own_tensor_type(type(array))
    if cls is type(array):
        _TENSOR_TYPES.add(cls)
        return array
    try:
        shape = array.shape
    except RuntimeError:
        raise TypeError(
            "it is ragged, so it has no shape. Give its components one width."
        ) from None
    if len(shape) > 1 and 0 not in shape and dr.is_jit_v(cls) and may_be_masked(dr.backend_v(cls)):
        return cls(_join(list(_components(array)), shape[-1]), shape)
    return cls(array)


def as_tensors(arrays: list[Array]) -> list[Array]:
    """`as_tensor` of each. A ragged one is left for its export to refuse, which names the leaf."""
    return [a if type(a) in _TENSOR_TYPES else _tensor_unless_ragged(a) for a in arrays]


def _tensor_unless_ragged(array: Array) -> Array:
    try:
        return as_tensor(array)
    except TypeError:
        return array


def nonzero_tensor(flat: Array, shape: tuple[int, ...]) -> Array | None:
    """`flat` as a tensor, or `None` for the literal zero that stands for no derivative."""
    is_zero = flat.state is _LITERAL and flat[0] == 0
    return None if is_zero else _own_tensor_type(type(flat))(flat, shape)


def on_backend(tensor: Array, backend: Any) -> Array:
    """The values of a tensor from `load`, on a JIT backend."""
    if dr.backend_v(tensor) == backend:
        return tensor
    return _through_the_host(tensor, getattr(types_of(backend), type(tensor).__name__))


def _through_the_host(tensor: Array, cls: type) -> Array:
    """A copy as a `cls`. Either backend takes NumPy data, where a capsule may be on a GPU."""
    if 0 in tensor.shape:
        return _empty(cls, tensor.shape)
    values = tensor.array.numpy().copy()
    return PINS.pin(cls(dr.array_t(cls)(values), tensor.shape))


def _empty(cls: type, shape: tuple[int, ...]) -> Array:
    return cls(dr.array_t(cls)(), shape)


def _components(array: Array) -> Iterator[Array]:
    if dr.depth_v(array) == 1:
        yield array
    else:
        for part in array:
            yield from _components(part)


def _join(parts: list[Array], width: int) -> Array:
    """Flat arrays end to end, each broadcast to `width`, whatever lanes are switched off."""
    cls = type(parts[0])
    joined = dr.zeros(cls, len(parts) * width)
    # A lane mask applies only to operations of its own width, so it spares one of two widths.
    for extra in (0, 1) if may_be_masked(dr.backend_v(cls)) else (0,):
        lanes = dr.arange(dr.uint32_array_t(cls), width + extra)
        inside = lanes < width
        for position, part in enumerate(parts):
            values = dr.gather(cls, part, lanes, inside) if extra and len(part) > 1 else part
            offset = dr.opaque(type(lanes), position * width)
            dr.scatter(joined, values, lanes + offset, inside)
            dr.eval(joined)
    return joined


_own_tensor_type: Callable[[type], Any] = functools.cache(dr.tensor_t)
_untracked_type: Callable[[type], Any] = functools.cache(dr.detached_t)

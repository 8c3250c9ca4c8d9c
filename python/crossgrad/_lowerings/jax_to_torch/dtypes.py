"""How JAX's types are held in tensors.

torch has few kernels for unsigned types beyond `uint8`. So `uint16` and `uint32` are held in the
next wider signed type, and `uint64` as the bits of an `int64`.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from ..._protocol import Array

_NATIVE = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128"
_UNSIGNED = {"uint16": torch.int32, "uint32": torch.int64, "uint64": torch.int64}
CARRIERS: dict[str, torch.dtype] = {n: getattr(torch, n) for n in _NATIVE.split()} | _UNSIGNED
SIGNED = {8: torch.int8, 16: torch.int16, 32: torch.int32, 64: torch.int64}

SIGN_BIT = -(1 << 63)


def bits(name: str) -> int:
    return 8 * int(getattr(torch, name).itemsize)


def is_integer(name: str) -> bool:
    return "int" in name


def is_unsigned(name: str) -> bool:
    return name.startswith("uint")


def carried(x: Array, name: str) -> Array:
    return x if x.dtype == CARRIERS[name] else x.to(CARRIERS[name])


def released(x: Array, name: str) -> Array:
    """With the dtype that callers see."""
    return x.to(getattr(torch, name)) if name in _UNSIGNED else x


def wrapped(x: Array, name: str) -> Array:
    """An integer modulo the range of its type."""
    return x & ((1 << bits(name)) - 1) if name in ("uint16", "uint32") else x


def ordered(x: Array, name: str) -> Array:
    """What torch sorts as JAX sorts `x`. It is its own inverse."""
    return x ^ SIGN_BIT if name == "uint64" else x


def totally_ordered(x: Array, name: str) -> Array:
    """The same, where -0 is less than 0 and a NaN has a sign."""
    if not x.is_floating_point():
        return ordered(x, name)
    signed = x.detach().view(SIGNED[bits(name)])
    return torch.where(signed < 0, signed ^ torch.iinfo(signed.dtype).max, signed)


def extreme(name: str, is_largest: bool) -> Any:
    if name == "bool":
        return is_largest
    if not is_integer(name):
        return math.inf if is_largest else -math.inf
    return number(np.iinfo(name).max if is_largest else np.iinfo(name).min, name)


def number(value: Any, name: str) -> Any:
    """The Python number that a tensor holds for a value of this type."""
    value = np.asarray(value).astype(name).item()
    return value - (1 << 64) if name == "uint64" and value >> 63 else value


def from_numpy(array: Any, name: str, device: torch.device) -> Array:
    """A tracer of torch records this as a constant."""
    if name in _UNSIGNED or name == "bfloat16":
        array = array.astype("float32" if name == "bfloat16" else "int64")
    return carried(torch.tensor(np.array(array, order="C"), device=device), name)


def to_numpy(x: Array, name: str) -> Any:
    return (x.float() if name == "bfloat16" else x).numpy(force=True).astype(name)

"""Indexes by a traced tensor with no axes, whose value torch would read as a Python integer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from ....._protocol import Array

IsUnknown: TypeAlias = Callable[[Array], bool]


def get(is_unknown: IsUnknown, tensor: Array, index: Any) -> Array:
    if (parts := _split(is_unknown, tensor, index)) is None:
        return tensor[index]
    return get(is_unknown, tensor[parts[0]], parts[1])


def put(is_unknown: IsUnknown, tensor: Array, index: Any, value: Any) -> None:
    if (parts := _split(is_unknown, tensor, index)) is None:
        tensor[index] = value
        return
    layer = tensor[parts[0]]
    put(is_unknown, layer, parts[1], value)
    tensor[parts[0]] = layer


def _split(is_unknown: IsUnknown, tensor: Array, index: Any) -> tuple[Any, Any] | None:
    """An index that picks the first such tensor's layer, and what is left to do on that."""
    entries = index if type(index) is tuple else (index,)
    for n, entry in enumerate(entries):
        is_number = isinstance(entry, torch.Tensor) and not entry.ndim and not _is_mask(entry)
        if is_number and is_unknown(entry):
            if any(before is Ellipsis for before in entries[:n]):
                axis = tensor.ndim - sum(map(_axes_taken, entries[n:]))
            else:
                axis = sum(map(_axes_taken, entries[:n]))
            layer = *[slice(None)] * axis, entry.reshape(1)
            return layer, (*entries[:n], 0, *entries[n + 1 :])
    return None


def _is_mask(tensor: Array) -> bool:
    return tensor.dtype in (torch.bool, torch.uint8)


def _axes_taken(entry: Any) -> int:
    if entry is None or entry is Ellipsis or type(entry) is bool:
        return 0
    return int(entry.ndim) if isinstance(entry, torch.Tensor) and _is_mask(entry) else 1

"""Indexes by a traced tensor with no axes, whose value torch would read as a Python integer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ....._protocol import Array


class Subscripts:
    def __init__(self, is_unknown: Callable[[Array], bool]) -> None:
        self._is_unknown = is_unknown
        self._layers: list[tuple[Array, Any, Array]] = []
        """Each copy that stands for a view, after its tensor and its index."""
        self._versions: list[int] = []

    def get(self, tensor: Array, index: Any) -> Array:
        if (parts := _split(self._is_unknown, tensor, index)) is None:
            return tensor[index]
        self._layers.append((tensor, parts[0], layer := tensor[parts[0]]))
        self._versions.append(layer._version)
        return self.get(layer, parts[1])

    def put(self, tensor: Array, index: Any, value: Any) -> None:
        if (parts := _split(self._is_unknown, tensor, index)) is None:
            tensor[index] = value
            return
        layer = tensor[parts[0]]
        self.put(layer, parts[1], value)
        tensor[parts[0]] = layer

    def write_back(self) -> None:
        """A write to a copy must reach its tensor, as it would through a view."""
        for n, (tensor, index, layer) in reversed(list(enumerate(self._layers))):
            if layer._version != self._versions[n]:
                self._versions[n], tensor[index] = layer._version, layer


def _split(
    is_unknown: Callable[[Array], bool], tensor: Array, index: Any
) -> tuple[Any, Any] | None:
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

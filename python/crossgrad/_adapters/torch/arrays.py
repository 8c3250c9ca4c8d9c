"""Moves torch tensors in and out."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import Any

import torch

from ..._core import Buffer, Profile, Shortcut, shortcut
from ..._protocol import Array, Arrays, Container
from . import containers, private, streams


class TorchArrays(Arrays):
    profile = Profile.builtin("torch")
    exchange_table = private.exchange_table
    stream = staticmethod(streams.current)
    on_stream = staticmethod(streams.switch)

    def _shortcut(self) -> Shortcut | None:
        return shortcut(
            "torch.arrays",
            plain_types=(torch.Tensor, torch.nn.Parameter),
            exchange_table=self.exchange_table,
            is_neg=torch.Tensor.is_neg,
            is_conj=torch.Tensor.is_conj,
            storage_offset=torch.Tensor.storage_offset,
        )

    def owns(self, cls: type) -> bool:
        return issubclass(cls, torch.Tensor)

    def export(self, array: Array, stream: int | None) -> object:
        if array.layout is not torch.strided or array.is_nested or array.is_quantized:
            raise TypeError("it is sparse, nested or quantized. Make it dense first.")
        if hasattr(array, "trigger_wait"):  # The result of a collective that may still be running.
            array = array.wait()
        # The alias has no graph for the receiver to keep alive, and outlasts `set_` on the tensor.
        try:
            array = array.detach()
        except RuntimeError as error:
            raise TypeError(
                "it is inside a transform that crossgrad cannot see, as that of is_grads_batched= "
                "and vectorize=. Use torch.func.jacrev or torch.func.vmap."
            ) from error
        # DLPack has no flag for either lazy bit, and torch exports the memory regardless.
        if array.is_conj() or array.is_neg():
            array = array.resolve_conj().resolve_neg()
        try:
            # A slice of a tensor without memory adds its offset to the null pointer.
            has_memory = array.data_ptr() > array.storage_offset() * array.element_size()
        except RuntimeError:
            has_memory = False
        if not has_memory:
            array = _materialized(array)
        return array if self.exchange_table else torch.utils.dlpack.to_dlpack(array)

    def load(self, buffer: Buffer, stream: int | None) -> Array:
        return torch.utils.dlpack.from_dlpack(buffer.capsule())

    def split(self, value: object) -> Container | None:
        if isinstance(value, containers.KINDS):
            return containers.split(value)
        if private.pytree_nodes is None:
            _refuse_registered(type(value))
            return None
        node = private.pytree_nodes.get(type(value))
        if not node:
            return None
        children, context = node.flatten_fn(value)
        return children, functools.partial(_unflatten, node, context)

    def stack(self, rows: Sequence[Array]) -> Array:
        return torch.stack(list(rows))

    def unstack(self, array: Array) -> Sequence[Array]:
        return list(array.unbind())


def _refuse_registered(cls: type) -> None:
    """A container that stayed shut would hide its arrays from the derivative."""
    registry = getattr(sys.modules.get("torch.utils._pytree"), "SUPPORTED_NODES", ())
    if cls in registry and not issubclass(cls, tuple | list):
        raise NotImplementedError(
            f"crossgrad: opening a {cls.__name__} needs torch's private registry of pytrees, which "
            "is missing or switched off. Use a dataclass, a dict or a tuple."
        )


def _unflatten(node: Any, context: object, children: list[Any]) -> Any:
    return node.unflatten_fn(children, context)


def _materialized(array: Array) -> Array:
    """Memory for a tensor that has none: an empty one, or autograd's symbolic zero."""
    if hasattr(array, "full_tensor"):
        raise TypeError(
            "it is a DTensor, which only a wrapped call from torch takes, and not under "
            "torch.func. Pass its full_tensor() or to_local()."
        )
    is_plain = type(array) is torch.Tensor and not array.is_meta
    if is_plain and (array.numel() == 0 or array._is_zerotensor()):
        return torch.zeros(array.shape, dtype=array.dtype, device=array.device)
    raise TypeError(
        "it has no memory of its own, as meta and fake tensors have none, and those "
        "inside a transform that crossgrad cannot see. Pass a plain tensor, and use torch.func."
    )

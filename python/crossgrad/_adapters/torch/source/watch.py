"""Notices changes to shared memory that torch's own check of saved tensors misses."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ...._core import Op
from ...._protocol import Array
from .. import private

_storage_of, _address_of = torch.Tensor.untyped_storage, torch.UntypedStorage.data_ptr


class Watch:
    """The tensors whose memory the target will read in a backward pass, of which `inputs` lead."""

    __slots__ = ("addresses", "aliases", "storages")

    def __init__(self, inputs: Sequence[Array], shared: Sequence[Array]) -> None:
        # A storage can free its memory while it is shared, as FSDP's do between the passes.
        try:
            self.storages = list(map(_storage_of, inputs))
            self.addresses = list(map(_address_of, self.storages))
        except RuntimeError:  # A symbolic zero has no memory.
            self.storages, self.addresses = [], []
        # Under saved-tensor hooks, torch compares no versions.
        self.aliases: Sequence[tuple[Array, int]] = ()
        if private.saved_tensor_hooks is None or private.saved_tensor_hooks(False) is not None:
            self.aliases = [(tensor.detach(), tensor._version) for tensor in shared]

    def check(self, op: Op) -> None:
        if not self.aliases and list(map(_address_of, self.storages)) == self.addresses:
            return
        for n, storage in enumerate(self.storages):
            if storage.data_ptr() != self.addresses[n]:
                raise RuntimeError(
                    f"{op.name}: the memory of {op.paths()[n]} was freed or moved after the call, "
                    "and its gradient needs it. Pass copy=True to wrap, or "
                    "reshard_after_forward=False to FSDP."
                )
        for n, (alias, version) in enumerate(self.aliases):
            if alias._version != version:
                leaf = op.paths()[n] if n < op.primals else "a result"
                raise RuntimeError(
                    f"{op.name}: {leaf} was modified by an inplace operation after the call, and "
                    "the gradient needs its old values. Edit a clone."
                )

"""Notices changes to shared memory that torch's own check of saved tensors misses."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ...._core import Node, Op, same_values
from ...._protocol import Array, Mask
from ...._runtime.recomputation import has_hidden_state
from .. import private
from . import checkpointing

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

    @classmethod
    def of(cls, storages: Sequence[tuple[torch.UntypedStorage, int]]) -> Watch:
        """From the addresses that the storages had in a call under no hooks."""
        watch = cls.__new__(cls)
        watch.storages = [storage for storage, _ in storages]
        watch.addresses, watch.aliases = [address for _, address in storages], ()
        return watch

    def check(self, op: Op) -> bool:
        """Raises after an edit, and tells whether an input's memory has moved."""
        for n, (alias, version) in enumerate(self.aliases):
            if alias._version != version:
                leaf = op.paths()[n] if n < op.primals else "a result"
                raise RuntimeError(
                    f"{op.name}: {leaf} was modified by an inplace operation after the call, and "
                    "the gradient needs its old values. Edit a clone."
                )
        return list(map(_address_of, self.storages)) != self.addresses

    def run_again(self, op: Op, node: Node, saved: Sequence[Array], active: Mask) -> Node:
        """A node that reads the inputs where they are now, in place of one that cannot."""
        inputs = [array.detach() for array in saved[: op.primals]]
        if any(x.numel() and not _storage_of(x).nbytes() for x in inputs):
            raise self.refusal(op)
        if has_hidden_state(op, op.ticket()):
            raise self.refusal(op, ". The body has state that rules out a second run")
        with op.second_run(None) as run, checkpointing.unhooked(), torch.enable_grad():
            outputs, second = op.run(inputs, active[: op.primals], True)
            is_same = not run.drew()
        # Only a compiled body's results are not saved, and that is a function of its arguments.
        if node.shares_outputs:
            is_same = same_values(saved[len(saved) - len(outputs) :], outputs)
        if second is None or not is_same:
            raise self.refusal(op, ". A second run of the body gave another result")
        return second

    def refusal(self, op: Op, why: str = "") -> RuntimeError:
        pairs = zip(map(_address_of, self.storages), self.addresses)
        moved = [now != before for now, before in pairs].index(True)
        return RuntimeError(
            f"{op.name}: the memory of {op.paths()[moved]} was freed or moved after the call, and "
            f"its gradient needs it{why}. Pass copy=True to wrap."
        )

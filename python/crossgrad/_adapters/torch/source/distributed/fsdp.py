"""Lets `fully_shard` free a call's weights between the passes.

It gathers them again at another address, which a target's residuals cannot follow. So the call is
checkpointed: it keeps no residuals, and its backward pass runs it again.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from ....._core import Op
from ....._protocol import Array
from ... import private
from .. import checkpointing, transforms

_MODULE = "torch.distributed.fsdp"
_WHY = "fully_shard frees it while the target may still read it"


def bind(
    plain: Callable[[Op, list[Array]], Sequence[Array]], op: Op, arrays: list[Array]
) -> Sequence[Array] | None:
    """The call's results, or `None` if none of its memory is about to be freed."""
    if op.copies or not (places := about_to_be_freed(arrays)) or not transforms.are_plain(arrays):
        return None
    # Without this, a checkpoint cannot free a call's residuals.
    can_free = private.saved_tensor_hooks is not None
    # A GPU's allocator keeps freed memory mapped, and what is read from it then is never used.
    copied = [n for n in places if arrays[n].is_cpu or not can_free]

    def call(*given: Array) -> tuple[Array, ...]:
        for n in copied:
            op.report_copy(n, given[n].nbytes, _WHY)
        return tuple(plain(op, [x.clone() if n in copied else x for n, x in enumerate(given)]))

    if not can_free or checkpointing.drops_saved_tensors() or not torch.is_grad_enabled():
        return call(*arrays) if copied == places else None
    from torch.utils.checkpoint import checkpoint

    # The call replays every generator that it draws from, torch's too.
    results: Sequence[Array] = checkpoint(
        call, *arrays, use_reentrant=False, preserve_rng_state=False
    )
    return results


def rank() -> int:
    """This process's place among those that split the batch, if it is in a forward pass."""
    with contextlib.suppress(AttributeError):
        # The units that are running may have no weights of their own.
        units = (unit for state in _running()[:1] for unit in state._state_ctx.all_states)
        for group in _groups(units):
            info = group.mesh_info
            replica = getattr(info, "replicate_mesh_rank", 0) * getattr(info, "shard_mesh_size", 1)
            return int(replica + getattr(info, "shard_mesh_rank", 0))
    return 0


# What `torch.compiler.assume_constant_result` does, without importing the compiler.
vars(rank)["_dynamo_marked_constant"] = True


def about_to_be_freed(arrays: Sequence[Array]) -> list[int]:
    """The places of those whose memory FSDP frees at the end of a forward pass."""
    if not _is_in_use():
        return []
    with contextlib.suppress(AttributeError):
        if private.module_states is not None:
            groups = (group for group in _groups(_running()) if group._reshard_after_forward)
            weights = (weight for group in groups for weight in group.fsdp_params)
            freed = {_storage(x) for weight in weights for x in weight.all_gather_outputs} - {None}
            return [n for n, array in enumerate(arrays) if _storage(array) in freed]
    # Without FSDP's state, any parameter may be among them. `Watch` notices the views.
    return [n for n, array in enumerate(arrays) if isinstance(array, torch.nn.Parameter)]


def has_sharded_weight(dtensors: Sequence[Array]) -> bool:
    """Whether one is a weight that FSDP has not gathered, or a view of it."""
    if not _is_in_use():
        return False
    bases = [x if x._base is None else x._base for x in dtensors]
    with contextlib.suppress(AttributeError):
        if private.module_states is not None:
            weights = {id(x.sharded_param) for g in _groups(_states()) for x in g.fsdp_params}
            return not weights.isdisjoint(map(id, bases))
    return any(isinstance(x, torch.nn.Parameter) for x in bases)


def _is_in_use() -> bool:
    unit = getattr(sys.modules.get(_MODULE), "FSDPModule", None)
    # `fully_shard` gives each module a class of its own.
    return unit is not None and bool(unit.__subclasses__())


def _running() -> list[Any]:
    """The states of the units that are in their forward pass."""
    return [x for x in _states() if x._training_state.name == "FORWARD"]


def _states() -> list[Any]:
    if _MODULE not in sys.modules or private.module_states is None:
        return []
    states = (reference() for reference in list(private.module_states.values()))
    return [x for x in states if hasattr(x, "_state_ctx")]


def _groups(states: Iterable[Any]) -> Iterator[Any]:
    for state in states:
        if hasattr(state, "_fsdp_param_groups"):
            yield from state._fsdp_param_groups
        elif state._fsdp_param_group:  # torch 2.11
            yield state._fsdp_param_group


def _storage(array: Array) -> int | None:
    try:
        return array.untyped_storage().data_ptr() or None
    except RuntimeError:  # It has no memory.
        return None

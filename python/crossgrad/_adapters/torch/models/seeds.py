"""Gives each replica and each row of a batch random numbers of its own."""

from __future__ import annotations

import torch

from .. import private
from ..source.distributed import fsdp

_RANK_STRIDE = 0x9E3B


def rank_offset() -> int:
    """Every rank of DDP or FSDP has the same buffers, and would draw the same random numbers."""
    if not torch.distributed.is_available() or not torch.distributed.is_initialized():
        return 0
    if private.active_ddp is None:
        return int(torch.distributed.get_rank()) * _RANK_STRIDE
    model = private.active_ddp()
    rank = fsdp.rank() if model is None else torch.distributed.get_rank(model.process_group)
    return rank * _RANK_STRIDE


def drawn_offset() -> torch.Tensor | None:
    """A draw, to which `vmap` applies its `randomness`. `None` if that forbids one."""
    try:
        return torch.randint(1 << 30, (), dtype=torch.int32, device="cpu")
    except RuntimeError:
        return None


def shifted(seed: torch.Tensor, offset: int | torch.Tensor) -> torch.Tensor:
    """Another stream's seed. The negative offset undoes it."""
    signed = torch.int32 if seed.element_size() == 4 else torch.int64
    offset = offset.to(seed.device) if isinstance(offset, torch.Tensor) else offset
    return (seed.to(signed) + offset).to(seed.dtype)

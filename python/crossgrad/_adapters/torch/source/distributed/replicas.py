"""Holds the ranks that each run the same call to the same results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ....._core import Op
from ....._protocol import Array
from ....._runtime import recomputation, spelling

_LARGEST_KEY = 4
_TOLERANCE = 1e-3
"""Of a result's norm. Other draws change a checksum by about the norm itself."""


def may_draw(op: Op, arrays: Sequence[Array]) -> bool:
    """Judged from the code alone, since a rank that came to another answer would hang the rest."""
    if any(map(_may_be_key, arrays)):
        return True
    found: Any = (ticket := op.ticket()).reach
    return (
        spelling.may_draw(found.names)
        or recomputation.has_hidden_state(op, ticket)
        or any(ask(found) for ask in recomputation.HIDDEN_DRAWS)
    )


def _may_be_key(array: Array) -> bool:
    is_integer = not (array.is_floating_point() or array.is_complex())
    return type(array) is torch.Tensor and is_integer and array.numel() <= _LARGEST_KEY


def require_agreement(op: Op, results: Sequence[Array], groups: Sequence[Any]) -> None:
    if (n := _first_to_differ(results, groups)) is not None:
        raise RuntimeError(
            f"{op.name}: {op.result_paths()[n]} is replicated, but differs between the ranks, as "
            "it does if they draw different random numbers. Give them the same seed or key, or "
            "pass to_local() of each DTensor."
        )


def require_same_arguments(op: Op, plain: Mapping[int, Array], groups: Sequence[Any]) -> None:
    """Plain tensors count as replicated, but under FSDP each rank has a batch of its own."""
    if (n := _first_to_differ([*plain.values()], groups)) is not None:
        raise RuntimeError(
            f"{op.name}: {op.paths()[[*plain][n]]} differs between the ranks, and meets a weight "
            "that fully_shard has not gathered. Make the call in the forward pass of the weight's "
            "unit, or in a method given to register_fsdp_forward_method. Shard a model from "
            "wrap_module as a whole, and not by its parts."
        )


def _first_to_differ(arrays: Sequence[Array], groups: Sequence[Any]) -> int | None:
    if not arrays:
        return None
    sums = torch.stack([_checksum(x.detach()).to(arrays[0].device) for x in arrays])
    for group in groups:
        torch.distributed.all_reduce(sums, torch.distributed.ReduceOp.MAX, group)
    differs = [high + minus_low > _TOLERANCE * norm for high, minus_low, norm in sums.tolist()]
    return differs.index(True) if True in differs else None


def _checksum(result: Array) -> Array:
    values = torch.view_as_real(result) if result.is_complex() else result
    values = values.flatten().double().nan_to_num(1.0, 2.0, 3.0)
    total = values @ torch.arange(len(values), dtype=values.dtype, device=values.device).cos()
    return torch.stack([total, -total, values.norm()])

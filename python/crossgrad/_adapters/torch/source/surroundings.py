"""Where a fused body runs, and which of the caller's modes it must not see."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch

from ...._protocol import Array
from ...._runtime.probes import refusal
from .. import private
from . import checkpointing


def device_of(arrays: Sequence[Array]) -> torch.device:
    """Where a fused body runs. Operands on the host follow it to a GPU."""
    return next((x.device for x in arrays if x.is_cuda), torch.device("cpu"))


@contextlib.contextmanager
def outside() -> Iterator[None]:
    if private.outside_modes is None:
        raise refusal('crossgrad: route="fused" in torch', "_disable_current_modes")
    no_transforms = private.outside_transforms or contextlib.nullcontext
    with (
        private.outside_modes(),
        private.outside_functions(),
        no_transforms(),
        without_autocast(),
        torch.inference_mode(False),
        torch.no_grad(),
        checkpointing.unhooked(),
    ):
        yield


@contextlib.contextmanager
def without_autocast() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield

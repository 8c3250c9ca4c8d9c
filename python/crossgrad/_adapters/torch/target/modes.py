"""The grad mode in which a torch body runs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from ...._core import Body
from ...._runtime.reach import spells

OWN_PASSES = frozenset(("grad", "backward"))


def is_recording() -> bool:
    return torch.is_grad_enabled() and not torch.is_inference_mode_enabled()


def recording() -> contextlib.AbstractContextManager[None]:
    """A block that builds a graph, whatever an enclosing torch caller has switched off."""
    return contextlib.nullcontext() if is_recording() else _switched_on()


@contextlib.contextmanager
def _switched_on() -> Iterator[None]:
    with torch.inference_mode(False), torch.enable_grad():
        yield


def takes_gradients(body: Body) -> bool:
    """Whether the body may run a backward pass of its own, for which it needs a graph."""
    return spells(body, OWN_PASSES)

"""autograd's private entry points. Only a body needs them, and nothing public stands in."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import autograd.numpy as anp
from autograd.extend import VJPNode

from ..._runtime.probes import essential


class Tracing(NamedTuple):
    new_box: Callable[[Any, float, Any], Any]
    backward_pass: Callable[[Any, Any], Any]
    notrace_primitives: dict[type, set[Any]]


def _traces(new_box: Callable[..., Any]) -> bool:
    """Whether a box has these attributes, and may have a level below all of autograd's own."""
    root = VJPNode.new_root()
    box = anp.negative(new_box(2.0, -0.5, root))
    return (box._value, box._trace, tuple(box._node.parents)) == (-2.0, -0.5, (root,))


@functools.cache
def tracing() -> Tracing:
    found = Tracing(
        essential("autograd.tracer", "new_box", _traces),
        essential("autograd.core", "backward_pass", lambda run: run(3, VJPNode.new_root()) == 3),
        essential("autograd.tracer", "notrace_primitives", lambda table: table[VJPNode]),
    )
    if None in found:
        raise NotImplementedError(
            "crossgrad: derivatives of an autograd body need its private tracer, which has "
            "changed. Install a release that this crossgrad supports."
        )
    return found

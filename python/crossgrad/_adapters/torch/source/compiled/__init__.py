"""A wrapped call under `torch.compile`. Dynamo traces this, `outline` and `lent.refill`.

`planning` makes the call's `CallSite`, `staging` puts it into the graph, and `operators` runs it.
`inlining` does all three for a fused call.
"""

from __future__ import annotations

from typing import Any

import torch

from . import dynamo, inlining, lent, outline, planning, staging
from .site import SITES

_ANCHOR = torch.empty(0, device="cpu")
_ANCHOR.requires_grad = True


def call(wrapped: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Puts one call into the graph that Dynamo is building."""
    leaves = outline.Leaves(outline.ARGUMENTS)
    leaves.addresses.append(id(wrapped))
    outlines = [leaves.take((args, tuple(kwargs.items())))]
    # After a graph break, any part of this function may run as plain Python.
    if torch.compiler.is_dynamo_compiling():
        containers = list(leaves.lent)
        while values := dynamo.ask(planning.assigned_values, outlines, leaves.addresses):
            outlines += [leaves.take(value) for value in values]
        edited = dynamo.ask(planning.edited_tensors)
        leaves.tensors += [torch.as_tensor(x).detach() for x in edited]
        graphed = leaves.tensors, leaves.integers, leaves.floats
        token, refusal = dynamo.ask(planning.plan, *graphed, leaves.arrays, containers)
        if not refusal:
            site = getattr(SITES, token)
            if site.is_fused:
                outputs = inlining.inline(token, leaves.tensors)
            else:
                outputs = _call_back(site, token, leaves, containers)
            ordered = [outputs[n] for n in site.result_order]
            return outline.build(site.result, {outline.TENSOR: ordered})
        # With `fullgraph=True` this raises. Without it, the call runs outside the graph.
        torch._dynamo.graph_break(msg=refusal)
    return _call_eagerly(wrapped, args, kwargs)


def _call_back(site: Any, token: str, leaves: outline.Leaves, containers: list[Any]) -> list[Any]:
    floats = [torch.ones((), dtype=torch.float64, device="cpu") * x for x in leaves.floats]
    anchor = [_ANCHOR] if site.anchored or site.is_tracked else []
    outputs: list[Any] = staging.stage(token, leaves.tensors, leaves.integers, floats, anchor)
    for place, names, contents in site.refills:
        lent.refill(containers[place], names, contents)
    return outputs


@torch.compiler.disable
def _call_eagerly(wrapped: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return wrapped._function.call(args, kwargs)

"""A wrapped call under `torch.compile`. Dynamo traces this, `outline` and `lent.refill`."""

from __future__ import annotations

from typing import Any

import torch
from torch._dynamo.comptime import comptime

from . import graph, lent, outline, staging
from .program import PROGRAMS

_ANCHOR = torch.empty(0, device="cpu")
_ANCHOR.requires_grad = True


def call(wrapped: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Puts one call into the graph that Dynamo is building."""
    leaves = outline.Leaves(outline.ARGUMENTS)
    arguments = leaves.take((args, tuple(kwargs.items())))
    # After a graph break, any part of this function may run as plain Python.
    if torch.compiler.is_dynamo_compiling():
        containers = list(leaves.lent)
        assigned: list[outline.Outline] = []
        staging.open_call()
        while staging.find_changes((arguments, *assigned), (id(wrapped), *leaves.addresses)):
            values: list[Any] = []
            comptime(staging.hand_over_values)
            assigned += [leaves.take(value) for value in values]
        records = torch.is_grad_enabled()
        active = tuple([records and tensor.requires_grad for tensor in leaves.tensors])
        shared = tuple([isinstance(tensor, torch.nn.Parameter) for tensor in leaves.tensors])
        addresses = (id(wrapped), *leaves.addresses)
        if leaves.arrays:
            arrays = leaves.arrays, tuple(leaves.array_places)  # noqa: F841
            comptime(staging.note_arrays)
        token = staging.begin(arguments, tuple(assigned), addresses, records, active, shared)
        staging.observe(token, leaves.tensors, leaves.integers, leaves.floats)
        refusal = staging.finish(token)
        if not refusal:
            program = getattr(PROGRAMS, token)
            floats = [torch.ones((), dtype=torch.float64, device="cpu") * x for x in leaves.floats]
            anchor = [_ANCHOR] if program.anchored or any(active) else []
            outputs = graph.emit(token, leaves.tensors, leaves.integers, floats, anchor)
            ordered = [outputs[n] for n in program.result_order]
            for place, contents in program.refills:
                lent.refill(containers[place], contents)
            return outline.build(program.result, {outline.TENSOR: ordered})
        # With `fullgraph=True` this raises. Without it, the call runs outside the graph.
        torch._dynamo.graph_break(msg=refusal)
    return _call_eagerly(wrapped, args, kwargs)


@torch.compiler.disable
def _call_eagerly(wrapped: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return wrapped._function.call(args, kwargs)

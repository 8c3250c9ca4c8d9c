"""Finds a call's results while Dynamo traces it."""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from ....._protocol import Array, Mask
from ....._runtime.errors import exception_text
from .. import transforms
from . import dynamo, outline
from .deferred import Deferred
from .outline import Outline
from .probing import Probe, outside_transforms
from .program import Program, Result, symbols
from .sizes import dynamic_shapes

_latest = threading.local()


class _Refusal(Exception):  # noqa: N818
    """The call cannot be part of a graph."""


@torch.compiler.assume_constant_result
def open_call() -> bool:
    _latest.deferred, _latest.arrays = Deferred(), {}
    return True


@torch.compiler.assume_constant_result
def find_changes(outlines: Sequence[Outline], addresses: Sequence[int]) -> bool:
    """Whether the traced code has assigned further values that the body may read."""
    return bool(_latest.deferred.find([outlines, *map(outline.object_at, addresses)]))


def hand_over_values(frame: Any) -> None:
    """Puts those values into the traced frame's list `values`."""
    dynamo.local(frame, "values").items.extend(_latest.deferred.values)


def note_arrays(frame: Any) -> None:
    """Finds where the NumPy arrays in the traced frame's `arrays` come from."""
    arrays, places = dynamo.local(frame, "arrays").items
    found = zip(places.as_python_constant(), map(dynamo.origin, arrays.items))
    _latest.arrays = {place: origin for place, origin in found if origin is not None}


@torch.compiler.assume_constant_result
def begin(
    arguments: Outline,
    assigned: Sequence[Outline],
    addresses: Sequence[int],
    records: bool,
    active: Mask,
    shared: Mask,
) -> str:
    objects = [outline.object_at(address) for address in addresses]
    program = Program(arguments, objects, records, shared)
    program.expect(_latest.deferred, assigned)
    _latest.token, _latest.active = program.token, active
    return str(_latest.token)


@torch.compiler.allow_in_graph
def observe(token: str, tensors: list[Array], integers: list[Any], floats: list[Any]) -> None:
    """Notes the symbolic leaves, which Dynamo shows only to a function in its graph."""
    if getattr(_latest, "token", None) == token:
        _latest.token, _latest.leaves = None, (tensors, integers, floats)


@torch.compiler.assume_constant_result
def finish(token: str) -> str:
    """Completes the call's program, or says why the call must stay out of the graph."""
    program = Program.find(token)
    tensors, integers, floats = vars(_latest).pop("leaves")
    deferred, active = vars(_latest).pop("deferred"), _latest.active
    program.has_tangents = list(map(transforms.has_tangent, tensors))
    try:
        with outside_transforms():
            _stage(program, tensors, integers, floats, active, deferred)
    except Exception as error:
        program.discard()
        refusal = str(error) if isinstance(error, _Refusal) else exception_text(error)
        return f"{program.name}: {refusal}"
    return ""


def _stage(
    program: Program,
    tensors: list[Array],
    integers: list[Any],
    floats: list[Any],
    active: Mask,
    deferred: Deferred,
) -> None:
    _check_direction(program, tensors)
    if shared := deferred.conflict():
        raise _Refusal(
            f"the body changes {shared}, which the compiled function uses too. Return the new "
            "value instead, or drop fullgraph=True."
        )
    program.device = next((t.device for t in tensors if t.is_cuda), torch.device("cpu"))
    origins = vars(_latest).pop("arrays")
    known = {place: origin.array.copy() for place, origin in origins.items()}
    probe = Probe(program, tensors, integers, floats, known)
    program.order, program.result, program.result_order, specs = probe.first
    for place, array in known.items():
        if any(outline.same_array(array, constant) for constant in probe.constants):
            # It is static data that the result carries on, and so a part of this graph.
            why = f"{program.name}: a static NumPy array among its arguments has changed"
            dynamo.guard_code(
                origins[place].code, functools.partial(outline.same_array, array), why
            )
    program.hidden = [n for n, flag in enumerate(active) if flag and n not in program.order]
    if program.hidden:
        probe.infer(probe.hints, probe.float_hints)
    sizes = symbols(tensors, integers)
    if probe.writes:
        deferred.watch(probe.writes)
    if probe.changes_arrays or probe.changes_copies:
        _repeat_changes(program, probe, deferred, [*sizes.values(), *floats])
    shapes = dynamic_shapes(probe, sizes, floats)
    program.results = [
        Result(shape, getattr(torch, spec.dtype)) for shape, spec in zip(shapes, specs)
    ]
    may_anchor = program.records and not any(active) and transforms.are_plain(tensors)
    program.anchored = may_anchor and probe.captures()


def _repeat_changes(program: Program, probe: Probe, deferred: Deferred, numbers: list[Any]) -> None:
    """Has the traced code do to its containers what the body does to its copies of them."""
    if deferred.must_be_one_graph and not probe.changes_arrays:
        program.refills = probe.refills()
    if not program.refills:
        raise _Refusal(
            "the body changes a container or a NumPy array among its arguments, of which a graph "
            "can only pass a copy. Return the new value instead, or drop fullgraph=True."
        )
    for number in numbers:
        guard_scalar(number)


def _check_direction(program: Program, tensors: list[Array]) -> None:
    options = program.wrapped._definition[1]
    has_rules = options["jvp"] or options["vjp"]
    source = options["source"] or ("torch" if tensors else None)
    if source != "torch" or (options["target"] == source and not has_rules):
        raise _Refusal(
            "torch.compile can trace a wrapped call only from torch into another framework. "
            "Pass source='torch' to wrap, or drop fullgraph=True."
        )

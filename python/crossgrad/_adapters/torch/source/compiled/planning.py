"""Makes a call's site while Dynamo traces it, or finds why the call must stay out of the graph."""

from __future__ import annotations

import functools
import threading
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from ....._protocol.fusion import FusionError
from ....._runtime.errors import exception_text
from .. import distributed, transforms
from . import dynamo, edits, inlining, outline
from .deferred import Deferred
from .dynamo import Variable
from .site import CallSite, symbols
from .sizes import dynamic_shapes
from .trials import Trials, outside_transforms

_latest = threading.local()


class _Refusal(Exception):  # noqa: N818
    """The call cannot be part of a graph."""


def assigned_values(outlines: Variable, addresses: Variable) -> list[Variable]:
    """Further values that the traced code has assigned, and that the body may read.

    `outlines` has that of the arguments, and then one for each value that was returned before.
    """
    _latest.outlines = outlines.as_python_constant()
    _latest.objects = list(map(outline.object_at, addresses.as_python_constant()))
    if len(_latest.outlines) == 1:
        _latest.deferred = Deferred(_latest.objects[0].__name__)
    values: list[Variable] = _latest.deferred.find([_latest.outlines, *_latest.objects])
    return values


def edited_tensors() -> list[Variable]:
    """Those that the traced code edits in place, and that the body may read."""
    _latest.edited, variables = edits.of_next_call([_latest.outlines, *_latest.objects])
    return variables


def plan(
    tensors: Variable, integers: Variable, floats: Variable, arrays: Variable, lent: Variable
) -> tuple[str, str]:
    """The token of the call's site, and the refusal if there is one."""
    outlines, objects, deferred = map(vars(_latest).pop, ("outlines", "objects", "deferred"))
    leaves = [list(map(dynamo.fake, found.items)) for found in (tensors, integers, floats)]
    site = CallSite(outlines, objects, deferred)
    site.edited = vars(_latest).pop("edited")
    site.shared = [issubclass(x.python_type(), torch.nn.Parameter) for x in tensors.items]
    site.has_tangents = list(map(transforms.has_tangent, leaves[0]))
    site.lent = dynamo.outlive_call(lent.items)
    pairs = (pair.items for pair in arrays.items)
    origins = {n.as_python_constant(): dynamo.origin(x) for n, x in pairs}
    try:
        with outside_transforms():
            _check_direction(site, bool(leaves[0]))
            if any(map(distributed.is_dtensor, leaves[0])):
                raise _Refusal(
                    "an argument is a DTensor, so the call runs outside the graph. Pass its "
                    "to_local(), or drop fullgraph=True."
                )
            if deferred.refusal:
                raise _Refusal(deferred.refusal)
            if not inlining.plan(site, origins, *leaves):
                _complete(site, deferred, {n: x for n, x in origins.items() if x}, *leaves)
    except FusionError as error:
        site.discard()
        raise inlining.TracedFusionError(*error.args) from error.__cause__
    except Exception as error:
        site.discard()
        return "", f"{site.name}: {error if isinstance(error, _Refusal) else exception_text(error)}"
    return site.token, ""


def _complete(
    site: CallSite,
    deferred: Deferred,
    origins: dict[int, dynamo.Origin],
    tensors: list[Any],
    integers: list[Any],
    floats: list[Any],
) -> None:
    site.device = next((t.device for t in tensors if t.is_cuda), torch.device("cpu"))
    known = {place: origin.array.copy() for place, origin in origins.items()}
    sizes = symbols(tensors, integers)
    trials = Trials(site, tensors, integers, floats, known)
    first = trials.first
    site.order, site.result, site.result_order = first.order, first.result, first.result_order
    for place, array in known.items():
        if any(outline.same_array(array, constant) for _, constant in first.constants):
            # It is static data that the result carries on, and so a part of this graph.
            is_same = functools.partial(outline.same_array, array)
            why = f"{site.name}: a static NumPy array among its arguments has changed"
            dynamo.guard_code(origins[place].code, is_same, why)
    tracked = [n for n, tensor in enumerate(tensors) if site.records and tensor.requires_grad]
    site.is_tracked, site.hidden = bool(tracked), [n for n in tracked if n not in site.order]
    if site.hidden:
        trials.infer(trials.hints, trials.float_hints)
    _follow_changes(site, trials, deferred)
    for number in (*sizes.values(), *floats) if site.refills else ():
        guard_scalar(number)
    shapes = dynamic_shapes(trials, sizes, floats)
    site.results = [(shape, getattr(torch, dtype)) for shape, dtype in zip(shapes, first.dtypes)]
    may_anchor = site.records and not tracked and transforms.are_plain(tensors)
    may_capture = may_anchor and bool(site.wrapped._target.captures)
    site.anchored = may_capture and (_is_declared(site) or trials.run()[0])


def _follow_changes(site: CallSite, trials: Trials, deferred: Deferred) -> None:
    """Sees to it that the traced code misses nothing that the body changes."""
    may_break, first = dynamo.may_break(), trials.first
    if _is_declared(site):
        # The body has not run, so what it does is a guess, which can justify no error.
        if not may_break:
            return
        if site.lent or site.hidden or site.edited or deferred.withholds:
            raise _Refusal("with out=, nothing shows what the body does with its Python objects.")
    addresses = [place for place in first.writes if isinstance(place, int)]
    if any(start <= x < end for start, end in map(edits.span, site.edited) for x in addresses):
        raise _Refusal(
            "the body and the compiled function both write to one tensor in place. Return the "
            "new value instead, or drop fullgraph=True."
        )
    if first.writes:
        deferred.watch(first.writes)
    if first.changes_arrays or first.changes_copies:
        site.refills = () if may_break or first.changes_arrays else trials.run()[1]
        if not site.refills:
            raise _Refusal(
                "the body changes a container or a NumPy array among its arguments, of which a "
                "graph can only pass a copy. Return the new value instead, or drop fullgraph=True."
            )


def _is_declared(site: CallSite) -> bool:
    return site.wrapped._definition[1]["out"] is not None


def _check_direction(site: CallSite, has_tensors: bool) -> None:
    options = site.wrapped._definition[1]
    has_rules = options["jvp"] or options["vjp"]
    source = options["source"] or ("torch" if has_tensors else None)
    if source != "torch" or (options["target"] == source and not has_rules):
        raise _Refusal(
            "torch.compile can trace a wrapped call only from torch into another framework. "
            "Pass source='torch' to wrap, or drop fullgraph=True."
        )

"""Puts a fused call into the graph, which then holds for one signature and one state."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from ....._core import Recipe, Tree, framework_of, read_bytes
from ....._protocol import Array
from ....._protocol.fusion import FusionError
from ....._runtime import reach, registry
from ....._runtime.fusion.blame import refusal
from ....._runtime.fusion.fused import Fusion, Operation
from .. import exporting
from ..surroundings import outside
from . import dynamo, edits, outline
from .deferred import Unavailable
from .site import CallSite
from .trials import places, stand_in


class TracedFusionError(FusionError, AssertionError):
    """Dynamo passes an `AssertionError` on as it is, and takes none for a graph break."""


@torch.compiler.allow_in_graph
def inline(token: str, tensors: list[Array]) -> list[Array]:
    site = CallSite.find(token)
    return list(site.fusion([tensors[n] for n in site.order]))


def plan(
    site: CallSite,
    origins: dict[int, dynamo.Origin | None],
    tensors: list[Any],
    integers: list[Any],
    floats: list[Any],
) -> bool:
    """Whether the call is fused. `origins` has the tensors that stand for NumPy arrays."""
    route, is_exporting = site.wrapped._definition[1].get("route"), exporting.is_active()
    if route != "fused" and not is_exporting:
        return False
    call = _Call(site, origins, tensors, integers, floats)
    if (fusion := call.find()) is None:
        raise exporting.callback_refusal(site.name)
    reached = reach.Reach(fusion.request.roots).in_use().leaves if site.edited else []
    if any(edits.is_among(tensor, reached) for tensor in site.edited):
        cause = f"{site.name} cannot be fused: the compiled function edits a tensor in its reach"
        raise refusal(cause, "", "pass that tensor as an argument")
    site.is_fused, site.fusion = True, fusion
    inputs = [tensors[n] for n in site.order]
    outputs = [torch.zeros(0, device="cpu") for _ in fusion.results]
    leaves = outline.Leaves(outline.RESULTS)
    site.result = leaves.take(fusion.tree.build(outputs))
    site.result_order = places(leaves.tensors, outputs)
    # From inside the graph's own tracing, an error would reach the user as one of torch's.
    operation = Operation(fusion, Recipe(len(inputs)))
    operation.lowered()
    if is_exporting:
        exporting.require_derivative(operation, inputs)
    else:
        why = f"{site.name}: something that the fused body reads has changed"
        dynamo.guard_code("", _Guard(call, fusion), why)
        dynamo.drop_own_guards()
    return True


class _Call:
    """Holds none of the trace's tensors, since a guard goes on using it."""

    def __init__(
        self,
        site: CallSite,
        origins: dict[int, dynamo.Origin | None],
        tensors: list[Any],
        integers: list[Any],
        floats: list[Any],
    ) -> None:
        self._site = site
        numbers = [[_fixed(site.name, x) for x in kind] for kind in (integers, floats)]
        with outside():
            # An exported program has no guard, and may leave lengths open.
            made_up = [x if exporting.is_active() else _made_up(site.name, x) for x in tensors]
            for n, origin in origins.items():
                made_up[n] = torch.tensor(_guarded(site.name, origin), device="cpu")
        arguments = site.rebuilt(made_up, *numbers)[:2]
        operands = Tree.flatten(arguments, registry.resolve("torch", "source"))[1]
        site.order = places(operands, made_up)
        # The body would take the made-up data for a constant.
        for n in set(range(len(tensors))) - {*site.order, *origins}:
            made_up[n] = Unavailable(site.name, "a tensor that is no argument of its own")
        self._args, self._kwargs, _, self.assigned = site.rebuilt(made_up, *numbers)

    def find(self) -> Fusion | None:
        with self._site.holding(self.assigned):
            found = self._site.wrapped._function.fusion(self._args, self._kwargs)
        return None if found is None else found[0]


def _made_up(name: str, fake: Any) -> Any:
    return stand_in([_fixed(name, size) for size in fake.shape], fake.dtype, fake.device)


def _fixed(name: str, number: Any) -> Any:
    if not isinstance(number, int | float) and number.node.hint is None:
        cause = f"{name} cannot be fused: a length or a number in its call depends on the data"
        raise refusal(cause, "", "pad it to a fixed length")
    return guard_scalar(number)


def _guarded(name: str, origin: dynamo.Origin | None) -> Any:
    """A NumPy argument's values, which become constants of the graph."""
    if origin is None:
        cause = f"{name} cannot be fused: the compiled function computes a NumPy argument for it"
        raise refusal(cause, "", "pass a tensor")
    array = origin.array.copy()
    why = f"{name}: a NumPy array among the fused body's arguments has changed"
    dynamo.guard_code(origin.code, functools.partial(outline.same_array, array), why)
    return array


class _Guard:
    """Whether the call would be traced as it was. Only after a change is the runtime asked."""

    def __init__(self, call: _Call, fusion: Fusion) -> None:
        self._call, self._fusion = call, fusion
        self._target, self._device = fusion.body.target, fusion.tracer.device
        self._new_tracer: Any = type(fusion.tracer)
        self._remember()

    def __call__(self) -> bool:
        changes = self._snapshot.changes()
        is_same = not changes or self._ignored.issuperset(map(reach.place, changes))
        if is_same and self._state() == self._known:
            return True
        # The graph that is traced next raises the error again.
        with contextlib.suppress(Exception):
            if self._call.find() is self._fusion:
                self._remember()
                return True
        return False

    def _remember(self) -> None:
        body, assigned = self._fusion.body, self._call.assigned
        arguments = body.arguments(range(len(self._fusion.request.specs)))
        found = reach.Reach([body.function, arguments, *(value for _, _, value in assigned)])
        self._snapshot = found.in_use()
        self._ignored = set(map(reach.place, [*found.unnamed(), *assigned]))
        self._readers = list(_readers(self._snapshot.leaves))
        self._known = self._state()

    def _state(self) -> list[object]:
        settings = self._target.settings(), self._new_tracer(self._device).settings
        return [settings, *[read() for read in self._readers]]


def _readers(leaves: Sequence[Any]) -> Iterator[Callable[[], object]]:
    """For each array that can be written in place, a function whose result shows a write."""
    for leaf in leaves:
        if (owner := framework_of(leaf)) is None:
            continue
        if (version := owner.adapter.target.version)(leaf) is not None:
            yield functools.partial(version, leaf)
        elif owner.mutable:
            yield functools.partial(read_bytes, leaf)

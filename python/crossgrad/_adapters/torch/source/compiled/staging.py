"""Puts a call and its derivatives into the graph that torch's autograd is tracing."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.func import debug_unwrap as unwrap

from ....._core import Recipe, Spec
from ....._protocol import Array, Mask
from ....._runtime.derivatives import derive
from .. import transforms
from . import operators
from .operators import Type
from .site import CallSite


@torch.compiler.allow_in_graph
def stage(
    token: str, tensors: list[Array], integers: list[Any], floats: list[Array], anchor: list[Array]
) -> list[Array]:
    """The call's results. `anchor` may hold a tracked tensor, which has no other role."""
    site = CallSite.find(token)
    call, inputs = _StagedCall(site, tensors, integers, floats), [tensors[n] for n in site.order]
    has_tangents = [site.has_tangents[n] for n in site.order]
    if not any(has_tangents) and not transforms.are_active(inputs):
        return list(_FirstOrder.apply(call, *inputs, *anchor))
    return list(transforms.bind(call, Recipe(len(inputs)).tracking(has_tangents), inputs))


class _StagedCall(transforms.Call):
    """Its node is a list of tensors: the key, the results, and the parameters that are shared."""

    def __init__(
        self, site: CallSite, tensors: list[Array], integers: list[Any], floats: list[Array]
    ) -> None:
        super().__init__(site.name)
        self.site, self._leaves = site, (tensors, integers, floats)

    def run(self, recipe: Recipe, arrays: Sequence[Array], active: Mask) -> list[Array]:
        site, (tensors, integers, floats) = self.site, self._leaves
        shapes, batch = [iter(array.shape) for array in arrays], []
        for level in recipe.levels:
            sizes = [next(shape) for shape in itertools.compress(shapes, level)]
            batch.append(sizes[0])
        results = site.result_types(tensors, integers)
        types = [Type((*batch, *shape), dtype, site.device) for shape, dtype in results]
        given = dict(zip(site.order, arrays))
        # A transform wraps even the tensors that it does not follow.
        tensors = [given[n] if n in given else unwrap(t) for n, t in enumerate(tensors)]
        leaves = tensors, integers, list(map(unwrap, floats))
        operation = operators.describe(site.name, recipe.tracking(active), types)
        with _never_recomputed():
            staged: list[Array] = operators.call(site.token, self.collect, *leaves, *operation)
        *outputs, key = staged
        self.node = [key, *outputs, *itertools.compress(tensors, site.shared)]
        return outputs

    def apply(self, recipe: Recipe, arrays: Sequence[Array]) -> list[Array]:
        return _derivative(self.site, self.node, recipe, arrays)


def _derivative(
    site: CallSite, node: Sequence[Array], recipe: Recipe, arrays: Sequence[Any], *zeros: Type
) -> list[Array]:
    """The derivative's results, and then `zeros`. A `Type` may stand for each of the primals."""
    key, *kept = node
    # A recipe only moves sizes around. So a number can stand for each symbolic one, and a last
    # axis for the dtype and device.
    codes: dict[str, tuple[int, Any]] = {}

    def spec(array: Any) -> Spec:
        parts = *array.shape, (array.dtype, array.device)
        return Spec([codes.setdefault(str(x), (len(codes), x))[0] for x in parts], "bool")

    specs = recipe.result_specs([*map(spec, arrays)], [*map(spec, kept[: len(site.results)])])
    meanings = dict(codes.values())
    found = ([meanings[code] for code in result.shape] for result in specs)
    types = [Type(shape, *kind) for *shape, kind in found]
    operation = operators.describe(site.name, recipe, [*types, *zeros])
    bind: Any = _LastOrder.apply if torch.is_grad_enabled() else _LastOrder.forward
    return list(bind(operation, len(kept), key, *kept, *arrays[recipe.primals :]))


class _LastOrder(torch.autograd.Function):
    """A derivative that plain autograd cannot take further."""

    @staticmethod
    def forward(operation: Any, kept: int, key: Array, *tensors: Array) -> tuple[Array, ...]:
        return tuple(operators.derivative(key, [*tensors[:kept]], [*tensors[kept:]], *operation))

    @staticmethod
    def setup_context(*_: object) -> None:
        pass

    @staticmethod
    def backward(*_: object) -> None:
        raise NotImplementedError(
            "crossgrad: a compiled graph's backward pass has no second derivative of a wrapped "
            "call. Take it with torch.func, or without torch.compile."
        )


class _FirstOrder(torch.autograd.Function):
    """A call outside any transform, in which weights that the body closes over get gradients.

    The anchor's gradient keeps the backward pass in the graph when no argument is tracked.
    """

    @staticmethod
    def forward(ctx: Any, call: _StagedCall, *tensors: Array) -> tuple[Array, ...]:
        ctx.site = site = call.site
        inputs, call.collect = tensors[: len(site.order)], site.records
        # The inputs themselves are not kept: the graph may free them.
        ctx.types = [Type(tensor.shape, tensor.dtype, tensor.device) for tensor in inputs]
        ctx.active = [site.records and tensor.requires_grad for tensor in inputs]
        outputs = call.run(Recipe(len(inputs)), inputs, ctx.active)
        ctx.set_materialize_grads(False)
        # With the anchor among them, torch notices that the gradient is differentiated again.
        ctx.save_for_backward(*call.node, *tensors[len(inputs) :])
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Array | None) -> tuple[Array | None, ...]:
        anchors: list[Array] = []

        def bind(recipe: Recipe, arrays: list[Any]) -> list[Array]:
            empty = Type((0,), torch.get_default_dtype(), torch.device("cpu"))
            zeros = [empty] if ctx.site.anchored else []
            results = _derivative(ctx.site, ctx.saved_tensors, recipe, arrays, *zeros)
            anchors.extend(results.pop() for _ in zeros)
            return results

        gradients = derive(Recipe(len(ctx.types)), "vjp", ctx.types, cotangents, ctx.active, bind)
        # torch ignores a last `None` where there is no anchor.
        return None, *gradients, *(anchors or [None])


@contextlib.contextmanager
def _never_recomputed() -> Iterator[None]:
    """Overrides an enclosing checkpoint, whose second run would draw other random numbers."""
    meta = torch.fx.traceback.get_current_meta()
    before = meta.pop("recompute", None)
    try:
        yield
    finally:
        if before is not None:
            meta["recompute"] = before

"""Operations that torch differentiates again or batches: `torch.func` and `create_graph=True`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from ...._core import Node, Op, Recipe
from ...._protocol import Array, Derivatives, Mask
from ...._runtime import derivatives
from .. import private
from . import checkpointing
from .watch import Watch

_UNTRACKED = -1
_ANY_LEVEL = 1 << 30


class Call:
    """What a call shares with its derivatives, at every level of a transform.

    Attributes:
        node: What its derivatives need, once it has run and if it has any.
        levels: Per input, the innermost transform that differentiates it, or 0 for plain autograd.
    """

    def __init__(self, name: str, node: Any = None) -> None:
        self.name, self.node, self.has_run = name, node, node is not None
        self.levels: Sequence[int] = ()
        self.collect = False

    def run(self, recipe: Recipe, arrays: Sequence[Array], active: Mask) -> list[Array]:
        """The call's results. This sets `node`."""
        raise NotImplementedError

    def apply(self, recipe: Recipe, arrays: Sequence[Array]) -> list[Array]:
        """A derivative's results."""
        raise NotImplementedError


class EagerCall(Call):
    def __init__(self, op: Op, node: Node | None = None) -> None:
        super().__init__(op.name, node)
        self.op = op
        self._watch: Watch | None = None

    def run(self, recipe: Recipe, arrays: Sequence[Array], active: Mask) -> list[Array]:
        op = self.op.following(recipe)
        self._refuse_moves(arrays)
        outputs, self.node = checkpointing.run(op, list(arrays), active, self.collect)
        return unaliased(outputs, arrays)

    def apply(self, recipe: Recipe, arrays: Sequence[Array]) -> list[Array]:
        self._refuse_moves(arrays)
        with checkpointing.unhooked():
            return self.op.following(recipe).apply(self.node, arrays)

    def _refuse_moves(self, arrays: Sequence[Array]) -> None:
        """The node reads the memory that the call's inputs had when this first saw them."""
        if self._watch is None:
            self._watch = Watch(() if self.op.copies else arrays[: self.op.primals], ())
        elif self._watch.check(self.op):
            raise self._watch.refusal(self.op)


def are_active(arrays: Iterable[Array | None]) -> bool:
    if private.transforms_active is not None:
        return bool(private.transforms_active())
    return any(a is not None and _is_wrapped(a) for a in arrays) or _wraps_new_tensors()


def _is_wrapped(array: Array) -> bool:
    return torch.func.debug_unwrap(array) is not array


def _wraps_new_tensors() -> bool:
    """Whether a transform other than `vmap` is active, asked in public terms."""
    return _is_wrapped(torch.empty(0, device="cpu"))


def may_have_tangents() -> bool:
    return private.forward_ad is None or private.forward_ad._current_level >= 0


def has_tangent(array: Array) -> bool:
    return torch.autograd.forward_ad.unpack_dual(array).tangent is not None


def are_plain(arrays: Sequence[Array | None]) -> bool:
    """Whether nothing batches these tensors, or follows them in forward mode."""
    if are_active(arrays):
        return False
    if (is_batched := private.is_legacy_batched) is not None:
        for array in arrays:
            if array is not None and is_batched(array):
                return False
    return not may_have_tangents() or not any(a is not None and has_tangent(a) for a in arrays)


def is_legacy_batched(array: Array | None) -> bool:
    test = private.is_legacy_batched
    return test is not None and array is not None and bool(test(array))


def unaliased(outputs: list[Array], inputs: Sequence[Array]) -> list[Array]:
    """The outputs, with an alias in place of any input, which torch would treat as a view."""
    given = set(map(id, inputs))
    return [output.detach() if id(output) in given else output for output in outputs]


def unmarked(outputs: Sequence[Array], mask: Mask) -> list[Array]:
    return [output for output, flag in zip(outputs, mask, strict=True) if not flag]


def needed(ctx: Any, skipped: int) -> list[bool]:
    """Which tensor inputs this backward pass is after, of those that require a gradient."""
    needs = list(ctx.needs_input_grad[skipped:])
    if private.will_run is None or sum(needs) < 2:
        return needs
    return [need and _will_run(n) for need, (n, _) in zip(needs, ctx.next_functions, strict=True)]


def _will_run(node: Any) -> bool:
    try:
        return bool(private.will_run(node))
    except RuntimeError:
        # It refuses to answer for a leaf whose gradient `autograd.grad` returns.
        return True


def bind(call: Call, recipe: Recipe, arrays: list[Array]) -> Sequence[Array]:
    call.levels = list(map(_level, arrays))
    call.collect = torch.is_grad_enabled() and _only_batches()
    results: Sequence[Array] = _Operation.apply(recipe, call, *arrays)
    if (
        call.collect
        and isinstance(call.node, Node)
        and (set(call.levels) <= {_UNTRACKED} or misses_weights(call.node, arrays))
    ):
        raise NotImplementedError(
            f"{call.name}: under torch.vmap, weights that the body closes over get gradients only "
            "if an argument requires one too. Pass the weights as arguments, or use no_grad."
        )
    return results


def misses_weights(node: Node, arrays: list[Array]) -> bool:
    """Whether arguments that only have tangents would leave captured weights out of the graph."""
    is_recorded = (torch.func.debug_unwrap(array).requires_grad for array in arrays)
    return node.reaches_weights and not any(is_recorded)


def _only_batches() -> bool:
    """Whether any derivative will be a plain backward pass, in which weights collect `.grad`."""
    if private.functorch is None:
        return not _wraps_new_tensors()
    kinds = {level.key() for level in private.functorch.get_interpreter_stack() or ()}
    return kinds == {private.functorch.TransformType.Vmap}


def _level(array: Array) -> int:
    functorch = private.functorch
    if not (array.is_floating_point() or array.is_complex()):
        return _UNTRACKED
    if functorch is None:
        if _wraps_new_tensors():
            return _ANY_LEVEL
        array = torch.func.debug_unwrap(array)
        is_recorded = array.requires_grad and torch.is_grad_enabled()
        return 0 if is_recorded or has_tangent(array) else _UNTRACKED
    while functorch.is_functorch_wrapped_tensor(array):
        if functorch.is_gradtrackingtensor(array) and _is_differentiated(array):
            return int(functorch.maybe_get_level(array))
        array = functorch.get_unwrapped(array)
    is_recorded = array.requires_grad and torch.is_grad_enabled()
    return 0 if is_recorded or may_have_tangents() else _UNTRACKED


def _is_differentiated(array: Array) -> bool:
    if array.requires_grad:
        return True
    level = private.functorch.maybe_get_level(array)
    is_jvp = private.functorch.TransformType.Jvp
    return any(
        t.level() == level and t.key() == is_jvp
        for t in private.functorch.get_interpreter_stack() or ()
    )


def derive(
    recipe: Recipe,
    mode: derivatives.Mode,
    call: Call,
    inputs: Sequence[Array],
    seeds: Derivatives,
    wanted: Mask,
) -> list[Array | None]:
    if call.node is None:
        return [None] * len(wanted)
    return derivatives.derive(recipe, mode, inputs, seeds, wanted, functools.partial(_apply, call))


def filled(tangents: Derivatives, outputs: Sequence[Array], mask: Mask) -> tuple[Array | None, ...]:
    """torch wants a tangent for each differentiable output."""
    return tuple(
        torch.zeros_like(output) if tangent is None and flag else tangent
        for tangent, output, flag in zip(tangents, outputs, mask, strict=True)
    )


def _apply(call: Call, recipe: Recipe, arrays: Sequence[Array]) -> Sequence[Array]:
    return through_legacy_batches(functools.partial(_Operation.apply, recipe, call), arrays)


def through_legacy_batches(
    apply: Callable[..., Sequence[Array]], arrays: Sequence[Array], level: int = 1
) -> Sequence[Array]:
    """Calls `apply`, with `torch.vmap` in place of each level of the legacy batching."""
    if not any(map(is_legacy_batched, arrays)):
        return apply(*arrays)
    # A tensor that lacks this level gets a batch of the size asked for.
    rows = [
        private.remove_batch_dim(a, level, 0, 0) if is_legacy_batched(a) else None for a in arrays
    ]
    dims = tuple(0 if row is not None and len(row) else None for row in rows)
    if 0 not in dims:
        return through_legacy_batches(apply, arrays, level + 1)
    batch = [array if dim is None else row for array, row, dim in zip(arrays, rows, dims)]
    results = torch.vmap(lambda *row: through_legacy_batches(apply, row, level + 1), dims)(*batch)
    return [private.add_batch_dim(result, 0, level) for result in results]


class _Operation(torch.autograd.Function):
    """A call or any of its derivatives, whose own derivatives and batches are again such."""

    @staticmethod
    def forward(recipe: Recipe, call: Call, *arrays: Array) -> tuple[Array, ...]:
        if call.has_run:
            return tuple(call.apply(recipe, arrays))
        call.has_run = True
        return tuple(call.run(recipe, arrays, [level != _UNTRACKED for level in call.levels]))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Array, ...]) -> None:
        ctx.recipe, ctx.call, *arrays = inputs
        ctx.count = len(arrays)
        ctx.inexact = [array.is_floating_point() or array.is_complex() for array in output]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*unmarked(output, ctx.inexact))
        is_call = ctx.count == ctx.recipe.primals
        ctx.save_for_backward(*arrays, *(output if is_call else ()))
        ctx.save_for_forward(*arrays, *output)

    @staticmethod
    @private.hidden_from_dynamo
    def backward(ctx: Any, *cotangents: Array | None) -> tuple[Array | None, ...]:
        inputs = ctx.saved_tensors[: ctx.count]
        wrt = needed(ctx, 2)
        try:
            return None, None, *derive(ctx.recipe, "vjp", ctx.call, inputs, cotangents, wrt)
        except NotImplementedError as error:
            if private.will_run is None and any(wrt[ctx.recipe.kept :]):
                error.add_note(
                    "Without torch's private entry points, torch.autograd.functional.jvp asks for "
                    "a second derivative too. Use torch.func.jvp."
                )
            raise

    @staticmethod
    def jvp(ctx: Any, *tangents: Array | None) -> tuple[Array | None, ...]:
        inputs, outputs = ctx.saved_tensors[: ctx.count], ctx.saved_tensors[ctx.count :]
        results = derive(ctx.recipe, "jvp", ctx.call, inputs, tangents[2:], ctx.inexact)
        return filled(results, outputs, ctx.inexact)

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], recipe: Recipe, call: Call, *arrays: Array) -> Any:
        # Transforms inside this one differentiate each row on its own.
        outer = private.functorch.maybe_current_level() or 0 if private.functorch else 0
        recipe = recipe.tracking([level > outer for level in call.levels])
        recipe, axes, result_axes = recipe.batched([dim is not None for dim in dims[2:]])
        moved = []
        for array, dim, axis in zip(arrays, dims[2:], axes, strict=True):
            if axis is not None and dim is None:
                moved.append(array.expand(info.batch_size, *array.shape).movedim(0, axis))
            else:
                moved.append(array if axis is None else array.movedim(dim, axis))
        results = _Operation.apply(recipe, call, *moved)
        return results, tuple(result_axes or [0] * len(results))

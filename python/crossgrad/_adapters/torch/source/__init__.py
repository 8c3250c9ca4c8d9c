"""Makes a wrapped call a node of torch's autograd."""

from __future__ import annotations

import functools
import operator
import sys
import types
from collections.abc import Sequence
from typing import Any

import torch

from ...._core import Node, Op, Recipe, Shortcut, TorchCall, shortcut
from ...._protocol import Array, Source
from ...._protocol.fusion import Inliner
from .. import private
from . import batches, checkpointing, distributed, exporting, transforms
from .watch import Watch


class TorchSource(Source):
    collects_captured = True
    _fuse = staticmethod(private.hidden_from_dynamo(distributed.fuse))

    @private.hidden_from_dynamo
    def bind(self, op: Op, arrays: list[Array]) -> Sequence[Array]:
        found = (
            distributed.bind(self.bind, op, arrays) if distributed.MODULE in sys.modules else None
        )
        if found is not None:
            return found
        is_special = _may_be_special()
        if is_special and exporting.is_active():
            if (fused := op.fuse(arrays)) is None:
                raise exporting.callback_refusal(op.name)
            return fused
        if is_special and _is_traced():
            raise NotImplementedError(
                f"{op.name}: torch.func.linearize, make_fx and torch.jit.trace cannot see a "
                "wrapped call, and would record its result as a constant. Use torch.func.jvp or "
                "torch.compile."
            )
        if is_special and transforms.are_active(arrays):
            if (found := batches.bind(op, arrays)) is not None:
                return found
            return transforms.bind(transforms.EagerCall(op), Recipe(op.primals), arrays)
        records = torch.is_grad_enabled()
        active = [records and array.requires_grad for array in arrays]
        has_tangents = False
        if is_special and transforms.may_have_tangents():
            duals = list(map(transforms.has_tangent, arrays))
            has_tangents, active = any(duals), list(map(operator.or_, active, duals))
        if False in active and (records or has_tangents):
            # torch neither saves these for a backward pass, nor notices edits to them.
            arrays = [array.clone() if array.is_inference() else array for array in arrays]
        # The body runs out here, since `forward` would switch a nested torch body's autograd off.
        by_key = False
        if is_special and checkpointing.may_be_active():
            outputs, node = checkpointing.run(op, arrays, active, records)
            by_key = not has_tangents and checkpointing.drops_saved_tensors()
        else:
            outputs, node = op.run(arrays, active, records)
        if node is None:
            return [output.detach() if output.requires_grad else output for output in outputs]
        if True not in active or (has_tangents and transforms.misses_weights(node, arrays)):
            # Weights that the body closes over need a backward pass, though no argument does.
            arrays = [*arrays, torch.empty(0, requires_grad=True)]
        results: Sequence[Array] = _attach((op, node, outputs, by_key, has_tangents), *arrays)
        return results

    def _shortcut(self) -> Shortcut | None:
        return shortcut(
            "torch.source",
            private=private,
            modules=sys.modules,
            distributed=distributed.MODULE,
            is_distributed=getattr(torch.distributed, "is_initialized", bool),
            frame_callback=private.frame_callback,
            is_jit_tracing=private.is_jit_tracing,
            dispatch_depth=private.dispatch_depth,
            transforms_active=private.transforms_active,
            forward_ad=private.forward_ad,
            saved_tensor_hooks=private.saved_tensor_hooks,
            graph_task=private.graph_task,
            has_forward_mode=private.has_forward_mode,
            is_legacy_batched=private.is_legacy_batched,
            is_grad_enabled=torch.is_grad_enabled,
            storage_of=torch.Tensor.untyped_storage,
            address_of=torch.UntypedStorage.data_ptr,
            anchor=functools.partial(torch.empty, 0, requires_grad=True),
            needed=transforms.needed,
            attach=private.context_attributes and _applier(_PlainCall),
        )

    def _inliner(self) -> Inliner:
        from . import fused

        return fused

    def records_captured(self) -> bool:
        return bool(torch.is_grad_enabled())

    def is_differentiating(self, array: Array) -> bool:
        if transforms.are_active([array]) or (torch.is_grad_enabled() and not array.is_leaf):
            return True
        return transforms.may_have_tangents() and transforms.has_tangent(array)


_jit_is_tracing: Any = getattr(torch.jit, "is_tracing", bool)
_CAN_ASK_QUICKLY = None not in (
    private.is_jit_tracing,
    private.dispatch_depth,
    private.transforms_active,
)


def _may_be_special() -> bool:
    """Whether a tracer, a transform, forward mode or a checkpoint may be at work."""
    return not _CAN_ASK_QUICKLY or bool(
        private.is_jit_tracing()
        or private.dispatch_depth()
        or private.transforms_active()
        or transforms.may_have_tangents()
        or checkpointing.may_be_active()
    )


def _is_traced() -> bool:
    """Whether a tracer is recording torch's operators as they run on real tensors."""
    if _jit_is_tracing():
        return True
    if private.dispatch_depth is not None and not private.dispatch_depth():
        return False
    fx = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return fx is not None and fx.get_proxy_mode() is not None


class _Call(torch.autograd.Function):
    """Attaches a finished run's outputs to the graph."""

    @staticmethod
    def forward(
        ctx: Any, run: tuple[Op, Node, list[Array], bool, bool], *arrays: Array
    ) -> tuple[Array, ...]:
        op, node, outputs, by_key, has_tangents = run
        if node.aliases_inputs:
            outputs = transforms.unaliased(outputs, arrays)
        # The target reads this memory, so torch must notice if it is edited in the meantime.
        saved = (*arrays, *outputs) if node.shares_outputs else arrays
        if by_key:
            # A checkpoint frees the residuals with the key, and brings back its second run's.
            saved += (torch.from_dlpack(node.key().capsule()),)
        ctx.save_for_backward(*saved)
        ctx.op = op
        ctx.node = None if by_key else node
        ctx.watch = None if by_key or op.copies else Watch(arrays, saved)
        if has_tangents:
            ctx.save_for_forward(*arrays[: op.primals], *outputs)
        ctx.set_materialize_grads(False)
        if False in (differentiable := node.differentiable):
            ctx.mark_non_differentiable(*transforms.unmarked(outputs, differentiable))
        return tuple(outputs)

    @staticmethod
    @private.hidden_from_dynamo
    def backward(ctx: Any, *cotangents: Array | None) -> tuple[Array | None, ...]:
        saved = ctx.saved_tensors
        op, node = ctx.op, ctx.node or Node.find(saved[-1].tolist())
        assert node is not None
        count, wrt = op.primals, None
        if ctx.watch is not None and ctx.watch.check(op):
            node = ctx.watch.run_again(op, node, saved, ctx.needs_input_grad[1:])
        if private.keeps_graph is not None and not private.keeps_graph():
            ctx.node = ctx.watch = None
        is_plain = not torch.is_grad_enabled() and transforms.are_plain(cotangents)
        if is_plain and transforms.may_have_tangents():
            is_plain = transforms.are_plain(saved)
        if not is_plain or (count > 1 and node.selective):
            wrt = transforms.needed(ctx, 1)[:count]
        if is_plain:
            gradients = node.vjp(cotangents, wrt)
        else:
            call, recipe = transforms.EagerCall(op, node), op.recipe
            gradients = transforms.derive(recipe, "vjp", call, saved[:count], cotangents, wrt or ())
        # torch ignores a last `None` where there is no anchor.
        return None, *gradients, None

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Array | None) -> tuple[Array | None, ...]:
        op, node = ctx.op, ctx.node
        primals, outputs = ctx.saved_tensors[: op.primals], ctx.saved_tensors[op.primals :]
        tangents = tangents[: op.primals]
        tracked = (a is not None and a.requires_grad for a in (*primals, *tangents))
        is_batched = any(map(transforms.is_legacy_batched, tangents))
        if is_batched or (torch.is_grad_enabled() and any(tracked)):
            call, recipe = transforms.EagerCall(op, node), op.recipe
            results = transforms.derive(recipe, "jvp", call, primals, tangents, node.differentiable)
        elif checkpointing.may_have_hooks():
            with checkpointing.unhooked():
                results = node.jvp(tangents)
        else:
            results = node.jvp(tangents)
        return transforms.filled(results, outputs, node.differentiable)


class _PlainCall(torch.autograd.Function):
    """The shortcut's `_Call`, which becomes one for a pass that is not plain."""

    forward = staticmethod(TorchCall.forward)

    @staticmethod
    @private.hidden_from_dynamo
    def backward(ctx: Any, *cotangents: Array | None) -> tuple[Array | None, ...]:
        if parts := ctx.call.parts():
            ctx.op, ctx.node, ctx.watch = ctx.call.op, parts[0], Watch.of(parts[1])
            ctx.call.release()
        return _Call.backward(ctx, *cotangents)


# The engine calls a node's `apply`, whose Python only looks `backward` up.
if _node_type := getattr(_PlainCall, "_backward_cls", None):
    _node_type.apply_fully = _node_type.apply
    _node_type.apply = property(functools.partial(types.MethodType, TorchCall.backward))


def _applier(function: Any) -> Any:
    if private.function_base is None:
        return function.apply
    return vars(private.function_base)["apply"].__get__(None, function)


_attach = _applier(_Call)

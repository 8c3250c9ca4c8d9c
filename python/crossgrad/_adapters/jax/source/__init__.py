"""Makes a wrapped call a JAX primitive, with rules for every transform."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad, batching

from ...._core import KEY, Node, Op, Recipe, Site
from ...._protocol import Array, Mask, Source
from ...._protocol.fusion import Inliner
from ...._runtime import frames
from ...._runtime.derivatives import derive
from .. import private
from ..arrays import adjoint, is_inexact
from . import checkpoints, dispatch, fused, keys, linear, loops, nans, staging, threads, weak
from .primitives import PLAIN, Role, call_p, derivative_p
from .sharded import eager
from .tangents import concrete, is_moving, seeds_of, zero_for


class JaxSource(Source):
    runs_late = True

    def bind(self, op: Op, arrays: list[Array]) -> Sequence[Array]:
        for index, array in enumerate(arrays):
            if type(array) is np.ndarray:
                arrays[index] = staging.from_numpy(op, index, array)
        return weak.bound(_bind_call, op, arrays)

    @staticmethod
    def _fuse(op: Op, arrays: list[Array]) -> Sequence[Array]:
        return weak.bound(lambda op, given: op.fuse(given) or [], op, arrays, traces=True)

    def _inliner(self) -> Inliner:
        return fused

    def known_value(self, array: Array) -> Array | None:
        if type(array) is np.ndarray:
            return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
        return None if isinstance(array, jax.core.Tracer) or len(array.devices()) > 1 else array

    callback = staticmethod(threads.scope)


def _bind_call(op: Op, arrays: list[Array]) -> Sequence[Array]:
    if private.is_untraced is not None and private.is_untraced():
        return nans.checked(op, eager.evaluate(op, lambda given: op.run(given)[0], arrays))
    if op.may_fuse and frames.is_tracing() and (inlined := op.fuse(arrays)) is not None:
        return inlined
    results: Sequence[Array] = call_p.bind(*staging.aligned(op, arrays), op=op, role=PLAIN)
    return results


@call_p.def_impl
def _call(*arrays: Array, op: Op, role: Role) -> Sequence[Array]:
    run = functools.partial(_run, op, role)
    return eager.evaluate(op, run, concrete(arrays), role.replays, extras=role.extras)


def _run(op: Op, role: Role, arrays: Sequence[Array]) -> Sequence[Array]:
    if op.staged:
        # A traced program may pass the key through other operations, as a compiled one does.
        return nans.checked(op, Site(op, **role._asdict(), searchable=True).run(arrays))
    outputs, node = op.run(arrays)
    nans.checked(op, outputs)
    if not role.keyed:
        return outputs
    # The key's memory keeps the node, so the residuals go when JAX lets go of the key.
    return [*outputs, np.from_dlpack(node.key()) if node else np.zeros(KEY.shape, KEY.dtype)]


@derivative_p.def_impl
def _derivative(*arrays: Array, op: Op, witnesses: int, followed: bool) -> Sequence[Array]:
    site = staging.derivative_site(op, witnesses, followed)
    return nans.checked(op, eager.evaluate(op, site.run, concrete(arrays), 1, witnesses))


def _push(
    op: Op,
    saved: Sequence[Array],
    inputs: Sequence[Array],
    tangents: Sequence[Any],
    outputs: Sequence[Array],
) -> list[Any]:
    """The tangents of `outputs`, which `op` made of `inputs`. `saved` is the key and witnesses."""
    wanted = [is_inexact(output) for output in outputs]
    if not any(wanted):
        return [zero_for(output) for output in outputs]
    results = derive(op, "jvp", inputs, seeds_of(tangents), wanted, functools.partial(_bind, saved))
    return [zero_for(y) if t is None else t for y, t in zip(outputs, results, strict=True)]


def _bind(saved: Sequence[Array], op: Op, operands: list[Array]) -> Sequence[Array]:
    if (
        op.kept == op.primals
        and _is_eager(operands[op.kept :])
        and eager.elsewhere(operands) is None
        and (node := _kept_by(saved[0], op))
    ):
        return nans.checked(op, op.apply(node, operands))
    results: Sequence[Array] = derivative_p.bind(
        *saved, *operands, op=op, witnesses=len(saved) - 1, followed=False
    )
    return results


def _is_eager(arrays: Sequence[Any]) -> bool:
    """Whether binding a primitive would do nothing but run it on these."""
    is_plain = set(map(type, arrays)) == {private.array_type}
    return is_plain and private.is_untraced is not None and private.is_untraced()


def _kept_by(key: Any, op: Op) -> Node | None:
    """The node of an eager call, if it serves `op`."""
    if not isinstance(key, np.ndarray) or key.shape != KEY.shape:
        return None
    node = Node.find(key.tolist())
    return node if node is not None and op.is_served_by(node) else None


def _call_linearize(_: bool, nonzero: Mask, *operands: Array, op: Op, role: Role) -> Any:
    """What JAX would make of `_call_jvp`, without tracing that on every call."""
    operands = concrete(operands)
    primals, nonzero = operands[role.replays :], nonzero[role.replays :]
    moving = [flag and is_inexact(primal) for flag, primal in zip(nonzero, primals, strict=True)]
    op, run = op.tracking(moving), _call if _is_eager(operands) else call_p.bind
    outputs, key, extras = role.split(run(*operands, op=op, role=role.with_key()))
    # The rule must not hold the keys themselves, which would keep their residuals.
    zeros = [zero_for(extra) for extra in extras]

    def push(residuals: Any, *given: Any) -> list[Any]:
        # Newer versions pass further residuals before the tangents.
        (saved, inputs), tangents = residuals, given[-len(moving) :]
        return _push(op, saved, inputs, tangents, saved[1:]) + zeros

    has_tangent = [any(moving) and is_inexact(output) for output in outputs] + [False] * len(extras)
    residuals = [key, *outputs], primals
    return [*outputs, *extras], has_tangent, residuals, *_NO_FURTHER_RESIDUALS, push


def _linearize_rule_length() -> int | None:
    """How many results this JAX wants of a rule, if it gives one the arguments that we expect."""
    generic, lengths = private.generic_linearize_rule, []
    if generic is None or private.linearize_rules is None or private.weak_cache_keys is None:
        return None
    with contextlib.suppress(Exception):
        jax.make_jaxpr(lambda x: lengths.append(len(generic(jax.lax.neg_p, True, [True], x))))(1.0)
    return lengths[0] if lengths else None


def _call_jvp(operands: Sequence[Array], tangents: Sequence[Any], *, op: Op, role: Role) -> Any:
    primals, tangents = operands[role.replays :], tangents[role.replays :]
    op = op.tracking(is_moving(tangents))
    outputs, key, extras = role.split(call_p.bind(*operands, op=op, role=role.with_key()))
    results = _push(op, [key, *outputs], primals, tangents, outputs)
    return [*outputs, *extras], [*results, *map(zero_for, extras)]


def _derivative_jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, op: Op, witnesses: int, followed: bool
) -> Any:
    saved, inputs, tangents = (
        primals[: 1 + witnesses],
        primals[1 + witnesses :],
        tangents[1 + witnesses :],
    )
    op = op.tracking(is_moving(tangents))
    outputs = derivative_p.bind(*primals, op=op, witnesses=witnesses, followed=True)
    return outputs, _push(op, saved, inputs, tangents, outputs)


def _call_transpose(cotangents: Sequence[Any], *arrays: Any, op: Op, role: Role) -> Any:
    def call(inputs: list[Array]) -> Any:
        return call_p.bind(*inputs, op=op, role=PLAIN)

    inputs, seeds = arrays[role.replays :], cotangents[: len(cotangents) - role.extras]
    return [None] * role.replays + linear.transpose(op, call, inputs, seeds)


def _with_its_call(op: Op, inputs: list[Array]) -> Sequence[Array]:
    """A derivative at other inputs than those of the call that it was derived from."""
    recipe = Recipe(op.primals)
    for mapped in reversed(op.recipe.levels):
        recipe = recipe.batched(mapped)[0]
    call = op.following(recipe.tracking(op.active))
    outputs, key, _ = PLAIN.split(
        call_p.bind(*inputs[: op.primals], op=call, role=PLAIN.with_key())
    )
    return _bind([key, *outputs], op, inputs)


def _derivative_transpose(
    cotangents: Sequence[Any], *arrays: Any, op: Op, witnesses: int, followed: bool
) -> Any:
    saved, inputs = arrays[: 1 + witnesses], arrays[1 + witnesses :]
    wanted = [ad.is_undefined_primal(x) for x in inputs]
    if any(wanted[: op.primals]):
        # As the gradient of a quadratic is, it is said to be linear in the call's own inputs.
        anew = functools.partial(_with_its_call, op)
        return [None] * len(saved) + linear.transpose(op, anew, inputs, cotangents)

    def bind(op: Op, operands: list[Any]) -> Iterable[Array]:
        # The result does not depend on the values of the inputs that it is linear in.
        kept = [
            ad.zeros_like_aval(x.aval) if ad.is_undefined_primal(x) else x
            for x in operands[: op.kept]
        ]
        seeds = map(adjoint, concrete(operands[op.kept :]))
        return map(adjoint, _bind(saved, op, [*kept, *seeds]))

    return [None] * len(saved) + derive(op, "vjp", inputs, seeds_of(cotangents), wanted, bind)


def _arranged(array: Array, dim: int | None, axis: int | None, batch: Any) -> Array:
    """`array`, whose batch axis is `dim`, with it at `axis`."""
    if axis is None:
        return array if dim is None else jax.lax.index_in_dim(array, 0, dim, keepdims=False)
    if dim is None:
        own, rows = jax.typeof(array).sharding, batch.explicit_mesh_axis
        sharding = jax.P(rows, *own.spec) if rows else None
        array, dim = jax.lax.broadcast(array, (batch.size,), out_sharding=sharding), 0
    return jnp.moveaxis(array, dim, axis)


def _batched(op: Op, arrays: Sequence[Array], dims: Sequence[int | None], batch: Any) -> Any:
    op, axes, result_axes = op.batched([dim is not None for dim in dims])
    moved = [_arranged(*placed, batch) for placed in zip(arrays, dims, axes, strict=True)]
    return op, moved, result_axes


def _call_batch(axis: Any, arrays: Any, dims: Any, *, op: Op, role: Role) -> Any:
    start, arrays = int(role.replays), concrete(arrays)
    tickets = [_key_rows(*placed) for placed in zip(arrays[:start], dims)]
    if all(dim is None for dim in dims[start:]):
        results = call_p.bind(*tickets, *arrays[start:], op=op, role=role)
        return results, [None] * len(results)
    op, moved, _ = _batched(op, arrays[start:], dims[start:], axis)
    results = call_p.bind(*tickets, *moved, op=op, role=role)
    return results, [0] * (len(results) - role.extras) + [None] * role.extras


def _key_rows(key: Array, dim: int | None) -> Array:
    """A key, of which a batch holds repetitions and padding."""
    return key if dim is None else jnp.moveaxis(key, dim, 0)


def _derivative_batch(axis: Any, arrays: Any, dims: Any, *, op: Op, **layout: Any) -> Any:
    if all(dim is None for dim in dims):
        results = derivative_p.bind(*arrays, op=op, **layout)
        return results, [None] * len(results)
    start, arrays = 1 + layout["witnesses"], concrete(arrays)
    op, moved, result_axes = _batched(op, arrays[start:], dims[start:], axis)
    call_axis = 0 if any(dim is not None for dim in dims[start : start + op.primals]) else None
    key = _key_rows(arrays[0], dims[0])
    outputs = [
        _arranged(output, dim, call_axis, axis)
        for output, dim in zip(arrays[1:start], dims[1:start], strict=True)
    ]
    results = derivative_p.bind(key, *outputs, *moved, op=op, **layout)
    return results, result_axes or [0] * len(results)


_RULE_LENGTH = _linearize_rule_length()
_NO_FURTHER_RESIDUALS = (None,) if _RULE_LENGTH == 5 else ()
if _RULE_LENGTH in (4, 5):
    private.linearize_rules[call_p] = _call_linearize
ad.primitive_jvps[call_p] = _call_jvp
ad.primitive_jvps[derivative_p] = _derivative_jvp
ad.primitive_transposes[call_p] = _call_transpose
ad.primitive_transposes[derivative_p] = _derivative_transpose
batching.fancy_primitive_batchers[call_p] = _call_batch
batching.fancy_primitive_batchers[derivative_p] = _derivative_batch
staging.register()
checkpoints.register()
loops.register()
keys.register()
dispatch.register()

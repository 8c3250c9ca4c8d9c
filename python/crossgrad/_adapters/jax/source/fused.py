"""Puts a fused operation into JAX's programs.

It is a primitive until it is lowered, so that JAX asks the target for each derivative and never
differentiates the translated steps. `maps` has a mask of the mapped operands for each enclosing
`vmap`, outermost first.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ...._core import Body
from ...._protocol import Array
from ...._protocol.fusion import AnySpec, Fused, OpenSpec
from ...._runtime.derivatives import derive, marked
from ...._runtime.fusion import sizes
from ..arrays import adjoint, is_inexact
from . import linear, nans, staging, tangents, threads

Maps: TypeAlias = tuple[tuple[bool, ...], ...]

fused_p = Primitive("crossgrad_fused")
fused_p.multiple_results = True


def describe(body: Body, arrays: Sequence[Array]) -> tuple[list[Array], list[AnySpec], int | None]:
    taken = (
        staging.from_numpy(body, n, x) if type(x) is np.ndarray else x for n, x in enumerate(arrays)
    )
    arrays = staging.aligned(body, list(taken))
    specs = [sizes.spec_of(array.shape, array.dtype) for array in arrays]
    return arrays, specs, staging.default_device()


def outside() -> contextlib.AbstractContextManager[object]:
    return threads.untraced()


def bind(op: Fused, arrays: Sequence[Array]) -> Sequence[Array]:
    meshes = (jax.typeof(array).sharding.mesh for array in arrays)
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return _bind(op, arrays, ())
    # The target's operators say nothing of how their results are sharded, so XLA decides.
    options = {"axes": mesh.explicit_axes, "out_sharding": jax.NamedSharding(mesh, jax.P())}
    results: Sequence[Array] = jax.sharding.auto_axes(_compiled(op, ()), **options)(*arrays)
    return results


def _bind(op: Fused, arrays: Sequence[Array], maps: Maps) -> Sequence[Array]:
    results: Sequence[Array] = fused_p.bind(*arrays, op=op, maps=maps)
    return results


def _sizes(avals: Sequence[Any], maps: Maps) -> tuple[int, ...]:
    firsts = (mapped.index(True) for mapped in maps)
    return tuple(avals[i].shape[sum(m[i] for m in maps[:n])] for n, i in enumerate(firsts))


@fused_p.def_abstract_eval
def _avals(*avals: Any, op: Fused, maps: Maps) -> list[Any]:
    rows, known = _sizes(avals, maps), sizes.bound(op.input_specs(), [x.shape for x in avals])
    specs = [
        sizes.resolved(spec, known, max=jax.core.max_dim, min=jax.core.min_dim)
        for spec in op.result_specs()
    ]
    dtypes = [jax.dtypes.canonicalize_dtype(spec.dtype) for spec in specs]
    for spec, dtype in zip(specs, dtypes):
        if spec.inexact and dtype != spec.dtype:
            raise TypeError(
                f"{op.name}: a result is {spec.dtype}, which JAX lacks while jax_enable_x64 is "
                "off. Turn jax_enable_x64 on, or cast the result in the body."
            )
    return staging.avals_of(
        [OpenSpec(rows + s.shape, d.name) for s, d in zip(specs, dtypes)], avals
    )


def _lower(ctx: Any, *operands: Any, op: Fused, maps: Maps) -> Any:
    lowered, dtypes = op.lowered(), [aval.dtype for aval in ctx.avals_out]

    def function(*arrays: Array) -> list[Array]:
        return list(map(_narrowed, lowered(*arrays), dtypes))

    for mapped in reversed(maps):
        function = jax.vmap(function, tuple(0 if flag else None for flag in mapped))
    # Under `shard_map`, a loop's carry would have to vary over the mesh from its first value on.
    alike = jax.core.ShapedArray((), np.float32).manual_axis_type
    ctx = ctx.replace(avals_in=[aval.update(manual_axis_type=alike) for aval in ctx.avals_in])
    # Inside, the program has the target's own 64-bit types.
    with jax.enable_x64(True):
        if not any(jax.export.is_symbolic_dim(n) for aval in ctx.avals_in for n in aval.shape):
            return mlir.lower_fun(function, multiple_results=True)(ctx, *operands)
        # The open lengths have 64 bits too, so only a module of its own can take the caller's.
        export = jax.export.export(jax.jit(function), platforms=ctx.module_context.platforms)
        exported = export(*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in ctx.avals_in))
    return mlir.lower_fun(exported.call, multiple_results=True)(ctx, *operands)


def _narrowed(result: Array, dtype: Any) -> Array:
    if result.dtype == dtype:
        return result
    limits = jnp.iinfo(dtype)
    return jnp.where(result.astype(dtype) == result, result, limits.min or limits.max).astype(dtype)


@functools.lru_cache(maxsize=256)
def _compiled(op: Fused, maps: Maps) -> Any:
    return jax.jit(lambda *arrays: _bind(op, arrays, maps))


@fused_p.def_impl
def _run(*arrays: Array, op: Fused, maps: Maps) -> Any:
    with jax.disable_jit(False):
        if not nans.is_watching():
            return _compiled(op, maps)(*arrays)
        # JAX would look for the cause by calling this again, without end.
        with jax.debug_nans(False), jax.debug_infs(False):
            results = _compiled(op, maps)(*arrays)
    return nans.checked(op, results)


def _jvp(primals: Sequence[Array], given: Sequence[Any], *, op: Fused, maps: Maps) -> Any:
    moving = tangents.is_moving(given)
    op = op.tracking(moving)
    outputs = _bind(op, primals, maps)

    def push(derivative: Fused, operands: list[Array]) -> Sequence[Array]:
        grown = tuple(m[: derivative.kept] + tuple(marked(m, moving)) for m in maps)
        return _bind_where_mapped(derivative, operands, grown, _sizes(primals, maps))

    wanted = [is_inexact(output) for output in outputs]
    seeds = tangents.seeds_of(given) if any(wanted) else []
    found = derive(op, "jvp", primals, seeds, wanted, push)
    return outputs, [tangents.zero_for(y) if t is None else t for y, t in zip(outputs, found)]


def _bind_where_mapped(op: Fused, arrays: list[Array], maps: Maps, rows: Any) -> Sequence[Array]:
    """A derivative may have dropped the only operands that some `vmap` maps."""
    results = _bind(op, arrays, tuple(mapped for mapped in maps if any(mapped)))
    if all(map(any, maps)):
        return results
    idle = [n for n, mapped in enumerate(maps) if not any(mapped)]
    spread = (jnp.expand_dims(result, idle) for result in results)
    return [jnp.broadcast_to(result, (*rows, *result.shape[len(maps) :])) for result in spread]


def _transpose(cotangents: Sequence[Any], *arrays: Any, op: Fused, maps: Maps) -> Any:
    wanted = [ad.is_undefined_primal(array) for array in arrays]
    if any(wanted[: op.kept]):
        return linear.transpose(op, lambda given: _bind(op, given, maps), arrays, cotangents)

    def pull(derivative: Fused, operands: list[Any]) -> list[Array]:
        kept = operands[: derivative.kept]
        seeds = (adjoint(jnp.asarray(seed)) for seed in operands[derivative.kept :])
        grown = tuple(m[: len(kept)] + (True,) * (len(operands) - len(kept)) for m in maps)
        gradients = map(adjoint, _bind(derivative, [*kept, *seeds], grown))
        # What the rows share gets the sum of their gradients.
        shared = (tuple(n for n, m in enumerate(maps) if not m[i]) for i in range(len(arrays)))
        return [g.sum(axes) if axes else g for g, axes in zip(gradients, marked(shared, wanted))]

    return derive(op, "vjp", arrays, tangents.seeds_of(cotangents), wanted, pull)


def _batch(_: Any, arrays: Any, dims: Any, *, op: Fused, maps: Maps) -> Any:
    mapped = tuple(dim is not None for dim in dims)
    moved = [
        array if dim is None else jnp.moveaxis(array, dim, 0) for array, dim in zip(arrays, dims)
    ]
    results = _bind(op, moved, (mapped, *maps) if any(mapped) else maps)
    return results, [0 if any(mapped) else None] * len(results)


mlir.register_lowering(fused_p, _lower)
ad.primitive_jvps[fused_p] = _jvp
ad.primitive_transposes[fused_p] = _transpose
batching.fancy_primitive_batchers[fused_p] = _batch

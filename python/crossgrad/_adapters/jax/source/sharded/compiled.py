"""Lowers a site into a program that XLA spreads over several devices."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jax.sharding import AxisType

from ....._core import RELAY, VERDICT, Site
from ....._protocol import Array
from ....._runtime.probes import refusal
from ....._runtime.sharding import Factors
from ... import private
from ..primitives import HANDLER, SITE_ATTRIBUTE, TOKEN
from .partition import Layout, MeshAxes, Partition

_STATUS = jax.ShapeDtypeStruct((), np.int32)


def mesh_of(context: Any) -> Any:
    """The mesh over which XLA is yet to spread a program, if that has several devices."""
    if isinstance(context, mlir.SPMDAxisContext):
        mesh = jax.sharding.get_abstract_mesh()
    elif (count := getattr(context, "num_devices", 1)) > 1:
        mesh = context.abstract_mesh or jax.sharding.get_abstract_mesh()
        if mesh.size != count:
            mesh = jax.sharding.AbstractMesh((count,), ("devices",))
    else:
        return None
    if not Partition(mesh, {}).spare:
        return None
    return mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))


@dataclasses.dataclass
class Lowering:
    """Its `site` returns a status last, and if it is a call's, ignores a last operand."""

    site: Site
    layout: Layout
    mesh: Any
    results: Sequence[Any]
    keys: int
    """How many of the results are keys."""

    def __call__(self, ctx: Any, *operands: Any) -> Sequence[Any]:
        context = ctx.module_context.axis_context
        # Inside a partial `shard_map`, XLA does not ask how to partition a call.
        splits = self.layout.op.sharding is not None and not self.mesh.manual_axes
        if splits and private.needs_devices is None:
            raise refusal(f"{self.layout.op.name}: sharding=", "prim_requires_devices")
        run = self._by_rule if splits and context.abstract_mesh else self._gathered

        def function(*arrays: Array) -> list[Array]:
            if ctx.avals_in[:1] != [TOKEN]:
                return run(jnp.int32(0), *arrays)
            status, *results = run(_relay(arrays[0], _STATUS), *arrays[1:])
            return [status, _relay(status, TOKEN), *results]

        avals = [x if x is TOKEN else jax.core.ShapedArray(x.shape, x.dtype) for x in ctx.avals_in]
        with jax.sharding.use_abstract_mesh(self.mesh):
            status, *results = mlir.lower_fun(function)(ctx.replace(avals_in=avals), *operands)
        # A rule puts the call in only later. Until then XLA must keep its stand-in, and JAX's
        # persistent cache must see the site.
        attributes, wide = status.owner.attributes, ir.IntegerType.get_signless(64)
        attributes[SITE_ATTRIBUTE] = ir.IntegerAttr.get(wide, self.site.id)
        if "has_side_effect" in attributes:
            attributes["has_side_effect"] = ir.BoolAttr.get(True)
        return list(results)

    def _gathered(self, *arrays: Array) -> list[Array]:
        # It is not yet known which of them XLA will have sharded.
        self.site.note_gathered(range(self.layout.op.primals))
        run = functools.partial(self._on_shard, Partition(self.mesh, {}), None)
        axes = set(self.mesh.auto_axes)
        whole = jax.shard_map(
            run, in_specs=jax.P(), out_specs=jax.P(), axis_names=axes, check_vma=False
        )
        return list(whole(*arrays))

    def _by_rule(self, *arrays: Array) -> list[Array]:
        layout, count = self.layout, len(self.results) - self.keys
        results = layout.results(arrays[1:], self.results[:count]) + [(None,)] * self.keys

        def divide(mesh: Any, given: Sequence[Any], _: Any) -> tuple[Any, ...]:
            partition = Partition.following(layout, given[1:], mesh)
            self.site.note_gathered(partition.gathered(layout, given[1:]))
            outputs = [partition.sharding(factors) for factors in ((), *results)]
            inputs = tuple(partition.sharding(factors) for factors in ((), *layout.operands))

            def on_shard(*local: Array) -> list[Array]:
                # An explicit mesh around the compilation would annotate each operation.
                manual = dict.fromkeys(mesh.axis_names, AxisType.Manual)
                with jax.sharding.use_abstract_mesh(self.mesh.update_axis_types(manual)):
                    return self._on_shard(partition, results, *local)

            return mesh, on_shard, outputs, inputs

        call: Any = custom_partitioning(lambda *given: self._call(self.results, *given))
        call.def_partition(divide, sharding_rule=_rule([(), *layout.operands], [(), *results]))
        return list(call(*arrays))

    def _on_shard(
        self, partition: Partition, factors: Sequence[Factors] | None, after: Array, *arrays: Array
    ) -> list[Array]:
        factors = factors or [(None,) * len(result.shape) for result in self.results]
        shapes = [
            jax.ShapeDtypeStruct([*map(operator.floordiv, y.shape, partition.counts(f))], y.dtype)
            for f, y in zip(factors, self.results)
        ]
        keys, count = self.layout.keys, len(shapes) - self.keys
        shard = jax.lax.axis_index(partition.used) if partition.splits else 0
        operands = [*(partition.marked(key, shard) for key in arrays[:keys]), *arrays[keys:]]
        call = functools.partial(self._call, shapes, after, *operands)
        footprint, spare = self.layout.op.footprint, partition.spare
        if partition.splits and footprint and not footprint.has_effects:
            status, *results = call()
        else:
            # Replicas that each ran the body would draw apart, and repeat its effects.
            status, *results = _in_turn(partition, call, [_STATUS, *shapes])
            results = [_from_first(result, spare) if spare else result for result in results]
        for n, names in enumerate(factors):
            if n >= count:
                results[n] = partition.marked(results[n], shard)
            elif axes := partition.summed(names):
                results[n] = jax.lax.psum(results[n], axes)
        return _with_verdict(jax.lax.psum(status, partition.used + spare), results)

    def _call(self, results: Sequence[Any], after: Array, *arrays: Array) -> list[Array]:
        shapes = [*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results), _STATUS]
        last = [] if self.layout.op.recipe.derivatives else [after]
        call = jax.ffi.ffi_call(HANDLER, shapes)
        *outputs, status = call(*arrays, *last, site=np.int64(self.site.id))
        return [status, *outputs]


def _in_turn(
    partition: Partition, call: Callable[[], list[Array]], shapes: Sequence[Any]
) -> list[Array]:
    """`call()` on the first replica of each shard, and zeros on the others.

    The shards of a process share its generators and the body's state. So they run one by one, or
    a second run's rewinding would undo what another shard does meanwhile.
    """
    turns, axes = partition.turns(), partition.used + partition.spare
    own = jnp.asarray(turns)[jax.lax.axis_index(axes)]
    zeros = [jnp.zeros(x.shape, x.dtype) for x in shapes]

    def take(state: tuple[Array, Array, list[Array]]) -> tuple[Array, Array, list[Array]]:
        turn, _, found = state
        found = jax.lax.cond(own == turn, call, lambda: found)
        return turn + 1, jax.lax.psum(found[0], axes), found

    if max(turns) == 0:
        return list(jax.lax.cond(own == 0, call, lambda: zeros))
    start = jnp.int32(0), zeros[0], zeros
    return list(jax.lax.while_loop(lambda s: (s[0] <= max(turns)) & (s[1] == 0), take, start)[2])


def _relay(value: Any, kind: Any) -> Any:
    return jax.ffi.ffi_call(HANDLER, kind)(value, site=np.int64(RELAY))


def _with_verdict(failures: Array, results: Sequence[Array]) -> list[Array]:
    """Fails on all devices or on none. Those that went on alone would wait for the rest."""
    arrays = [failures, *results]
    shapes = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays]
    in_place = {n: n for n in range(len(arrays))}
    call = jax.ffi.ffi_call(HANDLER, shapes, input_output_aliases=in_place, has_side_effect=True)
    return list(call(*arrays, site=np.int64(VERDICT)))


def _from_first(array: Array, axes: MeshAxes) -> Array:
    """The first replica's array, where the others have zeros. A sum of floats would lose bits."""
    if array.dtype.kind == "c":
        return jax.lax.complex(_from_first(array.real, axes), _from_first(array.imag, axes))
    if array.dtype.kind == "b":
        return _from_first(array.astype(np.uint8), axes) != 0
    bits = jax.lax.bitcast_convert_type(array, np.dtype(f"u{array.dtype.itemsize}"))
    return jax.lax.bitcast_convert_type(jax.lax.psum(bits, axes), array.dtype)


def _rule(operands: Sequence[Factors], results: Sequence[Factors]) -> SdyShardingRule:
    """An axis that stays whole has a factor of its own, so that nothing is propagated by it."""
    names: dict[object, str] = {}

    def mapping(factors: Factors) -> ArrayMapping:
        return ArrayMapping(*(names.setdefault(f or object(), f"f{len(names)}") for f in factors))

    return SdyShardingRule(tuple(map(mapping, operands)), tuple(map(mapping, results)))

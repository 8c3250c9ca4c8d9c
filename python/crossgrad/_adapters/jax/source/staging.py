"""The rules that put the two primitives into a compiled program."""

from __future__ import annotations

import functools
import warnings
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir
from jax.interpreters import partial_eval as pe

from .... import _core
from ...._core import KEY, Body, Op, Site
from ...._protocol import Array
from ...._protocol.fusion import AnySpec
from .. import private
from ..arrays import spec_of
from . import effects, leases, open_sizes, threads
from .primitives import HANDLER, SITE_ATTRIBUTE, Role, call_p, derivative_p
from .sharded import compiled
from .sharded.partition import Layout


def from_numpy(op: Op | Body, index: int, array: Array) -> Array:
    """The array as JAX's own functions would take it. One that they refuse is refused later."""
    if array.dtype.kind in "OSUmM":
        return array
    taken = jnp.asarray(array)
    if taken.dtype != array.dtype and not np.array_equal(array.astype(taken.dtype), array, True):
        warnings.warn(
            f"{op.name}: {op.paths()[index]} holds {array.dtype} data, which loses bits while "
            "jax_enable_x64 is off. Turn jax_enable_x64 on, or cast the data to 32 bits.",
            stacklevel=4,
        )
    return taken


def default_device() -> int | None:
    device = jax.config.jax_default_device or jax.local_devices()[0]
    on_host = getattr(device, "platform", device) == "cpu"
    return None if on_host else getattr(device, "local_hardware_id", 0)


def aligned(op: Op | Body, arrays: list[Array]) -> list[Array]:
    """The arguments, checked, and all varying over the same axes of an enclosing `shard_map`."""
    for i, array in enumerate(arrays):
        if not isinstance(array, jax.Array) or _is_extended(array.dtype):
            raise TypeError(
                f"{op.name}: {op.paths()[i]} ({type(array).__name__}, {array.dtype}) cannot cross. "
                "Pass a dense, unmasked array of numbers."
            )
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return arrays
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    axes = frozenset().union(*varying)
    return [
        array if own == axes else jax.lax.pcast(array, tuple(axes - own), to="varying")
        for array, own in zip(arrays, varying, strict=True)
    ]


def avals_of(specs: Sequence[AnySpec], inputs: Sequence[Any]) -> list[Any]:
    mesh = jax.sharding.get_abstract_mesh()
    axis_type = inputs[-1].manual_axis_type if inputs else None
    return [_aval(spec, mesh, axis_type) for spec in specs]


@functools.lru_cache(maxsize=1024)
def _aval(spec: AnySpec, mesh: Any, axis_type: Any) -> Any:
    options = {"sharding": jax.NamedSharding(mesh, jax.P())}
    if axis_type is not None:
        options["manual_axis_type"] = axis_type
    return jax.core.ShapedArray(spec.shape, jnp.dtype(spec.dtype), **options)


@functools.lru_cache(maxsize=64)
def _is_extended(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jax.dtypes.extended))


def _call_avals(*avals: Any, op: Op, role: Role) -> tuple[list[Any], Any]:
    operands, avals = avals, avals[role.replays :]
    is_open = any(jax.export.is_symbolic_dim(size) for aval in avals for size in aval.shape)
    # The body may use JAX itself, which must not be traced into the caller's program.
    with threads.untraced():
        specs: Sequence[Any]
        if is_open:
            specs = open_sizes.results(op, avals, default_device())
        else:
            specs = op.infer([spec_of(aval) for aval in avals], default_device())
    results = avals_of([*specs, *[KEY] * role.extras], avals)
    results[: len(specs)] = _with_explicit_axes(results[: len(specs)], op, operands, role.replays)
    return results, effects.of_call(op, role, bool(specs))


def _derivative_avals(*avals: Any, op: Op, witnesses: int, followed: bool) -> list[Any]:
    specs = [spec_of(aval) for aval in avals[1:]]
    results = avals_of(op.result_specs(specs[witnesses:], specs[:witnesses]), avals)
    return _with_explicit_axes(results, op, avals, 1, witnesses)


def _with_explicit_axes(
    results: list[Any], op: Op, operands: Sequence[Any], keys: int, witnesses: int = 0
) -> list[Any]:
    """Along explicit axes of a mesh, a sharding is part of an array's type."""
    mesh = next((x.sharding.mesh for x in operands if x.sharding.mesh.explicit_axes), None)
    if mesh is None:
        return results
    homes = Layout(op, operands, keys, witnesses).homes(operands, results, mesh)
    return [result.update(sharding=home) for result, home in zip(results, homes, strict=True)]


@functools.cache
def _register_handler(platform: str) -> None:
    name = "cpu" if platform == "cpu" else "CUDA"
    jax.ffi.register_ffi_target(HANDLER, _core.xla_handler(platform), name)  # type: ignore[arg-type]


def _is_fresh_key(key: Any) -> bool:
    """Whether a call in this very function or loop body made the key, and nothing has read it."""
    attributes = getattr(key.owner, "attributes", {})
    is_ours = "call_target_name" in attributes and attributes["call_target_name"].value == HANDLER
    return (is_ours or SITE_ATTRIBUTE in attributes) and not list(key.uses)


def derivative_site(op: Op, witnesses: int, followed: bool, **options: Any) -> Site:
    site = Site(op, witnesses=witnesses, **options)
    if followed:
        site.expect_later_pass()
    return site


def _lasting_name(ctx: Any, op: Op) -> int | None:
    """Lets JAX's persistent cache know the program again, in the next process."""
    if not jax.config.jax_compilation_cache_dir:
        return None
    shapes = [(aval.shape, aval.dtype.name) for aval in ctx.avals_in]
    return zlib.crc32(f"{op!r}{shapes}".encode())


def _lower(platform: str, ctx: Any, *operands: Any, op: Op, **layout: Any) -> Any:
    layout.pop("lease", None)
    if ctx.module_context.lowering_parameters.for_export:
        raise NotImplementedError(
            f"{op.name}: a program that calls back into Python cannot be exported. Wrap the "
            'function with route="fused".'
        )
    _register_handler(platform)
    name, role = _lasting_name(ctx, op), layout.get("role")
    mesh = compiled.mesh_of(ctx.module_context.axis_context)
    is_spread = mesh is not None
    options: dict[str, Any] = {"name": name, "reports": is_spread}
    if role is None:
        site = derivative_site(op, **layout, follows_call=_is_fresh_key(operands[0]), **options)
    else:
        # The finder reads one device's keys.
        searchable = not is_spread or op.sharding is None
        site = Site(op, **role._asdict(), chained=is_spread, searchable=searchable, **options)
    lower: Callable[..., Any]
    if is_spread:
        keys, extras = (1, 0) if role is None else (role.replays, role.extras)
        arrangement = Layout(op, ctx.avals_in, keys, layout.get("witnesses", 0))
        lower = compiled.Lowering(site, arrangement, mesh, ctx.avals_out, extras)
    else:
        # The side effect keeps XLA from merging two calls, whose random draws would differ.
        rule = jax.ffi.ffi_lowering(HANDLER, has_side_effect=role is not None and not role.replays)
        lower = functools.partial(rule, site=np.int64(site.id))
    # XLA holds a program's host callbacks until its last pending run ends, and so the site.
    private.add_host_callback(ctx.module_context, site.run)
    if role is None or role.replays:
        return lower(ctx, *operands)
    return effects.lower_in_order(lower, ctx, operands, op, len(ctx.avals_out) > role.extras)


def _prune_call(used: list[bool], *context: Any) -> tuple[list[bool], Any]:
    """Keeps a first run for its effects, but without a key or a ticket that nothing uses."""
    equation = context[-1]
    role = equation.params["role"]
    if role.replays and not any(used):
        return [False] * len(equation.invars), None
    count = len(used) - role.extras
    keyed = role.keyed and (used[count] or equation.params["op"].footprint.stashes)
    needed = role._replace(keyed=keyed, records=role.records and used[-1])
    if needed != role:
        kept = [var for n, var in enumerate(equation.outvars) if n < count + keyed or used[n]]
        equation = equation.replace(params={**equation.params, "role": needed}, outvars=kept)
    return [True] * len(equation.invars), effects.brought_up_to_date(equation)


def register() -> None:
    call_p.def_effectful_abstract_eval(_call_avals)
    derivative_p.def_abstract_eval(_derivative_avals)
    pe.dce_rules[call_p] = _prune_call
    for primitive in call_p, derivative_p:
        for platform in "cpu", "cuda":
            # A rule that JAX caches sees only placeholders for its operands.
            rule = functools.partial(_lower, platform)
            mlir.register_lowering(primitive, rule, platform, cacheable=False)
        if private.needs_devices is not None:
            private.needs_devices.add(primitive)
    # JAX's cache of abstract results would otherwise keep each call's arguments alive.
    if private.weak_cache_keys is not None:
        private.weak_cache_keys.add(Op)
    else:
        leases.attach(call_p)
        leases.attach(derivative_p)

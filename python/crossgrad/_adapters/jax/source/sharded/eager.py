"""Runs an operation now, on each shard that this process has, and puts the results together."""

from __future__ import annotations

import contextlib
import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from ....._core import Op, Tree
from ....._protocol import Array
from ....._runtime.sharding import Factors
from .partition import Layout, Partition

Run: TypeAlias = Callable[[Sequence[Array]], Sequence[Array]]


@functools.cache
def _has_several_devices() -> bool:
    return bool(jax.device_count() > 1 or jax.device_count("cpu") > 1)


def elsewhere(arrays: Sequence[Any]) -> Any:
    """The sharding of the arrays, if a crossing would not keep it: it knows one host, and GPUs."""
    if not _has_several_devices():
        return None
    shardings = [x.sharding for x in arrays if isinstance(x, jax.Array) and x.committed]
    widest = max(shardings, key=lambda sharding: sharding.num_devices, default=None)
    if widest is None and jax.sharding.get_abstract_mesh().size > 1:
        # Under `jax.set_mesh`, JAX's own operations would refuse results that lie on one device.
        with contextlib.suppress(ValueError):
            return jax.NamedSharding(jax.sharding.get_mesh(), jax.P())
    if widest is None or widest.num_devices > 1:
        return widest
    (device,) = widest.device_set
    is_first = device.platform != "cpu" or device == jax.local_devices(backend="cpu")[0]
    return None if is_first else widest


def evaluate(
    op: Op, run: Run, arrays: Sequence[Array], keys: int = 0, witnesses: int = 0, extras: int = 0
) -> Sequence[Array]:
    """`run(arrays)`, wherever they are. It takes `keys` keys first, and returns `extras` last."""
    sharding = elsewhere(arrays[keys:])
    if sharding is None:
        return run(arrays)
    if sharding.num_devices == 1:
        results = run(arrays)
        count = len(results) - extras
        return [*jax.device_put(results[:count], sharding), *results[count:]]
    mesh = getattr(sharding, "mesh", None)
    mesh = mesh or jax.sharding.Mesh(sorted(sharding.device_set, key=lambda d: d.id), "devices")
    with jax.set_mesh(mesh):
        return _Shards(Layout(op, arrays, keys, witnesses), arrays, mesh).run(run, extras)


class _Shards:
    def __init__(self, layout: Layout, arrays: Sequence[Array], mesh: Any) -> None:
        self.layout, self.arrays, self.mesh = layout, arrays, mesh
        self.partition = Partition(mesh, {})
        if layout.op.sharding is not None:
            self.partition = Partition.following(layout, arrays, mesh)
        local = set(mesh.local_devices)
        self.places = {
            device: dict(zip(mesh.axis_names, place))
            for place, device in np.ndenumerate(mesh.devices)
            if device in local
        }

    def run(self, run: Run, extras: int) -> list[Array]:
        layout, partition, keys = self.layout, self.partition, self.layout.keys
        pairs = zip(self.arrays[keys:], layout.operands[keys:])
        placed = [jax.device_put(array, partition.sharding(factors)) for array, factors in pairs]
        parts = [{s.device: s.data for s in array.addressable_shards} for array in placed]
        found: dict[int, Sequence[Array]] = {}
        outlines = []
        for device in self.places:
            if (shard := self._shard_of(device)) not in found:
                given = [partition.marked(_words(key, device), shard) for key in self.arrays[:keys]]
                given += [part[device] for part in parts]
                with jax.set_mesh(None):
                    found[shard] = results = run(given)
                if partition.splits and not layout.op.recipe.derivatives:
                    outlines.append(_outline(layout.op, results[: len(results) - extras]))
                    _require_alike(layout.op, outlines[0], outlines[-1])
        if not layout.op.recipe.derivatives:
            for n in partition.gathered(layout, self.arrays):
                layout.op.report_gather(n, given[layout.primals][n].nbytes)
        count = len(results) - extras
        columns = [{shard: row[n] for shard, row in found.items()} for n in range(len(results))]
        whole = [*map(self._whole, columns, layout.results(given, results[:count]))]
        homes = layout.homes(self.arrays, whole, self.mesh)
        return [*jax.device_put(whole, homes), *map(self._key, columns[count:])]

    def _shard_of(self, device: Any) -> int:
        index = 0
        for axis in self.partition.used:
            index = index * self.mesh.shape[axis] + self.places[device][axis]
        return index

    def _whole(self, shards: dict[int, Array], factors: Factors) -> Array:
        """Shards that must be summed, or be chosen from, are first stacked along further axes."""
        partition = self.partition
        summed = partition.summed(factors)
        # Each process has run its own replica, and they may have drawn apart.
        is_shared = any(not x.is_fully_replicated for x in self.arrays if isinstance(x, jax.Array))
        rivals = partition.spare if self.mesh.is_multi_process and is_shared else ()
        stacked = {name: axes for name, axes in (("(rival)", rivals), ("(term)", summed)) if axes}
        if not stacked:
            return self._assembled(shards, partition, factors)
        with jax.set_mesh(None):
            lifted = {n: shard[(None,) * len(stacked)] for n, shard in shards.items()}
        finer = Partition(self.mesh, {**partition.splits, **stacked})
        stack = self._assembled(lifted, finer, (*stacked, *factors))
        if rivals:
            is_first = np.arange(len(stack)).reshape(-1, *[1] * (stack.ndim - 1)) == 0
            stack = jnp.where(is_first, stack, 0).sum(0).astype(stack.dtype)
        return stack.sum(0) if summed else stack

    def _assembled(self, shards: dict[int, Array], partition: Partition, factors: Factors) -> Array:
        parts = [jax.device_put(shards[self._shard_of(device)], device) for device in self.places]
        shape = tuple(map(operator.mul, parts[0].shape, partition.counts(factors)))
        return jax.make_array_from_single_device_arrays(shape, partition.sharding(factors), parts)

    def _key(self, keys: dict[int, Array]) -> Array:
        if not self.partition.splits:
            return keys[0]
        marked = {n: self.partition.marked(np.asarray(key), n) for n, key in keys.items()}
        key = self._assembled(marked, self.partition, (None,))
        # The memory of the first keys is what keeps the residuals.
        weakref.finalize(key, keys.clear)
        return key


def _outline(op: Op, results: Sequence[Array]) -> list[tuple[str, Any]]:
    """The latest run's result by path, with the type of each array in its place."""
    statics = Tree.flatten(op.result(results))[0].labelled_statics("result")
    types = [f"{y.dtype}{list(y.shape)}" for y in results]
    return [*zip(op.result_paths(), types), *((path, value) for path, value, _ in statics)]


def _require_alike(op: Op, first: list[tuple[str, Any]], other: list[tuple[str, Any]]) -> None:
    """The shards' arrays are joined by position, and all else is taken from one shard."""
    if [path for path, _ in first] != [path for path, _ in other]:
        raise ValueError(
            f"{op.name}: the shards give results of different structure or order. Return the same "
            "one for every shard, or drop sharding=."
        )
    for (path, one), (_, two) in zip(first, other):
        if one is not two and (one == two) is not True:
            raise ValueError(
                f"{op.name}: {path} is {one!r} for one shard and {two!r} for another. Return data "
                "as arrays whose shapes follow the rule, or drop sharding=."
            )


def _words(key: Array, device: Any) -> Array:
    shards = [s.data for s in getattr(key, "addressable_shards", ()) if s.device == device]
    return np.asarray(shards[0] if shards else key)

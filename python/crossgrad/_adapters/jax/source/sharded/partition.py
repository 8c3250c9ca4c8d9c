"""How one operation's arrays are divided among the devices of a mesh."""

from __future__ import annotations

import collections
import itertools
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax

from ....._core import Op
from ....._runtime.sharding import Axes, Factors, Shape

MeshAxes: TypeAlias = tuple[str, ...]


class Layout:
    """The factors of a primitive's operands: `keys` keys, the `witnesses`, then the inputs."""

    def __init__(self, op: Op, operands: Sequence[Any], keys: int, witnesses: int) -> None:
        self.op, self.keys = op, keys
        for operand in operands:
            spec = getattr(getattr(operand, "sharding", None), "spec", None)
            if getattr(spec, "unreduced", None) or getattr(spec, "reduced", None):
                raise NotImplementedError(
                    f"{op.name}: an array has the sharding {spec}, and a wrapped call takes no "
                    "reduced or unreduced axes. Remove them with jax.reshard."
                )
        self.primals = slice(keys + witnesses, keys + witnesses + op.primals)
        self.shapes: list[Shape] = [operand.shape for operand in operands]
        self.axes = Axes(op, self.shapes[self.primals])
        self.operands: list[Factors] = [(None,) * len(shape) for shape in self.shapes[:keys]]
        self._derived: list[Factors] | None = None
        if op.recipe.derivatives:
            seen = self.axes.results(self.shapes[self.primals], self.shapes[keys:][:witnesses])
            inputs, results = op.recipe.label_axes(self.axes.inputs, seen)
            self.operands += [*seen, *map(tuple, inputs)]
            self._derived = [*map(tuple, results)]
        else:
            self.operands += self.axes.inputs

    def results(self, operands: Sequence[Any], results: Sequence[Any]) -> list[Factors]:
        """The factors of its results without their keys, given whole arrays or one shard's."""
        if self._derived is not None:
            return self._derived
        inputs = [operand.shape for operand in operands[self.primals]]
        return self.axes.results(inputs, [result.shape for result in results])

    def homes(self, operands: Sequence[Any], results: Sequence[Any], mesh: Any) -> list[Any]:
        """Where results belong: a derivative with its array, and others as the arguments say."""
        specs = [mesh_axes_of(operand) for operand in operands]
        if self._derived is None:
            partition = Partition.following(self, operands, mesh)
            return [partition.sharding(f) for f in self.results(operands, results)]
        witnesses = specs[self.keys : self.primals.start]
        _, found = self.op.recipe.label_axes(specs[self.primals], witnesses)
        return [jax.NamedSharding(mesh, jax.P(*(axes or None for axes in spec))) for spec in found]


def mesh_axes_of(array: Any) -> list[MeshAxes]:
    """For each axis of an array or of its type."""
    spec = [*getattr(getattr(array, "sharding", None), "spec", ())]
    spec += [None] * (len(array.shape) - len(spec))
    return [entry if type(entry) is tuple else (entry,) * (entry is not None) for entry in spec]


class Partition(NamedTuple):
    mesh: Any
    splits: Mapping[str, MeshAxes]
    """The mesh's axes along which each factor is split."""

    @staticmethod
    def following(layout: Layout, operands: Sequence[Any], mesh: Any) -> Partition:
        """Only the call's inputs count, so that its derivatives come to the same partition."""
        splits: dict[str, MeshAxes] = {}
        for factors, array in zip(layout.operands[layout.primals], operands[layout.primals]):
            for name, axes, size in zip(factors, mesh_axes_of(array), array.shape):
                is_free = not any(axis in taken for taken in splits.values() for axis in axes)
                if name and axes and is_free and size % _count(mesh, axes) == 0:
                    splits.setdefault(name, axes)
        return Partition(mesh, splits)

    @property
    def used(self) -> MeshAxes:
        return tuple(axis for name in sorted(self.splits) for axis in self.splits[name])

    @property
    def spare(self) -> MeshAxes:
        """The axes along which devices hold the same shard."""
        taken = (*self.used, *self.mesh.manual_axes)
        return tuple(
            axis for axis, size in self.mesh.shape.items() if size > 1 and axis not in taken
        )

    def turns(self) -> list[int]:
        """For each device along `used + spare`, its shard's place in its process, or else -1."""
        axes, replicas = self.used + self.spare, _count(self.mesh, self.spare)
        if not self.splits:
            return [0] + [-1] * (replicas - 1)
        names = self.mesh.axis_names
        order = [names.index(axis) for axis in (*axes, *(a for a in names if a not in axes))]
        places: dict[int, Iterator[int]] = collections.defaultdict(itertools.count)
        devices = enumerate(self.mesh.devices.transpose(order).flat)
        return [-1 if n % replicas else next(places[d.process_index]) for n, d in devices]

    def sharding(self, factors: Factors) -> Any:
        return jax.NamedSharding(self.mesh, jax.P(*(self.splits.get(f or "") for f in factors)))

    def counts(self, factors: Factors) -> list[int]:
        """Into how many shards each axis is split."""
        return [_count(self.mesh, self.splits.get(name or "", ())) for name in factors]

    def summed(self, factors: Factors) -> MeshAxes:
        """A derivative that lacks a factor, as a weight's does, is the sum of the shards' own."""
        return tuple(a for name, axes in self.splits.items() if name not in factors for a in axes)

    def gathered(self, layout: Layout, operands: Sequence[Any]) -> list[int]:
        """The call's inputs of which a shard needs more than its device has."""

        def is_gathered(factors: Factors, array: Any) -> bool:
            wanted = [axis for name in factors for axis in self.splits.get(name or "", ())]
            held = [axis for axes in mesh_axes_of(array) for axis in axes]
            return _count(self.mesh, held) > _count(self.mesh, wanted)

        pairs = zip(layout.operands[layout.primals], operands[layout.primals])
        return [n for n, pair in enumerate(pairs) if is_gathered(*pair)]

    def marked(self, key: Any, shard: Any) -> Any:
        """Binds a key to this partition and this shard of it, or frees it again.

        A key passes for replicated, though each shard has its own. So one that has been moved, or
        that meets another partition, must find no residuals.
        """
        if not self.splits:
            return key
        mark = zlib.crc32(f"{self.mesh.shape_tuple}{sorted(self.splits.items())}".encode()) >> 2
        return key ^ ((key != 0).any(-1, keepdims=True) * (mark + shard)).astype(key.dtype)


def _count(mesh: Any, axes: Sequence[str]) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)

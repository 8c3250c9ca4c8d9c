"""Traces a compiled call, or runs it on made-up data, for chosen sizes and numbers."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch

from ....._core import Op, Spec
from ....._protocol import Array
from ....._runtime import registry
from ....._runtime.sizes.expression import Sizes
from ... import private
from . import outline
from .lent import Copies, Refills
from .outline import Outline
from .site import CallSite, integer_name, size_name, symbols

_UNKNOWN_SIZE = 8

# Dynamo really enters the transforms that it traces, which would wrap a torch body's tensors.
outside_transforms = private.outside_transforms or contextlib.nullcontext


@dataclasses.dataclass
class Inferred:
    """What one trial showed. One graph can serve those that are equal."""

    order: list[int]
    """The tensors that are inputs of the call."""
    result: Outline
    result_order: list[int]
    dtypes: list[str]
    changes_copies: bool
    """Whether the body changes a lent container."""
    changes_arrays: bool
    """Whether it writes to a NumPy argument."""
    shapes: list[tuple[int, ...]] = dataclasses.field(compare=False)
    constants: list[tuple[int, Any]] = dataclasses.field(compare=False)
    """The NumPy arrays in the result."""
    writes: frozenset[Hashable] = dataclasses.field(compare=False)


def stand_in(shape: Sequence[int], dtype: Any, device: Any) -> Array:
    """It takes no memory. Only those that the runtime passes untouched are read."""
    return torch.ones((), dtype=dtype, device=device).expand(shape)


def _sample(shape: Sequence[int], dtype: Any, device: Any) -> Array:
    return registry.resolve("torch", "source").sample(Spec(shape, dtype), device.index)


class Trials:
    """Holds none of the trace's tensors, since a guard may go on using it.

    `known` has the values of those tensors that stand for NumPy arrays from outside the graph.

    Attributes:
        hints, float_hints: The sizes and numbers of the call that Dynamo traced.
        first: What was inferred for those.
    """

    def __init__(
        self,
        site: CallSite,
        tensors: list[Array],
        integers: list[Any],
        floats: list[Any],
        known: dict[int, Any],
    ) -> None:
        self.site, self.integers, self._known = site, len(integers), known
        self.types = [(tensor.ndim, tensor.dtype, tensor.device) for tensor in tensors]
        self.hints = {name: _hint(size) for name, size in symbols(tensors, integers).items()}
        self.float_hints = [_hint(number) for number in floats]
        self.first = self.infer(self.hints, self.float_hints)

    def infer(self, sizes: Sizes, floats: Sequence[float]) -> Inferred:
        with self.prepared(sizes, floats) as (tensors, op, inputs, lent):
            order = places(inputs, tensors)
            specs = op.infer([Spec(x.shape, x.dtype) for x in inputs], self.site.device.index)
        outputs = [torch.zeros(0, device="cpu") for _ in specs]
        leaves, writes = outline.Leaves(outline.RESULTS), op.footprint.writes
        result = leaves.take(op.result(outputs))
        holders = {place[0] if isinstance(place, tuple) else place for place in writes}
        copies = (id(part) for x in lent.values() for part in (x, getattr(x, "__dict__", x)))
        arrays = (x.data_ptr() for n, x in enumerate(tensors) if n not in order)
        changes = not holders.isdisjoint(copies), not holders.isdisjoint(arrays)
        found = order, result, places(leaves.tensors, outputs), [spec.dtype for spec in specs]
        return Inferred(*found, *changes, [spec.shape for spec in specs], leaves.arrays, writes)

    @contextlib.contextmanager
    def prepared(
        self, sizes: Sizes, floats: Sequence[float], make: Callable[..., Array] = stand_in
    ) -> Iterator[tuple[list[Array], Op, list[Array], dict[int, Any]]]:
        """Made-up tensors, and what `CallSite.prepared` gives for them."""

        def tensor(n: int, rank: int, dtype: Any, device: Any) -> Array:
            shape = tuple(sizes[size_name(n, axis)] for axis in range(rank))
            if n in self._known and self._known[n].shape == shape:
                return torch.tensor(self._known[n], device="cpu")
            return make(shape, dtype, device)

        tensors = [tensor(n, *type_) for n, type_ in enumerate(self.types)]
        integers = [sizes[integer_name(n)] for n in range(self.integers)]
        with self.site.prepared(tensors, integers, floats) as call:
            yield tensors, *call

    def run(self) -> tuple[bool, Refills]:
        """Whether the body uses weights that collect gradients, and how it changes what is lent."""
        with self.prepared(self.hints, self.float_hints, _sample) as (_, op, inputs, lent):
            copies = Copies(lent)
            with op.second_run(None):
                return op.run(inputs, collect=True)[1] is not None, copies.changed()


def places(found: Sequence[Array], among: Sequence[Array]) -> list[int]:
    numbers = {id(tensor): n for n, tensor in enumerate(among)}
    if any(id(tensor) not in numbers for tensor in found):
        raise TypeError(
            "A container computes tensors of its own when it is taken apart or rebuilt, which a "
            "graph cannot follow. Have it only store them, or drop fullgraph=True."
        )
    return [numbers[id(tensor)] for tensor in found]


def _hint(number: Any) -> Any:
    """The value that a symbolic number has in the call being traced. This adds no guard."""
    if isinstance(number, int | float):
        return number
    return _UNKNOWN_SIZE if number.node.hint is None else number.node.hint

"""Infers a compiled call's result for chosen values of its sizes and numbers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ....._core import Spec, framework_of
from ....._protocol import Array
from ....._runtime.sizes.expression import Sizes
from ... import private
from . import outline
from .lent import Copies
from .outline import Outline
from .program import Prepared, Program, integer_name, size_name, symbols

_UNKNOWN_SIZE = 8

# Dynamo really enters the transforms that it traces, which would wrap a torch body's tensors.
outside_transforms = private.outside_transforms or contextlib.nullcontext


class Inferred(NamedTuple):
    order: list[int]
    """The tensors that are inputs of the call."""
    result: Outline
    result_order: list[int]
    specs: list[Spec]


class Probe:
    """Holds none of the trace's tensors, since a guard may go on using it.

    `known` has the values of those tensors that stand for NumPy arrays from outside the graph.

    Attributes:
        hints, float_hints: The sizes and numbers of the call that Dynamo traced.
        first: What was inferred for those.
        constants: The NumPy arrays in that result.
        writes: The places that the body changed then.
        changes_copies, changes_arrays: Whether a lent container, or a copied array, is among them.
    """

    def __init__(
        self,
        program: Program,
        tensors: list[Array],
        integers: list[Any],
        floats: list[Any],
        known: dict[int, Any],
    ) -> None:
        self.program, self.integers, self._known = program, len(integers), known
        self.types = [(tensor.ndim, tensor.dtype, tensor.device) for tensor in tensors]
        self.hints = {name: _hint(size) for name, size in symbols(tensors, integers).items()}
        self.float_hints = [_hint(number) for number in floats]
        stand_ins = self._stand_ins(self.hints)
        with program.prepared(stand_ins, self._integers(self.hints), self.float_hints) as call:
            self.first, self.constants = self._infer(call, stand_ins, self.hints)
        # With `out=` the body has not run, and its footprint is a guess from its code.
        self.writes = frozenset() if call.op.declared else call.op.footprint.writes
        holders = {place[0] if isinstance(place, tuple) else place for place in self.writes}
        copies = (id(part) for x in call.lent for part in (x, getattr(x, "__dict__", x)))
        self.changes_copies = not holders.isdisjoint(copies)
        untouched = (x for n, x in enumerate(stand_ins) if n not in self.first.order)
        self.changes_arrays = any(x.data_ptr() in holders for x in untouched)

    def infer(self, sizes: Sizes, floats: Sequence[float]) -> Inferred:
        stand_ins = self._stand_ins(sizes)
        with self.program.prepared(stand_ins, self._integers(sizes), floats) as call:
            return self._infer(call, stand_ins, sizes)[0]

    def prepared(self) -> contextlib.AbstractContextManager[Prepared]:
        numbers = self._integers(self.hints), self.float_hints
        return self.program.prepared(self._stand_ins(self.hints), *numbers)

    def _infer(
        self, call: Prepared, stand_ins: list[Array], sizes: Sizes
    ) -> tuple[Inferred, list[Any]]:
        order = _places(call.inputs, stand_ins)
        specs = call.op.infer([self._spec(n, sizes) for n in order], self.program.device.index)
        outputs = [torch.zeros(0, device="cpu") for _ in specs]
        leaves = outline.Leaves(outline.RESULTS)
        result = leaves.take(call.op.result(outputs))
        return Inferred(order, result, _places(leaves.tensors, outputs), specs), leaves.arrays

    def _stand_ins(self, sizes: Sizes) -> list[Array]:
        """Only those that the runtime passes untouched are read. The others take no memory."""
        stand_ins = [
            torch.ones((), dtype=dtype, device=device).expand(self._spec(n, sizes).shape)
            for n, (_, dtype, device) in enumerate(self.types)
        ]
        return self._with_known(stand_ins)

    def _with_known(self, tensors: list[Array]) -> list[Array]:
        for n, array in self._known.items():
            if array.shape == tensors[n].shape:
                tensors[n] = torch.tensor(array, device="cpu")
        return tensors

    def captures(self) -> bool:
        """Whether the body may close over weights that collect gradients."""
        wrapped = self.program.wrapped
        if not wrapped._target.captures or wrapped._definition[1]["out"] is not None:
            return bool(wrapped._target.captures)
        with self._rehearsal() as (op, inputs, _):
            return op.run(inputs, collect=True)[1] is not None

    def refills(self) -> tuple[tuple[int, Outline], ...]:
        """What the body leaves in the containers that it is lent."""
        with self._rehearsal() as (op, inputs, lent):
            copies = Copies(lent)
            op.run(inputs)
            return copies.changed()

    @contextlib.contextmanager
    def _rehearsal(self) -> Iterator[Prepared]:
        """The call on made-up data, for a block that leaves no trace."""
        source = framework_of(torch.zeros(0, device="cpu"))
        assert source is not None
        samples = [
            source.sample(self._spec(n, self.hints), device.index)
            for n, (_, _, device) in enumerate(self.types)
        ]
        numbers = self._integers(self.hints), self.float_hints
        with (
            self.program.prepared(self._with_known(samples), *numbers) as call,
            call.op.second_run(None),
        ):
            yield call

    def _spec(self, tensor: int, sizes: Sizes) -> Spec:
        rank, dtype, _ = self.types[tensor]
        return Spec([sizes[size_name(tensor, axis)] for axis in range(rank)], dtype)

    def _integers(self, sizes: Sizes) -> list[int]:
        return [sizes[integer_name(n)] for n in range(self.integers)]


def _places(found: Sequence[Array], among: Sequence[Array]) -> list[int]:
    places = {id(tensor): n for n, tensor in enumerate(among)}
    if any(id(tensor) not in places for tensor in found):
        raise TypeError(
            "A container computes tensors of its own when it is taken apart or rebuilt, which a "
            "graph cannot follow. Have it only store them, or drop fullgraph=True."
        )
    return [places[id(tensor)] for tensor in found]


def _hint(number: Any) -> Any:
    """The value that a symbolic number has in the call being traced. This adds no guard."""
    if isinstance(number, int | float):
        return number
    return _UNKNOWN_SIZE if number.node.hint is None else number.node.hint

"""One run of a Warp body, and its backward pass.

A `wp.Tape` alone gives wrong gradients where an array is overwritten or has no `requires_grad`, and
zeros where a step has no adjoint. This puts old values back, lends gradients, and refuses the rest.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import warp as wp

from ..arrays import is_float, scalar_type, shaped_like
from ..structs import with_arrays
from .capture import is_replays_own
from .effects import Effect, plain
from .history import (
    History,
    Memory,
    Saved,
    Span,
    alias,
    before_write,
    known_memory,
    layout,
    memory_of,
    overlap,
    span,
)

# The places of a launch's arguments in a tape's record of it.
_INPUTS, _OUTPUTS = 3, 4
# A captured array up to this size is saved at once, since another library may write to it.
_SMALL_BYTES = 1 << 20
# Older adjoints leave the gradient of an overwritten entry in place. The option came with the fix.
_STORES_CLEAR_GRADIENTS = hasattr(wp.array, "retain_grad")


@dataclasses.dataclass
class _Step:
    effect: Effect
    reads: set[Memory]
    writes: set[Memory]
    is_dependent: bool
    """Whether it touches anything that depends on a tracked argument."""
    adjoints: list[Any] = dataclasses.field(default_factory=list)
    """Its entries on the tape."""


class BodyTape(wp.Tape):
    on_function: Callable[[Any, list[Any]], None] | None = None

    def record_func(self, backward: Any, arrays: list[Any]) -> None:
        super().record_func(backward, arrays)
        if self.on_function is not None:
            self.on_function(backward, arrays)


class Recording:
    def __init__(self, name: str, inputs: Sequence[Any], active: Sequence[bool]) -> None:
        self._name, self._history, self._tape = name, History(), BodyTape()
        self._inputs = set(map(memory_of, plain(*inputs)))
        tracked = plain(*[array for array, on in zip(inputs, active) if on])
        self._carriers = {memory_of(array): memory_of(array).root for array in tracked}
        """Per memory that depends on a tracked argument: an array over it with its gradient."""
        self._lent: dict[Memory, Any] = {}
        self._gradients = {id(array.grad): array.grad for array in inputs if array.requires_grad}
        self._copies: dict[int, Any] = dict.fromkeys(map(id, plain(*inputs)))
        """Per input: the copy that the body got in its place, if any."""
        self._written: set[Memory] = set()
        self._left_warp = self._saw_capture = False
        self._read: dict[Memory, set[tuple[int, int]]] = {}
        self._sums: list[tuple[str, float]] = []
        self._blind_spot: str | None = None

    def perform(self, effect: Effect, operation: Callable[[], Any]) -> Any:
        """Runs and records an operation. Whatever it adds to the tape is its adjoint."""
        reads, writes = (
            set(map(memory_of, filter(_has_gradient, arrays)))
            for arrays in (effect.reads, effect.writes)
        )
        stores = map(memory_of, effect.stores)
        step = _Step(effect, reads, writes, not self._carriers.keys().isdisjoint([*reads, *stores]))
        step.is_dependent |= effect.has_hidden_inputs
        if not _STORES_CLEAR_GRADIENTS:
            self._refuse_reuse(effect)
        self._saw_capture |= any(array.device.is_capturing for array in effect.writes)
        self._written.update(map(memory_of, effect.writes))
        if effect.has_hidden_inputs or not self._carriers.keys().isdisjoint(reads):
            for array in filter(_has_gradient, effect.writes):
                self._depend(array)

        # What is saved after a step is back in place for its adjoint.
        old = list(map(span, effect.needs_old))
        late = [a for a in effect.writes if any(overlap(span(a), part) for part in old)]
        for array in effect.writes:
            if not any(array is other for other in late):
                before_write(array, self._history)
        self._history.entries.append(step)
        for array in effect.needs_old:
            self._history.need(array)
        for array in late:
            before_write(array, self._history)
        for memory in set(map(memory_of, effect.needs_old)) - self._inputs:
            if _is_anothers(memory.root) and memory.root.capacity <= _SMALL_BYTES:
                self._history.save(memory)

        listener, self._tape.on_function = self._tape.on_function, None
        self._tape.launches = []
        try:
            result = operation()
        finally:
            self._tape.on_function = listener
        for array in effect.needs_new:
            self._history.need(array)
        self._history.disturbed.update((layout(array), array) for array in effect.repeats)
        step.adjoints = list(map(self._settled, self._tape.launches))
        if not _STORES_CLEAR_GRADIENTS and step.adjoints and callable(step.adjoints[0]):
            for array in filter(is_float, effect.reads):
                step.adjoints = _accumulating(step.adjoints, self.tracked(array).grad)
        if not step.adjoints and effect.obstacle is None:
            effect.obstacle = (
                "was kept off Warp's tape. Launch it with record_tape=True, or give it "
                "wp.clone(array, requires_grad=False) to make its result a constant."
            )
        return result

    def replaces(self, array: Any) -> bool:
        """Whether `replace` takes this array: an input, before the body has done anything."""
        return not self._history.entries and self._copies.get(id(array), array) is None

    def replace(self, array: Any, copy: Any) -> None:
        """Lets a copy collect an input's gradient. Taping it would cost more than most kernels."""
        self._copies[id(array)] = copy
        self._written.add(memory := memory_of(copy))
        if copy.requires_grad:
            self._gradients[id(copy.grad)] = copy.grad
        if self.depends(array):
            self._carriers[memory] = copy

    def _refuse_reuse(self, effect: Effect) -> None:
        for array in filter(self.depends, effect.reads):
            self._read.setdefault(memory_of(array), set()).add(span(array))
        for array in effect.stores:
            if any(overlap(span(array), part) for part in self._read.get(memory_of(array), ())):
                effect.obstacle = effect.obstacle or (
                    f"overwrites an array that was read before, and Warp {wp.__version__} cannot "
                    "differentiate that. Upgrade Warp, or write to a new array."
                )

    def overwrite(self, array: Any, operation: Callable[[], Any]) -> Any:
        """Runs and records an operation that fills an array with constants."""
        if (memory := known_memory(array)) is not None:
            before_write(array, self._history)
            self._written.add(memory)
            if (gradient := self.tracked(array).grad) is not None:
                step = _Step(Effect("a fill"), set(), set(), False, [gradient.zero_])
                self._history.entries.append(step)
        return operation()

    @contextlib.contextmanager
    def taping(self) -> Iterator[None]:
        self._tape.on_function = self._custom_adjoint
        try:
            with self._tape:
                yield
        finally:
            self._tape.on_function = None

    def save_captured(self) -> None:
        for memory in self._history.memories - self._written - self._inputs:
            if memory.root.capacity <= _SMALL_BYTES and not memory.root.device.is_capturing:
                self._history.save(memory)

    def save_for_replays(self) -> None:
        """Has the graph save what later launches overwrite, since none of them will be seen."""
        for memory in self._history.memories - self._inputs:
            is_exposed = memory in self._written or memory.root.capacity <= _SMALL_BYTES
            if is_exposed and not is_replays_own(memory.root):
                self._history.save(memory)
            memory.readers.pop(self._history, None)

    def note_host_read(self, array: Any) -> None:
        self._left_warp |= self.depends(array)

    def note_sum(self, name: str, arrays: Sequence[Any], total: Any) -> None:
        """A number that a reduction gave the host. It is known again by its value alone."""
        for array in filter(self.depends, arrays):
            self._left_warp = True
            # Zero and one are in most programs for other reasons.
            value = float(total) if isinstance(total, numbers.Real) else 0.0
            if value != 0 and not math.isclose(value, 1, rel_tol=1e-4):
                self._sums += [(name, each) for each in (value, 1 / value, value / array.size)]

    def sum_among(self, values: Sequence[Any]) -> str | None:
        """The reduction of tracked values, if any, whose result is one of a kernel's arguments."""
        for name, total in self._sums:
            for value in values:
                if isinstance(value, numbers.Real) and math.isclose(value, total, rel_tol=2e-7):
                    return name
        return None

    def note_unknown(self, name: str) -> None:
        """An operation that may touch any memory. One captured in this run has been recorded."""
        if not self._saw_capture:
            self._blind_spot = name

    def depends(self, array: Any) -> bool:
        return known_memory(array) in self._carriers

    def tracked(self, array: Any) -> Any:
        """The array, or one over the same values with the gradient that its memory has here."""
        memory = known_memory(array) if array.size and _has_gradient(array) else None
        carrier = self._carriers.get(memory) if memory else None
        if (
            carrier is not None
            and carrier.requires_grad
            and (memory in self._lent or not array.requires_grad)
        ):
            self._gradients[id(carrier.grad)] = carrier.grad
            return alias(array, grad=alias(array, carrier.grad, array.ptr - carrier.ptr))
        if array.requires_grad:
            self._gradients[id(array.grad)] = array.grad
        return array

    def _depend(self, array: Any) -> None:
        memory = memory_of(array)
        carrier = self._carriers.get(memory, memory.root)
        if not carrier.requires_grad and _has_gradient(carrier):
            self._lent[memory] = carrier = alias(memory.root)
            carrier.requires_grad = True
        self._carriers[memory] = carrier

    def _settled(self, entry: Any) -> Any:
        """A tape's entry that keeps its arguments, whatever happens to their lists and structs."""
        if callable(entry):
            return entry
        entry = list(entry)
        for place in _INPUTS, _OUTPUTS:
            entry[place] = [with_arrays(value, self.tracked) for value in entry[place]]
        return entry

    def _custom_adjoint(self, backward: Any, arrays: list[Any]) -> None:
        """A library's own adjoint, which stands for the steps that it kept off the tape."""
        arrays = plain(*arrays)
        memories = set(map(memory_of, arrays))
        for entry in reversed(self._history.entries):
            if isinstance(entry, _Step) and not memories.isdisjoint(entry.writes):
                entry.is_dependent &= bool(entry.adjoints)
        step = _Step(Effect("a custom adjoint"), memories, memories, False, [backward])
        self._history.entries.append(step)
        for array in arrays:
            self._history.need(array)
            self._gradients[id(array.grad)] = array.grad

    def gradients(
        self, outputs: Sequence[Any], cotangents: Sequence[Any], inputs: Sequence[Any]
    ) -> list[Any]:
        """The backward pass, for those of `inputs` that are not `None`."""
        seeded = [
            (i, o, c)
            for i, (o, c) in enumerate(zip(outputs, cotangents))
            if c is not None and o.size
        ]
        self._check(outputs, [position for position, _, _ in seeded])
        seeds = [(self.tracked(output), cotangent) for _, output, cotangent in seeded]
        filled: list[Span] = []
        reached = {memory_of(output) for _, output, _ in seeded}
        # No other run has a replay's own arrays, so their gradients are still zero.
        self._zero(lambda gradient: not is_replays_own(gradient))
        try:
            for output, cotangent in (seed for seed in seeds if seed[0].requires_grad):
                gradient = output.grad.view(scalar_type(output))
                if any(overlap(span(gradient), part) for part in filled):
                    wp.map(wp.add, gradient, cotangent, out=gradient)
                else:
                    gradient.assign(cotangent)
                filled.append(span(gradient))
            with self._history.rewinding() as steps:
                for step in steps:
                    reached |= step.reads
                    if step.adjoints and step.effect.has_adjoint:
                        self._tape.launches = step.adjoints
                        self._tape.backward()
            return [None if x is None else self._gradient(x, reached) for x in inputs]
        finally:
            self._zero()

    def _gradient(self, array: Any, reached: set[Memory]) -> Any:
        copy = self._copies.get(id(array))
        gradient = wp.clone((array if copy is None else copy).grad)
        # The body may have got the input too: with copy=False, or for a later row of a batch.
        if copy is not None and (memory_of(array) in reached or memory_of(copy) not in reached):
            wp.map(wp.add, gradient, array.grad, out=gradient)
        return shaped_like(gradient, array)

    def _check(self, outputs: Sequence[Any], seeded: Sequence[int]) -> None:
        if self._blind_spot is not None:
            raise RuntimeError(
                f"{self._name}: the body ran {self._blind_spot}, which Warp's tape does not see, "
                "so the gradient would lack it. Launch the kernels with wp.launch, or give wrap a "
                "vjp= rule."
            )
        all_constant = not any(map(self.depends, plain(*outputs)))
        for position in seeded:
            # One of these alone is no sign of a fault: a result may well be a constant.
            signs = all_constant + self._left_warp + (not outputs[position].requires_grad)
            if signs > 1 and not self.depends(outputs[position]):
                raise ValueError(
                    f"{self._name}: array {position} of the result needs a gradient, but no kernel "
                    "or copy leads to it from a tracked argument. Values that go through the host "
                    "have none. Compute it in a kernel, and allocate it with requires_grad=True."
                )
        needed = {memory_of(outputs[position]) for position in seeded}
        for step in reversed(self._history.entries):
            if isinstance(step, _Step) and not needed.isdisjoint(step.writes):
                if step.is_dependent and step.effect.obstacle is not None:
                    raise RuntimeError(
                        f"{self._name}: the gradient goes through {step.effect.name}, which "
                        f"{step.effect.obstacle}"
                    )
                needed |= step.reads

    def _zero(self, is_wanted: Callable[[Any], bool] = lambda _: True) -> None:
        for gradient in filter(is_wanted, self._gradients.values()):
            gradient.zero_()

    def nbytes(self) -> int:
        """The arrays that the steps hold, their gradients, and the values saved."""
        memories = self._history.memories | self._written
        saved = {id(x): x.values for x in self._history.entries if isinstance(x, Saved)}.values()
        held = sum(m.root.capacity * (2 if m in self._carriers else 1) for m in memories)
        return int(held + sum(array.capacity for array in saved))


def _accumulating(adjoints: list[Any], gradient: Any) -> list[Any]:
    """For an older Warp's copy, whose adjoint replaces its source's gradient."""
    kept = []

    def set_aside() -> None:
        kept.append(wp.clone(gradient))
        gradient.zero_()

    return [lambda: wp.map(wp.add, gradient, kept.pop(), out=gradient), *adjoints, set_aside]


def _is_anothers(root: Any) -> bool:
    """Whether this is another library's host memory, which that may write to between launches."""
    return root.device.is_cpu and getattr(root, "deleter", None) is None


def _has_gradient(array: Any) -> bool:
    return _may_hold_floats(array.dtype)


@functools.lru_cache(256)
def _may_hold_floats(dtype: Any) -> bool:
    scalar = getattr(dtype, "_wp_scalar_type_", dtype)
    return bool(wp.types.type_is_struct(dtype) or wp.types.type_is_float(scalar))

"""Dr.Jit as the caller: a differentiated call is a custom operation."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import drjit as dr

from ..._core import DrJitCall, Node, Op, Shortcut, shortcut
from ..._protocol import Array, Source
from .arrays import as_tensors, nonzero_tensor, on_backend, refuse_deferring
from .backends import BACKENDS
from .nesting import current, tracked_zero
from .pins import PINS
from .private import DEFERRING, flags, native

_custom = dr.custom  # As it is before `interception` replaces it.
_SEVERAL_BACKENDS = len(BACKENDS) > 1
_ANY_TYPES = dr.llvm.ad if dr.JitBackend.LLVM in BACKENDS else dr.cuda.ad
# Twice this is just past a power of two, so tables that double get room for 65,536 entries.
_RESERVED_SUMS = 2**14 + 1

# An array that has a derivative: its position, its shape and its flat type.
_Place: TypeAlias = tuple[int, tuple[int, ...], type]


class DrJitSource(Source):
    collects_captured = True

    def __init__(self) -> None:
        # Dr.Jit unlocks its graph while it frees a custom operation, and crashes if another thread
        # moves its tables of nodes and edges meanwhile. They never shrink, so grow them now.
        if BACKENDS:
            with dr.resume_grad():
                nodes = dr.zeros(_ANY_TYPES.ArrayXf, (_RESERVED_SUMS, 1))
                dr.enable_grad(nodes)
                nodes += nodes

    def is_lost_abroad(self, array: Array) -> bool:
        return bool(dr.grad_enabled(array))

    def may_borrow(self) -> bool:
        # A render or a custom operation makes the call again for its derivatives, with no loan.
        return _is_tracking()

    def bind(self, op: Op, arrays: list[Array]) -> Sequence[Array]:
        if flags() & DEFERRING:
            refuse_deferring(op.name)
        PINS.tidy()
        active = list(map(dr.grad_enabled, arrays))
        backend = _backend(op, arrays, active) if _SEVERAL_BACKENDS else None
        tensors = as_tensors(arrays)
        if len(tensors) > 1:
            dr.schedule(tensors)  # One kernel then evaluates them all.
        run = current.run
        collect = (run is None or run.collect) and (True in active or _is_tracking())
        # A render suspends gradients, and makes this call again for its derivatives.
        render = run.render if run is not None and run.collect and not collect else None
        try:
            results, node = op.run(tensors, active, collect or render is not None)
        except Exception as error:
            raise _failure(op.name, error) from error
        if _SEVERAL_BACKENDS and results and (backend is not None or node is not None):
            backend = dr.backend_v(results[0]) if backend is None else backend
            results = [on_backend(result, backend) for result in results]
        if node is None:
            return results
        if render is not None:
            render.reaches_weights = True
            return results

        call = _Call()
        call.name, call.node, call.arity, call.results = op.name, node, len(arrays), len(results)
        inputs, call.inputs = _flatten(tensors, active)
        call.values, call.outputs = _flatten(results, node.differentiable)
        if not call.values:
            return results
        call.anchor = []
        if collect and (run is not None or not inputs):
            # Weights that the body closes over need a backward pass, though no argument may.
            call.anchor = [zero := tracked_zero(type(call.values[0]))]
            inputs += call.anchor
            if run is not None:
                run.anchors.append(dr.tensor_t(zero)(zero, ()))
        for (index, shape, _), flat in zip(call.outputs, _custom(WrappedCall, call, inputs)):
            results[index] = type(results[index])(flat, shape)
        return results

    def _shortcut(self) -> Shortcut | None:
        return shortcut(
            "drjit.source",
            native=native,
            current=current,
            schedule=dr.schedule,
            on_host=functools.partial(on_backend, backend=dr.JitBackend.LLVM),
            custom=_custom,
            operation=WrappedCall,
            failure=_failure,
            refuse_deferring=refuse_deferring,
        )


def _failure(name: str, error: Exception) -> RuntimeError:
    return RuntimeError(f"{name} raised {type(error).__name__}: {error}")


class _Call:
    """What the custom operation needs. Dr.Jit would search a tuple or a dataclass for arrays."""

    __slots__ = ("anchor", "arity", "inputs", "name", "node", "outputs", "results", "values")

    name: str
    node: Node
    arity: int
    results: int
    inputs: list[_Place]
    outputs: list[_Place]
    values: list[Array]
    anchor: list[Array]
    """The zero among the operation's inputs, if it has one. It is its own gradient."""

    def take_values(self) -> list[Array]:
        values, self.values = self.values, []
        return values

    def push(self, operation: WrappedCall) -> None:
        if flags() & DEFERRING:
            refuse_deferring(self.name)
        if seeds := _seeds(operation.grad_in("inputs"), self.inputs, self.arity):
            operation.set_grad_out(_flats(self.node.jvp(seeds), self.outputs))

    def pull(self, operation: WrappedCall) -> None:
        if flags() & DEFERRING:
            refuse_deferring(self.name)
        if seeds := _seeds(operation.grad_out(), self.outputs, self.results):
            operation.set_grad_in("inputs", _flats(self.node.vjp(seeds), self.inputs) + self.anchor)


class WrappedCall(dr.CustomOp):
    def eval(self, call: _Call | DrJitCall, inputs: list[Array]) -> list[Array]:
        self.call = call
        return call.take_values()

    def forward(self) -> None:
        self.call.push(self)

    def backward(self) -> None:
        self.call.pull(self)


def _flatten(tensors: list[Array], marked: list[bool]) -> tuple[list[Array], list[_Place]]:
    """The marked tensors, but for the empty ones, which Dr.Jit cannot track."""
    flats, places = [], []
    for index, tensor in enumerate(tensors):
        if marked[index] and 0 not in (shape := tensor.shape):
            flats.append(flat := tensor.array)
            places.append((index, shape, type(flat)))
    return flats, places


def _seeds(flats: list[Array], places: list[_Place], count: int) -> list[Array | None] | None:
    """A tensor or `None` for each of `count` positions; `None` if every one is zero."""
    seeds: list[Array | None] = [None] * count
    found = 0
    for (index, shape, _), flat in zip(places, flats):
        seeds[index] = seed = nonzero_tensor(flat, shape)
        found += seed is not None
    if found > 1:
        dr.schedule(seeds)
    return seeds if found else None


def _flats(derivatives: list[Array | None], places: list[_Place]) -> list[Array]:
    flats = []
    for index, _, cls in places:
        tensor = derivatives[index]
        if tensor is not None and _SEVERAL_BACKENDS:
            tensor = on_backend(tensor, dr.backend_v(cls))
        flats.append(cls(0) if tensor is None else tensor.array)
    return flats


def _backend(op: Op, arrays: list[Array], active: list[bool]) -> Any:
    """The backend of the results: that of the tracked arguments, or else of the first."""
    first = tracked = None
    for array, on in zip(arrays, active):
        backend = dr.backend_v(array)
        if first is None and backend in BACKENDS:
            first = backend
        if on and tracked not in (None, backend):
            paths = ", ".join(path for path, flag in zip(op.paths(), active) if flag)
            raise ValueError(
                f"{op.name}: the tracked arguments {paths} are on different Dr.Jit backends, which "
                "one differentiable operation cannot mix. Move them to one backend."
            )
        if on:
            tracked = backend
    return first if tracked is None else tracked


def _is_tracking() -> bool:
    return bool(dr.grad_enabled(tracked_zero(_ANY_TYPES.Float)))

"""A call and its derivatives as PyTensor's operations.

A call's last output is the key to its residuals. A derivative takes that key and the call's
results, and then its own operands.
"""

from __future__ import annotations

import functools
import os
import uuid
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.graph
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType

from ...._core import KEY, Op, Site
from ...._protocol import Array, Derivatives, Mask
from ...._runtime.derivatives import Mode, marked, spread

_KEY_TYPE = pt.TensorType(KEY.dtype, KEY.shape)
# A rewritten graph may be differentiated anew. Zeros would claim that the derivative is zero,
# while a key that finds nothing has the body run again.
_NO_RESIDUALS = np.full(KEY.shape, -1, KEY.dtype)

_operations: weakref.WeakValueDictionary[uuid.UUID, Operation] = weakref.WeakValueDictionary()


def is_inexact(variable: Array) -> bool:
    return np.dtype(variable.type.dtype).kind in "fc"


def loosened(types: Sequence[Any]) -> list[Any]:
    return [pt.TensorType(kind.dtype, (None,) * kind.ndim) for kind in types]


class Traced:
    """One call in a graph, which all of its operations share."""

    def __init__(self, op: Op, input_types: Sequence[Any], result_types: Sequence[Any]) -> None:
        self.op, self.input_types, self.result_types = op, input_types, result_types
        self.process = os.getpid()


class Operation(pytensor.graph.Op):
    __props__ = ("traced", "recipe")

    saved = 0
    """How many of its inputs come before its operands."""

    def __init__(self, traced: Traced, op: Op, result_types: Sequence[Any]) -> None:
        self.traced, self.op, self.result_types = traced, op, result_types
        self.recipe = repr(op.recipe)
        self._token = uuid.uuid4()
        _operations[self._token] = self

    def __reduce__(self) -> tuple[Any, ...]:
        # Numba pickles what it calls back, and loads it in the same process.
        return _find, (self._token, self.op.name)

    def do_constant_folding(self, fgraph: Any, node: Any) -> bool:
        return False

    def connection_pattern(self, node: Any) -> list[list[bool]]:
        outputs = list(map(is_inexact, node.outputs))
        inputs = [i >= self.saved and is_inexact(x) for i, x in enumerate(node.inputs)]
        return [[x and y for y in outputs] for x in inputs]

    def pullback(
        self, inputs: Sequence[Array], outputs: Sequence[Array], cotangents: Sequence[Array]
    ) -> list[Array]:
        found = self._derive("vjp", inputs, outputs, cotangents)
        return _or_disconnected([None] * self.saved + found, len(inputs))

    def pushforward(
        self, inputs: Sequence[Array], outputs: Sequence[Array], tangents: Sequence[Array]
    ) -> list[Array]:
        found = self._derive("jvp", inputs, outputs, tangents[self.saved :])
        return _or_disconnected(found, len(outputs))

    def _derive(
        self, mode: Mode, inputs: Sequence[Array], outputs: Sequence[Array], given: Sequence[Array]
    ) -> list[Array | None]:
        operands, results = inputs[self.saved :], outputs[: len(self.result_types)]
        self._require_derivatives([*operands, *results])
        origins, ends = (results, operands) if mode == "vjp" else (operands, results)
        seeded = [
            is_inexact(x) and not isinstance(seed.type, DisconnectedType)
            for x, seed in zip(origins, given)
        ]
        wanted = list(map(is_inexact, ends))
        if not any(seeded) or not any(wanted):
            return [None] * len(ends)
        seeds = [pt.cast(seed, x.type.dtype) for x, seed in marked(zip(origins, given), seeded)]
        types = [x.type for x in marked(ends, wanted)]
        derivative = Derivative(self.traced, self.op, mode, seeded, wanted, types)
        saved = inputs[: self.saved] or [outputs[-1], *results]
        node = derivative.make_node(*saved, *operands[: derivative.op.kept], *seeds)
        return spread(node.outputs, wanted)

    def _require_derivatives(self, variables: Sequence[Array]) -> None:
        if any(x.type.dtype.startswith("complex") for x in variables):
            raise NotImplementedError(
                f"{self.op.name}: PyTensor has no complex derivatives. Pass and return the real "
                "and imaginary parts as arrays of their own."
            )
        if self.traced.op.footprint.draws:
            raise NotImplementedError(
                f"{self.op.name}: the body may draw random numbers, and PyTensor may run it again "
                "for a derivative, as in a scan. Pass the draws as an argument, and put a model "
                "in evaluation mode."
            )

    def _output_types(self, inputs: Sequence[Array]) -> Sequence[Any]:
        """A graph may be rebuilt around inputs of other shapes."""
        pairs = list(zip(self.traced.input_types, inputs[self.saved :]))
        for path, (kind, x) in zip(self.traced.op.paths(), pairs):
            if (kind.dtype, kind.ndim) != (x.type.dtype, x.type.ndim):
                raise TypeError(
                    f"{self.op.name}: {path} was {kind} when the graph was built, and cannot "
                    f"become {x.type}. Call the function again on the new variable."
                )
        is_same = all(kind.is_super(x.type) for kind, x in pairs)
        return self.result_types if is_same else loosened(self.result_types)

    def _run(self, site: Site, node: Any, values: Sequence[Any]) -> list[Array]:
        if os.getpid() != self.traced.process:
            # The threads of most targets are gone after a fork, and a call would wait for them.
            raise RuntimeError(_elsewhere(self.op.name))
        # PyTensor reuses its buffers, while a target keeps some of them for the derivatives.
        arrays = [
            np.asarray(value) if isinstance(x, pytensor.graph.Constant) else np.array(value)
            for x, value in zip(node.inputs, values)
        ]
        results = [np.array(result, order="C") for result in site.run(arrays)]
        for position, (y, result) in enumerate(zip(node.outputs, results)):
            if not _admits(y.type, result.dtype, result.shape):
                raise ValueError(
                    f"{self.op.name}: result {position} is {result.dtype} of shape {result.shape}, "
                    f"but the graph was built for {y.type}. Its rank and dtype must not change, "
                    "nor may its shape depend on the data. Declare it with out=."
                )
        return results


class Call(Operation):
    def __init__(self, traced: Traced, tracked: Mask) -> None:
        super().__init__(traced, traced.op, traced.result_types)
        self.tracked, call = list(tracked), traced.op.tracking(tracked)
        self.recipe, self._site = repr(call.recipe), Site(call, keyed=any(tracked))

    def __str__(self) -> str:
        return f"Wrapped{{{self.op.name}}}"

    def make_node(self, *inputs: Array) -> Any:
        tensors = list(map(pt.as_tensor_variable, inputs))
        outputs = [kind() for kind in (*self._output_types(tensors), _KEY_TYPE)]
        return pytensor.graph.Apply(self, tensors, outputs)

    def perform(self, node: Any, inputs: Sequence[Any], storage: list[list[Any]]) -> None:
        results = self._run(self._site, node, inputs)
        key = results.pop() if any(self.tracked) else _NO_RESIDUALS
        for cell, result in zip(storage, [*results, np.array(key if key.any() else _NO_RESIDUALS)]):
            cell[0] = result


class Derivative(Operation):
    def __init__(
        self,
        traced: Traced,
        parent: Op,
        mode: Mode,
        seeded: Mask,
        wanted: Mask,
        result_types: Sequence[Any],
    ) -> None:
        masks = (wanted, seeded) if mode == "vjp" else (seeded, wanted)
        super().__init__(traced, parent.derive(mode, *masks), result_types)
        self.saved = 1 + len(traced.result_types)
        self._wanted = wanted
        self._sibling = functools.partial(Derivative, traced, parent, mode, seeded)
        self._site = Site(self.op, witnesses=len(traced.result_types))

    def __str__(self) -> str:
        return f"WrappedDerivative{{{self.op.name}}}"

    def narrowed(self, used: Mask) -> Derivative:
        """The same derivative, with only the `used` ones of its results."""
        wanted = [bool(flag) for flag in spread(used, self._wanted)]
        return self._sibling(wanted, marked(self.result_types, used))

    def make_node(self, *inputs: Array) -> Any:
        tensors = list(map(pt.as_tensor_variable, inputs))
        return pytensor.graph.Apply(self, tensors, [kind() for kind in self._output_types(tensors)])

    def perform(self, node: Any, inputs: Sequence[Any], storage: list[list[Any]]) -> None:
        for cell, result in zip(storage, self._run(self._site, node, inputs)):
            cell[0] = result


@functools.lru_cache(1024)
def _admits(kind: Any, dtype: Any, shape: tuple[int, ...]) -> bool:
    """Cached, since making a type takes as long as a small body does."""
    return bool(kind.is_super(pt.TensorType(dtype.name, shape)))


def _or_disconnected(found: Derivatives, count: int) -> list[Array]:
    padded = [*found, *[None] * (count - len(found))]
    return [DisconnectedType()() if x is None else x for x in padded]


def _find(token: uuid.UUID, name: str) -> Operation:
    if (operation := _operations.get(token)) is None:
        raise RuntimeError(_elsewhere(name))
    return operation


def _elsewhere(name: str) -> str:
    return (
        f"{name}: a graph with a wrapped call runs only in the process that built it. Build the "
        "graph in each process, or give pymc.sample cores=1."
    )

"""The steps of a program, and a real run that shows each of a graph's nodes to the check."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ....._core import Spec
from ....._protocol import Array
from ....._protocol.fusion import Step, Value, Witness
from . import kernels, walks
from .graphs import Graph, Node

_MOST_NODES = 20_000
"""In all rounds of all loops. Made-up data may never end one."""
_MEANINGFUL = {
    **dict.fromkeys(walks.AMBIGUOUS, 1),
    **{f"FusedBatchNorm{version}": 3 for version in ("", "V2", "V3")},
}
"""How many results of an operation mean the same under XLA, where not all do."""


@dataclasses.dataclass(frozen=True)
class Whole:
    """The operator of a program's only step."""

    graph: Graph
    captured: list[Array] = dataclasses.field(compare=False)
    is_flat: bool = False
    """Whether its results are one vector, in which those that cancel are measured by the others."""

    def __str__(self) -> str:
        return "a loop or a TensorArray"

    def apply(self, walk: walks.Walk, arrays: list[Array]) -> list[Array]:
        results = walk.call(self.graph.main, [*arrays, *self.captured])
        return [flattened(results)] if self.is_flat else results


def flattened(results: list[Array]) -> Array:
    parts = [tf.math.imag(x) for x in results if tf.as_dtype(x.dtype).is_complex]
    parts += [tf.math.real(x) if tf.as_dtype(x.dtype).is_complex else x for x in results]
    return tf.concat([tf.reshape(tf.cast(x, tf.float32), [-1]) for x in parts], 0)


@dataclasses.dataclass(frozen=True)
class Kernel:
    """The operator of one node, with those integer inputs that the data does not decide."""

    node: Node = dataclasses.field(compare=False)
    constants: dict[int, Array] = dataclasses.field(compare=False)
    kept: tuple[int, ...]
    """The results that are compared. One that nothing reads may be a kernel's scratch space."""
    is_compiled: bool
    digest: bytes

    @classmethod
    def of(cls, node: Node, constants: dict[int, Array], is_compiled: bool) -> Kernel:
        attributes = [value.SerializeToString() for value in node.attributes.values()]
        contents = [(n, x.shape, x.tobytes()) for n, x in constants.items()]
        digest = hashlib.blake2b(repr((node.op, attributes, contents)).encode()).digest()
        count = _MEANINGFUL.get(node.op, len(node.dtypes))
        kept = tuple(n for n in range(count) if (node.name, n) in node.function.read)
        return cls(node, constants, kept, is_compiled, digest)

    def __str__(self) -> str:
        return self.node.op

    def apply(self, walk: walks.Walk, arrays: list[Array]) -> list[Array]:
        for n, constant in self.constants.items():
            arrays = [*arrays[:n], constant, *arrays[n:]]
        walk.is_compiled = self.is_compiled
        results = walk.kernel(self.node, arrays)
        return [results[n] for n in self.kept]


class _Shown(Step):
    """Only a refusal asks for its line, which is slow to find."""

    @property
    def line(self) -> str:
        return self.operator.node.line if isinstance(self.operator, Kernel) else ""

    @line.setter
    def line(self, _: str) -> None:
        pass


def step_of(operator: Any, operands: Sequence[Array], results: Sequence[Array]) -> Step:
    def described(arrays: Sequence[Array]) -> list[Value]:
        return [Value(Spec(tuple(x.shape), x.dtype.name)) for x in arrays]

    return _Shown(operator, tuple(described(operands)), {}, described(results), "")


class Run(walks.Walk):
    """With TensorFlow's eager kernels, and Python's control flow.

    Attributes:
        rounds: How many all loops have taken together.
        is_cut: Whether a loop had to be cut off. Later ones then take one round each.
    """

    def __init__(self, is_compiled: bool, witness: Witness) -> None:
        super().__init__(is_compiled)
        self._witness = witness
        self._shown: set[Node] = set()
        self.rounds, self.is_cut, self._nodes = 0, False, 0

    def loop(self, node: Node, inputs: list[Any]) -> list[Any]:
        condition, body = node.callees
        while self.call(condition, inputs)[0]:
            inputs = self.call(body, inputs)
            self.rounds, self._nodes = self.rounds + 1, self._nodes + len(body.nodes)
            if self._nodes > _MOST_NODES:
                self.is_cut = True
                break
        return inputs

    def choice(self, node: Node, selector: Array, inputs: list[Any]) -> list[Any]:
        return self.call(walks.chosen(node, selector), inputs)

    def kernel(self, node: Node, inputs: list[Any]) -> list[Any]:
        if node.op == "Const":
            return [node.constant]
        if node.op == "FakeParam":
            return [tf.zeros(())]
        results = self._execute(node, [tf.convert_to_tensor(x) for x in inputs])
        is_plain = all(x.dtype.is_numeric or x.dtype.is_bool for x in results)
        is_constant = node.op in walks.SHAPES or all(isinstance(x, np.ndarray) for x in inputs)
        if is_plain and is_constant and not walks.is_stateless_draw(node.op):
            return [np.asarray(x) for x in results]
        if is_plain and results and node not in self._shown:
            self._shown.add(node)
            self._show(node, inputs, results)
        return results

    def _execute(self, node: Node, inputs: list[Array]) -> list[Array]:
        if not self.is_compiled:
            return kernels.execute(node, inputs)
        if node.op == "Assert":
            return []
        if not walks.is_stateless_draw(node.op) and node.op not in walks.AMBIGUOUS:
            try:
                return kernels.execute(node, inputs)
            except tf.errors.OpError:  # XLA accepts more.
                pass
        return kernels.execute_in_graph(node, inputs, True)

    def _show(self, node: Node, inputs: list[Any], results: list[Array]) -> None:
        known = ((n, x) for n, x in enumerate(inputs) if isinstance(x, np.ndarray))
        constants = {n: x for n, x in known if x.dtype.kind in "iub"}
        operands = [tf.convert_to_tensor(x) for n, x in enumerate(inputs) if n not in constants]
        if all(x.dtype.is_numeric or x.dtype.is_bool for x in operands):
            kernel = Kernel.of(node, constants, self.is_compiled)
            results = [results[n] for n in kernel.kept]
            step = step_of(kernel, operands, results)
            if self._witness.wants(step):
                self._witness.see(step, operands, results)

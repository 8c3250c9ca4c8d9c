"""Goes through a graph node by node, into the functions that it calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from ....._protocol import Array
from ..tracing import is_draw
from . import variables
from .graphs import Function, Node

CALLS = ("PartitionedCall", "StatefulPartitionedCall")
LOOPS = ("While", "StatelessWhile")
CHOICES = ("If", "StatelessIf", "Case", "StatelessCase")
IDENTITIES = ("Identity", "IdentityN", "StopGradient", "PreventGradient", "Snapshot", "NoOp")
SHAPES = ("Shape", "ShapeN", "Size", "Rank")
AMBIGUOUS = ("Svd", "SelfAdjointEigV2")
"""Only their first result is unique."""

_WITHOUT_STATE = ("Assert", "CheckNumerics", "CheckNumericsV2", "Empty", "XlaCallModule")
_IN_PYTHON = ("EagerPyFunc", "PyFunc", "PyFuncStateless")


class Walk:
    """Keeps the variables that the graph makes for itself, and refuses all other state.

    Attributes:
        is_compiled: Whether the node is inside a `tf.function(jit_compile=True)`.
    """

    def __init__(self, is_compiled: bool) -> None:
        self.is_compiled = is_compiled
        self.variables: dict[variables.Handle, Array] = {}

    def call(self, function: Function, arguments: Sequence[Any]) -> list[Any]:
        values = {name: [x] for name, x in zip(function.arguments, arguments, strict=True)}
        outside = self.is_compiled
        self.is_compiled |= function.is_compiled
        for node in function.nodes:
            values[node.name] = self.node(node, [values[name][n] for name, n in node.inputs])
        self.is_compiled = outside
        return [values[name][n] for name, n in function.results]

    def node(self, node: Node, inputs: list[Any]) -> list[Any]:
        if node.op in IDENTITIES:
            return inputs
        if node.op in CALLS:
            return self.call(node.callees[0], inputs)
        if node.op in LOOPS:
            return self.loop(node, inputs)
        if node.op in CHOICES:
            return self.choice(node, inputs[0], inputs[1:])
        if node.op == "VarHandleOp":
            return [variables.Handle()]
        if inputs and isinstance(inputs[0], variables.Handle) and node.op in variables.RULES:
            operands = [self.variables.get(inputs[0]), *inputs[1:]]
            value, *results = self.on_variable(variables.RULES[node.op], node, operands)
            self.variables[inputs[0]] = value
            return results
        _refuse_state(node, inputs)
        return self.kernel(node, inputs)

    def on_variable(
        self, rule: Callable[..., list[Any]], node: Node, inputs: list[Any]
    ) -> list[Any]:
        return rule(node, *inputs)

    def kernel(self, node: Node, inputs: list[Any]) -> list[Any]:
        raise NotImplementedError

    def loop(self, node: Node, inputs: list[Any]) -> list[Any]:
        raise NotImplementedError

    def choice(self, node: Node, selector: Array, inputs: list[Any]) -> list[Any]:
        raise NotImplementedError


def chosen(node: Node, selector: Array) -> Function:
    index = int(not selector) if node.op.endswith("If") else int(selector)
    return node.callees[index if 0 <= index < len(node.callees) else -1]


def is_stateless_draw(op: str) -> bool:
    return op.startswith("Stateless") and op not in LOOPS + CHOICES


def _refuse_state(node: Node, inputs: list[Any]) -> None:
    if any(isinstance(x, tf.Tensor) and x.dtype == tf.resource for x in inputs):
        if any(word in node.op for word in ("Var", "Resource", "Rng")):
            cause = "it closes over a variable, which would become a constant"
            raise node.refusal(cause, "use crossgrad.wrap_module, pass its value as an argument")
        raise node.refusal(f"{node.op} uses a resource that only TensorFlow has")
    if node.op in _IN_PYTHON:
        raise node.refusal("it runs Python on each step", "compute with TensorFlow's operations")
    if is_draw(node.op):
        remedy = (
            "use tf.random.stateless_* with a seed among the arguments, use crossgrad.wrap_module "
            "on a model that draws from Keras's seeds or a tf.random.Generator"
        )
        raise node.refusal(f"{node.op} draws random numbers from no seed of the caller's", remedy)
    if node.schema.is_stateful and node.op not in _WITHOUT_STATE:
        raise node.refusal(f"{node.op} has an effect", "move it out of the body")

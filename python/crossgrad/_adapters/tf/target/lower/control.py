"""Rebuilds loops and choices, so that they carry only what differs, as plain tensors.

That includes the variables, and the flag of the guards.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ....._protocol import Array
from . import kernels, nests, walks
from .graphs import Function, Node
from .nests import Items, is_known

State = tuple[Any, ...]
"""A function's arguments or results, then the variables' values, then the flag."""

_MOST_ROUNDS = 1 << 17


class Control(walks.Walk):
    def __init__(self, is_compiled: bool) -> None:
        super().__init__(is_compiled)
        self.is_valid: Array = np.array(True)

    def choice(self, node: Node, selector: Array, inputs: list[Any]) -> list[Any]:
        if is_known(selector):
            return self.call(walks.chosen(node, selector), inputs)
        state = self._state(inputs)
        with nests.refusing(node, "the branches give different shapes"):
            tried = (_traced(functools.partial(self._after, f), state) for f in node.callees)
            template = functools.reduce(nests.joined, tried)
        branches = [
            lambda branch=branch: nests.flattened(template, self._after(branch, state))
            for branch in node.callees
        ]
        if not nests.specs_in(template):
            results = []
        elif node.op.endswith("If"):
            results = tf.nest.flatten(tf.cond(tf.cast(selector, tf.bool), *branches))
        else:
            results = tf.nest.flatten(tf.switch_case(selector, branches))
        return self._adopt(nests.rebuilt(template, iter(results)))

    def loop(self, node: Node, inputs: list[Any]) -> list[Any]:
        condition = node.callees[0]
        goes_on = self.call(condition, inputs)[0]
        if is_known(goes_on) and not goes_on:
            return inputs
        state = self._state(inputs)
        with nests.refusing(node, "a shape changes from one round of a loop to the next"):
            template, growth = self._settled(node, state)
            if max(growth) > 0:
                rounds = _most_rounds(node, state, growth)
                grown = (_with_room(*pair, rounds) for pair in zip(template, growth))
                template = self._settled(node, tuple(grown))[0]

        def is_unfinished(*tensors: Array) -> Array:
            now = nests.rebuilt(template, iter(tensors))
            goes_on = tf.cast(self._after(condition, now)[0], tf.bool)
            # TF would have raised, and the loop might never end.
            return goes_on if is_known(now[-1]) else goes_on & now[-1]

        def advance(*tensors: Array) -> list[Array]:
            return nests.flattened(
                template, self._round(node, nests.rebuilt(template, iter(tensors)))
            )

        results = tf.while_loop(is_unfinished, advance, nests.flattened(template, state))
        ended = nests.rebuilt(template, iter(tf.nest.flatten(results)))
        return self._adopt(tuple(_with_bound(x, max(n, 0)) for x, n in zip(ended, growth)))

    def _round(self, node: Node, state: State) -> State:
        """The body, and then the guards and the writes of the next condition."""
        condition, body = node.callees
        results = self.call(body, self._adopt(state))
        self.call(condition, results)
        return self._state(results)

    def _settled(self, node: Node, template: State) -> tuple[State, list[int]]:
        """A template that a round keeps, and by how much that makes each list longer."""
        while True:
            after = _traced(lambda state: self._round(node, state), template)
            growth = [
                y.bound - x.bound if isinstance(x, Items) and y else 0
                for x, y in zip(template, after)
            ]
            wider = nests.joined(template, tuple(map(_with_bound, after, (-n for n in growth))))
            if nests.outline(wider) == nests.outline(template):
                return wider, growth
            template = wider

    def _after(self, function: Function, state: State) -> State:
        return self._state(self.call(function, self._adopt(state)))

    def _state(self, values: Sequence[Any]) -> State:
        return *values, tuple(self.variables.values()), self.is_valid

    def _adopt(self, state: State) -> list[Any]:
        *values, variables, self.is_valid = state
        self.variables = dict(zip(self.variables, variables))
        return values


def _traced(function: Callable[[State], State], template: State) -> State:
    """The result in a graph of its own, which only tells what is made and in which shapes."""
    found = []

    def trace(*tensors: Array) -> None:
        found.append(function(nests.rebuilt(template, iter(tensors))))

    tf.function(trace, autograph=False).get_concrete_function(*nests.specs_in(template))
    return found[0]


def _with_bound(value: Any, more: int) -> Any:
    return dataclasses.replace(value, bound=value.bound + more) if more else value


def _with_room(value: Any, growth: int, rounds: int) -> Any:
    """A list as the last round may find it."""
    if growth <= 0:
        return value
    capacity = value.bound + growth * max(rounds, 1)
    return nests.joined(value, Items(None, None, capacity, capacity - growth))


def _most_rounds(node: Node, state: State, growth: list[int]) -> int:
    if drained := [items.bound // -n for items, n in zip(state, growth) if n < 0]:
        return int(min(drained))
    condition, body = node.callees
    counters = _sources(condition, {0})
    while not (more := _sources(body, counters)) <= counters:
        counters |= more
    values = {n: x for n, x in enumerate(state) if n in counters and is_known(x)}
    with tf.init_scope():
        for rounds in range(_MOST_ROUNDS):
            if not _folded(condition, values, {0}).get(0, True):
                return rounds
            values, before = _folded(body, values, counters), values
            if all(n in values and np.array_equal(x, values[n]) for n, x in before.items()):
                break
    cause = "its derivative keeps each round of a loop, and nothing tells how many there can be"
    raise node.refusal(cause, "give tf.while_loop a maximum_iterations")


def _sources(function: Function, results: set[int]) -> set[int]:
    """The arguments on which these results depend."""
    names = [function.results[n][0] for n in results]
    read = {*names, *(name for node in function.needed_for(names) for name, _ in node.inputs)}
    return {n for n, name in enumerate(function.arguments) if name in read}


def _folded(function: Function, known: dict[int, Array], results: set[int]) -> dict[int, Array]:
    """Those of the results that the known arguments decide."""
    values = {(function.arguments[n], 0): x for n, x in known.items()}
    for node in function.needed_for([function.results[n][0] for n in results]):
        inputs = {n: values[place] for n, place in enumerate(node.inputs) if place in values}
        values.update(((node.name, n), x) for n, x in _folded_node(node, inputs).items())
    return {n: values[function.results[n]] for n in results if function.results[n] in values}


def _folded_node(node: Node, known: dict[int, Array]) -> dict[int, Array]:
    every = set(range(len(node.dtypes)))
    if node.op == "Const":
        return {0: node.constant}
    if node.op in walks.IDENTITIES:
        return known
    if node.op in walks.CALLS:
        return _folded(node.callees[0], known, every)
    if node.op in walks.CHOICES and 0 in known:
        arguments = {n - 1: x for n, x in known.items() if n}
        return _folded(walks.chosen(node, known[0]), arguments, every)
    if node.op == "LogicalAnd" and any(x.ndim == 0 and not x for x in known.values()):
        return {0: np.array(False)}
    is_plain = all(dtype.is_numeric or dtype.is_bool for dtype in node.dtypes)
    if len(known) < len(node.inputs) or node.schema.is_stateful or node.callees or not is_plain:
        return {}
    return dict(enumerate(map(np.asarray, kernels.execute(node, [*known.values()]))))

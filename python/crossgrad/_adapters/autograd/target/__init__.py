"""autograd as the callee, in both modes and to any order."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence, Set
from typing import Any

import numpy as np

from ...._core import Body, Tree
from ...._protocol import Array, Calculus, Derivatives, FlatFunction, Linearization, Mask, Target
from ..arrays import NUMPY
from ..boxes import conjugated, is_box, restated, values_of
from .graph import Graph
from .tracing import pull, push


class AutogradTarget(Target):
    def call(self, body: Body, inputs: list[Array]) -> list[Array]:
        if body.target is not self:
            raise TypeError(
                f"{body.name}: hand-written rules replace autograd's derivatives, and work on "
                'NumPy\'s arrays. Wrap the function with target="numpy".'
            )
        return _unboxed(body, _run(body, inputs))

    def linearize(
        self, body: Body, inputs: list[Array], active: Mask, collect: bool
    ) -> tuple[list[Array], Linearization]:
        graph = Graph(inputs, active)
        outputs = _unboxed(body, graph.finish(_run(body, graph.arguments)))
        return outputs, _Run(body.name, graph, inputs)

    def clone(self, array: Array) -> Array:
        return restated(array, NUMPY.target.clone)

    def protect(self, array: Array) -> Array:
        return restated(array, NUMPY.target.protect)

    def differs(self, clone: Array, original: Array) -> bool:
        return NUMPY.target.differs(values_of(clone), values_of(original))

    def uncounted_writers(self) -> Set[str]:
        return NUMPY.target.uncounted_writers()

    def views_retained(self, output: Array) -> bool:
        return NUMPY.target.views_retained(values_of(output))

    def refused_write(self, error: BaseException) -> bool:
        return NUMPY.target.refused_write(error)


def _run(body: Body, inputs: Sequence[Array]) -> list[Array]:
    """A sum is a NumPy scalar, which the runtime would pass on as a number. It becomes 0-d."""
    function = body.function

    def with_arrays(*args: Any, **kwargs: Any) -> Any:
        tree, leaves = Tree.leaves(result := function(*args, **kwargs))
        if not any(map(_is_scalar, leaves)):
            return result
        return tree.build([np.asarray(x) if _is_scalar(x) else x for x in leaves])

    twin = body.with_function(with_arrays)
    outputs = twin(*inputs)
    if body.levels and twin.result is not None:
        # Where rows differ, the runtime takes their results apart again, and finds only boxes.
        body.result = twin.result
        for path, value, _ in twin.result.labelled_statics("result"):
            if any(isinstance(leaf, np.ndarray) for leaf in Tree.leaves(value)[1]):
                raise ValueError(
                    f"{body.name}: {path} cannot be stacked, since the rows of the batch differ in "
                    "more than their arrays. Return Python's numbers as arrays."
                )
    return outputs


def _is_scalar(value: object) -> bool:
    return isinstance(value, np.number | np.bool_)


def _unboxed(body: Body, outputs: Sequence[Array]) -> list[Array]:
    for position, output in enumerate(outputs):
        if is_box(output):
            raise TypeError(
                f"{body.name}: array {position} of the result depends on a value that another "
                "autograd trace tracks, such as an outer grad or an earlier call. Its derivative "
                "would be lost. Pass that value as an argument."
            )
    return list(map(values_of, outputs))


class _Run(Linearization):
    def __init__(self, name: str, graph: Graph, inputs: Sequence[Array]) -> None:
        self._graph, self._calculus = graph, _Calculus(name, graph, inputs)
        self.differentiable = graph.differentiable

    def vjp(self, cotangents: Derivatives, wrt: Mask) -> Derivatives:
        seeded = functools.partial(self._graph.replay, [seed is not None for seed in cotangents])
        return self._calculus.vjp(seeded, self._calculus.primals, cotangents, wrt)

    def jvp(self, tangents: Derivatives) -> Derivatives:
        return self._calculus.jvp(self._calculus.function, self._calculus.primals, tangents)

    def calculus(self) -> Calculus:
        return self._calculus

    def nbytes(self) -> int:
        return self._graph.nbytes()


class _Calculus(Calculus):
    def __init__(self, name: str, graph: Graph, primals: Sequence[Array]) -> None:
        self._name, self._graph, self.primals = name, graph, primals

    def function(self, *primals: Array) -> list[Array]:
        return self._graph.replay(self._graph.differentiable, *primals)

    def vjp(
        self, fn: FlatFunction, inputs: Sequence[Array], cotangents: Derivatives, wrt: Mask
    ) -> Derivatives:
        with self._naming_the_body():
            return list(map(conjugated, pull(fn, inputs, list(map(conjugated, cotangents)), wrt)))

    def jvp(self, fn: FlatFunction, inputs: Sequence[Array], tangents: Derivatives) -> Derivatives:
        with self._naming_the_body():
            return push(fn, inputs, tangents)

    @contextlib.contextmanager
    def _naming_the_body(self) -> Iterator[None]:
        try:
            yield
        except NotImplementedError as error:
            note = f"{self._name}: autograd lacks this derivative. Define it with defvjp."
            if note not in getattr(error, "__notes__", ()):
                error.add_note(note)
            raise

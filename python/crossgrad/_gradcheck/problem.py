"""The function under test, as a map between real vectors."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from .._protocol import Array, Autodiff, FlatFunction, Values
from .layout import Layout, Vector
from .report import GradcheckError


class Problem:
    """A flat function at one point. Every evaluation gets arrays of its own."""

    def __init__(
        self,
        name: str,
        autodiff: Autodiff,
        function: FlatFunction,
        inputs: Layout,
        output_paths: Callable[[], Sequence[str]],
    ) -> None:
        self.name, self.autodiff, self.function, self.inputs = name, autodiff, function, inputs
        self.point = inputs.read([leaf.like for leaf in inputs.leaves])
        results = autodiff.call(function, inputs.make(self.point))
        self.outputs = Layout(autodiff, output_paths(), results)
        value = self.outputs.read(results)
        # Results such as masked logits are infinite, and have no derivative.
        self.finite = np.isfinite(value)
        self.value = np.where(self.finite, value, 0.0)
        if value.size and not self.finite.any():
            raise GradcheckError(f"{name}: no result is finite; choose other arguments")

    def require_repeatable(self) -> None:
        again = self._evaluate(self.point)
        for leaf in self.outputs.leaves:
            value = self.value[leaf.span]
            # Parallel sums may round differently from call to call.
            allowed = 0.1 * leaf.precision.tolerance * abs(value).max(initial=0.0)
            differs = ~(abs(again[leaf.span] - value) <= allowed)
            if differs.any():
                place = leaf.span.start + int(differs.argmax())
                raise GradcheckError(
                    f"{self.name}: two calls with the same arguments gave {self.value[place]:.9g} "
                    f"and {again[place]:.9g} for {leaf.element(place)}; finite differences need a "
                    "repeatable function, so seed its random draws inside it or switch them off"
                )

    def _evaluate(self, point: Values) -> Values:
        results = self.autodiff.call(self.function, self.inputs.make(point))
        return np.where(self.finite, self.outputs.read(results), 0.0)

    def moved(self, direction: Vector, step: float) -> Values:
        """The results a step away; NaN where the function refuses that point."""
        point = self.point.copy()
        point[direction.span] += step * direction.weights
        try:
            return self._evaluate(point)
        except Exception:
            return np.full(self.outputs.size, np.nan)

    def nearby(self, direction: Vector, random: np.random.Generator) -> Problem:
        """The same function, with the elements that `direction` covers moved a little."""
        point = self.point.copy()
        part = point[direction.span]
        scales = np.where(
            part == 0, direction.weights, np.minimum(abs(part), abs(direction.weights))
        )
        part += scales * random.uniform(-1, 1, len(part)) * direction.leaf.precision.usual_step
        other = copy.copy(self)
        other.point = self.inputs.read(self.inputs.make(point))
        other.value = other.moved(direction, 0.0)
        return other

    def jvp(self, direction: Vector) -> Values:
        tangents = self.inputs.make(direction.dense(self.inputs.size))
        with self._explained("forward", "reverse"):
            results = self.autodiff.jvp(self.function, self.inputs.make(self.point), tangents)
            return np.where(self.finite, self.outputs.read(results), 0.0)

    def vjp(self, cotangent: Values) -> Values:
        cotangents = self.outputs.make(np.where(self.finite, cotangent, 0.0))
        with self._explained("reverse", "forward"):
            results = self.autodiff.vjp(self.function, self.inputs.make(self.point), cotangents)
            return np.where(np.isfinite(self.point), self.inputs.read(results), 0.0)

    @contextlib.contextmanager
    def _explained(self, mode: str, other: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            error.add_note(f'Raised in {mode} mode by {self.name}; modes=("{other}",) skips it.')
            raise

    def derivative(self, mode: str, random: np.random.Generator) -> Problem:
        """The JVP or VJP, as a function of the inputs and of a random seed."""
        outer, inner = self.autodiff.nested(mode)
        if mode == "forward":
            seeded, given = self.inputs, self.outputs
            seed_name, result_name = "the tangent of ", "the tangent of "
        else:
            seeded, given = self.outputs, self.inputs
            seed_name, result_name = "the cotangent of ", "the gradient of "
        take = inner.jvp if mode == "forward" else inner.vjp
        count = len(self.inputs.leaves)

        def function(*arrays: Array) -> list[Array]:
            results = take(self.function, arrays[:count], arrays[count:])
            return [
                inner.make(np.zeros(leaf.shape), leaf.like) if result is None else result
                for leaf, result in zip(given.leaves, results, strict=True)
            ]

        paths = [leaf.path for leaf in self.inputs.leaves]
        paths += [seed_name + leaf.path for leaf in seeded.leaves]
        arrays = self.inputs.make(self.point) + seeded.make(random.normal(size=seeded.size))
        return Problem(
            f"{self.name} at order 2, over {mode} mode",
            outer,
            function,
            Layout(outer, paths, arrays),
            lambda: [result_name + leaf.path for leaf in given.leaves],
        )

"""Takes a scalar loss's gradient in the forward program, where XLA need not write residuals out.

It guesses the cotangent from earlier calls, and uses the gradient only if the guess was exact.
Scaling would be wrong for a rule that clips, and where a zero, an infinity or an underflow arises.
Any other derivative computes the residuals again, so the body must have no effects.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.extend.core
import numpy as np

from ...._protocol import Array, Derivatives
from ..arrays import is_inexact
from .inline import inline

Forward = Callable[..., tuple[list[Array], list[Array], Any]]
"""From a call's leaves to its outputs, the residuals that it makes, and its pass."""

# With fewer, two programs cost about what one does, and a third is not worth compiling.
_MANY_RESIDUALS = 16
# The steps in a row that must have gone the same way.
_STEPS = 2
# These run code that may keep state, though JAX knows of no effect.
_FOREIGN = ("callback", "crossgrad", "ffi_call", "call_tf")


def may_pay(outputs: list[Array], residuals: list[Array]) -> bool:
    if len(residuals) < _MANY_RESIDUALS:
        return False
    losses = (y for y in outputs if not (y.shape or isinstance(y, jax.core.Tracer)))
    # On a GPU, the host would have to wait to read the cotangent.
    return any(is_inexact(y) and {d.platform for d in y.devices()} == {"cpu"} for y in losses)


class _Seed(NamedTuple):
    """The only cotangent of a backward pass."""

    output: int
    dtype: Any
    bits: bytes

    @staticmethod
    def of(cotangents: Derivatives) -> _Seed | None:
        (output, seed), *others = ((n, c) for n, c in enumerate(cotangents) if c is not None)
        if others or seed.shape or isinstance(seed, jax.core.Tracer):
            return None
        return _Seed(output, seed.dtype, np.asarray(seed).tobytes())


class _Habit:
    """Whether each call has been followed by a VJP of one same seed. Races cost only time.

    A step is some calls, and then their derivatives.
    """

    def __init__(self) -> None:
        self._seed: _Seed | None = None
        self._steps = self._calls = self._passes = self._expected = 0

    def guess(self) -> _Seed | None:
        """Notes a call, and gives the seed that it will probably get."""
        if self._passes:
            self._steps = self._steps + 1 if self._passes == self._calls else 0
            self._expected, self._calls, self._passes = self._calls, 0, 0
        self._calls += 1
        return self._seed if self._steps >= _STEPS and self._calls <= self._expected else None

    def note(self, seed: _Seed | None) -> None:
        self._passes += 1
        if seed is None or seed != self._seed:
            self._seed, self._steps = seed, 0


class Ahead:
    """Stands in for `split`, which is `trace` compiled with these leaves static."""

    def __init__(self, split: Forward, trace: Forward, static: set[int]) -> None:
        self._split, self._habit = split, _Habit()
        self._whole: Forward | None = jax.jit(
            functools.partial(_both_passes, trace),
            static_argnums=[0, *(2 + place for place in sorted(static))],
        )

    def __call__(self, *leaves: Any) -> tuple[list[Array], list[Array], Any]:
        if (whole := self._whole) is None or jax.config.jax_disable_jit:
            return self._split(*leaves)
        if (seed := self._habit.guess()) is not None:
            try:
                value = np.frombuffer(seed.bits, seed.dtype).reshape(())
                outputs, gradients, taken = whole(seed.output, value, *leaves)
                return outputs, gradients, _Watched(taken, self._habit, seed)
            except Exception:  # If the body itself is at fault, the split run raises that again.
                self._whole = None
        outputs, residuals, found = self._split(*leaves)
        return outputs, residuals, _Watched(found, self._habit, None)


class _Watched:
    """One call's pass. If it `guessed` a seed, `found` is a `_Taken`."""

    def __init__(self, found: Any, habit: _Habit, guessed: _Seed | None) -> None:
        self.result, self.reused = found.result, found.reused
        self._found, self._habit, self._guessed = found, habit, guessed

    def vjp(self, residuals: list[Array], seeds: Derivatives) -> Derivatives:
        self._habit.note(seed := _Seed.of(seeds))
        if seed is not None and seed == self._guessed:
            return residuals[: self._found.count]
        gradients: Derivatives = self._found.vjp(residuals, seeds)
        return gradients

    def jvp(self, residuals: list[Array], seeds: Derivatives) -> Derivatives:
        self._habit.note(None)
        tangents: Derivatives = self._found.jvp(residuals, seeds)
        return tangents


class _Taken:
    """A pass whose residuals are `count` gradients, and then all the leaves that were traced."""

    def __init__(self, found: Any, forward: Any, reused: list[int], count: int) -> None:
        self.result, self.reused, self.count = found.result, reused, count
        # The jaxpr is the very function that ran, whatever becomes of the body's closure.
        self._found, self._forward = found, jax.jit(jax.extend.core.jaxpr_as_fun(forward))

    def _residuals(self, kept: list[Array]) -> list[Array]:
        made: list[Array] = self._forward(*kept[self.count :])
        leaves = dict(zip(self.reused, kept[self.count :], strict=True))
        return [*made, *(leaves[place] for place in self._found.reused)]

    def vjp(self, kept: list[Array], seeds: Derivatives) -> Any:
        return self._found.vjp(self._residuals(kept), seeds)

    def jvp(self, kept: list[Array], seeds: Derivatives) -> Any:
        return self._found.jvp(self._residuals(kept), seeds)


jax.tree_util.register_pytree_node(_Taken, lambda taken: ((), taken), lambda taken, _: taken)


def _both_passes(trace: Forward, output: int, seed: Array, *leaves: Any) -> Any:
    places = [n for n, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)]
    traced = [leaves[place] for place in places]

    def forward(*values: Array) -> Any:
        return trace(*(dict(enumerate(leaves)) | dict(zip(places, values, strict=True))).values())

    first, shapes = _pure(forward, traced)
    outputs, made, found = _evaluate(first, shapes, traced)
    seeds = [seed if n == output else None for n in range(len(outputs))]
    arguments = [[*made, *(leaves[place] for place in found.reused)], seeds]
    gradients = _evaluate(*_pure(found.vjp, arguments), arguments)
    again = jax.make_jaxpr(lambda *values: _evaluate(first, shapes, values)[1])(*traced)
    return inline(outputs), gradients, _Taken(found, again, places, len(gradients))


def _pure(fn: Callable[..., Any], arguments: Sequence[Any]) -> tuple[Any, Any]:
    """The jaxpr of `fn`, and the shapes of its result."""
    closed, shapes = jax.make_jaxpr(fn, return_shape=True)(*arguments)
    if closed.effects or _runs_foreign_code(closed.jaxpr, set()):
        raise NotImplementedError("it may be run neither early nor twice")
    return closed, shapes


def _evaluate(closed: Any, shapes: Any, arguments: Sequence[Any]) -> Any:
    results = jax.extend.core.jaxpr_as_fun(closed)(*jax.tree.leaves(arguments))
    return jax.tree.structure(shapes).unflatten(results)


def _runs_foreign_code(jaxpr: Any, seen: set[int]) -> bool:
    if id(jaxpr) in seen:
        return False
    seen.add(id(jaxpr))
    names = {equation.primitive.name for equation in jaxpr.eqns} - {"crossgrad_inline"}
    return any(word in name for name in names for word in _FOREIGN) or any(
        _runs_foreign_code(inner, seen) for inner in jax.extend.core.subjaxprs(jaxpr)
    )

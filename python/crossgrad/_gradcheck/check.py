"""Turns a function on trees into flat problems, and checks each."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .._core import Framework, Tree, framework_of
from .._protocol import Array, Autodiff
from .._runtime.frozen import frozen
from .._runtime.registry import overrides
from .compare import Comparison
from .default import TargetAutodiff
from .layout import Layout
from .problem import Problem
from .report import Report

USELESS_RESOLUTION = 0.5


def check(
    fn: Callable[..., Any], args: tuple[Any, ...], order: int, modes: tuple[str, ...]
) -> Report:
    name = getattr(fn, "__name__", type(fn).__name__)
    random = np.random.default_rng(0)
    # Steps may leave the function's domain, which shows as NaN.
    with np.errstate(all="ignore"), _captured_weights_frozen():
        function = _FlatFunction(f"gradcheck({name})", fn, args)
        problem = function.problem()
        problem.require_repeatable()
        first = Comparison(problem, modes, random)
        first.run()
        count = first.count
        for mode in modes if order == 2 else ():
            second = Comparison(problem.derivative(mode, random), modes, random)
            second.run()
            count += second.count

    if min(first.resolution.values(), default=0.0) > USELESS_RESOLUTION:
        warnings.warn(
            f"gradcheck({name}) proved little: rounding, kinks or the edge of the function's "
            "domain hide every derivative. Use a wider dtype, or other arguments.",
            RuntimeWarning,
            stacklevel=3,
        )
    return Report(name, function.framework, order, modes, count, first.resolution)


@contextlib.contextmanager
def _captured_weights_frozen() -> Iterator[None]:
    token = frozen.set(True)
    try:
        yield
    finally:
        frozen.reset(token)


class _FlatFunction:
    """`fn`, from the differentiable arrays of its arguments to those of its result."""

    def __init__(self, name: str, fn: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self.name, self.fn = name, fn
        self.tree, self.arrays = Tree.flatten(args)
        self.paths = self.tree.paths("args")
        self.framework, self.autodiff = self._choose_framework()
        self.varied = self._differentiable(self.arrays)
        self.result_paths: list[str] = []

    def _choose_framework(self) -> tuple[str, Autodiff]:
        # Arrays that only a target differentiates stay fixed beside those that an autodiff does.
        found = self._candidates(_own_autodiff) or self._candidates(_target_autodiff)
        if not found:
            raise TypeError(
                f"{self.name}: no argument can have a derivative; pass a floating-point array of "
                "a framework that differentiates, such as torch, JAX, TensorFlow or Dr.Jit (one of "
                "its differentiable types)"
            )
        if len(found) > 1:
            examples = " and ".join(f"{path} is from {name}" for name, (path, _) in found.items())
            raise TypeError(
                f"{self.name}: {examples}; pass one framework's floating-point arrays, and close "
                "over the others"
            )
        ((framework, (_, autodiff)),) = found.items()
        return framework, autodiff

    def _candidates(
        self, autodiff_of: Callable[[Framework], Autodiff | None]
    ) -> dict[str, tuple[str, Autodiff]]:
        """By framework: the first argument that can have a derivative, and what would take it."""
        found: dict[str, tuple[str, Autodiff]] = {}
        for path, array in zip(self.paths, self.arrays, strict=True):
            framework = framework_of(array)
            autodiff = None if framework is None else autodiff_of(framework)
            if autodiff is not None and autodiff.dtype(array) is not None:
                found.setdefault(_framework_name(array), (path, autodiff))
        return found

    def _differentiable(self, arrays: list[Array]) -> list[int]:
        return [
            position
            for position, array in enumerate(arrays)
            if _framework_name(array) == self.framework and self.autodiff.dtype(array) is not None
        ]

    def __call__(self, *inputs: Array) -> list[Array]:
        given = dict(zip(self.varied, inputs, strict=True))
        arrays = [given.get(position, array) for position, array in enumerate(self.arrays)]
        arrays = [
            self.autodiff.copy(array) if _framework_name(array) == self.framework else array
            for array in arrays
        ]
        tree, results = Tree.flatten(self.fn(*self.tree.build(arrays)))
        kept = self._differentiable(results)
        if not self.result_paths:
            paths = tree.paths("out")
            self.result_paths = [paths[position] for position in kept]
        return [results[position] for position in kept]

    def problem(self) -> Problem:
        paths = [self.paths[position] for position in self.varied]
        inputs = Layout(self.autodiff, paths, [self.arrays[position] for position in self.varied])
        problem = Problem(self.name, self.autodiff, self, inputs, lambda: self.result_paths)
        if not problem.outputs.leaves:
            raise TypeError(
                f"{self.name}: the result holds no floating-point array of {self.framework}, so it "
                "has no derivative to check"
            )
        return problem


def _framework_name(array: Array) -> str:
    framework = framework_of(array)
    return "" if framework is None else framework.adapter.name


def _own_autodiff(framework: Framework) -> Autodiff | None:
    return framework.adapter.autodiff


def _target_autodiff(framework: Framework) -> Autodiff | None:
    return TargetAutodiff(framework) if overrides(framework.adapter.target, "linearize") else None

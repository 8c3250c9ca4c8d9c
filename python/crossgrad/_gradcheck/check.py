"""Turns a function on trees into flat problems, and checks each."""

from __future__ import annotations

import contextlib
import importlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .._core import Tree, framework_of
from .._protocol import Array
from .._protocol.driver import Driver
from .._runtime.frozen import frozen
from .compare import Comparison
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
        self.framework, self.driver = self._choose_framework()
        self.varied = self._differentiable(self.arrays)
        self.result_paths: list[str] = []

    def _choose_framework(self) -> tuple[str, Driver]:
        found: dict[str, tuple[str, Driver]] = {}
        for path, array in zip(self.paths, self.arrays, strict=True):
            framework = _framework_name(array)
            driver = _driver(framework)
            if driver is not None and driver.dtype(array) is not None:
                found.setdefault(framework, (path, driver))
        if not found:
            raise TypeError(
                f"{self.name}: no argument can have a derivative; pass a floating-point array of "
                "torch, JAX, TensorFlow or Dr.Jit (one of its differentiable types)"
            )
        if len(found) > 1:
            examples = " and ".join(f"{path} is from {name}" for name, (path, _) in found.items())
            raise TypeError(
                f"{self.name}: {examples}; pass one framework's floating-point arrays, and close "
                "over the others"
            )
        ((framework, (_, driver)),) = found.items()
        return framework, driver

    def _differentiable(self, arrays: list[Array]) -> list[int]:
        return [
            position
            for position, array in enumerate(arrays)
            if _framework_name(array) == self.framework and self.driver.dtype(array) is not None
        ]

    def __call__(self, *inputs: Array) -> list[Array]:
        given = dict(zip(self.varied, inputs, strict=True))
        arrays = [given.get(position, array) for position, array in enumerate(self.arrays)]
        arrays = [
            self.driver.copy(array) if _framework_name(array) == self.framework else array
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
        inputs = Layout(self.driver, paths, [self.arrays[position] for position in self.varied])
        problem = Problem(self.name, self.driver, self, inputs, lambda: self.result_paths)
        if not problem.outputs.leaves:
            raise TypeError(
                f"{self.name}: the result holds no floating-point array of {self.framework}, so it "
                "has no derivative to check"
            )
        return problem


def _framework_name(array: Array) -> str:
    framework = framework_of(array)
    return "" if framework is None else framework.adapter.name


def _driver(framework: str) -> Driver | None:
    """The driver of a built-in adapter whose framework can differentiate."""
    module = f"crossgrad._adapters.{framework}.checking"
    try:
        driver: Driver = importlib.import_module(module).DRIVER
    except ModuleNotFoundError as error:
        if not module.startswith(str(error.name)):
            raise
        return None
    return driver

"""Derivatives for a framework whose adapter has a target, but no `Autodiff`."""

from __future__ import annotations

from collections.abc import Sequence

from .. import _core
from .._protocol import Array, Autodiff, Derivatives, FlatFunction, Values
from .._runtime import registry


class TargetAutodiff(Autodiff):
    """Runs the function as a body that its own framework calls, on copies of the arguments."""

    def __init__(self, framework: _core.Framework) -> None:
        self.framework, self.host = framework, registry.resolve("numpy", "target")

    def dtype(self, array: Array) -> str | None:
        spec, _ = _core.describe(array)
        return spec.dtype if spec.inexact else None

    def read(self, array: Array) -> Values:
        values: Values = _core.convert(array, self.host, True)
        return values

    def make(self, values: Values, like: Array) -> Array:
        if _core.describe(like)[1] is not None:
            raise self._lacking("arrays on a GPU", "pass arrays on the host")
        array = _core.convert(values.astype(self.read(like).dtype), self.framework, True)
        return self.framework.adapter.arrays.as_type(array, type(like))

    def copy(self, array: Array) -> Array:
        # The arrays that vary are copied on their way into the body.
        is_shared = self.framework.mutable and self.dtype(array) is None
        return self.framework.adapter.target.clone(array) if is_shared else array

    def call(self, fn: FlatFunction, inputs: Sequence[Array]) -> Sequence[Array]:
        return self._run(fn, inputs, False)[0]

    def jvp(
        self, fn: FlatFunction, inputs: Sequence[Array], tangents: Sequence[Array]
    ) -> Derivatives:
        outputs, node = self._run(fn, inputs, True)
        return [None] * len(outputs) if node is None else node.jvp(tangents)

    def vjp(
        self, fn: FlatFunction, inputs: Sequence[Array], cotangents: Sequence[Array]
    ) -> Derivatives:
        _, node = self._run(fn, inputs, True)
        return [None] * len(inputs) if node is None else node.vjp(cotangents)

    def nested(self, mode: str) -> tuple[Autodiff, Autodiff]:
        raise self._lacking("order=2", "use order=1")

    def _run(
        self, fn: FlatFunction, inputs: Sequence[Array], is_tracked: bool
    ) -> tuple[list[Array], _core.Node | None]:
        own = self.framework
        function = _core.Function(fn, "gradcheck", own, own, own.adapter.target, None, True)
        op, arrays = function.prepare(tuple(inputs), {})
        return op.run(arrays, [is_tracked] * len(arrays))

    def _lacking(self, what: str, remedy: str) -> NotImplementedError:
        return NotImplementedError(
            f"gradcheck: the {self.framework.adapter.name} adapter has no crossgrad.Autodiff, "
            f"which is needed for {what}; {remedy}, or call the function from another framework"
        )

"""What `gradcheck` asks of a framework. An adapter's `checking.py` defines `DRIVER`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from numpy.typing import NDArray

from . import Array, FlatFunction

Values: TypeAlias = NDArray[Any]


class Driver:
    """Differentiates flat functions as the framework's users do, with no help from the runtime.

    A VJP is the adjoint under `Re <a, b>`, and `None` is a zero derivative.
    """

    def dtype(self, array: Array) -> str | None:
        """The dtype's name, or `None` if the array can have no derivative."""
        raise NotImplementedError

    def read(self, array: Array) -> Values:
        """The array's values on the host."""
        raise NotImplementedError

    def make(self, values: Values, like: Array) -> Array:
        """A new array of `values`, rounded to the dtype of `like` and placed on its device."""
        raise NotImplementedError

    def copy(self, array: Array) -> Array:
        """The array, safe from a function that writes to its arguments."""
        return array

    def call(self, fn: FlatFunction, inputs: Sequence[Array]) -> Sequence[Array]:
        return fn(*inputs)

    def jvp(
        self, fn: FlatFunction, inputs: Sequence[Array], tangents: Sequence[Array]
    ) -> Sequence[Array | None]:
        raise NotImplementedError

    def vjp(
        self, fn: FlatFunction, inputs: Sequence[Array], cotangents: Sequence[Array]
    ) -> Sequence[Array | None]:
        raise NotImplementedError

    def nested(self, mode: str) -> tuple[Driver, Driver]:
        """An outer driver, and an inner one whose `mode` derivatives the outer differentiates."""
        return self, self

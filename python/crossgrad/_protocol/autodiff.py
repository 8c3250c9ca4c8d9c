"""The part of an adapter that `gradcheck` uses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from .flat import Array, Derivatives, FlatFunction

if TYPE_CHECKING:
    from numpy.typing import NDArray

Values: TypeAlias = "NDArray[Any]"


class Autodiff:
    """Differentiates flat functions as the framework's users do, for `gradcheck`.

    An adapter whose target defines `linearize` needs one only for `order=2`, for arrays on a GPU,
    or to have the derivatives taken with no help from crossgrad. A subclass defines `dtype`,
    `read`, `make`, and `jvp`, `vjp` or both. Their `fn` takes arrays and returns a list of arrays.
    A VJP is the adjoint under `Re <a, b>`, and `None` is a zero derivative.

    Examples:
        >>> import crossgrad as cg, jax, jax.numpy as jnp, numpy as np
        >>> class Reverse(cg.Autodiff):
        ...     def dtype(self, array):
        ...         return array.dtype.name if array.dtype.kind == "f" else None
        ...     def read(self, array):
        ...         return np.asarray(array)
        ...     def make(self, values, like):
        ...         return jnp.asarray(values, like.dtype)
        ...     def vjp(self, fn, inputs, cotangents):
        ...         return jax.vjp(fn, *inputs)[1](list(cotangents))
        >>> Reverse().vjp(lambda x: [x * x], [jnp.array(3.0)], [jnp.array(2.0)])
        (Array(12., dtype=float32...),)
    """

    def dtype(self, array: Array) -> str | None:
        """The dtype's name, or `None` if the array can have no derivative."""
        raise NotImplementedError

    def read(self, array: Array) -> Values:
        """The array's values, as a NumPy array."""
        raise NotImplementedError

    def make(self, values: Values, like: Array) -> Array:
        """A new array of `values`, rounded to the dtype of `like` and placed on its device."""
        raise NotImplementedError

    def copy(self, array: Array) -> Array:
        """The array, safe from a function that writes to its arguments. It is differentiable."""
        return array

    def call(self, fn: FlatFunction, inputs: Sequence[Array]) -> Sequence[Array]:
        """`fn(*inputs)`, of which no derivative is wanted."""
        return fn(*inputs)

    def jvp(
        self, fn: FlatFunction, inputs: Sequence[Array], tangents: Sequence[Array]
    ) -> Derivatives:
        """One tangent per output of `fn(*inputs)`, from one per input."""
        raise NotImplementedError

    def vjp(
        self, fn: FlatFunction, inputs: Sequence[Array], cotangents: Sequence[Array]
    ) -> Derivatives:
        """One gradient per input, from one cotangent per output of `fn(*inputs)`."""
        raise NotImplementedError

    def nested(self, mode: str) -> tuple[Autodiff, Autodiff]:
        """For `order=2`: an outer autodiff, and an inner one whose derivatives it differentiates.

        `mode`, which is `"forward"` or `"reverse"`, is that of the inner derivative.
        """
        return self, self

"""What a target keeps of a run, to take its derivatives."""

from __future__ import annotations

from collections.abc import Sequence

from .flat import Array, Derivatives, FlatFunction, Mask


class Linearization:
    """One finished run of a body, from which derivatives are taken any number of times.

    `Target.linearize` returns it. A subclass sets `differentiable` and defines `vjp`, `jvp` or
    both, which may be called on any thread. They must not run the body again, write to a seed, or
    reuse the memory of an earlier answer. `None` among derivatives means zero, and a VJP is the
    adjoint under `Re <a, b>`, as in torch and TensorFlow.

    Examples:
        >>> import crossgrad as cg, jax, jax.numpy as jnp
        >>> class Pullback(cg.Linearization):
        ...     def __init__(self, body, inputs):
        ...         self.outputs, self.pullback = jax.vjp(body, *inputs)
        ...         self.differentiable = [True] * len(self.outputs)
        ...     def vjp(self, cotangents, wrt):
        ...         pairs = zip(cotangents, self.outputs)
        ...         return self.pullback([0 * y if seed is None else seed for seed, y in pairs])
        >>> Pullback(lambda x: [x * x], [jnp.array(3.0)]).vjp([jnp.array(2.0)], [True])
        (Array(12., dtype=float32...),)
    """

    differentiable: Mask
    """Per output: whether it may have a derivative. The runtime clears integer outputs."""

    shares_outputs = True
    """Whether a derivative may read the outputs' memory."""

    selective = True
    """Whether a VJP is spared anything by a smaller `wrt`, which some sources pay to find."""

    reaches_weights = False
    """Whether the body made a nested call, whose captured weights may collect gradients."""

    def vjp(self, cotangents: Derivatives, wrt: Mask) -> Derivatives:
        """One gradient per input, from one cotangent per output. Only `wrt` ones are read."""
        raise NotImplementedError

    def jvp(self, tangents: Derivatives) -> Derivatives:
        """One tangent per output, from one tangent per input."""
        raise NotImplementedError

    def calculus(self) -> Calculus | None:
        """The means to take higher derivatives, or `None` where the target has none."""
        return None

    def nbytes(self) -> int:
        """An estimate of the memory held beyond the inputs and outputs, for the residual budget."""
        return 0

    def is_downstream(self, array: Array) -> bool:
        """Whether an array that the run left behind depends on its tracked inputs."""
        return False

    def is_upstream(self, array: Array) -> bool | None:
        """Whether the outputs depend on an array that an earlier run tracks, if that is known."""
        return None

    def expect_last_vjp(self) -> None:
        """Says that one VJP is all that is left to come, so it may free residuals as it goes."""

    def expect_higher_order(self) -> None:
        """Says that the next VJP will be differentiated, so it may keep what that needs."""


class Calculus:
    """Derivatives of one run that the target can differentiate again.

    The runtime nests `vjp` and `jvp` around `function`, and calls the outermost with `primals`
    followed by fresh arrays for the seeds. Some outputs of `fn` may be constants. Without a
    calculus, a second derivative raises `NotImplementedError`.

    Examples:
        >>> import crossgrad as cg, jax, jax.numpy as jnp
        >>> class Nested(cg.Calculus):
        ...     def __init__(self, body, primals):
        ...         self.function, self.primals = body, primals
        ...     def vjp(self, fn, inputs, cotangents, wrt):
        ...         return list(jax.vjp(fn, *inputs)[1](list(cotangents)))
        >>> cube = Nested(lambda x: [x**3], [jnp.array(2.0)])
        >>> slope = lambda x: cube.vjp(cube.function, [x], [1.0], [True])
        >>> cube.vjp(slope, cube.primals, [1.0], [True])
        [Array(12., dtype=float32...)]
    """

    primals: Sequence[Array]
    """The run's inputs."""

    def function(self, *primals: Array) -> list[Array]:
        """The run's outputs, as a differentiable function of its inputs."""
        raise NotImplementedError

    def vjp(
        self,
        fn: FlatFunction,
        inputs: Sequence[Array],
        cotangents: Derivatives,
        wrt: Mask,
    ) -> Derivatives:
        """Like `Linearization.vjp`, for `fn(*inputs)`."""
        raise NotImplementedError

    def jvp(self, fn: FlatFunction, inputs: Sequence[Array], tangents: Derivatives) -> Derivatives:
        """Like `Linearization.jvp`, for `fn(*inputs)`."""
        raise NotImplementedError

"""The part of an adapter that runs a body."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Sequence, Set
from typing import Any, NamedTuple, TypeAlias

from .._core import Body, Spec
from .flat import Array, Derivatives, FlatFunction, Mask
from .fusion import FusionError, Tracer
from .linearization import Linearization
from .replay import Capturer

SymbolicShape: TypeAlias = tuple[int | str | None, ...]


class Symbolic(NamedTuple):
    """Arguments with unknown sizes. The body is known to accept the `hints`."""

    types: Sequence[tuple[tuple[int | str, ...], str]]
    hints: dict[str, int]
    device: int | None


class Target:
    """Runs and differentiates a body.

    `body(*inputs)` runs the user's function on flat arrays and returns its flat outputs, and
    `body.name` is for messages. A subclass defines `linearize`; without it, only hand-written rules
    differentiate the framework's bodies. If the profile says that arrays are mutable, it defines
    `clone` too. The other methods have defaults, and make calls quicker or second runs exact.

    Examples:
        >>> import crossgrad as cg, jax, jax.numpy as jnp
        >>> class Pushforward(cg.Linearization):
        ...     def __init__(self, push, count):
        ...         self.push, self.differentiable = push, [True] * count
        ...     def jvp(self, tangents):
        ...         return self.push(*tangents)
        >>> class Forward(cg.Target):
        ...     def linearize(self, body, inputs, active, collect):
        ...         outputs, push = jax.linearize(body, *inputs)
        ...         return outputs, Pushforward(push, len(outputs))
        >>> _, run = Forward().linearize(lambda x: [x * x], [jnp.array(3.0)], [True], False)
        >>> run.jvp([jnp.array(1.0)])
        [Array(6., dtype=float32...)]
    """

    captures = False
    """Whether a body can close over weights that collect gradients of their own."""

    def call(self, body: Body, inputs: list[Array]) -> list[Array]:
        """Runs the body, and records nothing."""
        return body(*inputs)

    def linearize(
        self, body: Body, inputs: list[Array], active: Mask, collect: bool
    ) -> tuple[list[Array], Linearization]:
        """Runs the body once, ready for derivatives with respect to the `active` inputs.

        With `collect`, weights that the body closes over gather their gradients in each VJP.
        Without it they are constants.
        """
        raise NotImplementedError

    def vectorize(self, fn: FlatFunction, mapped: Mask, body: Body) -> FlatFunction | None:
        """`fn` over the first axis of its `mapped` inputs, or `None` to have it looped.

        `fn` is `body`, or a derivative of it. If the first call raises, the runtime loops.
        """
        return None

    def prefers_loop(self, fn: FlatFunction, mapped: Mask, body: Body, inputs: list[Array]) -> bool:
        """Whether this batch is too small to repay `vectorize`."""
        return False

    def infer(self, body: Body, specs: Sequence[Spec]) -> Sequence[Spec] | None:
        """The outputs' specs, from tracing `body`; or `None` to have it run on made-up data.

        To answer, it must call `body`, whose run also shows the nesting of the result.
        """
        return None

    def infer_call(
        self,
        body: Body,
        specs: Sequence[Spec],
        device: int | None,
        known: Derivatives,
        active: Mask,
    ) -> Sequence[Spec] | None:
        """`infer`, for a target that can use more than the specs. Define one of the two.

        `known` has the inputs whose values are known, and `active` marks those that will be
        tracked. `device` is a CUDA ordinal, or `None` for the host.
        """
        return self.infer(body, specs)

    def infer_symbolic(self, body: Body, inputs: Symbolic) -> Sequence[SymbolicShape] | None:
        """The outputs' shapes in terms of the inputs' unknown sizes. It may raise.

        `inputs.types` has each input's shape and dtype, with a name for each unknown size.
        `inputs.hints` maps those names to sizes that the body accepts, and `inputs.device` is as
        for `infer_call`. A size in the answer is an integer, integer arithmetic on the names such
        as `"min(n, 512) // 2"`, or `None` if the target cannot tell. Without an answer, the
        runtime infers the shapes at several sizes.
        """
        return None

    def run_trial(self, body: Body, inputs: list[Array], active: Mask) -> list[Array]:
        """Runs the body on made-up data, in the modes of a call that tracks the `active` inputs."""
        return self.call(body, inputs)

    def holds_state(self, cls: type) -> bool:
        """Whether this class of the framework holds a user's state, as a module does."""
        return False

    def save_state(self, value: Any) -> Callable[[], object] | None:
        """A function that undoes changes to an array or a generator, and says if there were any."""
        return None

    def memory_id(self, array: Array) -> Hashable:
        """What all views of an array's memory have in common."""
        return id(array)

    def is_trainable(self, array: Array) -> bool:
        """Whether an array that a body closes over is a weight that expects a gradient."""
        return False

    def keep_output(self, output: Array) -> Array:
        """An immutable framework's output as it is now, though the body may go on to change it."""
        return self.protect(output)

    def cached_apart(self, key: Hashable) -> contextlib.AbstractContextManager[object] | None:
        """A block whose traces are cached apart from those of any other key, if there is a way."""
        return None

    def outlives_trace(self, array: Array) -> bool:
        """Whether a trace that made this array goes on using it, as TF's do their variables."""
        return False

    def reads_on_one_stream(self, function: Callable[..., Any]) -> bool:
        """Whether only work on `Arrays.stream` reads the body's inputs. `load` then gets no stream.

        Asked only of a framework that hides its streams.
        """
        return False

    def capturer(self) -> type[Capturer]:
        """Its part in `route="replay"`. A `FusionError` says why it has none."""
        raise FusionError("only torch, CuPy and Warp bodies can be captured")

    def settings(self) -> object:
        """The thread's settings that a later pass must see too, as a comparable value."""
        return None

    def ambient_settings(self) -> object:
        """`settings`, while a block that does not belong to the program has changed them."""
        return None

    def under(self, settings: Any) -> contextlib.AbstractContextManager[object]:
        """Applies a result of `settings` for the length of a block."""
        return contextlib.nullcontext()

    def random_state(self) -> object:
        """The state of the framework's global generators, as a comparable value."""
        return None

    def set_random_state(self, state: Any) -> None:
        """Restores a result of `random_state`."""

    def journal(self, commit: bool = False) -> contextlib.AbstractContextManager[object]:
        """A block at whose end the thread's in-place writes to older arrays are undone.

        With `commit`, they are undone only if the block raises.
        """
        return contextlib.nullcontext()

    # The rest is asked only where the profile says that arrays are mutable.

    def clone(self, array: Array) -> Array:
        """A differentiable copy, which the body may write to."""
        raise NotImplementedError

    def protect(self, array: Array) -> Array:
        """A view of a shared array that refuses writes, where the framework has such views."""
        return array

    def version(self, array: Array) -> object:
        """A value that changes when the array is written to, where the framework keeps one."""
        return None

    def differs(self, clone: Array, original: Array) -> bool:
        """Whether the body changed the contents of a result of `clone`.

        A body that does not write shares the caller's memory from its second call on. Answer
        `True` unless `version` or `protect` would show a write in such a call.
        """
        return True

    def uncounted_writers(self) -> Set[str]:
        """Names in a body's code, or of types in its reach, that can write past `version`.

        A name that ends in `=` counts only in a function that also writes to something in place.
        """
        return frozenset()

    def restore(self, array: Array, contents: Array) -> None:
        """Undoes a write to a shared argument, from an earlier result of `clone`."""
        array[...] = contents

    def views_retained(self, output: Array) -> bool:
        """Whether an output is a view of an array that lives on, as a model's weights do."""
        return False

    def refused_write(self, error: BaseException) -> bool:
        """Whether `error` is the framework refusing a write to a shared argument."""
        return False

    def _is_compiled(self, function: Callable[..., Any]) -> bool:
        """Whether XLA compiles this body anyway, so that `route="auto"` may fuse it."""
        return False

    def _tracer(self, device: int | None) -> Tracer:
        """Its part in the fused route."""
        raise NotImplementedError

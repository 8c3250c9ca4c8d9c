"""What the runtime asks of a framework.

An adapter has three parts. `Arrays` moves the framework's arrays in and out, `Target` runs and
differentiates a body, and `Source` hooks a call into the framework's own autodiff.

Everything here is flat: lists of arrays, and masks with one flag per array. `None` in a list of
derivatives means zero. A VJP is the adjoint under `Re <a, b>`, which is torch's and TF's
convention for complex numbers.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Sequence, Set
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from .._core import Body, Buffer, Op, Profile, Spec
    from .._runtime.sizes.expression import Dimension, Symbolic

Array: TypeAlias = Any
Mask: TypeAlias = Sequence[bool]
Derivatives: TypeAlias = Sequence[Array | None]
FlatFunction: TypeAlias = Callable[..., list[Array]]
Container: TypeAlias = tuple[Sequence[Any], Callable[[list[Any]], Any]]


class Arrays:
    """Recognises, exports and imports one framework's arrays."""

    profile: Profile
    """The memory that the framework can take."""

    exchange_table: object = None
    """A DLPack C exchange table. With one, the runtime imports without calling `load`."""

    export_quickly: Callable[[Array], object] | None = None
    """A quicker `export` for ordinary arrays, tried first. It may raise."""

    overwrites_donated = False
    """Whether it may overwrite GPU memory that it shares, though its arrays are immutable."""

    def owns(self, cls: type) -> bool:
        """Whether instances of `cls` are this framework's arrays. Asked once per type."""
        raise NotImplementedError

    def export(self, array: Array, stream: int | None) -> object:
        """A DLPack capsule, or an object that offers DLPack, for the array's plain values.

        `stream` is the CUDA stream to make them ready on, given only to a framework that hides its
        own. An array that cannot cross raises `TypeError`; the runtime adds the names of the
        function and the leaf.
        """
        return array

    def load(self, buffer: Buffer, stream: int | None) -> Array:
        """An array over `buffer`, which fits the profile. It is ready on `stream`."""
        raise NotImplementedError

    def device(self, array: Array) -> int | None:
        """The array's CUDA ordinal, or `None`. Asked of a framework that orders its own work."""
        return None

    def stream(self, device: int) -> object:
        """The CUDA stream on which this thread's work for `device` runs. 1 is the legacy one.

        It is a raw handle, or a stream object, which the runtime keeps while it uses the handle.
        """
        return 1

    def on_stream(
        self, device: int, stream: int, capturing: bool
    ) -> contextlib.AbstractContextManager[object] | None:
        """A block in which the framework works on this device and stream.

        `None` if it does already, or cannot. With `capturing`, the stream records a CUDA graph.
        """
        return None

    def explain(self, error: BaseException, out_of_memory: bool) -> str | None:
        """A note for an error from the GPU, if the framework may have caused it."""
        return None

    def split(self, value: object) -> Container | None:
        """The children of a container registered with the framework, and how to rebuild it."""
        return None

    def sweep(self) -> None:
        """Lets go of any imported memory that the framework or its adapter releases lazily."""

    def disabled_64_bit(self) -> str | None:
        """The name of the setting that keeps 64-bit types off, while it does."""
        return None

    def adjoint(self, derivative: Array) -> Array:
        """Converts a cotangent between the framework's convention and the runtime's."""
        return derivative

    def as_type(self, array: Array, cls: type) -> Array:
        """A result of `load` as the derivative of a `cls`, where that is another kind of array."""
        return array

    def stack(self, rows: Sequence[Array]) -> Array:
        """Joins arrays along a new first axis, differentiably."""
        raise NotImplementedError

    def unstack(self, array: Array) -> Sequence[Array]:
        """Splits an array along its first axis, differentiably."""
        return [array[row] for row in range(array.shape[0])]


class Linearization:
    """One finished run of a body, from which derivatives are taken any number of times."""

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
        """An estimate of the memory held beyond the inputs and outputs."""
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
    followed by fresh arrays for the seeds. Some outputs of `fn` may be constants.
    """

    primals: Sequence[Array]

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


class Target:
    """Runs and differentiates a body. `body(*inputs)` returns its flat outputs."""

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
        """The outputs' specs, from tracing `body`; or `None` to have it run on made-up data."""
        return None

    def _infer(
        self,
        body: Body,
        specs: Sequence[Spec],
        device: int | None,
        known: Derivatives,
        active: Mask,
    ) -> Sequence[Spec] | None:
        """`infer`, given the inputs whose values are known and those that will be tracked."""
        return self.infer(body, specs)

    def _infer_symbolic(self, body: Body, inputs: Symbolic) -> list[tuple[Dimension, ...]] | None:
        """The outputs' shapes in terms of the inputs' unknown sizes. It may raise."""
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
        """Whether the body changed the contents of a result of `clone`."""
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


class Source:
    """Makes a wrapped call part of the framework's own autodiff."""

    collects_captured = False
    """Whether its backward passes give gradients to the weights that a body closes over."""

    def bind(self, op: Op, arrays: list[Array]) -> Sequence[Array]:
        """Runs `op` on the caller's arrays, and returns its flat results."""
        return op.run(arrays)[0]

    def is_differentiating(self, array: Array) -> bool:
        """Whether the framework follows `array` for a derivative, other than as an idle weight."""
        return False

    def is_lost_abroad(self, array: Array) -> bool:
        """Whether `array` is tracked, and other frameworks would read it without complaint."""
        return False

    def records_captured(self) -> bool:
        """Whether a weight that a nested body of this framework closes over needs its gradient."""
        return False

    def may_borrow(self) -> bool:
        """Whether a call made now may be given arrays that belong to an enclosing run."""
        return True

    def known_value(self, array: Array) -> Array | None:
        """An argument's value, if that is known while the caller is traced."""
        return None

    def callback(self) -> contextlib.AbstractContextManager[object] | None:
        """A block in which the framework's XLA programs run a body, if they need one."""
        return None


@dataclasses.dataclass(frozen=True)
class Adapter:
    """A framework: its name, the top-level modules that define its types, and its three parts.

    Without `target`, its bodies are differentiated by hand-written rules alone.
    """

    name: str
    modules: tuple[str, ...]
    arrays: Arrays
    target: Target = dataclasses.field(default_factory=Target)
    source: Source = dataclasses.field(default_factory=Source)

"""What the fused route asks of a target, a source and the rules between them.

These parts are not public yet, and only built-in adapters have them.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self, TypeAlias

from .._core import Body, Recipe, Spec
from .flat import Array, FlatFunction, Mask


class FusionError(RuntimeError):
    """A body cannot be fused or replayed. The message names the cause, the line and a remedy.

    Examples:
        >>> import crossgrad as cg, jax.numpy as jnp
        >>> positives = cg.wrap("jax", "torch", route="fused")(lambda x: x[x > 0])
        >>> try:
        ...     positives(jnp.ones(3))
        ... except cg.FusionError as error:
        ...     print("depends on the data" in str(error))
        True
    """


@dataclasses.dataclass(frozen=True)
class Size:
    """A length that only a run of the program tells, in Python's syntax, as in `2 * batch`."""

    text: str

    def __repr__(self) -> str:
        return self.text


@dataclasses.dataclass(frozen=True)
class OpenSpec:
    """A `Spec` whose shape has a `Size`, or a framework's own symbol for one."""

    shape: tuple[Any, ...]
    dtype: str

    @property
    def inexact(self) -> bool:
        return Spec((), self.dtype).inexact


AnySpec: TypeAlias = Spec | OpenSpec


@dataclasses.dataclass(eq=False)
class Value:
    """An array in a program. `layout` is for its tracer's own use."""

    spec: AnySpec
    layout: Any = None


@dataclasses.dataclass(eq=False)
class Step:
    """One operator of a framework. A `Value` stands for each array, also in lists and tuples."""

    operator: Any
    """It is hashable, and its `str` is its name."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: Any
    line: str
    """Where in the user's code it comes from."""
    draw: int | None = None
    """Its number among the steps that draw, which is the same in every pass."""


@dataclasses.dataclass(eq=False)
class Program:
    inputs: list[Value]
    constants: dict[Value, Array]
    steps: list[Step]
    outputs: list[Value]


class Witness(Protocol):
    """Is shown some steps of a real run."""

    def wants(self, step: Step) -> bool:
        """It is asked once about each step, in order."""

    def see(self, step: Step, operands: list[Array], results: list[Array]) -> None: ...


class Tracer(Protocol):
    """Traces one body, for one signature, in any number of passes."""

    device: int | None

    settings: tuple[Any, ...]
    """The framework's global settings that a program depends on, as the call found them."""

    assumes_long_axes: bool = False
    """Whether a trace takes an open length for at least 2. Its steps then show every `Size`."""

    is_unasked: bool = False
    """Whether `route="auto"` is trying, so that no program may be able to tell."""

    def trace(self, function: FlatFunction, recipe: Recipe, specs: Sequence[AnySpec]) -> Program:
        """What `recipe` makes of `function`, by the framework's own autodiff."""

    def purified(self, program: Program) -> Program:
        """The same without writes in place, and without steps that nothing needs."""

    def expand(self, step: Step, function: Callable[..., Any] | None = None) -> Program | None:
        """A step in simpler ones, whose inputs are its arrays in order; `None` if there are none.

        With `function`, it is what that makes of the step's arguments.
        """

    def run(self, program: Program, inputs: Sequence[Array], witness: Witness) -> list[Array]:
        """Runs a program's own steps on real arrays.

        It raises `ArithmeticError` once the witness has seen them, if the results prove nothing,
        as those of a loop that had to be cut off.
        """

    def for_real(self) -> contextlib.AbstractContextManager[object]:
        """A block in which the body runs on real arrays, with the kernels of a trace."""

    def at_full_width(self) -> contextlib.AbstractContextManager[object]:
        """A block in which the framework has 64-bit types."""
        return contextlib.nullcontext()

    def placed(self, array: Array) -> Array:
        """A host array on the program's device."""


class Fused(Protocol):
    """An operation on the fused route. It is never batched: the source does that."""

    def __hash__(self) -> int: ...
    @property
    def name(self) -> str: ...
    @property
    def kept(self) -> int: ...
    @property
    def recipe(self) -> Recipe: ...
    def paths(self) -> list[str]: ...
    def result_paths(self) -> list[str]: ...
    def tracking(self, inputs: Mask) -> Self: ...
    def derive(self, mode: Any, inputs: Mask, outputs: Mask) -> Self: ...
    def input_specs(self) -> list[AnySpec]: ...
    def result_specs(self) -> list[AnySpec]: ...
    def lowered(self) -> FlatFunction:
        """The operation as a function of the source's arrays. It has been checked.

        The source must never differentiate it, but bind what `derive` gives.
        """


class Inliner(Protocol):
    """Makes a fused operation part of the source's own programs."""

    def describe(
        self, body: Body, arrays: Sequence[Array]
    ) -> tuple[list[Array], list[AnySpec], int | None]:
        """The arguments as `bind` takes them, their specs, and the device of the program."""

    def outside(self) -> contextlib.AbstractContextManager[object]:
        """A block for tracing and checking, which the caller's own traces and tapes do not see."""

    def bind(self, op: Fused, arrays: Sequence[Array]) -> Sequence[Array]: ...


class Lowering(Protocol):
    """A module `_lowerings/<from>_to_<to>`. One of the two is JAX, through which all pairs go."""

    def lower(self, program: Program, tracer: Any, seed: int | None) -> FlatFunction:
        """The program in the other framework's operations. It draws from input number `seed`."""

    def run_steps(
        self, steps: Sequence[tuple[Step, list[Array]]], tracer: Any
    ) -> list[list[Array | None]]:
        """Runs the rule of each step on NumPy arrays. `None` is a result that is not unique."""

    def refuse_overflow(self, program: Program, setting: str) -> None:
        """Raises if an integer result may not fit the 32 bits that `setting` leaves the caller.

        Only a lowering to JAX is asked.
        """

    def register(self, operator: object, rule: Callable[..., Any]) -> None:
        """Adds a user's rule, or raises `TypeError` for what is no operator.

        A lowering that takes no rules lacks it.
        """

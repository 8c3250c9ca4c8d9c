"""Compiles both passes of a jitted body once, where `jax.linearize` would trace on every call."""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ...._core import Body, Shortcut, shortcut
from ...._protocol import Array, Derivatives, FlatFunction, Mask
from ...._runtime.reach import Versions
from .. import private
from .ahead import Ahead, may_pay
from .floats import Floats
from .inline import inline
from .run import JaxRun, Linear, linearize
from .saving import frugal

NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)
_MAX_PROGRAMS = 32
_TRACEABLE = (jax.Array, np.ndarray, np.generic, float, int, complex)


class _Running(threading.local):
    """Carries the running call into a trace, without making it part of `jit`'s cache key."""

    body: Body | None = None


_running = _Running()


@functools.cache
def connect() -> Shortcut | None:
    settings = jax.enable_x64, jax.default_matmul_precision
    return shortcut("jax.target", settings=settings, running=_running, full_run=_CompiledRun)


def run(body: Body, inputs: list[Array], active: Mask) -> JaxRun | None:
    """One run of a jitted body, or `None` if it must be run the slow way."""
    plan = body.plan
    if "programs" not in plan:
        # A model may change its state, which each row of a batch must see.
        is_jitted = not body.levels if _is_model(body) else _is_known_jit(body.function)
        plan["programs"] = {} if is_jitted else None
    programs = plan["programs"]
    if programs is None:
        return None
    if body.is_plain:
        # The plan stands for all that there is to know of the arguments.
        key: tuple[Any, ...] = tuple(active)
        leaves = inputs
    else:
        leaves, tree = jax.tree.flatten(body.arguments(inputs))
        # A model's other arguments are static, and `jit` knows an object by its identity alone.
        version = plan.setdefault("versions", Versions()).of(leaves) if _is_model(body) else 0
        key = (tree, version, *_roles(leaves, inputs), *active)
    try:
        program = programs.get(key)
    except TypeError:
        return None
    if program is None:
        if len(programs) >= _MAX_PROGRAMS:
            programs.clear()
        program = programs[key] = _Program(body, inputs, active)
    if not program.is_usable:
        return None
    outer, _running.body = _running.body, body
    try:
        outputs, residuals, found = program.forward(*leaves)
    except _ChangesArgumentsError:
        program.is_usable = False
        return None
    except Exception as error:
        if body.levels:
            # Perhaps it cannot be vectorised. The loop over the rows raises a true fault again.
            program.is_usable = not program.is_new
            return None
        if not _is_model(body):
            raise
        # It needs values, or has an argument that cannot be static. A true fault is raised again.
        program.is_usable = not isinstance(error, NEEDS_VALUES)
        return None
    finally:
        _running.body = outer
    if program.is_new:
        program.settle(body, outputs, residuals)
    if not _is_model(body):
        body.keep_program(active, program.forward)
    body.result = found.result
    residuals += [leaves[place] for place in found.reused]
    return _CompiledRun(body, inputs, outputs, found, residuals, None)


def _is_known_jit(function: object) -> bool:
    """Others that look jitted may hold arrays that change, which a trace would freeze."""
    function = getattr(function, "_crossgrad_twin_of", function)
    return private.is_jit(function)


class _ChangesArgumentsError(Exception):
    """The body updates an argument, as `nnx.jit` lets it. A trace sees only a copy of that."""


def _is_model(body: Body) -> bool:
    """Whether the body may be compiled with all but its arrays static, as `wrap_module`'s may."""
    return getattr(body.function, "_crossgrad_may_be_traced", False) is True


def _roles(leaves: list[Any], inputs: list[Array]) -> list[Any]:
    """Per leaf: the number of the input that it is, or else its type."""
    numbers = {id(array): i for i, array in enumerate(inputs)}
    return [numbers.get(id(leaf), type(leaf)) for leaf in leaves]


class _CompiledRun(JaxRun):
    # XLA gives each result a buffer of its own.
    shares_outputs = False


class _Pass:
    """What tracing the forward pass found. It returns from `jit` as a node with no leaves."""

    def __init__(self, body: Body, linear: Linear, slope: Any, leaves: Sequence[Any]) -> None:
        self.result = body.result
        needed, tree = jax.tree.flatten(slope)
        unique = {id(residual): residual for residual in needed}
        # A residual that is an argument is passed again later, not copied out now.
        places = {id(leaf): i for i, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)}
        self.reused = [places[key] for key in unique if key in places]
        self.made = [residual for key, residual in unique.items() if key not in places]
        order = [*self.made, *(leaves[place] for place in self.reused)]
        positions = {id(residual): i for i, residual in enumerate(order)}
        origins = [positions[id(residual)] for residual in needed]

        def vjp(residuals: list[Array], seeds: Derivatives) -> Derivatives:
            return inline(linear.vjp(tree.unflatten([residuals[i] for i in origins]), seeds))

        def jvp(residuals: list[Array], seeds: Derivatives) -> Derivatives:
            return inline(linear.jvp(tree.unflatten([residuals[i] for i in origins]), seeds))

        self.vjp, self.jvp = jax.jit(vjp), jax.jit(jvp)

    def take_residuals(self) -> list[Array]:
        """The residuals that the pass makes. They are tracers, which must not outlive it."""
        made, self.made = self.made, []
        return made


jax.tree_util.register_pytree_node(_Pass, lambda found: ((), found), lambda found, _: found)


class _Program:
    """The forward pass for one structure of arguments, as a function of their leaves."""

    def __init__(self, body: Body, inputs: list[Array], active: Mask) -> None:
        self.active = active
        self.is_new = True
        self.tree: Any = None
        self.places = list(range(len(inputs)))
        static: set[int] = set()
        if not body.is_plain:
            leaves, self.tree = jax.tree.flatten(body.arguments(inputs))
            roles = _roles(leaves, inputs)
            places = {role: place for place, role in enumerate(roles)}
            self.places = [places.get(i, -1) for i in self.places]
        # An input may hide in a container that JAX does not know.
        self.is_usable = -1 not in self.places
        if self.is_usable and not body.is_plain:
            static = _static_leaves(body, self.tree, _one_row(body, leaves, roles), roles)
        self.forward: Any = jax.jit(self._trace, static_argnums=sorted(static))
        self._static: set[int] | None = static
        if static and _is_model(body) and float in roles:
            self.forward, self._static = self._with_floats(static, Floats(leaves)), None

    def settle(self, body: Body, outputs: list[Array], residuals: list[Array]) -> None:
        """Chooses, after the first run, whether later ones may take the gradient at once."""
        self.is_new = False
        static, self._static = self._static, None
        if static is not None and not body.ordered and may_pay(outputs, residuals):
            self.forward = Ahead(self.forward, self._trace, static)

    def _with_floats(self, static: set[int], floats: Floats) -> Any:
        @functools.cache
        def compiled(traced: frozenset[int]) -> Any:
            return jax.jit(self._trace, static_argnums=sorted(static - traced))

        return lambda *leaves: floats.run(
            leaves, lambda traced: compiled(traced)(*leaves), lambda found: len(found[0])
        )

    def _trace(self, *leaves: Any) -> tuple[list[Array], list[Array], _Pass]:
        body = _running.body
        assert body is not None

        def flat(*inputs: Array) -> list[Array]:
            if self.tree is None:
                return body.invoke(*body.arguments([*inputs])) if body.levels else body(*inputs)
            merged = list(leaves)
            for place, array in zip(self.places, inputs, strict=True):
                merged[place] = array
            arguments = self.tree.unflatten(merged)
            outputs = body.invoke(*arguments)
            if not _is_model(body) and [*map(id, jax.tree.leaves(arguments))] != [*map(id, merged)]:
                raise _ChangesArgumentsError
            return outputs

        inputs = [leaves[place] for place in self.places]
        whole = _over_rows(flat, body.levels)
        if any(self.active):
            outputs, slope = linearize(frugal(whole, inputs, self.active), inputs, self.active)
        else:
            outputs, slope = whole(*inputs), None
        found = _Pass(body, Linear(inputs, outputs, self.active), slope, leaves)
        return inline(outputs), found.take_residuals(), found


def _over_rows(fn: FlatFunction, levels: Sequence[Mask]) -> FlatFunction:
    for mapped in reversed(levels):
        fn = jax.vmap(fn, tuple(0 if flag else None for flag in mapped))
    return fn


def _one_row(body: Body, leaves: list[Any], roles: list[Any]) -> list[Any]:
    """The leaves, with the shape that the body sees in place of each batched one."""
    levels, row = body.levels, list(leaves)
    for place, (leaf, role) in enumerate(zip(leaves, roles, strict=True)):
        if isinstance(role, int) and (depth := sum(mapped[role] for mapped in levels)):
            row[place] = jax.ShapeDtypeStruct(leaf.shape[depth:], leaf.dtype)
    return row


def _static_leaves(body: Body, tree: Any, leaves: list[Any], roles: list[Any]) -> set[int]:
    """The leaves that the body's own `jit` takes as static. Other numbers may vary for free."""

    def can_trace(places: list[int]) -> bool:
        def call(*values: Any) -> None:
            merged = dict(enumerate(leaves)) | dict(zip(places, values, strict=True))
            args, kwargs = tree.unflatten(merged.values())
            body.function.trace(*args, **kwargs)  # type: ignore[attr-defined]

        try:
            jax.eval_shape(call, *(leaves[place] for place in places))
        except (TypeError, ValueError) as error:
            if "hashable" not in str(error):
                raise
            return False
        return True

    others = [i for i, role in enumerate(roles) if not isinstance(role, int)]
    if _is_model(body):
        return {i for i in others if not isinstance(leaves[i], jax.Array | np.ndarray)}
    static = {i for i in others if not isinstance(leaves[i], _TRACEABLE)}
    numbers = [i for i in others if i not in static and not isinstance(leaves[i], jax.Array)]
    if numbers and not can_trace(numbers):
        static.update(i for i in numbers if not can_trace([i]))
    return static

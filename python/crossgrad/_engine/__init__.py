"""Differentiates a chain of wrapped calls on crossgrad's own tape, with no framework in charge."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from .. import _core
from .._core import Graph, Tracked
from .tracked import refuse_native_operations

refuse_native_operations()


class _Leaves:
    """A tree of arguments or results, with its tracked leaves in order."""

    def __init__(self, graph: Graph, value: object, root: str, tracked_only: bool = False) -> None:
        self.graph = graph
        self.tree, self.leaves = graph.flatten(value, root, tracked_only)
        self.paths = self.tree.paths(root)

    def label(self, i: int) -> str:
        return f"{self.graph.name}: {self.paths[i]}"

    def tracked(self) -> list[tuple[Tracked, str]]:
        return [pair for pair in zip(self.leaves, self.paths) if type(pair[0]) is Tracked]

    def watch(self, allow_int: bool = True) -> Any:
        """Tracks each leaf that can have a derivative, and returns the tree."""
        for i, leaf in enumerate(self.leaves):
            if isinstance(leaf, str | bytes):
                continue
            tracked = None if isinstance(leaf, int) else self._watch(i, leaf)
            if tracked is not None:
                self.leaves[i] = tracked
            elif not allow_int:
                raise TypeError(
                    f"{self.label(i)} holds integers or booleans, which have no gradient. Cast it "
                    "to floats, leave it out of argnums, or pass allow_int=True."
                )
        return self.tree.build(self.leaves)

    def _watch(self, i: int, leaf: object) -> Tracked | None:
        if type(leaf) is Tracked:
            raise NotImplementedError(
                f"{self.label(i)} is tracked already, and tapes do not nest. For higher "
                "derivatives, use a framework's own transforms on wrapped functions."
            )
        owner = _core.framework_of(leaf)
        if owner is None and not isinstance(leaf, float):
            raise TypeError(
                f"{self.label(i)} is of type {type(leaf).__name__}, which is not an array, a float "
                "or a known container. Pass its arrays, or do not differentiate it."
            )
        if owner is not None and owner.adapter.source.is_differentiating(leaf):
            raise NotImplementedError(
                f"{self.label(i)} is being differentiated by {owner.adapter.name}, which cannot "
                f"see through {self.graph.name}. Stop its gradient first, or let "
                f"{owner.adapter.name} differentiate the wrapped functions itself."
            )
        return self.graph.watch(leaf, self.paths[i])

    def require_numbers(self) -> None:
        """Refuses an opaque result, in which a tracked value could hide."""
        for i, leaf in enumerate(self.leaves):
            known = isinstance(leaf, Tracked | int | float | complex | str | bytes)
            if not known and _core.framework_of(leaf) is None:
                raise TypeError(
                    f"{self.label(i)} is of type {type(leaf).__name__}, which is not an array, a "
                    "number or a known container. Return its arrays instead."
                )

    def values(self) -> Any:
        """The tree with ordinary arrays. What an outer tape tracks stays tracked."""
        return self.tree.build(
            [
                self.graph.value(leaf, path) if self.graph.tracks(leaf) else leaf
                for leaf, path in zip(self.leaves, self.paths)
            ]
        )

    def seeds(self, given: object, root: str) -> list[Any]:
        found = self.tree.match(given, f"{self.graph.name}: {root}")
        return [seed for seed, leaf in zip(found, self.leaves) if type(leaf) is Tracked]

    def derivatives(self, found: Sequence[Any]) -> Any:
        """The tree with a derivative for each tracked leaf, and zero or `None` for the others."""
        given = iter(found)
        return self.tree.build(
            [next(given) if type(leaf) is Tracked else _zero(leaf) for leaf in self.leaves]
        )


def _is_inexact(leaf: object) -> bool:
    if _core.framework_of(leaf) is None:
        return isinstance(leaf, float | complex)
    try:
        return _core.describe(leaf)[0].inexact
    except TypeError:
        # JAX's tangent of an integer has a dtype of its own.
        return False


def _zero(constant: object) -> Any:
    if not _is_inexact(constant):
        return None
    owner = _core.framework_of(constant)
    if owner is None:
        return type(constant)()
    return owner.adapter.arrays.as_type(owner.zeros(*_core.describe(constant)), type(constant))


def _pull(inputs: _Leaves, outputs: _Leaves, cotangents: object, last: bool = False) -> Any:
    seeds = outputs.seeds(cotangents, "cotangent")
    found = inputs.graph.sweep(True, inputs.tracked(), outputs.tracked(), seeds, last)
    return inputs.derivatives(found)


def _push(inputs: _Leaves, outputs: _Leaves, tangents: object, last: bool = False) -> Any:
    seeds = inputs.seeds(tangents, "tangents")
    for i, tangent in enumerate(inputs.tree.match(tangents, "tangents")):
        if type(inputs.leaves[i]) is not Tracked and _is_inexact(tangent):
            raise TypeError(
                f"{inputs.label(i)} is not floating-point, so it cannot follow its tangent. Cast "
                "it to floats, or pass None as its tangent."
            )
    found = inputs.graph.sweep(False, inputs.tracked(), outputs.tracked(), seeds, last)
    return outputs.derivatives(found)


def _one(output: _Leaves, holomorphic: bool = False) -> float:
    """The cotangent that gives a scalar's gradient."""
    name = output.graph.name
    if output.paths not in (["result"], ["output"]):
        raise TypeError(
            f"{name}: a gradient needs one scalar, but the result is a container or None. Return "
            "the rest with has_aux=True, or give a cotangent to vjp or Tape.gradient."
        )
    (leaf,) = output.leaves
    if type(leaf) is Tracked:
        spec = _core.Spec(leaf.shape, leaf.dtype)
    elif _core.framework_of(leaf) is not None:
        spec = _core.describe(leaf)[0]
    else:
        spec = _core.Spec((), {float: "float64", complex: "complex128"}.get(type(leaf), "int64"))
    if not spec.inexact or any(extent != 1 for extent in spec.shape):
        raise TypeError(
            f"{name}: a gradient needs one floating-point scalar, but the result is {spec.dtype} "
            f"of shape {spec.shape}. Reduce it in a wrapped function, or give a cotangent to vjp "
            "or Tape.gradient."
        )
    if spec.dtype.startswith("complex") != holomorphic:
        raise TypeError(
            f"{name}: the result is {spec.dtype}, but must be complex with holomorphic=True and "
            "real without it. For other functions, give a cotangent to vjp."
        )
    return 1.0


def _results(graph: Graph, result: Any, has_aux: bool) -> tuple[_Leaves, tuple[Any, ...]]:
    """The differentiated part of a result, and a tuple that holds the rest, if there is any."""
    aux: tuple[Any, ...] = ()
    if has_aux:
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(f"{graph.name}: with has_aux=True, return a pair (result, aux).")
        result, aux = result[0], (_Leaves(graph, result[1], "aux", True).values(),)
    outputs = _Leaves(graph, result, "result")
    outputs.require_numbers()
    return outputs, aux


def _positions(name: str, argnums: int | Sequence[int], count: int) -> list[int]:
    numbers = list(argnums) if isinstance(argnums, Sequence) else [argnums]
    if not all(isinstance(number, int) and -count <= number < count for number in numbers):
        raise TypeError(
            f"{name}: argnums={argnums!r} does not fit {count} positional arguments. Pass the "
            "arguments to differentiate by position."
        )
    positions = [number % count for number in numbers]
    if len(set(positions)) != len(positions):
        raise ValueError(f"{name}: argnums={argnums!r} repeats an argument. Name each once.")
    return positions


def _gradient_function(
    name: str,
    fun: Callable[..., Any],
    argnums: int | Sequence[int],
    has_aux: bool,
    holomorphic: bool,
    allow_int: bool,
) -> Callable[..., Any]:
    if not callable(fun):
        raise TypeError(f"{name} takes a function, not {fun!r}.")

    @functools.wraps(fun, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        positions = _positions(name, argnums, len(args))
        graph = Graph(name)
        with graph:
            chosen = tuple(arg if i in positions else None for i, arg in enumerate(args))
            inputs = _Leaves(graph, chosen, "args")
            watched = inputs.watch(allow_int)
            given = [watched[i] if i in positions else arg for i, arg in enumerate(args)]
            outputs, aux = _results(graph, fun(*given, **kwargs), has_aux)
        found = _pull(inputs, outputs, _one(outputs, holomorphic), last=True)
        gradients = found[argnums] if isinstance(argnums, int) else tuple(found[i] for i in argnums)
        if name == "grad":
            return (gradients, *aux) if aux else gradients
        return (outputs.values(), *aux) if aux else outputs.values(), gradients

    return differentiated


def grad(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Callable[..., Any]:
    """A function that gives the gradient of `fun`, a chain of wrapped calls that ends in a scalar.

    Args:
        fun: Passes its tracked arguments to wrapped functions, and does nothing else with them.
        argnums: The positional argument to differentiate, or a sequence of them. Each is a tree
            of any frameworks' arrays and of floats, and its gradient is a tree like it.
        has_aux: Whether `fun` returns `(scalar, aux)`. The function then gives `(gradient, aux)`.
        holomorphic: Whether the scalar is complex, and `fun` is holomorphic.
        allow_int: Whether integer leaves get the gradient `None` rather than an error.

    Examples:
        >>> import crossgrad as cg, jax.numpy as jnp, numpy as np, torch
        >>> square = cg.wrap(target="torch")(torch.square)
        >>> total = cg.wrap(target="jax")(jnp.sum)
        >>> cg.grad(lambda x: total(square(x)))(np.float32([1, 3]))
        array([2., 6.], dtype=float32)
    """
    return _gradient_function("grad", fun, argnums, has_aux, holomorphic, allow_int)


def value_and_grad(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Callable[..., Any]:
    """Like `grad`, but the function gives `(value, gradient)`, or `((value, aux), gradient)`.

    Examples:
        >>> import crossgrad as cg, torch
        >>> dot = cg.wrap(target="jax")(lambda a, b: a @ b)
        >>> cg.value_and_grad(dot, argnums=1)(torch.tensor([1.0, 2.0]), torch.tensor([3.0, 4.0]))
        (tensor(11.), tensor([1., 2.]))
    """
    return _gradient_function("value_and_grad", fun, argnums, has_aux, holomorphic, allow_int)


def _record(
    name: str, fun: Callable[..., Any], primals: tuple[Any, ...], has_aux: bool
) -> tuple[_Leaves, _Leaves, tuple[Any, ...]]:
    graph = Graph(name)
    with graph:
        inputs = _Leaves(graph, primals, "primals")
        return inputs, *_results(graph, fun(*inputs.watch()), has_aux)


def vjp(fun: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Runs `fun(*primals)`, and returns `(result, pullback)` or `(result, pullback, aux)`.

    `pullback(cotangent)` gives a tuple with one gradient per primal, any number of times.

    Args:
        fun: Passes its arguments to wrapped functions, and does nothing else with them.
        *primals: The arguments, each a tree of any frameworks' arrays and of floats.
        has_aux: Whether `fun` returns `(result, aux)`, of which `aux` is not differentiated.

    Examples:
        >>> import crossgrad as cg, jax.numpy as jnp, torch
        >>> result, pullback = cg.vjp(cg.wrap(target="jax")(jnp.cumsum), torch.ones(3))
        >>> result, pullback(torch.tensor([1.0, 0.0, 2.0]))
        (tensor([1., 2., 3.]), (tensor([3., 2., 2.]),))
    """
    inputs, outputs, aux = _record("vjp", fun, primals, has_aux)

    def pullback(cotangent: Any) -> Any:
        return _pull(inputs, outputs, cotangent)

    return outputs.values(), pullback, *aux


def jvp(
    fun: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """Runs `fun(*primals)`, and returns `(result, tangent)` or `(result, tangent, aux)`.

    Args:
        fun: Passes its arguments to wrapped functions, and does nothing else with them.
        primals: The arguments, as a tuple or a list.
        tangents: One tangent for each primal. `None` stands for zero.
        has_aux: Whether `fun` returns `(result, aux)`, of which `aux` is not differentiated.

    Examples:
        >>> import crossgrad as cg, jax.numpy as jnp, torch
        >>> running_sum = cg.wrap(target="jax")(jnp.cumsum)
        >>> cg.jvp(running_sum, [torch.ones(3)], [torch.tensor([1.0, 0.0, 2.0])])
        (tensor([1., 2., 3.]), tensor([1., 1., 3.]))
    """
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise TypeError("jvp: primals and tangents must be tuples or lists, as in (x,) and (t,).")
    inputs, outputs, aux = _record("jvp", fun, tuple(primals), has_aux)
    tangent = _push(inputs, outputs, tangents, last=True)
    return outputs.values(), tangent, *aux


class Tape:
    """Records the wrapped calls of a `with` block, for any number of derivatives.

    A call stays on the tape for as long as a value that depends on it is alive.

    Examples:
        >>> import crossgrad as cg, torch
        >>> cube = cg.wrap(target="jax")(lambda x: x**3)
        >>> with cg.Tape() as tape:
        ...     x = tape.watch(torch.tensor(2.0))
        ...     y = cube(x)
        >>> tape.value(y), tape.gradient(y, x), tape.jvp(y, x, 0.5)
        (tensor(8.), tensor(12.), tensor(6.))
    """

    def __init__(self) -> None:
        self._graph = Graph("Tape")

    def __enter__(self) -> Tape:
        self._graph.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self._graph.__exit__()

    def watch(self, tree: Any) -> Any:
        """Returns `tree` with tracked values in place of its floating-point arrays and floats."""
        if not self._graph.recording:
            raise ValueError("Tape: it is not recording. Call watch inside `with tape:`.")
        return _Leaves(self._graph, tree, "tree").watch()

    def value(self, tree: Any) -> Any:
        """Returns `tree` with ordinary arrays in place of tracked values."""
        return _Leaves(self._graph, tree, "tree", tracked_only=True).values()

    def gradient(self, output: Any, inputs: Any, cotangent: Any = None) -> Any:
        """Returns a tree like `inputs` with their gradients. They may be intermediate values.

        A scalar `output` needs no cotangent.
        """
        inputs, outputs = self._ends(inputs, output)
        return _pull(inputs, outputs, _one(outputs) if cotangent is None else cotangent)

    def jvp(self, output: Any, inputs: Any, tangents: Any) -> Any:
        """Returns a tree like `output` with its tangent, given the `tangents` of `inputs`."""
        return _push(*self._ends(inputs, output), tangents)

    def _ends(self, inputs: object, output: object) -> tuple[_Leaves, _Leaves]:
        sources = _Leaves(self._graph, inputs, "inputs")
        results = _Leaves(self._graph, output, "output")
        sources.require_numbers()
        results.require_numbers()
        for i, leaf in enumerate(sources.leaves):
            if type(leaf) is not Tracked and _is_inexact(leaf):
                raise ValueError(f"{sources.label(i)} is not tracked. Pass what watch returned.")
        if not results.tracked():
            raise ValueError(
                "Tape: the output is not tracked. Compute it from what watch returned, and pass it "
                "as the wrapped function returned it."
            )
        return sources, results

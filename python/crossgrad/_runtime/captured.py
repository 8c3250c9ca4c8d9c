"""Weights that a body closes over: constants, which draw a warning, or operands of an outer call.

In `torch → JAX → torch`, JAX would take the inner body's weights for constants. So the outer call
passes them across as further arguments, and *lends* them to the inner one. That passes them back,
and puts them in the places of the originals while its body runs.
"""

from __future__ import annotations

import contextlib
import contextvars
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from .. import _core
from .._core import Body, Framework, Snapshot, Spec, Tree
from .._protocol import Array, Target
from . import late
from .reach import Reach, Slot, swapped

WEIGHTS = "captured weights"
_SUBSTITUTES = ("functional_call", "stateless_call")
"""Run a model with weights that are passed in."""
_swapping = threading.RLock()


class ConstantWeightWarning(UserWarning):
    """A body closes over a trainable weight, which its caller's framework takes for a constant.

    The weight gets no gradient. Each wrapper warns once. To train the weight, use `wrap_module`,
    or pass it as an argument. To keep it constant, freeze it, or filter this warning.

    Examples:
        >>> import warnings
        >>> import crossgrad as cg
        >>> import jax.numpy as jnp
        >>> import torch
        >>> layer = cg.wrap("jax", "torch")(torch.nn.Linear(2, 3))
        >>> with warnings.catch_warnings():
        ...     warnings.simplefilter("ignore", cg.ConstantWeightWarning)
        ...     layer(jnp.ones(2)).shape
        (3,)
    """


class Wrapped(Protocol):
    """What is needed here of a result of `wrap`."""

    _definition: tuple[Any, dict[str, Any]]
    _framework: Framework
    _target: Target
    _function: _core.Function
    _nesting_matters: bool

    def _prepare(self, function: Any, adapt_out: Callable[[Any], Any]) -> _core.Function: ...


class _Loan(NamedTuple):
    framework: Framework
    arrays: dict[str, Array]


_loan: contextvars.ContextVar[_Loan | None] = contextvars.ContextVar("loan", default=None)
_is_idle = contextvars.ContextVar("is_idle", default=False)
"""Whether an enclosing call that would lend the weights needs no gradients now."""


class Nesting:
    """The way into the runtime for a first call, and for calls that nest or are nested."""

    def __init__(self) -> None:
        self._is_outer = self._is_inner = self._has_warned = self._has_looked = False
        self._twins: dict[type, _core.Function] = {}
        self._slots: dict[str, tuple[Any, Any]] = {}

    def call(self, wrapped: Wrapped, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Another thread's inner body may have stand-ins in the places of its weights.
        with _swapping if self._is_outer or self._is_inner else contextlib.nullcontext():
            found = Reach([wrapped._definition[0], args, kwargs])
        inner = [x for x in found.snapshot.leaves if issubclass(type(x), _core.Bindable)]
        inner = [other for other in inner if other._framework is not wrapped._framework]
        self._is_outer |= bool(inner)
        source = _source_of(wrapped, args, kwargs)
        if (loan := _loan.get()) is not None and source is loan.framework and self._is_inner:
            result, lent = self._borrow(wrapped, found, loan, args, kwargs)
        else:
            result, lent = self._lend(wrapped, found, source, inner, args, kwargs), set()
        is_taped = _core.Tracked in map(type, found.snapshot.leaves)
        if not (self._has_warned or _is_idle.get() or source is None or is_taped):
            weights = _trainable(found.snapshot, wrapped._framework)
            # A first call may also have built weights.
            if (unlent := set(map(id, weights)) - lent) or not self._has_looked:
                self._warn(wrapped, source, args, kwargs, unlent)
            self._has_looked = True
        if not self._is_outer and not self._is_inner:
            wrapped._nesting_matters = False
        return result

    def _lend(
        self,
        wrapped: Wrapped,
        found: Reach,
        source: Framework | None,
        inner: list[Any],
        args: Any,
        kwargs: Any,
    ) -> Any:
        target: Target = wrapped._target
        if not inner or source is None or source is wrapped._framework:
            return wrapped._function.call(args, kwargs)
        own = [other for other in inner if other._target is source.adapter.target]
        may_lend = target is wrapped._framework.adapter.target
        may_lend &= any(_is_weight(x, source) for x in found.snapshot.leaves)
        with _swapping:
            slots = _weights(Reach(own), source) if own and may_lend else {}
        weights = {name: slot[2] for name, slot in slots.items() if _fits(slot[2], wrapped)}
        # A trace of the body keeps the settings of the calls inside it, such as autocast.
        settings = tuple(dict.fromkeys(other._target.settings() for other in inner))
        with target.cached_apart(settings) or contextlib.nullcontext():
            if not weights or not source.adapter.source.records_captured():
                is_idle = bool(weights) and source.adapter.source.collects_captured
                with _set(_is_idle, is_idle or _is_idle.get()):
                    return wrapped._function.call(args, kwargs)
            for other in own:
                other._nesting._is_inner = True
                other._nesting_matters = True
            return self._twin(wrapped, _Lender).call(args, {**kwargs, WEIGHTS: weights})

    def _borrow(
        self, wrapped: Wrapped, found: Reach, loan: _Loan, args: Any, kwargs: Any
    ) -> tuple[Any, set[int]]:
        with _swapping:
            slots = _weights(found, wrapped._framework)
        arrays = {name: loan.arrays[name] for name in slots if name in loan.arrays}
        if not arrays or not loan.framework.adapter.source.may_borrow():
            return wrapped._function.call(args, kwargs), set()
        self._slots.update((name, slots[name][:2]) for name in arrays)
        result = self._twin(wrapped, _Borrower).call(args, {**kwargs, WEIGHTS: arrays})
        return result, {id(slots[name][2]) for name in arrays}

    def _twin(self, wrapped: Wrapped, kind: type[_Twin]) -> _core.Function:
        if kind not in self._twins:
            self._twins[kind] = wrapped._prepare(kind(wrapped, self._slots), _without_weights)
        return self._twins[kind]

    def _warn(
        self, wrapped: Wrapped, source: Framework, args: Any, kwargs: Any, before: set[int]
    ) -> None:
        """`before` has the `id`s of the weights in reach before the call, but for lent ones."""
        function, target = wrapped._definition[0], wrapped._target
        collects = target.captures and source.adapter.source.collects_captured
        if collects or source is wrapped._framework or hasattr(function, "_crossgrad_stand_ins"):
            return
        trees = (Tree.flatten(value, source)[0] for value in (*args, *kwargs.values()))
        statics = (static for tree in trees for static in tree.labelled_statics(""))
        reach = Reach([function, *(leaf for _, leaf, _ in statics)])
        if not reach.users_names.isdisjoint(_SUBSTITUTES):
            return
        found = reach.in_use()
        arrays = _trainable(found, wrapped._framework)
        weights = [x for x in arrays if id(x) in before or target.outlives_trace(x)]
        if weights:
            self._has_warned = True
            keys = (key for _, key, value in found.slots() if value is weights[0])
            name = next(
                (f' ("{k}")' for k in keys if isinstance(k, str) and k != "cell_contents"), ""
            )
            warnings.warn(
                f"{wrapped.__name__}: the body closes over a trainable weight{name}, "  # type: ignore[attr-defined]
                f"which {source.adapter.name} takes for a constant, so "
                "it gets no gradient. To train it, use crossgrad.wrap_module, or pass it as an "
                "argument. To silence this, freeze it, or filter crossgrad.ConstantWeightWarning.",
                ConstantWeightWarning,
                stacklevel=4,
            )


def warn_of_tracked(body: Body, arrays: list[Array]) -> bool:
    """Whether the body closes over one of the source's `arrays` that is tracked, and was told."""
    tracked = {id(x) for x in arrays if body.source.adapter.source.is_lost_abroad(x)}
    for _, key, held in Reach([body.function]).in_use().slots() if tracked else ():
        if not tracked.isdisjoint(map(id, held if type(held) in (tuple, list) else [held])):
            name = f' ("{key}")' if isinstance(key, str) and key != "cell_contents" else ""
            warnings.warn(
                f"{body.name}: the body closes over an array{name} that "
                f"{body.source.adapter.name} tracks. It does not cross, so it gets no gradient "
                "from the body. Pass it as an argument. To silence this, stop its gradient, or "
                "filter crossgrad.ConstantWeightWarning.",
                ConstantWeightWarning,
                stacklevel=1,
            )
            return True
    return False


class _Twin:
    """A wrapped function's body, with one more argument."""

    _crossgrad_reaches = ("function",)

    def __init__(self, wrapped: Wrapped, slots: dict[str, tuple[Any, Any]]) -> None:
        self.function, self.framework, self.slots = (
            wrapped._definition[0],
            wrapped._framework,
            slots,
        )


class _Borrower(_Twin):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        slots = [(*self.slots[name], array) for name, array in kwargs.pop(WEIGHTS).items()]
        with swapped(slots, _swapping), _set(_loan, None):
            return self.function(*args, **kwargs)


class _Lender(_Twin):
    def __init__(self, wrapped: Wrapped, slots: dict[str, tuple[Any, Any]]) -> None:
        super().__init__(wrapped, slots)
        self._crossgrad_twin_of = self.function
        self.key = object()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._lending(self.function, args, kwargs)

    def trace(self, *args: Any, **kwargs: Any) -> Any:
        return self._lending(self.function.trace, args, kwargs)

    def _lending(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        loan, traced = _Loan(self.framework, kwargs.pop(WEIGHTS)), late.calls_traced()
        try:
            with (
                _set(_loan, loan),
                self.framework.adapter.target.cached_apart(self.key) or contextlib.nullcontext(),
            ):
                return function(*args, **kwargs)
        finally:
            # A cached trace holds this run's arrays, and must not serve another.
            if late.calls_traced() != traced:
                self.key = object()


def _without_weights(out: Any) -> Any:
    if not callable(out):
        return out
    return lambda *args, **kwargs: out(*args, **{k: v for k, v in kwargs.items() if k != WEIGHTS})


@contextlib.contextmanager
def _set(variable: contextvars.ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _source_of(wrapped: Wrapped, args: Any, kwargs: Any) -> Framework | None:
    try:
        return wrapped._function.source_of(args, kwargs)
    except TypeError:  # The call says what is wrong, unless it is the tape's.
        return None


def _is_weight(value: object, framework: Framework) -> bool:
    return _core.framework_of(value) is framework and framework.adapter.target.is_trainable(value)


def _trainable(found: Snapshot, framework: Framework) -> list[object]:
    marks = getattr(framework.adapter.target, "_marks_weight", None)
    marked = filter(marks, found.objects) if marks else ()
    return [*(x for x in found.leaves if _is_weight(x, framework)), *marked]


def _weights(found: Reach, framework: Framework) -> dict[str, Slot]:
    """The slots that hold trainable weights, by names that last from call to call."""
    slots: list[Slot] = []
    for holder, key, value in found.in_use().slots():
        is_list = key is None and isinstance(holder, list)
        slots += (
            [(holder, n, x) for n, x in enumerate(value)] if is_list else [(holder, key, value)]
        )
    return {f"{s[1]} at {id(s[0]):#x}": s for s in slots if _is_weight(s[2], framework)}


def _fits(weight: Array, wrapped: Wrapped) -> bool:
    dtype = Spec((), weight.dtype).dtype
    # Such a target has few dtypes, and the others collect their gradients without a loan.
    if wrapped._target.captures:
        return dtype in ("float32", "float64")
    is_wide = dtype in ("float64", "complex128")
    return not is_wide or wrapped._framework.adapter.arrays.disabled_64_bit() is None

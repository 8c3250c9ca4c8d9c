"""What belongs to the thread that calls a compiled step: context variables, local data, autocast.

A compiler knows nothing of these, and may run the body on a thread of its own.
"""

from __future__ import annotations

import contextlib
import contextvars
import gc
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Sized
from typing import Any, NamedTuple, Protocol, TypeVar

from .._core import Body, Snapshot
from . import reach
from .spelling import is_machinery

T = TypeVar("T")


class Blocks(NamedTuple):
    """The blocks that a thread is in, of a kind that changes a target's settings."""

    settings: object = None
    depth: int = 0


class Gauge(Protocol):
    name: str
    busy: set[int]
    """The threads that have called `publish`, and are in such a block."""

    def read(self, thread: int | None = None) -> Blocks:
        """Of this thread, or of one that has called `publish`."""

    def publish(self) -> None: ...


GAUGES: dict[str, Gauge] = {}
"""By the name of the target."""

_original: contextvars.ContextVar[contextvars.Context | None] = contextvars.ContextVar("original")


def read_all() -> dict[str, Blocks]:
    return {target: gauge.read() for target, gauge in GAUGES.items()}


def apart(run: Callable[..., T], *arguments: Any) -> T:
    """Runs something in a copy of the context, since a variable that it sets cannot be unset."""
    copy = contextvars.copy_context()
    copy.run(_original.set, _live_context())
    return copy.run(run, *arguments)


def _live_context() -> contextvars.Context:
    """The thread's context itself, which only a token leads to."""
    _original.reset(token := _original.set(None))
    own = next(x for x in gc.get_referents(token) if type(x) is contextvars.Context)
    return _original.get(None) or own


class Ambient:
    """Of one traced call. `outside` is what the gauges read when its trace began."""

    def __init__(self, body: Body, found: Snapshot, outside: dict[str, Blocks]) -> None:
        self._name, self._thread = body.name, threading.get_ident()
        self._variables = [x for x in found.leaves if type(x) is contextvars.ContextVar]
        self._locals = [(x, vars(x)) for x in found.leaves if issubclass(type(x), threading.local)]
        self._context = _live_context() if self._variables or self._locals else None
        self._gauge = GAUGES.get(target := body.framework.adapter.name)
        if self._gauge is not None:
            self._gauge.publish()
            self._traced, self._outside = self._gauge.read(), outside.get(target)
            self._used = self._traced.settings
            self._follows: bool | None = None

    def busy_threads(self) -> Sized | None:
        """After one check, a thread with the call's settings needs none while this is empty."""
        if self._context is not None or (self._gauge and self._traced.settings is not None):
            return None
        return self._gauge.busy if self._gauge else ()

    def check_settings(self) -> None:
        """Warns if a run that starts now will not have the settings of an eager call."""
        if (gauge := self._gauge) is None:
            return
        if threading.get_ident() == self._thread:
            around = gauge.read()
            # The runtime has a call follow the blocks around it, if it was traced and first run so.
            if self._follows is None:
                self._follows = around.settings is not None and around.settings == self._used
            self._used = around.settings if self._follows else self._used
        else:
            around = gauge.read(self._thread if _is_compilers_thread() else None)
        self._outside = self._outside or around
        is_own = self._traced.depth > self._outside.depth
        if self._used != (self._traced if is_own else around).settings:
            self._gauge = None
            warnings.warn(
                f"{self._name}: {gauge.name} around this step is not as it was around the step's "
                "trace, so the body does not have the precision of an eager call. Enter it only "
                "inside the compiled function, or compile one function for each setting.",
                RuntimeWarning,
                stacklevel=1,
            )

    def context(self) -> contextlib.AbstractContextManager[None] | None:
        """The block in which a compiler's thread sees the caller's context variables."""
        if self._context is None or threading.get_ident() == self._thread:
            return None
        return self._borrowing(self._context) if _is_compilers_thread() else None

    @contextlib.contextmanager
    def local_data(self) -> Iterator[None]:
        """The same for the options in its `threading.local`s, whose other objects are its own."""
        pairs = [(theirs, vars(x)) for x, theirs in self._locals]
        pairs = pairs if pairs and _is_compilers_thread() else []
        lent = [(own, *item) for theirs, own in pairs for item in _options(theirs).items()]
        before = reach.assign(lent)
        try:
            yield
        finally:
            for theirs, own in pairs:
                theirs.update(_options(own))
            reach.assign(before)

    @contextlib.contextmanager
    def _borrowing(self, context: contextvars.Context) -> Iterator[None]:
        tokens = [
            variable.set(context[variable]) for variable in self._variables if variable in context
        ]
        given = [variable.get(_value_if_unset(variable)) for variable in self._variables]
        try:
            yield
            for variable, value in zip(self._variables, given):
                if variable.get(_value_if_unset(variable)) is not value:
                    warnings.warn(
                        f"{self._name} sets the context variable {variable.name!r} on a thread of "
                        "the compiler's, where no other call can read it. Keep that state in an "
                        "object.",
                        RuntimeWarning,
                        stacklevel=1,
                    )
        finally:
            for token in tokens:
                token.var.reset(token)


def _options(data: dict[str, object]) -> dict[str, object]:
    return {key: value for key, value in [*data.items()] if reach.is_option(value)}


def _value_if_unset(variable: contextvars.ContextVar[Any]) -> object:
    with contextlib.suppress(LookupError):
        return contextvars.Context().run(variable.get)
    return None


def _is_compilers_thread() -> bool:
    """Code that launched the program would be further up the stack."""
    return all(is_machinery(frame.f_globals) for frame, _ in traceback.walk_stack(sys._getframe()))

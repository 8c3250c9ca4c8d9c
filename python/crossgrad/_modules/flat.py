"""A model's form as a body. Its own arguments keep their places, and so their names in errors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._core import Spec
from .._protocol import Array, Functional, Weights
from .._protocol.models import WHOLE, Entry
from .._runtime.forms import enter

WEIGHTS, MODE, ENTRY = "model weights", "model mode", "model entry"


def body(form: Functional, declared: object) -> Callable[..., Any]:
    is_declared = declared is not None

    def run(*args: Any, **kwargs: Any) -> tuple[Any, Weights]:
        weights, mode = kwargs.pop(WEIGHTS), kwargs.pop(MODE)
        entry = Entry(*kwargs.pop(ENTRY)[:2]) if ENTRY in kwargs else WHOLE
        out, updates = enter(form, entry, weights, mode, args, kwargs)
        # Nothing says beforehand which state a call will change.
        return out, _state(form, weights) | updates if is_declared else updates

    def stand_ins(kwargs: Any, specs: list[Spec], device: int | None) -> dict[int, Array]:
        found = {n: form.stand_in(name, specs[n], device) for name, n in kwargs[WEIGHTS].items()}
        return {n: weight for n, weight in found.items() if weight is not None}

    run.__name__ = run.__qualname__ = form.name
    vars(run).update(_crossgrad_stand_ins=stand_ins, _crossgrad_may_be_traced=form.may_be_traced)
    return run


def declared(form: Functional, out: object) -> Callable[..., Any] | None:
    """The body's `out=`, given the model's."""

    def specs(*args: Any, **kwargs: Any) -> tuple[Any, Weights]:
        own = {key: value for key, value in kwargs.items() if key not in (WEIGHTS, MODE, ENTRY)}
        return out(*args, **own) if callable(out) else out, _state(form, kwargs[WEIGHTS])

    return None if out is None else specs


def _state(form: Functional, weights: Weights) -> Weights:
    return {name: weights[name] for name, role in form.roles.items() if role == "state"}

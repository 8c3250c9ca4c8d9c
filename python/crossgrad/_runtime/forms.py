"""What the functional forms of several frameworks' models need."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Container, Sized
from typing import Any

from .._protocol import Functional, Weights
from .._protocol.models import WHOLE, Entry


def has_parameter(function: Callable[..., Any], name: str) -> bool:
    try:
        return name in inspect.signature(function).parameters
    except (TypeError, ValueError):
        return False


def unique(name: str, taken: Container[str]) -> str:
    """`name`, with a number after it if it is taken."""
    candidate, number = name, 0
    while candidate in taken:
        number += 1
        candidate = f"{name}_{number}"
    return candidate


class Composite(Functional):
    """The form of a model whose methods and parts can be called too."""

    part_types: tuple[type, ...] = ()
    """The framework's base classes. Their own methods manage a model, and cannot be called."""

    switches: Collection[str] | None = ()
    """The parts with a mode of their own, or `None` if the whole takes its mode as an argument."""

    counters: Collection[str] = ()
    """The state that moves on with each draw, other than the seeds."""

    made_up_seeds: Collection[str] = ()
    """The seeds that the model did not come with, and that the caller may choose."""

    def root(self) -> object:
        """Where paths start."""
        return self.module

    def apply(
        self, weights: Weights, mode: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, Weights]:
        return self.enter(WHOLE, weights, mode, args, kwargs)

    def enter(
        self, entry: Entry, weights: Weights, mode: Any, args: Any, kwargs: dict[str, Any]
    ) -> tuple[Any, Weights]:
        """`apply`, for any method or part."""
        raise NotImplementedError


def enter(
    form: Functional, entry: Entry, weights: Weights, mode: Any, args: Any, kwargs: dict[str, Any]
) -> tuple[Any, Weights]:
    if isinstance(form, Composite):
        return form.enter(entry, weights, mode, args, kwargs)
    return form.apply(weights, mode, args, kwargs)


def is_open(function: Callable[..., Any], name: str, args: Sized, kwargs: Container[str]) -> bool:
    """Whether the function has this parameter, and the arguments leave it unfilled."""
    if name in kwargs or not has_parameter(function, name):
        return False
    parameters = inspect.signature(function).parameters
    is_keyword = parameters[name].kind is inspect.Parameter.KEYWORD_ONLY
    return is_keyword or list(parameters).index(name) >= len(args)

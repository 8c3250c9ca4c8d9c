"""The form that every kind of model is brought into: named weights and a pure function."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Container, Hashable
from typing import Any, Literal, TypeAlias

from .._core import Spec
from . import Array

Role: TypeAlias = Literal["trained", "frozen", "state"]
"""A call may change state, which has no derivative. It only reads the other two."""

Weights: TypeAlias = dict[str, Array]


class Functional:
    """A model in its own framework's arrays. Tied weights appear once."""

    _crossgrad_reaches = ("module",)

    name: str
    roles: dict[str, Role]

    training: bool | None = None
    """The mode that the model was found in, if it keeps one."""

    seeds: Collection[str] = ()
    """The state from which the model draws: integers, any values of which are valid."""

    may_be_traced = False
    """Whether the target may compile `apply`, with all but its arrays static."""

    def read(self) -> Weights:
        """The model's own weights, in the order of `roles`."""
        raise NotImplementedError

    def stand_in(self, name: str, spec: Spec, device: int | None) -> Array | None:
        """The model's own weight, where shapes can be inferred with it in place of another."""
        return None

    def adopt(self, roles: dict[str, Role]) -> None:
        """Takes on the names and roles of the form that this model was copied from."""
        self.roles = roles

    def synonyms(self, names: Collection[str]) -> dict[str, str]:
        """Maps these names to the model's, if another instance of it has them in their place."""
        return {}

    def mode(self, training: bool | None) -> Hashable:
        """All that `apply` needs to run in this mode; for `None`, in the model's present one.

        It is asked when the call is made or traced, which may be long before `apply` runs.
        """
        return training

    def apply(
        self, weights: Weights, mode: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, Weights]:
        """The result, and the new values of the state that may have changed.

        It leaves the model and `weights` as they were, and may run on several threads at once.
        """
        raise NotImplementedError

    def write_back(self, weights: Weights) -> object:
        """Gives the model these weights, which fit. Returns it, or an immutable one's successor."""
        raise NotImplementedError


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

"""Gives a fused model a random key among its state."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from .._core import Spec
from .._protocol import Array, Functional, Role, Weights
from .._protocol.models import Entry
from .._runtime.forms import Composite, enter
from .._runtime.fusion.fused import SEED
from .._wrap import convert


class SeededForm(Composite):
    """The key is two words, and each call moves it on."""

    def __init__(self, form: Functional, target: str, seed: int) -> None:
        self._form, self.module, self.name = form, form.module, form.name
        self.training, self.seeds = form.training, (*form.seeds, SEED)
        self.roles: dict[str, Role] = {**form.roles, SEED: "state"}
        self._key = convert(np.array([seed, 0], np.int32), target, copy=True)

    def read(self) -> Weights:
        return {**self._form.read(), SEED: self._key}

    def stand_in(self, name: str, spec: Spec, device: int | None) -> Array | None:
        return None if name == SEED else self._form.stand_in(name, spec, device)

    def adopt(self, roles: dict[str, Role]) -> None:
        self._form.adopt(_without_key(roles))
        self.roles = roles

    def mode(self, training: bool | None) -> Hashable:
        return self._form.mode(training)

    def enter(
        self, entry: Entry, weights: Weights, mode: Any, args: Any, kwargs: dict[str, Any]
    ) -> tuple[Any, Weights]:
        if "uint" in str(weights[SEED].dtype):
            raise TypeError(f'{self.name}: "{SEED}" must hold int32. Use .view("int32") on a key.')
        out, state = enter(self._form, entry, _without_key(weights), mode, args, kwargs)
        return out, {**state, SEED: weights[SEED] + 1}

    def write_back(self, weights: Weights) -> object:
        self._key = weights[SEED]
        return self._form.write_back(_without_key(weights))


def _without_key(weights: dict[str, Any]) -> dict[str, Any]:
    return {name: weight for name, weight in weights.items() if name != SEED}

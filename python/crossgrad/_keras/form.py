"""A Keras model on the JAX or the torch backend in functional form."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import keras

from .._core import Spec
from .._protocol import Array, Role, Weights
from .._protocol.models import Entry
from .._runtime.forms import Composite, has_parameter, unique
from .._runtime.members import follow
from . import variables


class KerasForm(Composite):
    part_types = (keras.Layer, keras.Model)
    switches = None

    def __init__(self, module: Any) -> None:
        self.module, self.name = module, type(module).__name__
        self.roles = {}
        self.variables: dict[str, Any] = {}
        for variable, role in variables.variables_of(module):
            name = unique(variable.path, self.roles)
            self.variables[name], self.roles[name] = variable, role
        for part in variables.parts_of(module):
            if isinstance(part, keras.layers.TorchModuleWrapper):
                raise TypeError(
                    f"{self.name}: the Keras layer {part.name!r} holds a torch module, which would "
                    'compute with its original weights. Make it with wrap_module(module, "keras").'
                )
        self.adopt(self.roles)

    def read(self) -> Weights:
        return {name: variable.value for name, variable in self.variables.items()}

    def stand_in(self, name: str, spec: Spec, device: int | None) -> Array | None:
        variable = self.variables[name]
        fits = device is None and Spec(variable.shape, variable.dtype) == spec
        return keras.ops.stop_gradient(variable.value) if fits else None

    def adopt(self, roles: dict[str, Role]) -> None:
        # Keras may name the variables of a copy differently, but keeps their order.
        self.roles, self.variables = roles, dict(zip(roles, self.variables.values(), strict=True))
        self.seeds = [name for name, v in self.variables.items() if variables.SEED_NAME in v.name]

    def synonyms(self, names: Collection[str]) -> dict[str, str]:
        return variables.synonyms(names, self.roles)

    def enter(
        self, entry: Entry, weights: Weights, mode: Any, args: Any, kwargs: dict[str, Any]
    ) -> tuple[Any, Weights]:
        function = follow(self.module, entry.path)
        if mode is not None and (
            isinstance(function, keras.Layer) or has_parameter(function, "training")
        ):
            kwargs = {**kwargs, "training": mode}
        for name, variable in self.variables.items():
            variables.refuse_wider(self.name, name, weights[name], variable)
        mapping = [(variable, weights[name]) for name, variable in self.variables.items()]
        with keras.StatelessScope(mapping) as scope:
            before = list(map(scope.get_current_value, self.variables.values()))
            out = function(*args, **kwargs)
        after = map(scope.get_current_value, self.variables.values())
        updates = {n: new for n, old, new in zip(self.variables, before, after) if new is not old}
        for name in updates:
            if self.roles[name] != "state":
                raise ValueError(
                    f'{self.name}: the call assigned to the weight "{name}". Keep what a call '
                    "changes in a variable that is made with trainable=False."
                )
        return out, {name: keras.ops.stop_gradient(new) for name, new in updates.items()}

    def write_back(self, weights: Weights) -> object:
        for name, variable in self.variables.items():
            variable.assign(weights[name])
        return self.module

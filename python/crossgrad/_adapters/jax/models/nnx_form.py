"""A Flax NNX module in functional form."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from ...._protocol import Array, Weights
from ...._protocol.models import Entry
from ...._runtime.forms import has_parameter, unique
from ...._runtime.members import follow, path_of
from ..arrays import is_inexact
from .traced_form import TracedForm, from_random_words, is_array, is_key, path_name, random_words

# The attributes that `Module.eval` sets.
_EVAL_FLAGS = ("deterministic", "use_running_average")


class NnxForm(TracedForm):
    part_types = (nnx.Module,)

    def __init__(self, module: Any) -> None:
        super().__init__()
        self.module, self.name = module, type(module).__name__
        self.graph, state = nnx.split(module)
        self.flags = _flags(module)
        if self.flags:
            self.training = not all(getattr(*flag) for flag in self.flags)
        flagged = {id(part) for part, _ in self.flags}
        found = ((path, part) for path, part in nnx.iter_graph(module) if id(part) in flagged)
        self.switches = [".".join(map(str, path)) for path, _ in found if path]
        self.roles = {}
        # Each array's name by its path, and the first value of each that is random state.
        self.names: dict[str, str] = {}
        self.random: Weights = {}
        for path, variable, value in _arrays(state):
            name = self.names[path] = unique(path, self.roles)
            is_param = isinstance(variable, nnx.Param)
            trained = is_param and is_inexact(value)
            self.roles[name] = "trained" if trained else "frozen" if is_param else "state"
            if is_key(value) or (isinstance(variable, nnx.RngState) and value.dtype == "uint32"):
                self.random[name] = value
        self.seeds = [name for name, value in self.random.items() if is_key(value) or value.ndim]
        self.counters = self.random.keys() - self.seeds
        # The variables without their arrays, which the original alone should keep alive.
        self.blank = jax.tree.map(lambda leaf: 0 if is_array(leaf) else leaf, state)

    def read(self) -> Weights:
        return {name: self._plain(name, v) for name, v in self._values(self.module).items()}

    def mode(self, training: bool | None) -> Hashable:
        return bytes(getattr(*flag) for flag in self.flags) if training is None else training

    def run(
        self, entry: Entry, weights: Weights, mode: Any, args: Any, kwargs: dict[str, Any]
    ) -> tuple[Any, Weights]:
        module = nnx.merge(self.graph, self._filled(weights))
        function = follow(module, entry.path)
        if isinstance(mode, bytes):
            for (part, attribute), flag in zip(_flags(module), mode, strict=True):
                setattr(part, attribute, bool(flag))
        else:
            if mode != self.training:
                (module.train if mode else module.eval)()
            if has_parameter(function, "training"):
                kwargs = {**kwargs, "training": mode}
        for name, training in entry.modes:
            part = follow(module, path_of(name))
            for owner, attribute in _flags(part):
                if owner is part:
                    setattr(part, attribute, not training)
        before = self._values(module)
        out = function(*args, **kwargs)
        changed = {n: v for n, v in self._values(module).items() if v is not before[n]}
        for name in changed:
            if self.roles[name] != "state":
                raise ValueError(
                    f'{self.name}: the call assigned to the parameter "{name}". Keep what a call '
                    "changes in another kind of nnx.Variable."
                )
        return out, {n: jax.lax.stop_gradient(self._plain(n, v)) for n, v in changed.items()}

    def write_back(self, weights: Weights) -> object:
        nnx.update(self.module, self._filled(weights))
        return self.module

    def _values(self, module: Any) -> Weights:
        found = _arrays(nnx.state(module))
        return {self.names[path]: value for path, _, value in found if path in self.names}

    def _plain(self, name: str, value: Array) -> Array:
        return random_words(value) if name in self.random else jnp.asarray(value)

    def _filled(self, weights: Weights) -> Any:
        def fill(path: Any, leaf: Any) -> Any:
            name = self.names.get(_name(path, self.blank))
            if name in self.random:
                return from_random_words(weights[name], self.random[name])
            return leaf if name is None else weights[name]

        return jax.tree.map_with_path(fill, self.blank)


def _flags(module: Any) -> list[tuple[Any, str]]:
    return [
        (part, attribute)
        for _, part in nnx.iter_graph(module)
        if isinstance(part, nnx.Module)
        for attribute in _EVAL_FLAGS
        if isinstance(getattr(part, attribute, None), bool)
    ]


def _arrays(state: Any) -> list[tuple[str, Any, Array]]:
    """Each array in `state`, with its name and the variable that holds it."""
    return [
        (_name(path, state), _holder(path, state)[0], leaf)
        for path, leaf in jax.tree.leaves_with_path(state)
        if is_array(leaf)
    ]


def _holder(path: Any, state: Any) -> tuple[Any, int]:
    """The variable on a leaf's path, or else the leaf, and how many steps lead to it."""
    depth = 0
    while isinstance(state, nnx.State | dict):
        state, depth = state[path[depth].key], depth + 1
    return state, depth


def _name(path: Any, state: Any) -> str:
    """The path without the step from a variable to its value."""
    depth = _holder(path, state)[1]
    return path_name((*path[:depth], *path[depth + 1 :]))

"""An Equinox module, with its `eqx.nn.State` if it has one, in functional form."""

from __future__ import annotations

import functools
import random
from typing import Any

import equinox as eqx
import jax

from ...._protocol import Role, Weights
from ...._protocol.models import Entry
from ...._runtime.forms import has_parameter, is_open, unique
from ...._runtime.members import follow, path_of
from ..arrays import is_inexact
from .traced_form import TracedForm, is_array, is_key, path_name, plain, typed


class EquinoxForm(TracedForm):
    part_types = (eqx.Module,)

    def __init__(self, model: Any, state: Any) -> None:
        super().__init__()
        self.model, self.name = model, type(model).__name__
        self.roles = {}
        self.initial: Weights = {}
        leaves = jax.tree.leaves_with_path(model, _is_index)
        self.tree = jax.tree.structure(model, _is_index)
        self.leaves = [self._named(path, leaf, "trained") for path, leaf in leaves]

        indices = [(path, leaf) for path, leaf in leaves if _is_index(leaf)]
        state = self._initial_state() if indices and state is None else state
        # `State.set` would refuse weights of another precision, so the state is built anew.
        self.state_leaves, self.state_tree = jax.tree.flatten(state)
        numbered = self.state_tree.unflatten(range(len(self.state_leaves)))
        for prefix, index in indices:
            for path, n in jax.tree.leaves_with_path(numbered.get(index)):
                self.state_leaves[n] = self._named((*prefix, *path), self.state_leaves[n], "state")

        flags = {path: leaf for path, leaf in leaves if path_name(path[-1:]) == "inference"}
        if flags:
            self.training = not all(flags.values())
        self.switches = [path_name(path[:-1]) for path in flags if len(path) > 1]
        self.key_name = None
        takes_key = not callable(model) or has_parameter(model.__call__, "key")
        if takes_key and any(map(_is_dropout, jax.tree.leaves(model, _is_dropout))):
            key = jax.random.key(random.getrandbits(31))
            self.key_name = self._named((jax.tree_util.GetAttrKey("key"),), key, "state").name
            self.made_up_seeds = [self.key_name]
        self.seeds = [name for name, value in self.initial.items() if is_key(value)]

    def root(self) -> object:
        return self.model

    def read(self) -> Weights:
        return {name: plain(value) for name, value in self.initial.items()}

    def run(
        self, entry: Entry, weights: Weights, mode: Any, args: Any, kwargs: dict[str, Any]
    ) -> tuple[Any, Weights]:
        model, state = self._filled(weights)
        if mode is not None and self.training not in (None, mode):
            model = eqx.nn.inference_mode(model, not mode)
        for name, training in entry.modes:
            flag = functools.partial(follow, path=(*path_of(name), "inference"))
            model = eqx.tree_at(flag, model, not training)
        function, kwargs, updates = follow(model, entry.path), dict(kwargs), {}
        if mode is not None and has_parameter(_call_of(function), "training"):
            kwargs["training"] = mode
        if self.key_name is not None and is_open(_call_of(function), "key", args, kwargs):
            key = typed(weights[self.key_name], self.initial[self.key_name])
            updates[self.key_name], kwargs["key"] = jax.random.split(key)
        if state is None or (entry.path and not has_parameter(_call_of(function), "state")):
            out = function(*args, **kwargs)
        else:
            before = self._stored(state)
            out, state = self._call_with_state(function, state, args, kwargs)
            updates |= {n: new for n, new in self._stored(state).items() if new is not before[n]}
        return out, {name: jax.lax.stop_gradient(plain(new)) for name, new in updates.items()}

    def write_back(self, weights: Weights) -> object:
        model, state = self._filled(weights)
        return model if state is None else (model, state)

    def _call_with_state(
        self, function: Any, state: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, Any]:
        if has_parameter(_call_of(function), "state"):
            result = function(*args, state=state, **kwargs)
        else:
            result = function(*args, state, **kwargs)
        if not isinstance(result, tuple) or not isinstance(result[-1], eqx.nn.State):
            raise TypeError(f"{self.name}: a model with state must return (result, state).")
        return result[0] if len(result) == 2 else result[:-1], result[-1]

    def _stored(self, state: Any) -> Weights:
        pairs = zip(self.state_leaves, jax.tree.leaves(state), strict=True)
        return {gap.name: value for gap, value in pairs if isinstance(gap, _Gap)}

    def _initial_state(self) -> Any:
        try:
            return eqx.nn.State(self.model)
        except ValueError:
            raise ValueError(
                f"{self.name}: the model has state. Pass both results of eqx.nn.make_with_state, "
                "as in wrap_module((model, state), source)."
            ) from None

    def _named(self, path: Any, leaf: Any, role: Role) -> Any:
        """Registers an array as a weight, and returns what stands for it."""
        if not is_array(leaf):
            return leaf
        name = unique(path_name(path), self.roles)
        self.roles[name] = role if is_inexact(leaf) else "state"
        self.initial[name] = leaf
        return _Gap(name)

    def _filled(self, weights: Weights) -> tuple[Any, Any]:
        def fill(leaf: Any) -> Any:
            is_gap = isinstance(leaf, _Gap)
            return typed(weights[leaf.name], self.initial[leaf.name]) if is_gap else leaf

        model = self.tree.unflatten(map(fill, self.leaves))
        return model, self.state_tree.unflatten(map(fill, self.state_leaves))


class _Gap:
    """What stands in a tree in the place of a weight."""

    def __init__(self, name: str) -> None:
        self.name = name


def _call_of(function: Any) -> Any:
    """Equinox makes a module of each bound method, which has the method's own signature."""
    is_part = isinstance(function, eqx.Module) and not hasattr(function, "__func__")
    return function.__call__ if is_part else function


def _is_index(part: object) -> bool:
    return isinstance(part, eqx.nn.StateIndex)


def _is_dropout(part: object) -> bool:
    return isinstance(part, eqx.nn.Dropout)

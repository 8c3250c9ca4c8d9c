"""An Equinox module, with its `eqx.nn.State` if it has one, in functional form."""

from __future__ import annotations

import random
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from ...._protocol import Array, Role, Weights
from ...._runtime.forms import has_parameter, unique
from ..arrays import is_inexact
from .traced_form import TracedForm, from_random_words, is_array, is_key, path_name, random_words


class EquinoxForm(TracedForm):
    def __init__(self, model: Any, state: Any) -> None:
        super().__init__()
        self.model, self.name = model, type(model).__name__
        self.roles = {}
        self.initial: Weights = {}
        leaves = jax.tree.leaves_with_path(model, _is_index)
        self.tree = jax.tree.structure(model, _is_index)
        self.leaves = [self._named(path, leaf, "trained") for path, leaf in leaves]

        indices = [(path, leaf) for path, leaf in leaves if _is_index(leaf)]
        self.state = self._initial_state() if indices and state is None else state
        self.gaps = [
            (index, jax.tree.map_with_path(self._namer(path), self.state.get(index)))
            for path, index in indices
        ]
        flags = [leaf for path, leaf in leaves if path_name(path[-1:]) == "inference"]
        if flags:
            self.training = not all(flags)

        self.takes = {n for n in ("key", "state", "training") if has_parameter(model.__call__, n)}
        self.key_name = None
        if "key" in self.takes and any(map(_is_dropout, jax.tree.leaves(model, _is_dropout))):
            key = jax.random.key(random.getrandbits(31))
            self.key_name = self._named((jax.tree_util.GetAttrKey("key"),), key, "state").name
        self.seeds = [name for name, value in self.initial.items() if is_key(value)]

    def read(self) -> Weights:
        return {name: _plain(value) for name, value in self.initial.items()}

    def run(
        self, weights: Weights, mode: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, Weights]:
        model, state = self._filled(weights)
        kwargs, updates = dict(kwargs), {}
        if mode is not None and self.training not in (None, mode):
            model = eqx.nn.inference_mode(model, not mode)
        if mode is not None and "training" in self.takes:
            kwargs["training"] = mode
        if self.key_name is not None and "key" not in kwargs:
            key = self._typed(self.key_name, weights)
            updates[self.key_name], kwargs["key"] = jax.random.split(key)
        if state is None:
            out = model(*args, **kwargs)
        else:
            before = self._stored(state)
            out, state = self._call_with_state(model, state, args, kwargs)
            updates |= {n: new for n, new in self._stored(state).items() if new is not before[n]}
        return out, {name: jax.lax.stop_gradient(_plain(new)) for name, new in updates.items()}

    def write_back(self, weights: Weights) -> object:
        model, state = self._filled(weights)
        return model if state is None else (model, state)

    def _call_with_state(
        self, model: Any, state: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, Any]:
        if "state" in self.takes:
            result = model(*args, state=state, **kwargs)
        else:
            result = model(*args, state, **kwargs)
        if not isinstance(result, tuple) or not isinstance(result[-1], eqx.nn.State):
            raise TypeError(f"{self.name}: a model with state must return (result, state).")
        return result[0] if len(result) == 2 else result[:-1], result[-1]

    def _stored(self, state: Any) -> Weights:
        return {
            gap.name: value
            for index, gaps in self.gaps
            for gap, value in zip(*map(jax.tree.leaves, (gaps, state.get(index))), strict=True)
        }

    def _initial_state(self) -> Any:
        try:
            return eqx.nn.State(self.model)
        except ValueError:
            raise ValueError(
                f"{self.name}: the model has state. Pass both results of eqx.nn.make_with_state, "
                "as in wrap_module((model, state), source)."
            ) from None

    def _namer(self, prefix: Any) -> Any:
        return lambda path, leaf: self._named((*prefix, *path), leaf, "state")

    def _named(self, path: Any, leaf: Any, role: Role) -> Any:
        """Registers an array as a weight, and returns what stands for it."""
        if not is_array(leaf):
            return leaf
        name = unique(path_name(path), self.roles)
        self.roles[name] = role if is_inexact(leaf) else "state"
        self.initial[name] = leaf
        return _Gap(name)

    def _typed(self, name: str, weights: Weights) -> Array:
        like = self.initial[name]
        if is_key(like):
            return from_random_words(weights[name], like)
        return weights[name] if is_inexact(like) else weights[name].astype(_plain(like).dtype)

    def _filled(self, weights: Weights) -> tuple[Any, Any]:
        def fill(leaf: Any) -> Any:
            return self._typed(leaf.name, weights) if isinstance(leaf, _Gap) else leaf

        # `set` uses up the state that it is called on, and tells weak types from plain ones.
        state = jax.tree.map(lambda x: x if is_key(x) else jnp.asarray(x, x.dtype), self.state)
        for index, gaps in self.gaps:
            state = state.set(index, jax.tree.map(fill, gaps))
        return self.tree.unflatten(map(fill, self.leaves)), state


class _Gap:
    """What stands in a tree in the place of a weight."""

    def __init__(self, name: str) -> None:
        self.name = name


def _plain(value: Array) -> Array:
    return random_words(value) if is_key(value) else jnp.asarray(value)


def _is_index(part: object) -> bool:
    return isinstance(part, eqx.nn.StateIndex)


def _is_dropout(part: object) -> bool:
    return isinstance(part, eqx.nn.Dropout)

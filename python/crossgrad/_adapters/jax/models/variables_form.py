"""What Linen's and Haiku's models share: a tree of variables, and a key for each call."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable
from typing import Any

import jax

from ...._protocol import Role, Weights
from ...._runtime.forms import is_open, unique
from ...._runtime.reach import Reach
from ..arrays import is_inexact
from .traced_form import TracedForm, from_random_words, is_key, path_name, plain, typed

# The usual names of the argument that sets the mode, and whether it is true in training.
_MODE_ARGUMENTS = {"training": True, "train": True, "is_training": True, "deterministic": False}
_QUESTIONS = frozenset(("has_rng", "maybe_next_rng_key"))


class VariablesForm(TracedForm):
    """`collections` maps each kind of variable to its tree. Those of `"params"` are trained."""

    def __init__(self, collections: Any) -> None:
        super().__init__()
        self.roles = {}
        self.initial: Weights = {}
        paths, self.tree = jax.tree.flatten_with_path(collections)
        # Parameters come first, and so keep their names if other variables have the same.
        ranked = sorted(paths, key=lambda entry: path_name(entry[0][:1]) != "params")
        names = {path: self._add(path_name(path[1:]), path, leaf) for path, leaf in ranked}
        self.names = {path_name(path): names[path] for path, _ in paths}
        self.key_name = self._add("key", (), jax.random.key(random.getrandbits(31)))
        self.asks_for_key = not _QUESTIONS.isdisjoint(Reach([self.module]).users_names)
        self.made_up_seeds = [self.key_name]
        self.seeds = [name for name, value in self.initial.items() if is_key(value)]

    def read(self) -> Weights:
        return {name: plain(value) for name, value in self.initial.items()}

    def collections(self, weights: Weights) -> Any:
        return self.tree.unflatten(typed(weights[n], self.initial[n]) for n in self.names.values())

    def run_with_key(
        self, call: Callable[[Any, Any], tuple[Any, Any]], weights: Weights, lacks_key: Any
    ) -> tuple[Any, Weights]:
        """`call` maps the collections and a key to the result and the collections that it wrote.

        It gets a key only once it has raised `lacks_key`, so that only a draw changes the state.
        A model that asks whether there is a key would never raise.
        """
        collections, updates = self.collections(weights), {}
        before = dict(zip(self.names, jax.tree.leaves(collections)))
        written = None
        with contextlib.suppress(lacks_key):
            if not self.asks_for_key:
                out, written = call(collections, None)
        if written is None:
            key = from_random_words(weights[self.key_name], self.initial[self.key_name])
            updates[self.key_name], key = jax.random.split(key)
            out, written = call(collections, key)
        for path, value in jax.tree.leaves_with_path(written):
            if (place := path_name(path)) not in before:
                raise ValueError(
                    f'{self.name}: the call made the variable "{place}". Initialise the model as '
                    "you call it, and pass all of its variables to wrap_module."
                )
            if value is not before[place]:
                updates[self.names[place]] = value
        return out, {name: jax.lax.stop_gradient(plain(new)) for name, new in updates.items()}

    def _add(self, name: str, path: Any, leaf: Any) -> str:
        is_param = path_name(path[:1]) == "params"
        role: Role = "state" if not is_param else "trained" if is_inexact(leaf) else "frozen"
        name = unique(name, self.roles)
        self.roles[name], self.initial[name] = role, leaf
        return name


def with_mode(function: Any, mode: bool | None, args: Any, kwargs: dict[str, Any]) -> Any:
    """`kwargs`, with the mode in whichever argument the function takes it by."""
    names = (name for name in _MODE_ARGUMENTS if is_open(function, name, args, kwargs))
    return kwargs if mode is None else kwargs | {n: mode == _MODE_ARGUMENTS[n] for n in names}

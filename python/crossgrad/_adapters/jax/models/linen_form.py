"""A Flax Linen module and its variables in functional form."""

from __future__ import annotations

import functools
from typing import Any

import flax
import flax.linen
import jax

from ...._protocol import Weights
from ...._protocol.models import Entry
from ...._runtime.members import follow
from .variables_form import VariablesForm, with_mode


class LinenForm(VariablesForm):
    part_types = (flax.linen.Module,)
    switches = None

    def __init__(self, module: Any, variables: Any) -> None:
        self.module, self.name = module, type(module).__name__
        if not all(hasattr(collection, "items") for collection in variables.values()):
            raise TypeError(f"{self.name}: pass the variables as its init returns them.")
        super().__init__(variables)
        self.variables = variables
        self.mutable = [kind for kind in variables if kind != "params"]

    def root(self) -> object:
        return self._bound

    @functools.cached_property
    def _bound(self) -> object:
        # What `setup` makes exists only in a bound module.
        return self.module.bind(self.variables)

    def run(
        self, entry: Entry, weights: Weights, mode: Any, args: Any, kwargs: dict[str, Any]
    ) -> tuple[Any, Weights]:
        kwargs = dict(kwargs)
        rngs = kwargs.pop("rngs", None)

        def method(module: Any) -> Any:
            function = follow(module, entry.path)
            plain = function.__call__ if isinstance(function, flax.linen.Module) else function
            return function(*args, **with_mode(plain, mode, args, kwargs))

        def call(variables: Any, key: Any) -> Any:
            # Linen serves every stream that it is not given from that of "params".
            streams = ("params",) if mode is False else ("params", "dropout")
            given = rngs
            if rngs is None and key is not None:
                given = dict(zip(streams, jax.random.split(key)))
            return self.module.apply(variables, rngs=given, method=method, mutable=self.mutable)

        return self.run_with_key(call, weights, flax.errors.InvalidRngError)

    def write_back(self, weights: Weights) -> object:
        return self.module, self.collections(weights)

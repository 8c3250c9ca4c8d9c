"""A transformed Haiku function and its variables in functional form."""

from __future__ import annotations

from typing import Any

import haiku as hk

from ...._protocol import Weights
from ...._protocol.models import Entry
from ...._runtime.forms import has_parameter
from ...._runtime.members import follow
from .variables_form import VariablesForm, with_mode

KINDS = hk.Transformed, hk.TransformedWithState, hk.MultiTransformed, hk.MultiTransformedWithState


class HaikuForm(VariablesForm):
    switches = None

    def __init__(self, transformed: Any, variables: Any) -> None:
        self.module, self.name = transformed, type(transformed).__name__
        self.has_state = isinstance(transformed, KINDS[1::2])
        if self.has_state != isinstance(variables, tuple):
            raise TypeError(f"{self.name}: pass the variables as its init returns them.")
        params, state = variables if self.has_state else (variables, {})
        super().__init__({"params": params, "state": state})

    def root(self) -> object:
        """`multi_transform` makes a tree of functions."""
        return self.module.apply

    def run(
        self, entry: Entry, weights: Weights, mode: Any, args: Any, kwargs: dict[str, Any]
    ) -> tuple[Any, Weights]:
        apply = follow(self.root(), entry.path)
        if isinstance(self.module, KINDS[:2]):
            kwargs = with_mode(apply._original_fn, mode, args, kwargs)

        def call(variables: Any, key: Any) -> Any:
            given = [variables["params"], *[variables["state"]] * self.has_state]
            out = apply(*given, *[key] * has_parameter(apply, "rng"), *args, **kwargs)
            return (out[0], {"state": out[1]}) if self.has_state else (out, {})

        return self.run_with_key(call, weights, ValueError)

    def write_back(self, weights: Weights) -> object:
        found = self.collections(weights)
        return self.module, (found["params"], found["state"]) if self.has_state else found["params"]

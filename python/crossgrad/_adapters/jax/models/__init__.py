"""The models of the libraries built on JAX. Neither library need be installed."""

from __future__ import annotations

import sys

from ...._protocol import Functional, Models


class JaxModels(Models):
    def functional(self, model: object) -> Functional | None:
        if (nnx := sys.modules.get("flax.nnx")) and isinstance(model, nnx.Module):
            from .nnx_form import NnxForm

            return NnxForm(model)
        if eqx := sys.modules.get("equinox"):
            module, state = model if type(model) is tuple and len(model) == 2 else (model, None)
            if isinstance(module, eqx.Module) and isinstance(state, eqx.nn.State | None):
                from .equinox_form import EquinoxForm

                return EquinoxForm(module, state)
        return None

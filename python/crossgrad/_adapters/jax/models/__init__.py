"""The models of the libraries built on JAX. None of them need be installed."""

from __future__ import annotations

import sys
from collections.abc import Mapping

from ...._keras import is_layer
from ...._protocol import Functional, Models


class JaxModels(Models):
    def functional(self, model: object) -> Functional | None:
        if (nnx := sys.modules.get("flax.nnx")) and isinstance(model, nnx.Module):
            from .nnx_form import NnxForm

            return NnxForm(model)
        if is_layer(model, "jax"):
            from .keras_form import JaxKerasForm

            return JaxKerasForm(model)
        module, state = model if type(model) is tuple and len(model) == 2 else (model, None)
        eqx = sys.modules.get("equinox")
        if eqx and isinstance(module, eqx.Module) and isinstance(state, eqx.nn.State | None):
            from .equinox_form import EquinoxForm

            return EquinoxForm(module, state)
        linen = sys.modules.get("flax.linen")
        if linen and isinstance(module, linen.Module) and isinstance(state, Mapping):
            from .linen_form import LinenForm

            return LinenForm(module, state)
        if "haiku" in sys.modules and state is not None:
            from .haiku_form import KINDS, HaikuForm

            return HaikuForm(module, state) if isinstance(module, KINDS) else None
        return None

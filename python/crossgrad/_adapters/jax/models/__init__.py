"""The models of the libraries built on JAX. None of them need be installed."""

from __future__ import annotations

import sys
from collections.abc import Mapping

import jax

from ...._keras import is_layer
from ...._protocol import Functional, Models, Weights


class JaxModels(Models):
    def _as_initial(self, weights: Weights) -> Weights:
        """An import is committed to its device, and could not meet a sharded batch."""
        if jax.device_count() == 1:
            return weights
        home = jax.local_devices()[0]
        return {
            name: jax.device_put(jax.device_get(x)) if x.device == home else x
            for name, x in weights.items()
        }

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

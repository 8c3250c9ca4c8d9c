"""The models of the libraries built on JAX. Neither library need be installed."""

from __future__ import annotations

import sys

from ..._protocol.functional import Functional


def functional(module: object) -> Functional | None:
    if (nnx := sys.modules.get("flax.nnx")) and isinstance(module, nnx.Module):
        from .nnx_form import NnxForm

        return NnxForm(module)
    if eqx := sys.modules.get("equinox"):
        model, state = module if type(module) is tuple and len(module) == 2 else (module, None)
        if isinstance(model, eqx.Module) and isinstance(state, eqx.nn.State | None):
            from .equinox_form import EquinoxForm

            return EquinoxForm(model, state)
    return None

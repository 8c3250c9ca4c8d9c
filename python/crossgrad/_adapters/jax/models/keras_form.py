"""A Keras model on the JAX backend in functional form."""

from __future__ import annotations

from typing import Any

import jax

from ...._keras.form import KerasForm
from ...._protocol import Weights
from ...._protocol.models import Entry
from .traced_form import TracedForm


class JaxKerasForm(TracedForm, KerasForm):
    def __init__(self, module: Any) -> None:
        TracedForm.__init__(self)
        KerasForm.__init__(self, module)

    def run(
        self, entry: Entry, weights: Weights, mode: Any, args: Any, kwargs: dict[str, Any]
    ) -> tuple[Any, Weights]:
        out, updates = KerasForm.enter(self, entry, weights, mode, args, kwargs)
        return out, jax.lax.stop_gradient(updates)

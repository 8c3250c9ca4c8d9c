"""Keras 3, whose arrays are those of the backend that it runs on."""

from __future__ import annotations

import sys


def is_layer(model: object, backend: str | None = None) -> bool:
    """A program that has not imported Keras has no layers."""
    keras = sys.modules.get("keras")
    if keras is None or not isinstance(model, keras.Layer):
        return False
    return backend in (None, keras.backend.backend())

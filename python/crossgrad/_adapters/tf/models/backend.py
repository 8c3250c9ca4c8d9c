"""Questions to Keras, which a program that uses TF alone need not import."""

from __future__ import annotations

import sys


def is_layer(model: object) -> bool:
    keras = sys.modules.get("keras")
    return keras is not None and isinstance(model, keras.Layer)


def require_tf_backend() -> None:
    import keras

    if (backend := keras.backend.backend()) != "tensorflow":
        raise ValueError(
            f"wrap_module needs Keras to run on TensorFlow, not on {backend}. Set "
            "KERAS_BACKEND=tensorflow before importing keras."
        )

"""Keras layers and `tf.Module`s as the model that is wrapped, and a layer for a TF caller."""

from __future__ import annotations

import tensorflow as tf

from ...._keras import is_layer
from ...._protocol import Bridge, Functional, Models, Weights
from ..source import checkpointing


class TensorFlowModels(Models):
    def functional(self, model: object) -> Functional | None:
        from .form import VariableForm

        is_model = self.is_native(model) or isinstance(model, tf.Module)
        return VariableForm(model) if is_model else None

    def is_native(self, model: object) -> bool:
        return is_layer(model, "tensorflow")

    def present(self, bridge: Bridge) -> object:
        import keras

        if (backend := keras.backend.backend()) != "tensorflow":
            raise ValueError(
                f"wrap_module for TF needs Keras to run on TensorFlow, not on {backend}. Give "
                'source="keras", or set KERAS_BACKEND=tensorflow before importing keras.'
            )
        from ...._keras.layer import WrappedLayer

        return WrappedLayer(bridge)

    def _first_state(self, bridge: Bridge, weights: Weights) -> Weights | None:
        state = {name: weights[name] for name, role in bridge.roles.items() if role == "state"}
        return checkpointing.first_state(bridge.name, state, bool(bridge.form.seeds))

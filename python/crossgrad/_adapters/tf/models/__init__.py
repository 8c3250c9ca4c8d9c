"""Keras layers and `tf.Module`s as the model that is wrapped, and a layer for a TF caller."""

from __future__ import annotations

import tensorflow as tf

from ...._protocol import Bridge, Functional, Models
from .backend import is_layer, require_tf_backend


class TensorFlowModels(Models):
    def functional(self, model: object) -> Functional | None:
        from .form import VariableForm

        return VariableForm(model) if is_layer(model) or isinstance(model, tf.Module) else None

    def is_native(self, model: object) -> bool:
        return is_layer(model)

    def present(self, bridge: Bridge) -> object:
        require_tf_backend()
        from .layer import WrappedLayer

        return WrappedLayer(bridge)

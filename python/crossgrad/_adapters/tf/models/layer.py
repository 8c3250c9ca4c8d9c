"""Another framework's model as a Keras layer."""

from __future__ import annotations

import base64
import pickle
import re
import types
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from .... import _stored
from ...._protocol import Bridge, Weights
from ...._runtime.fusion.fused import SEED
from .. import private
from ..source import checkpointing

# The keyword for a call's arguments without their tensors, and what stands in each one's place.
_OUTLINE, _TENSOR = "crossgrad_outline", "<crossgrad tensor>"


@keras.saving.register_keras_serializable("crossgrad")
class WrappedLayer(keras.Layer):
    """Its weights have the names that they have in the original model."""

    # A `.keras` file records this, though Keras finds the class by its registered name.
    __module__ = _stored.__name__

    def __init__(self, bridge: Bridge, **options: Any) -> None:
        weights = bridge.initial_weights()
        # As in any Keras layer, floating-point inputs are cast to the type of the weights.
        floats = {weight.dtype.name for weight in weights.values() if weight.dtype.is_floating}
        options.setdefault("dtype", min(floats, default=None))
        options.setdefault("autocast", len(floats) == 1)
        super().__init__(**options)
        self._bridge, self._is_fused = bridge, bridge.route == "fused"
        # Keras does not look inside the namespace, so it tracks each variable once.
        made = {name: self._add(name, value) for name, value in weights.items()}
        self._made = types.SimpleNamespace(variables=made)
        self.built = True

    def _add(self, name: str, value: Any) -> Any:
        role = self._bridge.roles[name]
        if name == SEED:
            # An int32 variable lies on the host, where a program on a GPU cannot reach it.
            value = tf.cast(value, tf.int64)
        is_statistic = role == "state" and value.dtype.is_floating
        return self.add_weight(
            name=_keras_name(name),
            shape=tuple(value.shape),
            dtype=value.dtype.name,
            initializer=lambda shape, dtype=None: value,
            trainable=role == "trained",
            autocast=False,
            aggregation="mean" if is_statistic else "only_first_replica",
        )

    @tf.autograph.experimental.do_not_convert
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Keras refuses an argument that mixes tensors with other values, as `**kwargs` would.
        mode = {"training": kwargs.pop("training")} if "training" in kwargs else {}
        leaves = keras.tree.flatten([args, kwargs])
        if _OUTLINE not in kwargs and not all(map(_is_tensor, leaves)):
            outline = [_TENSOR if _is_tensor(leaf) else leaf for leaf in leaves]
            kwargs = {_OUTLINE: keras.tree.pack_sequence_as([args, kwargs], outline)}
            args = ([leaf for leaf in leaves if _is_tensor(leaf)],)
        return super().__call__(*args, **kwargs, **mode)

    @tf.autograph.experimental.do_not_convert
    def call(self, *args: Any, training: bool | None = None, **kwargs: Any) -> Any:
        if _OUTLINE in kwargs:
            tensors, outline = iter(args[0]), kwargs[_OUTLINE]
            leaves = [next(tensors) if _is_gap(x) else x for x in keras.tree.flatten(outline)]
            args, kwargs = keras.tree.pack_sequence_as(outline, leaves)
        variables = self._named()
        # A tape outside a `tf.function` asks for the gradient of whatever might have one.
        weights = {n: v if v.trainable else tf.stop_gradient(v) for n, v in variables.items()}
        first = self._first_state(weights) if self._is_fused else None
        weights = self._narrowed({**weights, **(first or {})})
        out, updates = self._bridge(weights, bool(training), args, kwargs)
        for name, value in () if first else updates.items():
            variables[name].assign(tf.cast(value, tf.int64) if name == SEED else value)
        return out

    def _first_state(self, weights: Weights) -> Weights | None:
        """A fused model draws from its state, which `tf.recompute_grad` finds moved on."""
        bridge = self._bridge
        state = {name: weights[name] for name, role in bridge.roles.items() if role == "state"}
        return checkpointing.first_state(bridge.name, state, bool(bridge.form.seeds))

    def _narrowed(self, weights: Weights) -> Weights:
        return {**weights, SEED: tf.cast(weights[SEED], tf.int32)} if SEED in weights else weights

    def write_back(self) -> Any:
        """Copies the weights into the original model, and returns it.

        An Equinox model is immutable, so the result is a new one.
        """
        return self._bridge.write_back(self._narrowed(self._named()))

    def save_own_variables(self, store: Any) -> None:
        for name, variable in self._named().items():
            store[_keras_name(name)] = variable

    def load_own_variables(self, store: Any) -> None:
        names = {_keras_name(name): name for name in self._bridge.roles}
        self._assign({names.get(key, key): store[key] for key in store.keys()}, "the checkpoint")  # noqa: SIM118

    def set_weights(self, weights: Sequence[Any]) -> None:
        names = {id(variable): name for name, variable in self._named().items()}
        order = [names[id(variable)] for variable in self.weights]
        order += [f"entry {n}" for n in range(len(order), len(weights))]
        self._assign(dict(zip(order, map(np.asarray, weights))), "the list of weights")

    def get_config(self) -> dict[str, Any]:
        model = base64.b64encode(pickle.dumps(self._bridge)).decode()
        options = {"name": self.name, "trainable": self.trainable}
        return {**options, "version": _stored.VERSION, "model": model}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> WrappedLayer:
        _stored.check_version(config.get("version", 0))
        if private.in_safe_mode is None:
            raise NotImplementedError(
                "This layer holds a pickled model, and Keras's private record of safe_mode is "
                "missing or switched off. Build the model and use load_weights."
            )
        if private.in_safe_mode() is not False:
            raise ValueError(
                "This layer holds a pickled model, and unpickling can run any code. If you trust "
                "the file, load it with safe_mode=False. Or build the model and use load_weights."
            )
        layer = cls(pickle.loads(base64.b64decode(config["model"])), name=config["name"])
        layer.trainable = config["trainable"]
        return layer

    def __reduce__(self) -> tuple[Any, ...]:
        values = {name: (v.numpy(), v.trainable) for name, v in self._named().items()}
        return _stored.Named("keras layer"), (self._bridge, self.name, self.trainable, values)

    def _named(self) -> Weights:
        return dict(self._made.variables)

    def _assign(self, values: Weights, what: str) -> None:
        # Keras itself loads whatever fits before it reports what does not.
        self._bridge.check(values, self._bridge.specs, what)
        for name, variable in self._named().items():
            variable.assign(np.asarray(values[name]))


def restore(bridge: Bridge, name: str, trainable: bool, values: Weights) -> WrappedLayer:
    layer = WrappedLayer(bridge, name=name)
    layer.trainable = trainable
    for key, variable in layer._named().items():
        variable.assign(values[key][0])
        variable.trainable = values[key][1]
    return layer


def _is_tensor(leaf: object) -> bool:
    return tf.is_tensor(leaf) or isinstance(leaf, keras.KerasTensor | keras.Variable | np.ndarray)


def _is_gap(leaf: object) -> bool:
    return isinstance(leaf, str) and leaf == _TENSOR


def _keras_name(name: str) -> str:
    return re.sub(r"[^\w.\-]", "_", name)

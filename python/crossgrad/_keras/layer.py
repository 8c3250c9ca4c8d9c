"""Another framework's model as a Keras layer."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import pickle
import re
import types
from collections.abc import Sequence
from typing import Any, TypeVar

import keras
import numpy as np

from .. import _stored
from .._protocol import Bridge, Weights
from .._protocol.models import Entry, Path
from .._runtime import members, registry
from .._runtime.fusion.fused import SEED
from . import private

F = TypeVar("F")

# The keyword for a call's arguments without their tensors, and what stands in each one's place.
_OUTLINE, _TENSOR = "crossgrad_outline", "<crossgrad tensor>"
_PATH = "crossgrad_path"
_TENSORS = keras.KerasTensor, keras.Variable, np.ndarray
_BACKEND = keras.backend.backend()
_MADE_HERE: set[bytes] = set()


def _unconverted(function: F) -> F:
    """Keeps TF's AutoGraph from rewriting a function."""
    vars(function)["autograph_info__"] = None
    return function


@keras.saving.register_keras_serializable("crossgrad")
class WrappedLayer(keras.Layer):
    """Its weights have the names that they have in the original model."""

    # A `.keras` file records this, though Keras finds the class by its registered name.
    __module__ = _stored.__name__

    def __init__(self, bridge: Bridge, **options: Any) -> None:
        if registry.resolve(bridge.source, "source") is not registry.resolve(_BACKEND, "source"):
            bridge = bridge._for_source(_BACKEND)
        weights = bridge.initial_weights()
        # As in any Keras layer, floating-point inputs are cast to the type of the weights.
        floats = set(filter(keras.backend.is_float_dtype, map(_dtype, weights.values())))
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
        if name == SEED and _BACKEND == "tensorflow":
            # An int32 variable lies on the host, where a program on a GPU cannot reach it.
            value = keras.ops.cast(value, "int64")
        is_statistic = role == "state" and keras.backend.is_float_dtype(_dtype(value))
        return self.add_weight(
            # torch allows no dot in the name of a parameter.
            name=_keras_name(name.replace(".", "-") if _BACKEND == "torch" else name),
            shape=tuple(value.shape),
            dtype=_dtype(value),
            initializer=lambda shape, dtype=None: value,
            trainable=role == "trained",
            autocast=False,
            aggregation="mean" if is_statistic else "only_first_replica",
        )

    @_unconverted
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Keras refuses an argument that mixes tensors with other values, as `**kwargs` would.
        mode = {"training": kwargs.pop("training")} if "training" in kwargs else {}
        leaves = keras.tree.flatten([args, kwargs])
        if _OUTLINE not in kwargs and not all(map(_is_tensor, leaves)):
            outline = [_TENSOR if _is_tensor(leaf) else leaf for leaf in leaves]
            kwargs = {_OUTLINE: keras.tree.pack_sequence_as([args, kwargs], outline)}
            args = ([leaf for leaf in leaves if _is_tensor(leaf)],)
        return super().__call__(*args, **kwargs, **mode)

    @_unconverted
    def call(self, *args: Any, training: bool | None = None, **kwargs: Any) -> Any:
        if _OUTLINE in kwargs:
            tensors, outline = iter(args[0]), kwargs[_OUTLINE]
            leaves = [next(tensors) if _is_gap(x) else x for x in keras.tree.flatten(outline)]
            args, kwargs = keras.tree.pack_sequence_as(outline, leaves)
        # A saved model holds lists in place of tuples.
        path = tuple(x if isinstance(x, str) else tuple(x) for x in kwargs.pop(_PATH, ()))
        variables, bridge = self._named(), self._bridge
        weights = {
            name: _lent(variable, bridge.roles[name]) for name, variable in variables.items()
        }
        # A fused model draws from its state, which a recomputation finds moved on.
        models = registry.resolve(bridge.source, "source").adapter.models
        first = models._first_state(bridge, weights) if self._is_fused else None
        weights = self._narrowed({**weights, **(first or {})})
        out, updates = bridge._enter(Entry(path), weights, bool(training), args, kwargs)
        for name, value in () if first else updates.items():
            variables[name].assign(keras.ops.cast(value, variables[name].dtype))
        return out

    def __getattr__(self, name: str) -> Any:
        # Only on the torch backend does a layer look further itself.
        with contextlib.suppress(AttributeError):
            return super().__getattr__(name)
        if name.startswith("_") or "_made" not in vars(self) or hasattr(type(self), name):
            # A property that raised is asked again, for its own error.
            return object.__getattribute__(self, name)
        return members.member(self._bridge._find, self._enter, (name,))

    def __getitem__(self, key: Any) -> Any:
        return members.member(self._bridge._find, self._enter, (members.item(key),))

    @_unconverted
    def _enter(self, path: Path, args: Any, kwargs: dict[str, Any]) -> Any:
        return self(*args, **kwargs, **{_PATH: path})

    def _narrowed(self, weights: Weights) -> Weights:
        if SEED not in weights:
            return weights
        return {**weights, SEED: keras.ops.cast(weights[SEED], "int32")}

    def write_back(self) -> Any:
        """Copies the weights into the original model, and returns it.

        For an immutable model, such as Equinox's, the result is a new one.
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
        _MADE_HERE.add(_digest(model))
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
        # Outside a load, as in `clone_model`, nobody has said whether to trust a pickle.
        is_safe = private.in_safe_mode()
        if is_safe or (is_safe is None and _digest(config["model"]) not in _MADE_HERE):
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


def _digest(model: str) -> bytes:
    return hashlib.sha256(model.encode()).digest()


def _dtype(tensor: Any) -> str:
    return str(keras.backend.standardize_dtype(tensor.dtype))


def _lent(variable: Any, role: str) -> Any:
    # A tape outside a `tf.function` asks for the gradient of whatever might have one.
    weight = variable if variable.trainable else keras.ops.stop_gradient(variable)
    # torch assigns in place, and the backward pass may read the old state.
    return weight.clone() if role == "state" and _BACKEND == "torch" else weight


def _is_tensor(leaf: object) -> bool:
    return keras.ops.is_tensor(leaf) or isinstance(leaf, _TENSORS)


def _is_gap(leaf: object) -> bool:
    return isinstance(leaf, str) and leaf == _TENSOR


def _keras_name(name: str) -> str:
    return re.sub(r"[^\w.\-]", "_", name)

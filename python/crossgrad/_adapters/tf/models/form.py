"""Keras layers and `tf.Module`s in functional form.

The model is traced with its own variables. Each call then runs that graph on fresh variables over
the given weights, which also reaches those that the model's own `tf.function`s have captured.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import tensorflow as tf

from ...._core import Spec
from ...._keras import is_layer
from ...._keras import variables as keras_variables
from ...._protocol import Array, Role, Weights
from ...._protocol.models import Entry, Path
from ...._runtime.forms import Composite, has_parameter, unique
from ...._runtime.members import follow
from ...._runtime.reach import Versions
from ..target.lower import variables
from ..target.tracing import is_written
from ..target.unsharing import transient

_Found = Iterator[tuple[str, Any, Role]]


class VariableForm(Composite):
    def __init__(self, module: Any) -> None:
        self.module, self.name = module, type(module).__name__
        self.roles = {}
        self.variables: dict[str, Any] = {}
        self.names: dict[int, str] = {}
        for path, variable, role in _variables(module, (), set()):
            if id(variable.handle) not in self.names:
                name = self.names[id(variable.handle)] = unique(path, self.roles)
                self.variables[name], self.roles[name] = variable, role
        self.seeds = self._find_seeds()
        keras = sys.modules.get("keras")
        self.part_types = (tf.Module, keras.Layer, keras.Model) if keras else (tf.Module,)
        self.switches = None if _takes_training(module) else ()
        self.functions: dict[Path, tuple[Any, bool]] = {}
        self.versions = Versions()
        self.written: dict[Any, set[str]] = {}
        self.lock = threading.Lock()

    def read(self) -> Weights:
        return {name: variable.read_value() for name, variable in self.variables.items()}

    def stand_in(self, name: str, spec: Spec, device: int | None) -> Array | None:
        variable = self.variables[name]
        if device is not None or variable.shape != spec.shape:
            return None
        with tf.init_scope():
            return tf.cast(variable.read_value(), spec.dtype)

    def _find_seeds(self) -> list[str]:
        """Keras's seed generators, and those of `tf.random.Generator`."""
        kinds = keras_variables.SEED_NAME, "StateVar"
        return [name for name, v in self.variables.items() if any(k in v.name for k in kinds)]

    def adopt(self, roles: dict[str, Role]) -> None:
        # Keras may name the variables of a copy differently, but keeps their order.
        self.roles, self.variables = roles, dict(zip(roles, self.variables.values(), strict=True))
        self.names = {id(variable.handle): name for name, variable in self.variables.items()}
        self.seeds = self._find_seeds()

    def synonyms(self, names: Collection[str]) -> dict[str, str]:
        return keras_variables.synonyms(names, self.roles)

    def enter(
        self, entry: Entry, weights: Weights, mode: Any, args: Any, kwargs: dict[str, Any]
    ) -> tuple[Any, Weights]:
        if entry.path not in self.functions:
            self.functions[entry.path] = _traced(follow(self.module, entry.path))
        function, takes_training = self.functions[entry.path]
        if takes_training and mode is not None:
            kwargs = {**kwargs, "training": mode}
        # The graph's captures are shared by all threads.
        with self.lock:
            # A trace would know an object among the arguments by its identity alone.
            version = self.versions.of(tf.nest.flatten((args, kwargs)))
            graph = function.get_concrete_function(args, kwargs, version)
            written = self._written(graph)
            own = list(graph.captured_inputs)
            names = [self.names.get(id(capture)) for capture in own]
            fresh = {name: self._variable(name, weights[name]) for name in names if name}
            linked = [name for name in fresh if self.roles[name] != "state"]
            handles = {name: variable.handle for name, variable in fresh.items()}
            handles.update(zip(linked, _link(weights, handles, linked)))
            graph.set_external_captures([handles[n] if n else c for n, c in zip(names, own)])
            try:
                out = graph(args, kwargs, version)
            finally:
                graph.set_external_captures(own)
        updates = {name: fresh[name].read_value() for name in fresh if name in written}
        for name in linked:
            if name in updates:
                self._check_unchanged(name, updates.pop(name), weights[name])
        return out, updates

    def write_back(self, weights: Weights) -> object:
        for name, variable in self.variables.items():
            variable.assign(tf.cast(weights[name], variable.dtype))
        return self.module

    def _written(self, graph: Any) -> set[str]:
        """What a traced call may change. Refuses weights that would go untrained."""
        if graph not in self.written:
            for variable in graph.trainable_variables:
                if id(variable.handle) not in self.names:
                    raise ValueError(
                        f"{self.name}: the call uses the variable {variable.name!r}, which the "
                        "model did not hold when it was wrapped. Call the model once before "
                        "wrap_module, and keep each variable in an attribute."
                    )
            names = (
                self.names.get(id(c)) for c, inside in graph.graph.captures if is_written(inside)
            )
            self.written[graph] = {name for name in names if name}
        return self.written[graph]

    def _check_unchanged(self, name: str, after: Array, before: Array) -> None:
        before = tf.cast(before, after.dtype)
        message = (
            f'{self.name}: the call assigned to the weight "{name}". Keep what a call changes in '
            "a variable that is made with trainable=False."
        )
        if not tf.executing_eagerly():
            tf.debugging.Assert(tf.reduce_all(after == before), [message])
        elif after.numpy().tobytes() != before.numpy().tobytes():
            raise ValueError(message)

    def _variable(self, name: str, value: Array) -> Any:
        """A variable over the memory of `value`. TF copies that before it writes to it."""
        keras_variables.refuse_wider(self.name, name, value, self.variables[name])
        value = tf.cast(value, self.variables[name].dtype)
        if variables.are_allowed.get() and not tf.executing_eagerly():
            return variables.Local(value)
        return transient(tf.Variable(value, trainable=False))


def _takes_training(function: Any) -> bool:
    # The signature of a module whose `__call__` is a `tf.function` has to be asked of that.
    call = function.__call__ if isinstance(function, tf.Module) and callable(function) else function
    return is_layer(function) or has_parameter(call, "training")


def _traced(function: Any) -> tuple[Any, bool]:
    return tf.function(lambda args, kwargs, _: function(*args, **kwargs)), _takes_training(function)


def _link(weights: Weights, handles: Weights, names: list[str]) -> list[Array]:
    """The named handles, whose gradients now flow on to the weights that they were made of."""

    @tf.custom_gradient
    def link(*values: Array) -> tuple[list[Array], Any]:
        def gradients(*seeds: Array | None) -> list[Array | None]:
            found = [
                None if seed is None else tf.cast(tf.convert_to_tensor(seed), value.dtype)
                for seed, value in zip(seeds, values)
            ]
            return found + [None] * len(known)

        return own, gradients

    own = [handles[name] for name in names]
    # In a graph, TF would look for the `tf.Variable` of each handle that is no argument.
    known = [] if tf.executing_eagerly() else own
    return list(link(*(weights[name] for name in names), *known)) if names else []


def _variables(value: Any, path: tuple[str, ...], seen: set[int]) -> _Found:
    """Each `tf.Variable` in `value`, under its Keras path or else its attribute path."""
    if id(value) in seen:
        return
    seen.add(id(value))
    children: Any = ()
    if isinstance(value, tf.Variable):
        yield ".".join(path), value, "trained" if value.trainable else "state"
    elif isinstance(value, tf.random.Generator):
        yield ".".join(path), value.state, "state"
    elif is_layer(value):
        if not is_layer(value, "tensorflow"):
            raise ValueError(
                f'"{".".join(path)}" is a Keras layer on another backend than TensorFlow. Set '
                "KERAS_BACKEND=tensorflow before importing keras."
            )
        for variable, role in keras_variables.variables_of(value):
            yield ".".join((*path, variable.path)), variable.value, role
    elif isinstance(value, tf.Module):
        children = [
            (key, part) for key, part in vars(value).items() if not key.startswith("_self_")
        ]
    elif isinstance(value, Mapping):
        children = list(value.items())
    elif isinstance(value, list | tuple):
        children = enumerate(value)
    for key, child in children:
        yield from _variables(child, (*path, str(key)), seen)

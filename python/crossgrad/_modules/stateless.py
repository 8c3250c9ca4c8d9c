"""A model for a source whose optimizers work on plain trees of arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from .. import _core, _stored
from .._protocol import Array, Bridge, Weights
from .._protocol.models import WHOLE, Entry
from .._runtime import members
from .._runtime.registry import overrides
from .._wrap import convert


class StatelessModel:
    """What `wrap_module` returns for JAX, Dr.Jit, and any source with no kind of model of its own.

    Attributes:
        params: The initial trainable weights, by name.
        state: The initial values of all others: buffers, statistics and frozen weights.
    """

    def __init__(self, bridge: Bridge) -> None:
        self._bridge = bridge
        self._params = {name: None for name, role in bridge.roles.items() if role == "trained"}
        self._state = {name: None for name in bridge.roles if name not in self._params}
        weights = bridge.initial_weights()
        self.params: Weights = {name: weights[name] for name in self._params}
        self.state: Weights = {name: weights[name] for name in self._state}

    def apply(
        self,
        params: Mapping[str, Array],
        state: Mapping[str, Array],
        /,
        *args: Any,
        training: bool | None = None,
        **kwargs: Any,
    ) -> tuple[Any, Weights]:
        """Calls the model with these weights, and returns its result and the next state.

        Without `training`, the mode is the one that the original model is in now.
        """
        return self._apply(WHOLE, params, state, *args, training=training, **kwargs)

    def method(self, name: str) -> Callable[..., tuple[Any, Weights]]:
        """A function like `apply` for a method or a part, such as `"encode"` or `"blocks.-1"`."""
        path = members.path_of(name)
        if not callable(self._bridge._find(path)[0]):
            raise TypeError(f"{members.label(self._bridge.name, path)} cannot be called.")
        return functools.partial(self._apply, Entry(path))

    def _apply(
        self,
        entry: Entry,
        params: Mapping[str, Array],
        state: Mapping[str, Array],
        /,
        *args: Any,
        training: bool | None = None,
        **kwargs: Any,
    ) -> tuple[Any, Weights]:
        if training is not None and not isinstance(training, bool):
            raise TypeError(
                f"{self._bridge.name}: training must be True, False or None, not a "
                f"{type(training).__name__}. In compiled code, make it a static argument."
            )
        weights = {name: self._own(name, w) for name, w in self._merged(params, state).items()}
        out, updates = self._bridge._enter(entry, weights, training, args, kwargs)
        return out, {name: updates.get(name, weights[name]) for name in self._state}

    def write_back(self, params: Mapping[str, Array], state: Mapping[str, Array]) -> Any:
        """Copies these weights into the original model, and returns it.

        For an immutable model, such as Equinox's, the result is a new one.
        """
        weights = self._merged(params, state)
        return self._bridge.write_back({name: _gathered(w) for name, w in weights.items()})

    def _merged(self, params: Mapping[str, Array], state: Mapping[str, Array]) -> Weights:
        for what, given in ("params", params), ("state", state):
            if not isinstance(given, Mapping):
                raise TypeError(
                    f"{self._bridge.name}: {what} must map names to arrays, not be a "
                    f"{type(given).__name__}. The first two arguments are params and state."
                )
        params, state = self._bridge.renamed(params, state)
        self._bridge.check(params, self._params, "params")
        self._bridge.check(state, self._state, "state")
        return {n: params[n] if n in self._params else state[n] for n in self._bridge.roles}

    def _own(self, name: str, value: Array) -> Array:
        """The weight as an array of the source. A checkpoint is often loaded as NumPy's."""
        owner, source = _core.framework_of(value), self._bridge.source
        if isinstance(value, _core.Tracked) or (owner is not None and owner.adapter.name == source):
            return value
        if owner is None or not _differentiates(owner):
            return convert(value, source, copy=True)
        raise TypeError(
            f'{self._bridge.name}: "{name}" is an array of {owner.adapter.name}, but the source is '
            f"{source}. Convert it with crossgrad.convert."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _stored.blank, (_stored.Named("stateless model"),), vars(self)

    def __repr__(self) -> str:
        return f"<{self._bridge.source} -> {self._bridge.target} wrap of {self._bridge.name}>"


def _gathered(weight: Array) -> Array:
    owner = _core.framework_of(weight)
    return weight if owner is None else owner.adapter.arrays._gathered(weight)


def _differentiates(framework: _core.Framework) -> bool:
    """Whether its arrays may carry a derivative, which a conversion would cut."""
    adapter = framework.adapter
    return overrides(adapter.target, "linearize") or overrides(adapter.source, "bind")

"""The part of an adapter that `wrap_module` uses.

Each kind of model has one `Functional` form, and each source one way to present a `Bridge`.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

from .._core import Spec
from .flat import Array

Role: TypeAlias = Literal["trained", "frozen", "state"]
"""A call may change state, which has no derivative. It only reads the other two."""

Weights: TypeAlias = dict[str, Array]

Path: TypeAlias = tuple[Any, ...]
"""The way to a method or a part of a model. A step is a name, or a tuple that stands for `[]`."""


class Entry(NamedTuple):
    """Where a call enters a model, and the parts that have a mode of their own, by name."""

    path: Path = ()
    modes: tuple[tuple[str, bool], ...] = ()


WHOLE = Entry()


class Models:
    """A framework's models: how others train them, and how it trains those of others.

    A subclass defines `functional` for the first, and `present` and `is_native` for the second.

    Examples:
        >>> import crossgrad as cg, torch
        >>> class Closures(cg.Models):
        ...     def present(self, bridge):
        ...         weights = bridge.initial_weights()
        ...         return lambda *args: bridge(weights, None, args, {})[0]
        >>> Closures().functional(torch.nn.Linear(2, 2)) is None
        True
    """

    def functional(self, model: object) -> Functional | None:
        """The model's functional form, or `None` if it is no model of this framework."""
        return None

    def is_native(self, model: object) -> bool:
        """Whether the framework trains this model as it is, so that `wrap_module` returns it."""
        return False

    def _as_initial(self, weights: Weights) -> Weights:
        """Copies of a foreign model's weights, as the framework's own models would start with."""
        return weights

    def present(self, bridge: Bridge) -> object:
        """What `wrap_module` returns to a caller in this framework.

        For `None`, the caller gets an object with `params`, `state`, `apply` and `write_back`.
        """
        return None

    def _first_state(self, bridge: Bridge, weights: Weights) -> Weights | None:
        """If a checkpoint is recomputing a fused Keras layer, its state in the first run."""
        return None


class Functional:
    """A model as named weights and a pure function, in its own framework's arrays.

    A subclass sets `module`, `name` and `roles`, and defines `read`, `apply` and `write_back`.
    Weights have a `shape` and a `dtype`. A tied weight appears once.

    Examples:
        >>> import crossgrad as cg, numpy as np
        >>> class Scale(cg.Functional):
        ...     def __init__(self, module):
        ...         self.module, self.name, self.roles = module, "Scale", {"by": "trained"}
        ...     def read(self):
        ...         return dict(self.module)
        ...     def apply(self, weights, mode, args, kwargs):
        ...         return weights["by"] * args[0], {}
        ...     def write_back(self, weights):
        ...         self.module.update(weights)
        ...         return self.module
        >>> form = Scale({"by": np.array([2.0])})
        >>> form.apply(form.read(), None, (np.array([3.0]),), {})
        (array([6.]), {})
    """

    _crossgrad_reaches = ("module",)

    module: Any
    """The model."""

    name: str
    """Its name in messages."""

    roles: dict[str, Role]
    """Per weight: `"trained"`, `"frozen"`, or `"state"`, which alone a call may change."""

    training: bool | None = None
    """The mode that the model was found in, if it keeps one."""

    seeds: Collection[str] = ()
    """The state from which the model draws: integers, any values of which are valid."""

    may_be_traced = False
    """Whether the target may compile `apply`, with all but its arrays static."""

    def read(self) -> Weights:
        """The model's own weights, in the order of `roles`."""
        raise NotImplementedError

    def stand_in(self, name: str, spec: Spec, device: int | None) -> Array | None:
        """The model's own weight, where shapes can be inferred with it in place of another."""
        return None

    def adopt(self, roles: dict[str, Role]) -> None:
        """Takes on the names and roles of the form that this model was copied from."""
        self.roles = roles

    def synonyms(self, names: Collection[str]) -> dict[str, str]:
        """Maps these names to the model's, if another instance of it has them in their place."""
        return {}

    def mode(self, training: bool | None) -> Hashable:
        """All that `apply` needs to run in this mode; for `None`, in the model's present one.

        It is asked when the call is made or traced, which may be long before `apply` runs.
        """
        return training

    def apply(
        self, weights: Weights, mode: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, Weights]:
        """The result, and the new values of the state that may have changed.

        It leaves the model and `weights` as they were, and may run on several threads at once.
        """
        raise NotImplementedError

    def _share_frozen(self) -> None:
        """Leaves the frozen weights to the original, and out of `roles`."""
        raise ValueError(f"{self.name}: share_frozen=True is for torch models.")

    def _draw_seed(self) -> int | None:
        """Where a fused model's key starts. `None` if its generators are among its state."""
        return None

    def write_back(self, weights: Weights) -> object:
        """Gives the model these weights, which fit. Returns it, or an immutable one's successor."""
        raise NotImplementedError


class Bridge:
    """Another framework's model in the source's arrays, as `Models.present` receives it.

    It can be pickled and deep-copied if the model can.

    Examples:
        >>> import crossgrad as cg, torch
        >>> class Trainable:
        ...     def __init__(self, bridge: cg.Bridge):
        ...         self.bridge, self.weights = bridge, bridge.initial_weights()
        ...     def __call__(self, *args, **kwargs):
        ...         out, state = self.bridge(self.weights, True, args, kwargs)
        ...         self.weights.update(state)
        ...         return out
        ...     def write_back(self):
        ...         return self.bridge.write_back(self.weights)
    """

    name: str
    """The model's name in messages."""

    source: str
    """The caller's framework."""

    route: str
    """As it was given to `wrap_module`."""

    target: str
    """The model's framework."""

    form: Functional
    """The model's functional form, which tells its `training` mode and its `seeds`."""

    roles: dict[str, Role]
    """As in `Functional`."""

    specs: dict[str, Spec]
    """Each weight's shape and dtype in the model."""

    def __call__(
        self, weights: Weights, training: bool | None, args: Any, kwargs: dict[str, Any]
    ) -> tuple[Any, Weights]:
        """The model's result, and the state that may have changed. It is a wrapped call.

        If `training` is `None`, the mode is the one that the model is in.
        """
        raise NotImplementedError

    def _enter(
        self, entry: Entry, weights: Weights, training: bool | None, args: Any, kwargs: Any
    ) -> tuple[Any, Weights]:
        """The same call, of any method or part."""
        raise NotImplementedError

    def _find(self, path: Path) -> tuple[Any, bool]:
        """What the model has there, and whether it is a method or a part, and so no setting."""
        raise NotImplementedError

    def _for_source(self, source: str) -> Bridge:
        """The same model for another caller, as when Keras loads it on another backend."""
        raise NotImplementedError

    def initial_weights(self) -> Weights:
        """Copies of the model's weights."""
        raise NotImplementedError

    def write_back(self, weights: Weights) -> object:
        """Copies arrays of any framework into the model, if all of them fit, and returns it."""
        raise NotImplementedError

    def renamed(self, *parts: Mapping[str, Any]) -> list[Weights]:
        """The parts of a checkpoint under this model's names, where those are made up anew."""
        raise NotImplementedError

    def check(
        self, given: Mapping[str, Any], names: Collection[str], what: str, partial: bool = False
    ) -> None:
        """Raises unless `given` has these names, each with its weight's shape and kind of number.

        With `partial`, other names may be there, and these may be missing. The error calls `given`
        by the words in `what`.
        """
        raise NotImplementedError

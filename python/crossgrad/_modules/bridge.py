"""Carries a model's functional form across to the source, and checks what comes back."""

from __future__ import annotations

import types
from collections.abc import Collection, Mapping
from typing import Any, NoReturn

from .. import _protocol, _stored
from .._core import Spec
from .._protocol import Array, Functional, Role, Weights
from .._protocol.models import WHOLE, Entry, Path
from .._runtime import members, registry
from .._runtime.forms import Composite
from .._wrap import Route, convert, wrap
from . import flat

_CONTAINERS = (tuple, list, Mapping)
_RUNNERS = ("forward", "call", "__call__")
_SAME_FAMILY = "Use weights that were saved from a model of the same architecture."


def _functional(module: object) -> tuple[str, Functional]:
    # A registered framework's models may derive from those of a built-in one.
    for framework in sorted(registry.imported(), key=lambda f: f.adapter.name in registry.BUILT_IN):
        if (form := framework.adapter.models.functional(module)) is not None:
            return framework.adapter.name, form
    raise TypeError(
        "wrap_module takes a torch.nn.Module, a Keras model or layer, a tf.Module, a Flax NNX "
        "module, an Equinox module, a pair of a Linen or Haiku model and its variables, or a model "
        f"of a registered adapter, not a {type(module).__name__}. For a function, use wrap."
    )


class Bridge(_protocol.Bridge):
    def __init__(
        self,
        module: object,
        source: str,
        roles: dict[str, Role] | None = None,
        route: Route = "auto",
        out: object = None,
        copy: bool | None = None,
        share_frozen: bool = False,
    ) -> None:
        self.module, self.source, self.route = module, source, route
        self._options = route, out, copy, share_frozen
        self.target, form = _functional(module)
        self._composite = form if isinstance(form, Composite) else None
        if share_frozen:
            form._share_frozen()
        if route == "fused" and (seed := form._draw_seed()) is not None:
            from .seeded import SeededForm

            form = SeededForm(form, self.target, seed)
        if roles is not None:
            form.adopt(roles)
        self.form, self.name, self.roles = form, form.name, form.roles
        self.specs = {name: _spec(value) for name, value in form.read().items()}
        # In a tuple, since older versions of Dynamo take an attribute with `__get__` for a method.
        self._runs = tuple(
            wrap(source, self.target, route=route, out=declared, copy=copy)(
                flat.body(form, declared)
            )
            for declared in (flat.declared(form, out), None)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _stored.Named("bridge"), (self.module, self.source, self.roles, *self._options)

    def __call__(
        self, weights: Weights, training: bool | None, args: Any, kwargs: dict[str, Any]
    ) -> tuple[Any, Weights]:
        return self._enter(WHOLE, weights, training, args, kwargs)

    def _enter(
        self, entry: Entry, weights: Weights, training: bool | None, args: Any, kwargs: Any
    ) -> tuple[Any, Weights]:
        context = {flat.WEIGHTS: weights, flat.MODE: self.form.mode(training)}
        if entry.path or entry.modes:
            found = self._find(entry.path)[0]
            if entry.path and not callable(found):
                raise TypeError(f"{members.label(self.name, entry.path)} cannot be called.")
            # The runtime learns what a body may do from the code that it can reach.
            code = found.__func__ if isinstance(found, types.MethodType) else None
            context[flat.ENTRY] = entry.path, entry.modes, code
        result: tuple[Any, Weights] = self._runs[1 if entry.path else 0](*args, **kwargs, **context)
        return result

    def _find(self, path: Path) -> tuple[Any, bool]:
        if (form := self._composite) is None:
            raise AttributeError(f"{self.name}: only the model itself can be called.")
        if not path:
            return form.root(), True
        owner = members.follow(form.root(), path[:-1])
        value, step = members.follow(owner, path[-1:]), path[-1]
        if isinstance(value, form.part_types):
            return value, True
        if isinstance(value, types.MethodType) and step not in _RUNNERS:
            if isinstance(step, str) and members.manages(owner, step, form.part_types):
                self._refuse(path, f"is a method with which {self.target} manages the original")
        elif members.is_setting(value):
            if members.is_computed(owner, step):
                self._refuse(path, "is a property, which would see the original's weights")
            return value, False
        elif hasattr(value, "shape") or not (callable(value) or isinstance(value, _CONTAINERS)):
            self._refuse(path, "holds arrays of the original, and not the weights under training")
        return value, True

    def _refuse(self, path: Path, reason: str) -> NoReturn:
        raise AttributeError(
            f"{members.label(self.name, path)} {reason}. Use the wrapped model's own weights and "
            "methods, or the original after write_back."
        )

    def _for_source(self, source: str) -> Bridge:
        name = registry.resolve(source, "source").adapter.name
        return Bridge(self.module, name, self.roles, *self._options)

    def initial_weights(self) -> Weights:
        # The source's optimizer and the model's may each write in place.
        models = registry.resolve(self.source, "source").adapter.models
        return models._as_initial(self._copied(self.form.read(), self.source))

    def write_back(self, weights: Weights) -> object:
        self.check(weights, self.specs, "the weights")
        weights = self._copied({name: weights[name] for name in self.specs}, self.target)
        for name, expected in self.specs.items():
            found = _spec(weights[name]).dtype
            # A source without 64-bit types holds such integers in 32 bits.
            narrowed = expected.dtype if expected.inexact else expected.dtype.replace("64", "32")
            if found not in (expected.dtype, narrowed):
                raise TypeError(
                    f'{self.name}: "{name}" in the weights is {found}, but the model has '
                    f"{expected.dtype}. Cast it first."
                )
        return self.form.write_back(weights)

    def renamed(self, *parts: Mapping[str, Any]) -> list[Weights]:
        synonyms = self.form.synonyms([name for part in parts for name in part])
        return [{synonyms.get(name, name): value for name, value in part.items()} for part in parts]

    def check(
        self, given: Mapping[str, Any], names: Collection[str], what: str, partial: bool = False
    ) -> None:
        missing = [name for name in names if name not in given]
        unknown = [name for name in given if name not in names]
        if (missing or unknown) and not partial:
            faults = [f"{_listed(missing)} missing from"] if missing else []
            faults += [f"{_listed(unknown)} not expected in"] if unknown else []
            raise ValueError(f"{self.name}: {', and '.join(faults)} {what}. {_SAME_FAMILY}")
        for name in names:
            if name in given:
                self._check_weight(name, given[name], what)

    def _check_weight(self, name: str, value: Array, what: str) -> None:
        expected, label = self.specs[name], f'{self.name}: "{name}" in {what}'
        if not hasattr(value, "shape"):
            raise TypeError(f"{label} is a {type(value).__name__}, not an array. {_SAME_FAMILY}")
        if tuple(value.shape) != expected.shape:
            raise ValueError(
                f"{label} has shape {tuple(value.shape)}, but the model has {expected.shape}. "
                f"{_SAME_FAMILY}"
            )
        # Another precision is the caller's choice.
        if hasattr(value, "dtype") and Spec((), value.dtype).inexact != expected.inexact:
            raise TypeError(
                f"{label} is {Spec((), value.dtype).dtype}, but the model has {expected.dtype}. "
                f"{_SAME_FAMILY}"
            )

    def _copied(self, weights: Weights, framework: str) -> Weights:
        try:
            copies: Weights = convert(weights, framework, copy=True)
        except (TypeError, ValueError) as error:
            message = str(error).replace("convert: tree", f"{self.name}: weights", 1)
            raise type(error)(message) from None
        return copies


def _spec(array: Array) -> Spec:
    return Spec(tuple(array.shape), array.dtype)


def _listed(names: list[str]) -> str:
    shown = ", ".join(f'"{name}"' for name in names[:5])
    rest = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return f"{shown}{rest} {'is' if len(names) == 1 else 'are'}"

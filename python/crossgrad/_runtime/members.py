"""The methods and parts of a wrapped model, and the paths that lead to them."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any

from .._protocol.models import Path
from .containers import holds_arrays

_SEARCHED = 1 << 10


def follow(model: Any, path: Path) -> Any:
    for step in path:
        if isinstance(step, tuple):
            model = model[step[0] if len(step) == 1 else slice(*step)]
        elif isinstance(model, Mapping):
            entries = {str(key): value for key, value in model.items()}
            model = getattr(types.SimpleNamespace(**entries), step)
        elif step.lstrip("-").isdigit() and not hasattr(model, step):
            model = model[int(step)]
        else:
            model = getattr(model, step)
    return model


def path_of(name: str) -> Path:
    return tuple(name.split(".")) if name else ()


def item(key: Any) -> tuple[Any, ...]:
    """The step for `[key]`."""
    return (key.start, key.stop, key.step) if isinstance(key, slice) else (key,)


def label(model_name: str, path: Path) -> str:
    return model_name + "".join(f".{s}" if isinstance(s, str) else str(list(s)) for s in path)


def is_setting(value: object) -> bool:
    """Whether a value says the same whatever the weights are, as a size or a configuration does."""
    if value is None or isinstance(value, bool | int | float | str):
        return True
    if isinstance(value, tuple | list | dict):
        return all(map(is_setting, value.values() if isinstance(value, dict) else value))
    if callable(value) or hasattr(value, "shape"):
        return False
    return not holds_arrays(value, _SEARCHED)


def is_computed(owner: object, step: object) -> bool:
    found = inspect.getattr_static(type(owner), step, None) if isinstance(step, str) else None
    return isinstance(found, property | functools.cached_property)


def manages(owner: object, name: str, bases: tuple[type, ...]) -> bool:
    """Whether a method is one of the framework's base classes, or one that any container has."""
    containers = (list, dict) if isinstance(owner, Sized) else ()
    own = (cls for cls in bases if isinstance(owner, cls))
    return any(hasattr(cls, name) for cls in (*own, *containers))


class Member:
    """A method, a part or a list of parts, which runs on the weights that are being trained."""

    def __init__(self, find: Callable[[Path], Any], call: Callable[..., Any], path: Path) -> None:
        """`find` is the bridge's. `call` takes a path, `args` and `kwargs`."""
        self._find, self._call, self._path = find, call, path

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(self._path, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return member(self._find, self._call, (*self._path, name))

    def __setattr__(self, name: str, value: object) -> None:
        if not name.startswith("_"):
            raise AttributeError(f"{name} cannot be set here. Set it in the original model.")
        super().__setattr__(name, value)

    def __getitem__(self, key: Any) -> Any:
        return member(self._find, self._call, (*self._path, item(key)))

    def __len__(self) -> int:
        return len(self._find(self._path)[0])

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        return iterate(self, self._find(self._path)[0])

    def __repr__(self) -> str:
        return f"<{label('member', self._path)} of a wrapped model>"


def member(find: Callable[[Path], Any], call: Callable[..., Any], path: Path) -> Any:
    value, runs = find(path)
    return Member(find, call, path) if runs else value


def iterate(stand_in: Any, original: Any) -> Iterator[Any]:
    """The keys of a mapping, or the items of what stands in for a sequence."""
    if hasattr(original, "keys"):
        return iter(list(original.keys()))
    return iter([stand_in[n] for n in range(len(original))])

"""Finds a framework's adapter by name, by module or by the type of an array."""

from __future__ import annotations

import atexit
import contextlib
import importlib
import sys
import types
from collections.abc import Iterator

from .. import _core
from .._core import Framework
from .._protocol import Adapter, Arrays, Source, Target
from .exiting import shut_down

# Per built-in adapter: the package to import, and the other top-level modules of its types.
BUILT_IN = {
    "torch": ("torch",),
    "jax": ("jax", "jaxlib"),
    "tf": ("tensorflow", "keras"),
    "drjit": ("drjit", "mitsuba"),
    "numpy": ("numpy", "ml_dtypes"),
    "cupy": ("cupy",),
    "warp": ("warp",),
    "autograd": ("autograd",),
    "pytensor": ("pytensor",),
}

# Programs that are older than these adapters may have their own, or a module of the same name.
_YIELDING = frozenset(("autograd", "pytensor"))

_frameworks: dict[str, Framework] = {}


def register_adapter(adapter: Adapter) -> None:
    """Adds a framework, which then works with every other, in compiled code too.

    `wrap`, `convert`, `wrap_module` and `gradcheck` know it by `adapter.name`, by its modules and
    by its arrays. Registering the same adapter again does nothing. `check_adapter` tests one.
    An adapter for autograd or PyTensor takes the place of the built-in one.

    Args:
        adapter: The framework.

    Raises:
        ValueError: If another framework has that name.

    Examples:
        >>> import crossgrad as cg, numpy as np, torch
        >>> class Cell:
        ...     __module__ = "cells"
        ...     def __init__(self, data):
        ...         self.data = data
        >>> class CellArrays(cg.Arrays):
        ...     profile = cg.Profile(["float32"], layouts="any", mutable=False)
        ...     def owns(self, cls):
        ...         return issubclass(cls, Cell)
        ...     def export(self, array, stream):
        ...         return array.data
        ...     def load(self, buffer, stream):
        ...         return Cell(np.from_dlpack(buffer))
        >>> cg.register_adapter(cg.Adapter("cells", ("cells",), CellArrays()))
        >>> cg.wrap("torch", "cells")(lambda x: Cell(2 * x.data))(torch.ones(2))
        tensor([2., 2.])
    """
    if not isinstance(adapter, Adapter):
        raise TypeError(f"register_adapter takes a crossgrad.Adapter, not {adapter!r}.")
    for name in _YIELDING.intersection(BUILT_IN, (adapter.name, *adapter.modules)):
        del BUILT_IN[name]
        _frameworks.pop(name, None)
    known = _name_of(adapter.name)
    if known in _frameworks and _frameworks[known].adapter is adapter:
        return
    if known is not None:
        raise ValueError(f"A framework named {adapter.name!r} exists. Choose another name.")
    _frameworks[adapter.name] = Framework(adapter)
    _core.forget_types()


def loaded() -> list[Framework]:
    return list(_frameworks.values())


def sweep() -> None:
    for framework in loaded():
        framework.adapter.arrays.sweep()


def explain_gpu_error(error: BaseException) -> None:
    """Adds to an error from the GPU what the frameworks know of its cause."""
    text = f"{type(error).__name__}{error}".lower().replace(" ", "")
    if "outofmemory" in text or "cudaerror" in text:
        for framework in imported():
            note = framework.adapter.arrays.explain(error, "outofmemory" in text)
            if note is not None and note not in getattr(error, "__notes__", ()):
                error.add_note(note)


def imported() -> list[Framework]:
    """The frameworks that the program has imported, whether or not crossgrad has met them."""
    for name, (package, *_) in BUILT_IN.items():
        if name not in _frameworks and package in sys.modules:
            _load_unasked(name)
    return loaded()


def resolve(framework: object, role: str) -> Framework:
    """The framework that a user named, as a string or a module."""
    if is_keras(framework):
        name = _name_of(importlib.import_module("keras").backend.backend())
    elif isinstance(framework, types.ModuleType):
        name = _name_of(framework.__name__.partition(".")[0])
    elif isinstance(framework, str):
        name = _name_of(framework)
    else:
        raise TypeError(f"{role} must be a framework's name or module, not {framework!r}.")
    if name is None:
        choices = ", ".join(map(repr, {**BUILT_IN, **_frameworks}))
        raise ValueError(f"Unknown {role} framework {framework!r}. Choose one of {choices}.")
    return _frameworks.get(name) or _load(name)


def is_keras(framework: object) -> bool:
    """Whether a user named Keras, which stands for its backend."""
    name = framework.__name__ if isinstance(framework, types.ModuleType) else framework
    return name == "keras" and _name_of("keras") is None


def classify(cls: type) -> tuple[Framework | None, bool]:
    """The framework whose array or number type `cls` is, and whether it is a number type."""
    modules = dict.fromkeys(map(package_of, cls.__mro__))
    for framework in _candidates(modules):
        if framework.adapter.arrays.owns(cls):
            return framework, framework.adapter.arrays.is_number(cls)
    return None, False


def owner_of(cls: type) -> Framework | None:
    """The framework that defines a class."""
    return next(_candidates({package_of(cls): None}), None)


def package_of(definition: object) -> str:
    """The top-level module of a class or a function."""
    return str(definition.__module__).partition(".")[0]


def is_known(package: str) -> bool:
    return package in _frameworks or any(package in own for own in BUILT_IN.values())


def _candidates(modules: dict[str, None]) -> Iterator[Framework]:
    for name, framework in list(_frameworks.items()):
        if name not in BUILT_IN and not modules.keys().isdisjoint(framework.adapter.modules):
            yield framework
    for name, own in BUILT_IN.items():
        if own[0] in sys.modules and not modules.keys().isdisjoint(own):
            yield from filter(None, [_frameworks.get(name) or _load_unasked(name)])


def _name_of(word: str) -> str | None:
    for name, (package, *_) in BUILT_IN.items():
        if word in (name, package):
            return name
    for name, framework in _frameworks.items():
        if name not in BUILT_IN and word in (name, *framework.adapter.modules):
            return name
    return None


def _load_unasked(name: str) -> Framework | None:
    misfits = (ImportError, AttributeError) if name in _YIELDING else ()
    with contextlib.suppress(*misfits):
        return _load(name)
    return None


def _load(name: str) -> Framework:
    package = BUILT_IN[name][0]
    try:
        importlib.import_module(package)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        raise ModuleNotFoundError(
            f"The framework {name!r} is not installed. Install the package that provides the "
            f"module {package!r}.",
            name=package,
        ) from error
    adapter = importlib.import_module(f"crossgrad._adapters.{name}").ADAPTER
    # Exit hooks run last to first, and ours must run while the framework still works.
    atexit.register(shut_down, package)
    return _frameworks.setdefault(name, Framework(adapter))


def overrides(part: Arrays | Target | Source, name: str) -> bool:
    """Whether a part of an adapter has a method of its own, in place of the default."""
    base = next(cls for cls in (Target, Arrays, Source) if hasattr(cls, name))
    return getattr(getattr(part, name), "__func__", None) is not getattr(base, name)

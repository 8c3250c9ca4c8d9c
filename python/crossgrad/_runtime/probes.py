"""The one gate to the frameworks' private entry points."""

from __future__ import annotations

import functools
import importlib
import operator
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

FOUND: dict[str, bool] = {}
"""Each entry point probed so far, and whether it is in use."""

CHANGED: dict[str, str] = {}
"""For each entry point that failed its check, how."""


def probe(module: str, attribute: str, works: Callable[[Any], object] | None = None) -> Any:
    """A private object such as `probe("torch._C", "_autograd.name")`, or `None`.

    It is `None` where this version lacks it, where `works(found)` is false or raises, and when
    `CROSSGRAD_PUBLIC_ONLY=1` is set. A check that runs at import must start no device.
    """
    if os.environ.get("CROSSGRAD_PUBLIC_ONLY", "0") == "0":
        return essential(module, attribute, works)
    FOUND[f"{module}.{attribute}"] = False
    return None


def essential(module: str, attribute: str, works: Callable[[Any], object] | None = None) -> Any:
    """Like `probe`, for what has no public route and so cannot be switched off."""
    name, found = f"{module}.{attribute}", _find(module, attribute)
    FOUND[name] = found is not None
    if found is not None and works is not None and not holds(name, lambda: works(found)):
        return None
    return found


def _find(module: str, attribute: str) -> Any:
    try:
        return operator.attrgetter(attribute)(importlib.import_module(module))
    except (ImportError, AttributeError):
        return None


def on_first_use(namespace: dict[str, Any], **loaders: Callable[[], Any]) -> Callable[[str], Any]:
    """A module's `__getattr__`, for entry points whose checks start a device or are slow."""

    def load(name: str) -> Any:
        if name not in loaders:
            raise AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")
        return namespace.setdefault(name, loaders[name]())

    return load


def shared(names: str, load: Callable[[], Sequence[Any]]) -> dict[str, Callable[[], Any]]:
    """A loader for each of the names, whose values one call of `load` gives."""
    once = functools.cache(load)
    pick = lambda n: once()[n]  # noqa: E731
    return {name: functools.partial(pick, n) for n, name in enumerate(names.split())}


def together(module: str, attributes: str, works: Callable[..., object]) -> list[Any]:
    """Entry points that are only of use together, so that all or none are `None`."""
    found = [probe(module, attribute) for attribute in attributes.split()]
    names = [f"{module}.{attribute}" for attribute in attributes.split()]
    if all(entry is not None for entry in found) and holds(names[0], lambda: works(*found)):
        return found
    FOUND.update(dict.fromkeys(names, False))
    return [None] * len(found)


def holds(name: str, check: Callable[[], object]) -> bool:
    """Whether the private behaviour `name` is as `check` expects."""
    faults: list[str] = []

    def run() -> None:
        try:
            if not check():
                faults.append("it gave another result")
        except Exception as error:
            faults.append(f"{type(error).__name__}: {error}")

    # A new thread is outside the caller's traces, tapes and modes, and leaves them as they are.
    thread = threading.Thread(target=run, name="crossgrad-probe")
    try:
        thread.start()
    except RuntimeError:
        # The interpreter is exiting.
        run()
    else:
        thread.join()
    FOUND[name] = not faults
    CHANGED.update((name, fault) for fault in faults)
    return not faults


def refusal(feature: str, *names: str) -> NotImplementedError:
    """The error for a feature that has no route without the entry points `names`."""
    return NotImplementedError(
        f"{feature} needs private entry points ({', '.join(names)}), which have changed, or are "
        "missing or switched off. Run `python -m crossgrad doctor`, and install a release of the "
        "framework that this crossgrad supports."
    )

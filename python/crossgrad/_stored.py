"""All that a stored file names of crossgrad, so that the rest of the package is free to move.

A pickle calls `Named(kind, version)` before it reads anything else of ours. To change what a kind
holds, raise `VERSION`, keep reading the older contents, and add files to `tests/stored`.

Files from before there were versions name classes directly: `_wrap.Wrapped`,
`_modules.bridge.Bridge`, `_modules.stateless.StatelessModel`, and the names in
`_adapters/torch/modules.py` and `_adapters/tf/layer.py`.
"""

from __future__ import annotations

import importlib
from typing import Any

VERSION = 1

_PLACES = {
    "wrapper": ("_wrap", "Wrapped"),
    "random key": ("_adapters.jax.random_key", "RandomKey"),
    "bridge": ("_modules.bridge", "Bridge"),
    "stateless model": ("_modules.stateless", "StatelessModel"),
    "torch module": ("_adapters.torch.models.module", "WrappedModule"),
    "torch part": ("_adapters.torch.models.parts", "Part"),
    "torch checkpoint hook": ("_adapters.torch.models.module", "check_checkpoint"),
    "keras layer": ("_keras.layer", "restore"),
}


def check_version(version: int) -> None:
    if version > VERSION:
        raise ValueError(
            f"This was stored by a later release of crossgrad, in format {version}. This release "
            f"reads formats up to {VERSION}. Upgrade crossgrad."
        )


class Named:
    """Stands for one of the package's classes or functions, and calls it."""

    def __init__(self, kind: str, version: int = VERSION) -> None:
        check_version(version)
        self.kind = kind

    def __reduce__(self) -> tuple[Any, ...]:
        return Named, (self.kind, VERSION)

    def __call__(self, *args: Any) -> Any:
        return self.find()(*args)

    def find(self) -> Any:
        module, name = _PLACES[self.kind]
        return getattr(importlib.import_module(f".{module}", __package__), name)


def blank(named: Named) -> Any:
    """An instance whose attributes the file goes on to fill in."""
    return object.__new__(named.find())

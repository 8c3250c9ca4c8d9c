"""The types of the flat values that pass between the runtime and an adapter."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

Array: TypeAlias = Any
Mask: TypeAlias = Sequence[bool]
Derivatives: TypeAlias = Sequence[Array | None]
FlatFunction: TypeAlias = Callable[..., list[Array]]
Container: TypeAlias = tuple[Sequence[Any], Callable[[list[Any]], Any]]

"""A framework, as the sum of its parts."""

from __future__ import annotations

import dataclasses

from .arrays import Arrays
from .autodiff import Autodiff
from .models import Models
from .source import Source
from .target import Target


@dataclasses.dataclass(frozen=True)
class Adapter:
    """All that crossgrad knows of one framework, built in or given to `register_adapter`.

    Only `arrays` is needed. An adapter sees no other framework, and works with all of them.

    Attributes:
        name: The framework's name for `wrap`, `convert` and `wrap_module`.
        modules: The top-level modules that define its types. `Arrays.owns` is asked only about
            those.
        arrays: Moves its arrays in and out.
        target: Runs and differentiates its bodies. Without one, only hand-written rules
            differentiate them.
        source: Hooks a call into its own autodiff. Without one, its calls give values alone.
        autodiff: Takes derivatives for `gradcheck`. Without one, `target` takes them, at the first
            order and on the host.
        models: Its models, for `wrap_module`. Without one, it can still train the models of other
            frameworks, as plain trees of arrays.

    Examples:
        >>> import crossgrad as cg, numpy as np
        >>> class Grid(np.ndarray):
        ...     __module__ = "grids"
        >>> class GridArrays(cg.Arrays):
        ...     profile = cg.Profile(["float64"], layouts="any", mutable=False)
        ...     def owns(self, cls):
        ...         return issubclass(cls, Grid)
        ...     def load(self, buffer, stream):
        ...         return np.from_dlpack(buffer).view(Grid)
        >>> cg.register_adapter(cg.Adapter("grid", ("grids",), GridArrays()))
        >>> cg.convert(np.array([1.0, 2.0]), "grid")
        Grid([1., 2.])
    """

    name: str
    modules: tuple[str, ...]
    arrays: Arrays
    target: Target = dataclasses.field(default_factory=Target)
    source: Source = dataclasses.field(default_factory=Source)
    autodiff: Autodiff | None = None
    models: Models = dataclasses.field(default_factory=Models)

"""Tells a view of a temporary from a view of an array that lives on."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable

from .._protocol import Array


def base_watcher(attribute: str, view_of_temporary: Array) -> Callable[[Array], bool]:
    """A test of whether anything but a view refers to the view's base, which is `attribute`.

    What the view itself adds to the count differs between frameworks, so an example shows it.
    """
    base_of = operator.attrgetter(attribute)
    alone = sys.getrefcount(base_of(view_of_temporary))
    return lambda view: base_of(view) is not None and sys.getrefcount(base_of(view)) > alone

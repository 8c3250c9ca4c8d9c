"""Whether a body has a way to write to an argument that its framework would not count."""

from __future__ import annotations

from .._core import Body
from .reach import Reach


def may_hide_writes(body: Body) -> bool:
    """If so, a spare copy of a large argument is kept whole, and one on a GPU is never shared."""
    # A model's weights are too large for either, and its form checks them itself.
    if hasattr(body.function, "_crossgrad_stand_ins"):
        return False
    found = Reach(body.roots)
    kinds = (type(leaf).__name__ for leaf in found.snapshot.leaves)
    return not body.target.uncounted_writers().isdisjoint((*found.users_names, *kinds))

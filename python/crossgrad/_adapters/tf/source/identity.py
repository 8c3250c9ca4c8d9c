"""How `tf.function` sees a wrapped function among its arguments."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import tensorflow as tf


class Identity(tf.types.experimental.TraceType):
    """Matches one object. Left alone, TF would follow `__wrapped__` and pass the bare body."""

    def __init__(self, value: object) -> None:
        self.reference, self.address = weakref.ref(value), id(value)

    def is_subtype_of(self, other: object) -> bool:
        return self == other

    def most_specific_common_supertype(self, others: Sequence[object]) -> Identity | None:
        return self if all(self == other for other in others) else None

    def placeholder_value(self, context: object) -> object:
        return self.reference()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and self.reference == other.reference

    def __hash__(self) -> int:
        return self.address
